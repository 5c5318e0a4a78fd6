//! Replacing a file whole or not at all.

use crate::{Error, Result};
use parking_lot::Mutex;
#[cfg(unix)]
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::{
    collections::BTreeSet,
    fs::{self, File, Metadata},
    io::{self, BufWriter, Write},
    path::{Path, PathBuf},
};
use tempfile::NamedTempFile;

const PREFIX: &str = ".oxyfuse-";
const SUFFIX: &str = ".draft";

/// A folder of new files, which is swept with the draft that it is named after.
pub(super) fn folder_beside(draft: &Path) -> PathBuf {
    draft.with_extension("drafts")
}

pub(crate) fn folder_of(path: &Path) -> &Path {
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
            let _ = fs::remove_dir_all(folder_beside(&entry.path()));
            let _ = fs::remove_file(entry.path());
        }
    }
}

/// A new file beside `path`, which is deleted unless it is persisted.
pub(crate) fn draft(path: &Path) -> io::Result<NamedTempFile> {
    sweep(folder_of(path));
    let mut options = File::options();
    options.read(true).write(true).create_new(true);
    // A new file gets the usual permissions. One that replaces another is private until it is given the other's.
    #[cfg(unix)]
    options.mode(if path.exists() { 0o600 } else { 0o666 });
    let create = |draft: &Path| options.open(draft);
    let draft = tempfile::Builder::new().prefix(PREFIX).suffix(SUFFIX).make_in(folder_of(path), create)?;
    // On a file system without locks no sweep gets one either.
    let _ = draft.as_file().try_lock();
    Ok(draft)
}

/// Gives `new` the owner, group and mode of the file that it replaces, as far as this user may.
#[cfg(unix)]
fn inherit(new: &File, old: &Metadata) {
    let has_group =
        fchown(new, Some(old.uid()), Some(old.gid())).or_else(|_| fchown(new, None, Some(old.gid()))).is_ok();
    // Another group gets no more than everyone had.
    let allowed = if has_group { 0o777 } else { 0o707 | (old.mode() & 0o7) << 3 };
    // Some file systems have no modes.
    let _ = new.set_permissions(fs::Permissions::from_mode(old.mode() & allowed));
}

#[cfg(not(unix))]
fn inherit(_new: &File, _old: &Metadata) {}

/// A rename asks only for the folder's permission, so it would replace a file that its owner has protected.
fn check_writable(path: &Path) -> io::Result<()> {
    match fs::symlink_metadata(path) {
        Ok(old) if old.is_dir() || (old.is_file() && old.permissions().readonly()) => {
            File::options().write(true).open(path).map(drop)
        }
        _ => Ok(()),
    }
}

/// Such as a pipe or `/dev/null`, which must be written to and never replaced.
fn is_special(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|old| !old.is_file() && !old.is_dir())
}

/// Makes the folder that a file will be written in, and fails now if the file cannot be written there.
pub(crate) fn prepare_folder(path: &Path) -> Result<()> {
    if is_special(path) {
        return Ok(());
    }
    let prepared = fs::create_dir_all(folder_of(path)).and_then(|()| check_writable(path));
    prepared.and_then(|()| draft(path).map(drop)).map_err(|error| Error::file(path, error))
}

pub(crate) fn write_atomically(path: &Path, bytes: &[u8]) -> Result<()> {
    stream_atomically(path, |file| file.write_all(bytes))
}

/// `fill` may be called twice. One of this crate's errors in its own is given as it is.
pub(crate) fn stream_atomically(path: &Path, fill: impl Fn(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let buffered = |file: &File| {
        let mut writer = BufWriter::new(file);
        fill(&mut writer).and_then(|()| writer.flush())
    };
    let blame = |error: io::Error, prefix: &str| {
        error.downcast().unwrap_or_else(|error| Error::file(path, format_args!("{prefix}{error}")))
    };
    if is_special(path) {
        return File::create(path).and_then(|file| buffered(&file)).map_err(|error| blame(error, ""));
    }
    let write = || {
        check_writable(path)?;
        let draft = draft(path)?;
        buffered(draft.as_file())?;
        if let Ok(old) = fs::metadata(path) {
            inherit(draft.as_file(), &old);
        }
        draft.as_file().sync_all()?;
        draft.persist(path).map(drop).map_err(|failure| failure.error)
    };
    // A sweep takes a live draft if it comes just before the lock, or from a machine that does not see the lock.
    let written = write().or_else(|error| if error.kind() == io::ErrorKind::NotFound { write() } else { Err(error) });
    written.map_err(|error| blame(error, "cannot be written, and is left as it was: "))?;
    // This has the new name outlast a power cut. Not every system can do it.
    let _ = File::open(folder_of(path)).and_then(|folder| folder.sync_all());
    Ok(())
}
