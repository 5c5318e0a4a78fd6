//! The values of a JSON file, each checked as it is asked for.

use super::CONFIG_FILE;
use crate::{Error, Result, io::blame};
use serde_json::{Map, Value};
use std::{
    fmt::Display,
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

/// Parsed JSON can be a hundred times the size of its text. This is an index of some 40,000 tensors.
const MOST_MEBIBYTES: usize = 4;

/// A JSON object. A key whose value is null counts as absent.
pub(in crate::models) struct Config {
    path: PathBuf,
    /// What goes before a key in a message: the keys that lead to this object.
    prefix: String,
    values: Map<String, Value>,
}

impl Config {
    /// Beyond any real model, and small enough that any weight is a shape that a tensor can have.
    pub const LARGEST_SIZE: usize = 1 << 22;

    pub fn open(folder: &Path) -> Result<Config> {
        Config::read(&folder.join(CONFIG_FILE))
    }

    pub(super) fn read(path: &Path) -> Result<Config> {
        let (mut text, most) = (Vec::new(), MOST_MEBIBYTES << 20);
        let read = File::open(path).and_then(|file| file.take(most as u64 + 1).read_to_end(&mut text));
        if read.map_err(|error| Error::file(path, error))? > most {
            return Err(Error::file(
                path,
                format_args!("it is larger than {MOST_MEBIBYTES} MiB, the most that is read"),
            ));
        }
        let values = serde_json::from_slice(text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text))
            .map_err(|error| blame(path, format_args!("not a JSON object: {error}")))?;
        Ok(Config { path: path.to_owned(), prefix: String::new(), values })
    }

    pub fn error(&self, reason: impl Display) -> Error {
        blame(&self.path, reason)
    }

    pub fn missing(&self, key: &str) -> Error {
        self.error(format_args!("{}{key} is missing", self.prefix))
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = &str> {
        self.values.keys().map(String::as_str)
    }

    /// `convert` gives `None` for a value that is not as `expected`.
    pub(super) fn get<'a, T>(
        &'a self,
        key: &str,
        expected: impl Display,
        convert: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(value) = self.values.get(key).filter(|value| !value.is_null()) else { return Ok(None) };
        let refusal = || self.error(format_args!("{}{key} is {value}, but it must be {expected}", self.prefix));
        convert(value).map(Some).ok_or_else(refusal)
    }

    pub fn size(&self, key: &str) -> Result<Option<usize>> {
        let fits = |size: &u64| (1..=Config::LARGEST_SIZE as u64).contains(size);
        let expected = format!("a whole number from 1 to {}", Config::LARGEST_SIZE);
        self.get(key, expected, |value| value.as_u64().filter(fits).map(|size| size as usize))
    }

    pub fn positive(&self, key: &str) -> Result<Option<f64>> {
        self.get(key, "a positive number", |value| value.as_f64().filter(|&number| number > 0.0))
    }

    pub fn probability(&self, key: &str) -> Result<Option<f64>> {
        self.get(key, "a number from 0 to 1", |value| value.as_f64().filter(|number| (0.0..=1.0).contains(number)))
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.get(key, "true or false", Value::as_bool)
    }

    pub fn section(&self, key: &str) -> Result<Option<Config>> {
        let values = self.get(key, "an object", |value| value.as_object().cloned())?;
        Ok(values.map(|values| Config { path: self.path.clone(), prefix: format!("{}{key}.", self.prefix), values }))
    }

    pub fn one_of<'a>(&self, key: &str, default: Option<&'a str>, supported: &[&'a str]) -> Result<&'a str> {
        let expected = format!("one of the supported {supported:?}");
        let found = self.get(key, expected, |value| supported.iter().copied().find(|name| value == name))?;
        found.or(default).ok_or_else(|| self.missing(key))
    }

    /// Fails if the key has any other value.
    pub fn only<T: Display + PartialEq<Value>>(&self, key: &str, supported: T) -> Result<()> {
        let expected = format!("{supported}, as nothing else is supported");
        self.get(key, expected, |value| (supported == *value).then_some(())).map(drop)
    }

    /// Fails if the key asks for anything.
    pub fn absent(&self, key: &str) -> Result<()> {
        let is_empty = |value: &Value| value.as_object().is_some_and(Map::is_empty).then_some(());
        self.get(key, "left out, as it is not supported", is_empty).map(drop)
    }
}
