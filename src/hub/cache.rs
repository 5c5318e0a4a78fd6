//! A repository's part of the cache, in the layout of Hugging Face's Python clients.

use super::version::{Version, is_hash};
use crate::io::{draft, write_atomically};
use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};
use tempfile::{NamedTempFile, TempPath};

pub(super) struct Cache {
    folder: PathBuf,
}

impl Cache {
    pub fn new(root: &Path, name: &str) -> Cache {
        Cache { folder: root.join(format!("models--{}", name.replace('/', "--"))) }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub fn blob(&self, version: &Version) -> PathBuf {
        self.folder.join("blobs").join(&version.hash)
    }

    pub fn has(&self, commit: &str, file: &str) -> bool {
        is_hash(commit) && self.snapshot(commit).join(file).exists()
    }

    /// The commit that a branch or tag last had.
    pub fn commit(&self, revision: &str) -> Option<String> {
        fs::read_to_string(self.folder.join("refs").join(revision)).ok()
    }

    /// A cache that is read-only still serves, so this may fail.
    pub fn set_commit(&self, revision: &str, commit: &str) {
        if revision != commit && self.commit(revision).as_deref() != Some(commit) {
            let path = self.folder.join("refs").join(revision);
            let _ = create_parent(&path).map(|()| write_atomically(&path, commit.as_bytes()));
        }
    }

    fn absence(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(file)
    }

    /// Whether the commit is known to have no such file.
    pub fn is_absent(&self, commit: &str, file: &str) -> bool {
        self.absence(commit, file).exists()
    }

    /// This only saves a request, so it may fail.
    pub fn set_absent(&self, commit: &str, file: &str) {
        let path = self.absence(commit, file);
        let _ = create_parent(&path).and_then(|()| File::create(&path));
    }

    /// What has been downloaded of a blob so far. It waits while another process has it, and so may find the blob done.
    pub fn incomplete(&self, version: &Version) -> io::Result<NamedTempFile> {
        let path = self.folder.join("incomplete").join(&version.hash);
        create_parent(&path).and_then(|()| create_parent(&self.blob(version)))?;
        let file = File::options().read(true).write(true).create(true).truncate(false).open(&path)?;
        // On a file system without locks, each process needs a file of its own.
        if file.lock().is_err() {
            return draft(&self.blob(version));
        }
        let mut incomplete = NamedTempFile::from_parts(file, TempPath::try_from_path(path)?);
        incomplete.disable_cleanup(true);
        Ok(incomplete)
    }

    /// Shows the blob as a file of its commit.
    pub fn link(&self, version: &Version, file: &str) -> io::Result<()> {
        let place = self.snapshot(&version.commit).join(file);
        create_parent(&place)?;
        #[cfg(unix)]
        let linked = {
            let up = "../".repeat(2 + file.matches('/').count());
            std::os::unix::fs::symlink(format!("{up}blobs/{}", version.hash), &place)
        };
        // Windows keeps symbolic links for administrators.
        #[cfg(not(unix))]
        let linked = fs::hard_link(self.blob(version), &place);
        linked.or_else(|error| if place.exists() { Ok(()) } else { Err(error) })
    }
}

fn create_parent(path: &Path) -> io::Result<()> {
    fs::create_dir_all(path.parent().expect("the path is in the cache"))
}
