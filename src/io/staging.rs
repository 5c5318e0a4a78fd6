//! Replacing several files of a folder, none before all are whole.

use super::{
    atomic::{draft, folder_beside, prepare_folder, write_atomically},
    safetensors,
};
use crate::{Error, Result, StateDict};
use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};
use tempfile::NamedTempFile;

/// New files, in a hidden folder that goes when this is dropped.
pub(crate) struct Staging {
    folder: PathBuf,
    /// Its lock keeps the hidden folder from being swept.
    anchor: NamedTempFile,
    names: Vec<String>,
}

impl Staging {
    pub fn new(folder: &Path) -> Result<Staging> {
        let anchor = fs::create_dir_all(folder).and_then(|()| draft(&folder.join("anchor")));
        let anchor = anchor.and_then(|anchor| fs::create_dir(folder_beside(anchor.path())).map(|()| anchor));
        let anchor = anchor.map_err(|error| Error::file(folder, error))?;
        Ok(Staging { folder: folder.to_owned(), anchor, names: Vec::new() })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn tensors(&mut self, name: &str, state: &StateDict) -> Result<()> {
        safetensors::write(state, &BTreeSet::new(), &self.draft(name)?)
    }

    pub fn json(&mut self, name: &str, json: &serde_json::Value) -> Result<()> {
        write_atomically(&self.draft(name)?, format!("{json:#}\n").as_bytes())
    }

    pub fn copy(&mut self, name: &str, source: &Path) -> Result<()> {
        write_atomically(&self.draft(name)?, &fs::read(source).map_err(|error| Error::file(source, error))?)
    }

    fn draft(&mut self, name: &str) -> Result<PathBuf> {
        prepare_folder(&self.folder.join(name))?;
        self.names.push(name.to_owned());
        Ok(self.numbered(self.names.len()))
    }

    fn numbered(&self, number: usize) -> PathBuf {
        folder_beside(self.anchor.path()).join(number.to_string())
    }

    /// Puts the files in their places, with the permissions of any that they replace. Then deletes the other `outdated` ones.
    pub fn commit(self, outdated: &[String]) -> Result<()> {
        for (number, name) in (1..).zip(&self.names) {
            let (draft, path) = (self.numbered(number), self.folder.join(name));
            let kept = fs::metadata(&path).map_or(Ok(()), |old| fs::set_permissions(&draft, old.permissions()));
            kept.and_then(|()| fs::rename(&draft, &path)).map_err(|error| Error::file(&path, error))?;
        }
        for path in outdated.iter().filter(|name| !self.names.contains(name)).map(|name| self.folder.join(name)) {
            fs::remove_file(&path).map_err(|error| Error::file(&path, error))?;
        }
        Ok(())
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(folder_beside(self.anchor.path()));
    }
}
