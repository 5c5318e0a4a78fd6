//! A template's `tojson`. Models were trained on the text of Python's `json.dumps`, from which Jinja's own differs.

use minijinja::{
    Error, ErrorKind, State, Value,
    value::{Kwargs, ValueKind},
};

const MOST_DEPTH: usize = 128;
/// What one unit of fuel pays for.
const FUEL_BYTES: usize = 64;

struct Writer<'a, 'b, 'c> {
    state: &'a State<'b, 'c>,
    text: String,
    ensure_ascii: bool,
    indent: Option<usize>,
    /// After an item, and after a key.
    separators: [String; 2],
    sort_keys: bool,
}

pub(super) fn tojson(
    state: &State,
    value: &Value,
    ensure_ascii: Option<Value>,
    options: Kwargs,
) -> Result<String, Error> {
    let indent = options.get::<Option<u16>>("indent")?.map(usize::from);
    let separators = match options.get::<Option<Vec<String>>>("separators")? {
        Some(given) => given.try_into().map_err(|_| refusal("there must be two separators"))?,
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(str::to_owned),
    };
    let flag = |name| options.get::<Option<Value>>(name).map(|flag| flag.is_some_and(|flag| flag.is_true()));
    let ensure_ascii = flag("ensure_ascii")? || ensure_ascii.is_some_and(|flag| flag.is_true());
    let mut writer =
        Writer { state, text: String::new(), ensure_ascii, indent, separators, sort_keys: flag("sort_keys")? };
    options.assert_all_used()?;
    writer.value(value, 0)?;
    Ok(writer.text)
}

fn refusal(reason: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidOperation, format!("tojson: {reason}"))
}

impl Writer<'_, '_, '_> {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        match value.kind() {
            _ if depth > MOST_DEPTH => Err(refusal(format_args!("the value is nested over {MOST_DEPTH} deep"))),
            ValueKind::None => self.write("null"),
            ValueKind::Bool => self.write(if value.is_true() { "true" } else { "false" }),
            ValueKind::Number if value.is_integer() => self.write(&value.to_string()),
            ValueKind::Number => self.write(&float(f64::try_from(value.clone())?)),
            ValueKind::String => self.string(&value.to_string()),
            ValueKind::Seq | ValueKind::Iterable => {
                self.items(["[", "]"], value.try_iter()?, depth, |writer, item| writer.value(&item, depth + 1))
            }
            ValueKind::Map => {
                let mut keys: Vec<Value> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort();
                }
                self.items(["{", "}"], keys.into_iter(), depth, |writer, key| {
                    writer.string(&key.to_string())?;
                    writer.write(&writer.separators[1].clone())?;
                    writer.value(&value.get_item(&key)?, depth + 1)
                })
            }
            kind => Err(refusal(format_args!("a value that is {kind} has no JSON"))),
        }
    }

    fn items(
        &mut self,
        [open, close]: [&str; 2],
        items: impl Iterator<Item = Value>,
        depth: usize,
        write: impl Fn(&mut Self, Value) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let indent = self.indent;
        let new_line =
            |depth: usize| indent.map_or(String::new(), |indent| format!("\n{}", " ".repeat(indent * depth)));
        self.write(open)?;
        let mut is_empty = true;
        for item in items {
            let separator = if std::mem::take(&mut is_empty) { "" } else { &self.separators[0] };
            self.write(&format!("{separator}{}", new_line(depth + 1)))?;
            write(self, item)?;
        }
        self.write(&if is_empty { close.to_owned() } else { new_line(depth) + close })
    }

    fn string(&mut self, text: &str) -> Result<(), Error> {
        let quoted = serde_json::Value::from(text).to_string();
        if !self.ensure_ascii {
            return self.write(&quoted);
        }
        quoted.encode_utf16().try_for_each(|unit| match unit {
            ..0x7f => self.write(&char::from(unit as u8).to_string()),
            _ => self.write(&format!("\\u{unit:04x}")),
        })
    }

    /// A list that holds another many times over is small, but its text is not. So that is paid for as it grows.
    fn write(&mut self, text: &str) -> Result<(), Error> {
        self.state.consume_fuel(1 + (text.len() / FUEL_BYTES) as u64)?;
        self.text.push_str(text);
        Ok(())
    }
}

/// Rust turns to an exponent where Python does, but writes it without a plus or a leading zero.
fn float(number: f64) -> String {
    let text = format!("{number:?}").replace("inf", "Infinity");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}
