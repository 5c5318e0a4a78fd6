//! The values of a JSON file that Python wrote, each checked as it is asked for.

use super::{fallible::blame, gguf::Gguf};
use crate::{Error, Result};
use jiter::{JsonObject, JsonValue, PartialMode};
use std::{
    fmt::Display,
    fs::File,
    io::Read,
    path::{Path, PathBuf},
    sync::Arc,
};

/// Parsed JSON can be a hundred times the size of its text. This is an index of some 40,000 tensors.
const MOST_MEBIBYTES: usize = 4;

pub(crate) type Json = JsonValue<'static>;

/// A JSON object. A key whose value is null counts as absent.
#[derive(Clone)]
pub(crate) struct Config {
    path: PathBuf,
    /// What goes before a key in a message: the keys that lead to this object.
    prefix: String,
    entries: JsonObject<'static>,
    /// It is a program's own, and no file. So it may ask for any size.
    is_trusted: bool,
    /// Its file holds a whole model, so the files beside it are not its own.
    container: Option<Arc<Gguf>>,
}

impl Config {
    /// Beyond any real model, and small enough that any weight is a shape that a tensor can have.
    pub const LARGEST_SIZE: usize = 1 << 22;

    pub fn read(path: &Path) -> Result<Config> {
        Config::object(path, Config::parse(path)?)
    }

    /// A file that is a list of objects.
    pub fn read_list(path: &Path) -> Result<Vec<Config>> {
        match Config::parse(path)? {
            Json::Array(items) => items.iter().map(|item| Config::object(path, item.clone())).collect(),
            other => Err(blame(path, format_args!("not a JSON list: it is {}", shown(&other)))),
        }
    }

    /// Another file of the folder, if it is there.
    pub fn beside(&self, name: &str) -> Result<Option<Config>> {
        let path = self.folder().join(name);
        (self.container.is_none() && path.exists()).then(|| Config::read(&path)).transpose()
    }

    /// From the text of an object that this crate wrote.
    pub fn own(text: &str) -> Config {
        let json = JsonValue::parse_owned(text.as_bytes(), true, PartialMode::Off).expect("it is JSON");
        Config { is_trusted: true, ..Config::object(Path::new("./config.json"), json).expect("it is an object") }
    }

    /// The settings within a model's file. In messages the `prefix` goes before each key.
    pub fn embedded(file: &Arc<Gguf>, prefix: String, entries: &serde_json::Map<String, serde_json::Value>) -> Config {
        let own = Config::own(&serde_json::json!(entries).to_string());
        Config { path: file.path().to_owned(), prefix, is_trusted: false, container: Some(file.clone()), ..own }
    }

    /// The model's file, if it is in one.
    pub fn container(&self) -> Option<&Arc<Gguf>> {
        self.container.as_ref()
    }

    fn object(path: &Path, json: Json) -> Result<Config> {
        match json {
            Json::Object(entries) => {
                Ok(Config { path: path.to_owned(), prefix: String::new(), entries, is_trusted: false, container: None })
            }
            other => Err(blame(path, format_args!("not a JSON object: it is {}", shown(&other)))),
        }
    }

    /// Takes `NaN` and `Infinity` too, which Python writes though JSON has neither.
    fn parse(path: &Path) -> Result<Json> {
        let (mut text, most) = (Vec::new(), MOST_MEBIBYTES << 20);
        let read = File::open(path).and_then(|file| file.take(most as u64 + 1).read_to_end(&mut text));
        if read.map_err(|error| Error::file(path, error))? > most {
            return Err(Error::file(
                path,
                format_args!("it is larger than {MOST_MEBIBYTES} MiB, the most that is read"),
            ));
        }
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text);
        let parsed = JsonValue::parse_owned(text, true, PartialMode::Off);
        parsed.map_err(|error| blame(path, format_args!("not a JSON object: {}", error.description(text))))
    }

    /// With the entries of `base` for the keys that it lacks. As in Python, a null of its own hides them.
    pub fn over(&self, base: &Config) -> Config {
        Config { entries: Vec::from_iter(base.entries.iter().chain(&*self.entries).cloned()).into(), ..self.clone() }
    }

    pub fn with_defaults(&self, defaults: &str) -> Config {
        self.over(&Config::own(defaults))
    }

    /// An object of the same file, with no entries.
    pub fn emptied(&self) -> Config {
        Config { entries: JsonObject::default(), ..self.clone() }
    }

    pub fn with_entries(&self, entries: &str) -> Config {
        Config { entries: Config::own(entries).over(self).entries, ..self.clone() }
    }

    /// The class of `transformers` that wrote it, or nothing.
    pub fn architecture(&self) -> Result<String> {
        Ok(self.names("architectures")?.into_iter().next().unwrap_or_default())
    }

    /// None if the key is absent.
    pub fn names(&self, key: &str) -> Result<Vec<String>> {
        let text = |name: &Json| if let Json::Str(name) = name { Some(name.to_string()) } else { None };
        Ok(self.list(key, "a list of names", text)?.unwrap_or_default())
    }

    pub fn to_value(&self) -> serde_json::Value {
        to_value(&Json::Object(self.entries.clone()))
    }

    /// Where the file is.
    pub fn folder(&self) -> &Path {
        self.path.parent().expect("a file is in a folder")
    }

    pub fn error(&self, reason: impl Display) -> Error {
        blame(&self.path, reason)
    }

    pub fn missing(&self, key: &str) -> Error {
        self.error(format_args!("{}{key} is missing", self.prefix))
    }

    /// In the file's order.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.entries.iter().map(|(key, _)| &**key)
    }

    /// Each entry as an object of its own, in which a look-up takes no search.
    pub fn entries(&self) -> impl Iterator<Item = (&str, Config)> {
        self.entries.iter().map(|entry| (&*entry.0, Config { entries: vec![entry.clone()].into(), ..self.clone() }))
    }

    /// The last of a repeated key, as in Python.
    fn value(&self, key: &str) -> Option<&Json> {
        self.entries.iter().rfind(|entry| entry.0 == key).map(|entry| &entry.1).filter(|value| **value != Json::Null)
    }

    /// `convert` gives `None` for a value that is not as `expected`.
    pub fn get<'a, T>(
        &'a self,
        key: &str,
        expected: impl Display,
        convert: impl FnOnce(&'a Json) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(value) = self.value(key) else { return Ok(None) };
        let refusal =
            || self.error(format_args!("{}{key} is {}, but it must be {expected}", self.prefix, shown(value)));
        convert(value).map(Some).ok_or_else(refusal)
    }

    /// The items of a list, or a lone value as a list of one.
    pub fn list<T>(&self, key: &str, expected: &str, convert: impl Fn(&Json) -> Option<T>) -> Result<Option<Vec<T>>> {
        self.get(key, expected, |value| match value {
            Json::Array(items) => items.iter().map(convert).collect(),
            lone => convert(lone).map(|item| vec![item]),
        })
    }

    pub fn size(&self, key: &str) -> Result<Option<usize>> {
        let any = |value: &Json| integer(value).map_or(Some(usize::MAX), |size| size.try_into().ok());
        let expected = format_args!("a whole number from 1 to {}", Config::LARGEST_SIZE);
        self.get(key, expected, |value| if self.is_trusted { any(value) } else { size(value) })
    }

    /// A value that must be there. A null gives way to the default.
    pub fn need<T>(&self, key: &str, read: impl Fn(&Config, &str) -> Result<Option<T>>) -> Result<T> {
        let given = self.entries.iter().filter(|entry| entry.0 == key && entry.1 != Json::Null).cloned();
        read(&Config { entries: Vec::from_iter(given).into(), ..self.clone() }, key)?.ok_or_else(|| self.missing(key))
    }

    /// A size that must be there, under the first of its names that is. The last is the family's own.
    pub fn count(&self, names: &[&str]) -> Result<usize> {
        self.need(names.iter().find(|name| self.value(name).is_some()).unwrap_or(&names[names.len() - 1]), Config::size)
    }

    /// Fails unless the sizes multiply to a size.
    pub fn product(&self, what: &str, sizes: &[usize]) -> Result<usize> {
        let product = sizes.iter().try_fold(1usize, |product, &size| product.checked_mul(size));
        let product = product.filter(|&product| self.is_trusted || product <= Config::LARGEST_SIZE);
        product.ok_or_else(|| self.error(format_args!("{what} is more than a layer can be")))
    }

    pub fn sizes(&self, key: &str) -> Result<Option<Vec<usize>>> {
        self.list(key, "a list of sizes", size)
    }

    pub fn integer(&self, key: &str) -> Result<Option<i64>> {
        self.get(key, "a whole number", integer)
    }

    pub fn integers(&self, key: &str) -> Result<Option<Vec<i64>>> {
        self.list(key, "a whole number, or a list of them", integer)
    }

    pub fn number(&self, key: &str) -> Result<Option<f64>> {
        self.get(key, "a finite number", number)
    }

    pub fn numbers(&self, key: &str) -> Result<Option<Vec<f64>>> {
        self.list(key, "a list of finite numbers", number)
    }

    pub fn positive(&self, key: &str) -> Result<Option<f64>> {
        self.get(key, "a positive number", positive)
    }

    pub fn positives(&self, key: &str) -> Result<Option<Vec<f64>>> {
        self.list(key, "a list of positive numbers", positive)
    }

    pub fn not_negative(&self, key: &str) -> Result<Option<f64>> {
        self.get(key, "zero or a positive number", |value| number(value).filter(|&number| number >= 0.0))
    }

    pub fn probability(&self, key: &str) -> Result<Option<f64>> {
        self.get(key, "a number from 0 to 1", |value| number(value).filter(|number| (0.0..=1.0).contains(number)))
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.get(key, "true or false", |value| if let Json::Bool(flag) = value { Some(*flag) } else { None })
    }

    /// `convert` gives `None` for a text that is not as `expected`.
    pub fn text<'a, T>(
        &'a self,
        key: &str,
        expected: impl Display,
        convert: impl FnOnce(&'a str) -> Option<T>,
    ) -> Result<Option<T>> {
        self.get(key, expected, |value| if let Json::Str(text) = value { convert(text) } else { None })
    }

    /// An empty one counts as absent.
    pub fn section(&self, key: &str) -> Result<Option<Config>> {
        let entries =
            self.get(key, "an object", |value| if let Json::Object(x) = value { Some(x.clone()) } else { None })?;
        let section = |entries| Config { prefix: format!("{}{key}.", self.prefix), entries, ..self.clone() };
        Ok(entries.filter(|entries| !entries.is_empty()).map(section))
    }

    pub fn one_of<'a>(&self, key: &str, default: Option<&'a str>, supported: &[&'a str]) -> Result<&'a str> {
        let known = |text: &str| supported.iter().copied().find(|&name| name == text);
        let found = self.text(key, format_args!("one of the supported {supported:?}"), known)?;
        found.or(default).ok_or_else(|| self.missing(key))
    }

    /// Fails if the key asks for anything: if it is neither false nor empty.
    pub fn absent(&self, key: &str) -> Result<()> {
        let asks_nothing = |value: &Json| match value {
            Json::Object(entries) => entries.is_empty(),
            Json::Array(items) => items.is_empty(),
            other => *other == Json::Bool(false),
        };
        self.get(key, "left out, as it is not supported", |value| asks_nothing(value).then_some(())).map(drop)
    }
}

/// What JSON has no number for is spelled as `transformers` spells it.
fn to_value(json: &Json) -> serde_json::Value {
    match json {
        Json::Object(entries) => entries.iter().map(|(key, value)| (key.to_string(), to_value(value))).collect(),
        Json::Array(items) => items.iter().map(to_value).collect(),
        Json::Str(text) => text.as_ref().into(),
        Json::Float(number) if number.is_finite() => (*number).into(),
        Json::Float(number) => serde_json::json!({"__float__": number.to_string().replace("inf", "Infinity")}),
        other => serde_json::from_slice(&other.to_json()).unwrap_or_default(),
    }
}

fn shown(value: &Json) -> String {
    match value {
        Json::Float(number) => format!("{number:?}"),
        _ => String::from_utf8_lossy(&value.to_json()).into_owned(),
    }
}

fn integer(value: &Json) -> Option<i64> {
    if let Json::Int(integer) = value { Some(*integer) } else { None }
}

fn size(value: &Json) -> Option<usize> {
    usize::try_from(integer(value)?).ok().filter(|size| (1..=Config::LARGEST_SIZE).contains(size))
}

fn number(value: &Json) -> Option<f64> {
    match value {
        Json::Float(number) => number.is_finite().then_some(*number),
        _ => integer(value).map(|integer| integer as f64),
    }
}

fn positive(value: &Json) -> Option<f64> {
    number(value).filter(|&number| number > 0.0)
}
