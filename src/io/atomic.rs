//! Replacing a file whole or not at all.

use crate::{Error, Result};
use parking_lot::Mutex;
use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};
use tempfile::NamedTempFile;

const PREFIX: &str = ".oxyfuse-";
const SUFFIX: &str = ".draft";

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Deletes the drafts of processes that were killed, which are those that nobody has locked.
///
/// Once in a process is enough to keep them from piling up, and a folder may be too large to list at every save.
fn sweep(folder: &Path) {
    static SWEPT: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
    if !SWEPT.lock().insert(folder.to_owned()) {
        return;
    }
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let is_draft =
            entry.file_name().to_str().is_some_and(|name| name.starts_with(PREFIX) && name.ends_with(SUFFIX));
        // NFS locks only a file that is open for writing.
        if is_draft && File::options().write(true).open(entry.path()).is_ok_and(|draft| draft.try_lock().is_ok()) {
            let _ = fs::remove_file(entry.path());
        }
    }
}

/// A new file beside `path`, which is deleted unless it is persisted.
pub(crate) fn draft(path: &Path) -> io::Result<NamedTempFile> {
    sweep(folder_of(path));
    // `File::create_new` gives the usual permissions, where a temporary file's are private.
    let create = |draft: &Path| File::create_new(draft);
    let draft = tempfile::Builder::new().prefix(PREFIX).suffix(SUFFIX).make_in(folder_of(path), create)?;
    // On a file system without locks no sweep gets one either.
    let _ = draft.as_file().try_lock();
    Ok(draft)
}

/// Makes the folder that a file will be written in, and fails now if nothing can be written there.
pub(crate) fn prepare_folder(path: &Path) -> Result<()> {
    fs::create_dir_all(folder_of(path)).and_then(|()| draft(path).map(drop)).map_err(|error| Error::file(path, error))
}

pub(crate) fn write_atomically(path: &Path, bytes: &[u8]) -> Result<()> {
    let write = || {
        let draft = draft(path)?;
        draft.as_file().write_all(bytes)?;
        draft.as_file().sync_all()?;
        draft.persist(path).map(drop).map_err(|failure| failure.error)
    };
    // A sweep takes a live draft if it comes just before the lock, or from a machine that does not see the lock.
    let written = write().or_else(|error| if error.kind() == io::ErrorKind::NotFound { write() } else { Err(error) });
    written.map_err(|error| Error::file(path, format_args!("cannot be written, and is left as it was: {error}")))?;
    // This has the new name outlast a power cut. Not every system can do it.
    let _ = File::open(folder_of(path)).and_then(|folder| folder.sync_all());
    Ok(())
}
