//! Reads what each source file names, and follows each name through re-exports to the file that defines it.
//!
//! It reads tokens, as a syntax tree would hide the paths inside macros. Tests may import anything, and are left out.

use proc_macro2::{Delimiter, TokenStream, TokenTree};
use std::{collections::BTreeMap, fs, path::Path};

/// A module that has a file, such as `["ir", "index"]`, or a path as it is written.
pub type Segments = Vec<String>;

pub struct Import {
    pub from: Segments,
    pub path: String,
    /// The module that defines it.
    pub to: Segments,
    /// It is named by one of the crate root's re-exports.
    pub through_root: bool,
}

#[derive(Default)]
struct File {
    /// Each name that `use` brings in, `*` for a glob, with its path.
    uses: Vec<(String, Segments)>,
    /// The paths in its code.
    paths: Vec<Segments>,
    /// The names of its items.
    items: Vec<String>,
}

#[derive(Default)]
pub struct Sources(BTreeMap<Segments, File>);

impl Sources {
    pub fn read(&mut self, path: &Path, module: Segments) {
        if path.is_file() {
            return self.add(module, &fs::read_to_string(path).unwrap());
        }
        for entry in fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()) {
            let name = entry.file_stem().unwrap().to_str().unwrap().to_owned();
            if name != "tests" && (entry.is_dir() || entry.extension().is_some_and(|extension| extension == "rs")) {
                let own = (name != "mod" && name != "lib").then_some(name);
                self.read(&entry, module.iter().cloned().chain(own).collect());
            }
        }
    }

    pub fn add(&mut self, module: Segments, text: &str) {
        self.0.entry(module).or_default().scan(text.parse().unwrap(), 0, true);
    }

    /// Those from one file to another.
    pub fn imports(&self) -> Vec<Import> {
        let mut imports = Vec::new();
        for (from, file) in &self.0 {
            for path in file.uses.iter().map(|(_, path)| path).chain(&file.paths) {
                let Some(to) = self.resolve(from, path).filter(|to| to != from) else { continue };
                let mut lengths = 1..path.len();
                let through_root = lengths.any(|length| {
                    self.resolve(from, &path[..length]).is_some_and(|module| module.is_empty())
                        && !self.0.contains_key(&path[length..=length])
                });
                imports.push(Import { from: from.clone(), path: path.join("::"), to, through_root });
            }
        }
        imports
    }

    /// The module that the path names or that defines what it names, unless that is another crate's.
    fn resolve(&self, from: &[String], path: &[String]) -> Option<Segments> {
        self.follow(from, path, &[]).map(|(module, _)| module)
    }

    /// Also says whether the path names the module itself. `open` has the names that are being looked up, and where.
    fn follow(&self, from: &[String], path: &[String], open: &[(&[String], &str)]) -> Option<(Segments, bool)> {
        let mut at = (from.to_vec(), true);
        for (place, name) in path.iter().enumerate() {
            at = match name.as_str() {
                _ if !at.1 => break,
                "crate" => (Vec::new(), true),
                "super" => (at.0.split_last()?.1.to_vec(), true),
                "self" => at,
                // What a macro defines is not seen.
                _ => self.look_up(&at.0, name, open).or((place > 0).then_some((at.0, false)))?,
            };
        }
        Some(at)
    }

    fn look_up(&self, module: &[String], name: &str, open: &[(&[String], &str)]) -> Option<(Segments, bool)> {
        let (file, child) = (&self.0[module], [module, &[name.to_owned()]].concat());
        if self.0.contains_key(&child) {
            return Some((child, true));
        }
        if file.items.iter().any(|item| item == name) {
            return Some((module.to_vec(), false));
        }
        if open.contains(&(module, name)) {
            return None;
        }
        let open = [open, &[(module, name)]].concat();
        let used = |name| file.uses.iter().filter(move |(own, _)| own == name).map(|(_, path)| path);
        match used(name).next() {
            Some(path) => self.follow(module, path, &open),
            None => used("*").find_map(|path| match self.follow(module, path, &open)? {
                (source, true) => self.look_up(&source, name, &open),
                (_, false) => None,
            }),
        }
    }
}

impl File {
    /// The tokens lie in `depth` inline modules, which count as a part of the file.
    fn scan(&mut self, stream: TokenStream, depth: usize, has_items: bool) {
        let tokens: Vec<TokenTree> = stream.into_iter().collect();
        let word = |at: usize| match tokens.get(at) {
            Some(TokenTree::Group(_)) | None => String::new(),
            Some(token) => token.to_string(),
        };
        let mut at = 0;
        while let Some(token) = tokens.get(at) {
            let mut past = at + 1;
            match (token, word(at).as_str()) {
                (TokenTree::Group(_), _) if at >= 2 && word(at - 2) == "mod" && word(at - 1) == "tests" => {}
                (TokenTree::Group(group), _) if at >= 2 && word(at - 2) == "mod" => {
                    self.scan(group.stream(), depth + 1, true)
                }
                (TokenTree::Group(group), _) => self.scan(group.stream(), depth, false),
                (_, "use") if word(past) != "<" => {
                    past = (at..tokens.len()).find(|&end| word(end) == ";").unwrap();
                    self.scan_use(&tokens[at + 1..past], Vec::new(), depth);
                }
                (_, "struct" | "enum" | "trait" | "type" | "fn" | "const" | "static" | "mod") if has_items => {
                    self.items.push(word(past));
                }
                (TokenTree::Ident(first), _) => {
                    let mut path = vec![first.to_string()];
                    while let [_, _, TokenTree::Ident(next), ..] = &tokens[past..]
                        && word(past) + &word(past + 1) == "::"
                    {
                        path.push(next.to_string());
                        past += 3;
                    }
                    self.paths.extend((path.len() > 1).then(|| from_file(path, depth)));
                }
                _ => {}
            }
            at = past;
        }
    }

    fn scan_use(&mut self, tokens: &[TokenTree], mut path: Segments, depth: usize) {
        for (at, token) in tokens.iter().enumerate() {
            match token {
                TokenTree::Group(group) if group.delimiter() == Delimiter::Brace => {
                    let inner: Vec<TokenTree> = group.stream().into_iter().collect();
                    let trees = inner.split(|token| token.to_string() == ",").filter(|tree| !tree.is_empty());
                    return trees.for_each(|tree| self.scan_use(tree, path.clone(), depth));
                }
                TokenTree::Ident(name) if name == "as" => {
                    return self.uses.push((tokens[at + 1].to_string(), from_file(path, depth)));
                }
                TokenTree::Ident(name) if name != "self" || path.is_empty() => path.push(name.to_string()),
                TokenTree::Punct(star) if star.as_char() == '*' => {
                    return self.uses.push(("*".into(), from_file(path, depth)));
                }
                _ => {}
            }
        }
        self.uses.push((path[path.len() - 1].clone(), from_file(path, depth)));
    }
}

/// A path in an inline module, as the file would write it.
fn from_file(mut path: Segments, depth: usize) -> Segments {
    path.iter_mut().take(depth).filter(|name| *name == "super").for_each(|name| *name = "self".into());
    path
}
