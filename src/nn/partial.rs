//! Loading a state dict that fits only in part, or under other names.

use super::state_dict::{StateDict, Variables};
use crate::{Error, Result, Tensor};
use std::{fmt, sync::Arc};

/// The keyword arguments of [`Module::load_state_dict_with`](crate::Module::load_state_dict_with) and
/// [`load_with`](crate::load_with).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct LoadOptions {
    lenient: bool,
    renames: Vec<(String, String)>,
    rename_with: Option<Rename>,
    ignored: Vec<String>,
}

#[derive(Clone)]
struct Rename(Arc<dyn Fn(&str) -> String + Send + Sync>);

impl fmt::Debug for Rename {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a closure")
    }
}

impl LoadOptions {
    /// Strict, with the names as they are.
    pub fn new() -> LoadOptions {
        LoadOptions::default()
    }

    /// With `false`, whatever fits is loaded, and the missing, unexpected and misshapen keys are only reported.
    pub fn strict(self, strict: bool) -> LoadOptions {
        LoadOptions { lenient: !strict, ..self }
    }

    /// Replaces the start of each key that begins with `from`. Either may be empty. A key takes the first rename that
    /// applies to it.
    pub fn rename(mut self, from: &str, to: &str) -> LoadOptions {
        self.renames.push((from.to_owned(), to.to_owned()));
        self
    }

    /// Gives each key the name that the closure makes of it, after any [`rename`](LoadOptions::rename).
    pub fn rename_with(self, rename: impl Fn(&str) -> String + Send + Sync + 'static) -> LoadOptions {
        LoadOptions { rename_with: Some(Rename(Arc::new(rename))), ..self }
    }

    /// Passes over a key, after renaming, or all the keys of a module. It may be missing, unexpected or misshapen, and the model
    /// keeps its own value. The rest are as strict as ever.
    pub fn ignore(mut self, key: &str) -> LoadOptions {
        self.ignored.push(key.to_owned());
        self
    }

    fn ignores(&self, key: &str) -> bool {
        self.ignored
            .iter()
            .filter_map(|ignored| key.strip_prefix(ignored))
            .any(|rest| rest.is_empty() || rest.starts_with('.'))
    }

    pub(super) fn renamed(&self, state: &StateDict) -> Result<StateDict> {
        let (mut renamed, mut unexpected) = (StateDict::new(), Vec::new());
        for (key, value) in state {
            let new = self.renames.iter().find_map(|(from, to)| Some(format!("{to}{}", key.strip_prefix(from)?)));
            let new = new.unwrap_or_else(|| key.clone());
            let new = self.rename_with.iter().fold(new, |key, Rename(rename)| rename(&key));
            if !self.ignores(&new) && renamed.insert(new.clone(), value.clone()).is_some() {
                unexpected.push(format!("a second key that is renamed to {new}"));
            }
        }
        match unexpected.len() {
            0 => Ok(renamed),
            _ => Err(Error::StateMismatch { missing: Vec::new(), unexpected, misshapen: Vec::new() }),
        }
    }

    /// Unless it is strict, drops from `state` what does not fit, and fills in what it lacks.
    pub(super) fn fit(
        &self,
        variables: &Variables,
        own: impl FnOnce() -> StateDict,
        state: &mut StateDict,
    ) -> LoadReport {
        let mut report = LoadReport::default();
        if self.lenient {
            let own = own();
            state.retain(|key, value| {
                match own.get(key) {
                    Some(own) if own.shape() == value.shape() => return true,
                    Some(_) => report.misshapen.push(key.clone()),
                    None => report.unexpected.push(key.clone()),
                }
                false
            });
        }
        report.loaded = state.keys().cloned().collect();
        // A tied parameter is loaded if any of its names is.
        let given = variables.iter().filter(|(name, _)| state.contains_key(name));
        let given: Vec<_> = given.map(|(_, variable)| Arc::as_ptr(variable)).collect();
        let kept = variables.iter().filter(|(name, _)| self.lenient || self.ignores(name));
        for (name, variable) in kept.filter(|(_, variable)| !given.contains(&Arc::as_ptr(variable))) {
            if !report.misshapen.contains(name) && !self.ignores(name) {
                report.missing.push(name.clone());
            }
            state.insert(name.clone(), variable.tensor());
        }
        report
    }
}

/// What a load did with each key, after renaming. `Display` sums it up.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LoadReport {
    /// The keys that were loaded.
    pub loaded: Vec<String>,
    /// The model's keys that were not given, and keep their values.
    pub missing: Vec<String>,
    /// The given keys that the model has no place for.
    pub unexpected: Vec<String>,
    /// The keys that were given in another shape, and keep their values.
    pub misshapen: Vec<String>,
}

impl fmt::Display for LoadReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "loaded {} tensors", self.loaded.len())?;
        let others = [("missing", &self.missing), ("unexpected", &self.unexpected), ("misshapen", &self.misshapen)];
        let mut others = others.into_iter().filter(|(_, keys)| !keys.is_empty());
        others.try_for_each(|(kind, keys)| write!(f, "; {kind}: {}", keys.join(", ")))
    }
}

/// Each key under `prefix` and a dot.
pub(crate) fn nested(prefix: &str, state: StateDict) -> impl Iterator<Item = (String, Tensor)> {
    state.into_iter().map(move |(key, value)| (format!("{prefix}.{key}"), value))
}

/// What is [`nested`] under `prefix`.
pub(crate) fn section(state: &StateDict, prefix: &str) -> StateDict {
    let inner = |key: &str| Some(key.strip_prefix(prefix)?.strip_prefix('.')?.to_owned());
    state.iter().filter_map(|(key, value)| Some((inner(key)?, value.clone()))).collect()
}
