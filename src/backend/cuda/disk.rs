//! The folder that keeps cubins, and the results of timing, from one process to the next.

use std::{
    env, fs,
    io::{self, Write},
    path::{Path, PathBuf},
    sync::Once,
};
use xxhash_rust::xxh3::xxh3_64;

const CACHED_FILES: usize = 16384;
const EXTENSIONS: [&str; 2] = ["cubin", "winner"];

/// A file is its bytes and their checksum. One that is damaged, or cannot be written, only costs the work that it saves.
pub(super) struct DiskCache {
    folder: Option<PathBuf>,
    extension: &'static str,
}

impl DiskCache {
    pub fn of_cubins() -> DiskCache {
        DiskCache { folder: folder(), extension: EXTENSIONS[0] }
    }

    pub fn of_winners() -> DiskCache {
        DiskCache { folder: folder(), extension: EXTENSIONS[1] }
    }

    pub fn read(&self, key: u128) -> Option<Vec<u8>> {
        let file = fs::read(self.path(self.folder.as_ref()?, key)).ok()?;
        let (bytes, checksum) = file.split_last_chunk()?;
        (xxh3_64(bytes) == u64::from_le_bytes(*checksum)).then(|| bytes.to_vec())
    }

    /// The keys' files are links to one.
    pub fn write(&self, keys: &[u128], bytes: &[u8]) {
        if let Some(folder) = &self.folder {
            let paths: Vec<PathBuf> = keys.iter().map(|&key| self.path(folder, key)).collect();
            let _ = write(folder, &paths, &[bytes, &xxh3_64(bytes).to_le_bytes()].concat());
        }
    }

    fn path(&self, folder: &Path, key: u128) -> PathBuf {
        folder.join(format!("{key:032x}.{}", self.extension))
    }
}

fn folder() -> Option<PathBuf> {
    let chosen = env::var_os("OXYFUSE_CACHE").filter(|folder| !folder.is_empty()).map(PathBuf::from);
    chosen.or_else(|| Some(dirs::cache_dir()?.join("oxyfuse"))).map(|folder| folder.join("cubins"))
}

fn write(folder: &Path, paths: &[PathBuf], bytes: &[u8]) -> io::Result<()> {
    static PRUNED: Once = Once::new();
    fs::create_dir_all(folder)?;
    PRUNED.call_once(|| prune(folder));
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(bytes)?;
    file.persist(&paths[0])?;
    paths[1..].iter().try_for_each(|path| {
        let _ = fs::remove_file(path);
        fs::hard_link(&paths[0], path).or_else(|_| fs::copy(&paths[0], path).map(drop))
    })
}

/// Removes the older half of a cache that is past its limit.
fn prune(folder: &Path) {
    let files = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let is_own = |path: &PathBuf| EXTENSIONS.iter().any(|own| path.extension() == Some(own.as_ref()));
    let mut files: Vec<PathBuf> = files.filter(is_own).collect();
    if files.len() > CACHED_FILES {
        files.sort_by_cached_key(|path| fs::metadata(path).and_then(|metadata| metadata.modified()).ok());
        files[..files.len() - CACHED_FILES / 2].iter().for_each(|path| drop(fs::remove_file(path)));
    }
}

#[test]
fn linked_files_read_back_and_a_damaged_one_is_a_miss() {
    let folder = tempfile::tempdir().unwrap();
    let cache = DiskCache { folder: Some(folder.path().join("new")), extension: "cubin" };
    cache.write(&[1, 2], b"code");
    cache.write(&[3], b"other");
    fs::write(folder.path().join(format!("new/{:032x}.cubin", 3)), b"other, cut short").unwrap();
    let code = Some(b"code".to_vec());
    assert_eq!([1, 2, 3, 4].map(|key| cache.read(key)), [code.clone(), code, None, None]);
}
