//! The `Module` derive of oxyfuse. Use it through that crate.

use proc_macro2::{TokenStream, TokenTree};
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::{Data, DeriveInput, Error, Field, Fields, Result, ext::IdentExt, parse_quote, spanned::Spanned};

/// A type spelled with these names alone holds no state.
const PLAIN: &str = "bool char str String f32 f64 i8 i16 i32 i64 i128 isize u8 u16 u32 u64 u128 usize Device DType \
                     PathBuf Option Vec Box Arc BTreeMap HashMap collections std core alloc string vec option boxed sync path oxyfuse";

/// Implements `Module` by visiting the fields of a struct, or of an enum's variant, in order.
///
/// Numbers, strings, collections of them, and fields marked `#[module(skip)]` are passed over.
/// `#[module(rename = "name")]` gives a field's state another name, which may have dots or be empty.
#[proc_macro_derive(Module, attributes(module))]
pub fn derive_module(input: proc_macro::TokenStream) -> proc_macro::TokenStream {
    syn::parse(input).and_then(expand).unwrap_or_else(Error::into_compile_error).into()
}

fn expand(mut input: DeriveInput) -> Result<TokenStream> {
    let mut mentioned = Vec::new();
    let arms = match &input.data {
        Data::Struct(data) => vec![arm(quote!(Self), &data.fields, &mut mentioned)?],
        Data::Enum(data) => (data.variants.iter())
            .map(|syn::Variant { ident, fields, .. }| arm(quote!(Self::#ident), fields, &mut mentioned))
            .collect::<Result<_>>()?,
        Data::Union(_) => return Err(Error::new(input.ident.span(), "a union cannot be a module")),
    };
    let parameters: Vec<_> = input.generics.type_params().map(|parameter| parameter.ident.clone()).collect();
    for parameter in parameters {
        input.generics.make_where_clause().predicates.push(match mentioned.contains(&parameter.to_string()) {
            true => parse_quote!(#parameter: ::oxyfuse::Module),
            false => parse_quote!(#parameter: ::core::marker::Send + ::core::marker::Sync),
        });
    }
    let (name, (parameters, arguments, bounds)) = (&input.ident, input.generics.split_for_impl());
    Ok(quote! {
        impl #parameters ::oxyfuse::Module for #name #arguments #bounds {
            fn visit(&self, visitor: &mut ::oxyfuse::Visitor<'_>) {
                match *self { #(#arms)* }
            }
        }
    })
}

/// The match arm that visits these fields. The names in their types are added to `mentioned`.
fn arm(path: TokenStream, fields: &Fields, mentioned: &mut Vec<String>) -> Result<TokenStream> {
    let (mut bindings, mut visits) = (Vec::new(), Vec::new());
    for (index, (field, member)) in fields.iter().zip(fields.members()).enumerate() {
        let names = names_in(field.ty.to_token_stream());
        let (is_skipped, renamed) = options(field)?;
        if is_skipped || names.iter().all(|name| is_plain(name)) {
            continue;
        }
        if names.iter().all(|name| name == "Tensor" || is_plain(name)) {
            let message = "a bare `Tensor` is not trained, moved or saved: make it a `Param` to train it, a `Buffer` \
                           to move and save it, or mark it `#[module(skip)]`";
            return Err(Error::new_spanned(&field.ty, message));
        }
        mentioned.extend(names);
        let binding = format_ident!("field_{index}", span = field.ty.span());
        let name = renamed
            .unwrap_or_else(|| field.ident.as_ref().map_or(index.to_string(), |ident| ident.unraw().to_string()));
        let child = quote_spanned!(field.ty.span()=> #binding);
        bindings.push(quote!(#member: ref #binding));
        visits.push(quote!(visitor.child(#name, #child);));
    }
    Ok(quote!(#path { #(#bindings,)* .. } => { #(#visits)* }))
}

fn is_plain(name: &str) -> bool {
    PLAIN.split_whitespace().any(|plain| plain == name)
}

/// Whether it is skipped, and any name that it is given.
fn options(field: &Field) -> Result<(bool, Option<String>)> {
    let (mut is_skipped, mut name) = (false, None);
    for attribute in field.attrs.iter().filter(|attribute| attribute.path().is_ident("module")) {
        attribute.parse_nested_meta(|option| {
            if option.path.is_ident("rename") {
                name = Some(option.value()?.parse::<syn::LitStr>()?.value());
            } else if option.path.is_ident("skip") {
                is_skipped = true;
            } else {
                return Err(option.error("the options are `skip` and `rename = \"name\"`"));
            }
            Ok(())
        })?;
    }
    Ok((is_skipped, name))
}

/// The identifiers in a type, apart from lifetimes and the lengths of arrays.
fn names_in(tokens: TokenStream) -> Vec<String> {
    let (mut names, mut is_lifetime) = (Vec::new(), false);
    for token in tokens {
        match &token {
            TokenTree::Punct(mark) if mark.as_char() == ';' => break,
            TokenTree::Ident(name) if !is_lifetime => names.push(name.to_string()),
            TokenTree::Group(group) => names.extend(names_in(group.stream())),
            _ => {}
        }
        is_lifetime = matches!(token, TokenTree::Punct(mark) if mark.as_char() == '\'');
    }
    names
}
