//! The environment that `transformers` gives a template, and Jinja's own behaviour where `minijinja` has another.

use super::json::tojson;
use minijinja::{
    AutoEscape, Environment, Error, ErrorKind, State, Value,
    syntax::SyntaxConfig,
    value::{Kwargs, ValueKind},
};

pub(super) fn environment() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
    environment.add_function("strftime_now", |format: &str| {
        jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(invalid)
    });
    environment.add_filter("tojson", tojson);
    environment.add_filter("indent", indent);
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        let is_list = value.kind() == ValueKind::Iterable && value.len().is_some();
        is_list || matches!(value.kind(), ValueKind::Undefined | ValueKind::String | ValueKind::Seq | ValueKind::Map)
    });
    Ok(environment)
}

/// It keeps a last newline.
fn indent(
    state: &State,
    text: &str,
    width: Option<u16>,
    first: Option<bool>,
    options: Kwargs,
) -> Result<String, Error> {
    let width = width.or(options.get("width")?).unwrap_or(4);
    let [first, blank] = [first.or(options.get("first")?), options.get("blank")?].map(|flag| flag == Some(true));
    options.assert_all_used()?;
    let margin = " ".repeat(width.into());
    let lines = text.split('\n').enumerate().map(|(at, line)| {
        state.consume_fuel(u64::from(width).div_ceil(64))?;
        let is_indented = if at == 0 { first } else { blank || !line.is_empty() };
        Ok([if is_indented { &margin } else { "" }, line].concat())
    });
    Ok(lines.collect::<Result<Vec<String>, Error>>()?.join("\n"))
}

fn invalid(reason: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, reason.to_string())
}
