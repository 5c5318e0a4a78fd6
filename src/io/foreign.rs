//! Tells PyTorch's and NumPy's files from safetensors, by their first bytes.

use super::{
    numpy,
    stream::{Archive, Parsed, Stream, refuse},
    torch,
};
use crate::StateDict;
use std::{
    fs::File,
    io::{BufRead, BufReader},
    path::Path,
};

/// The file's tensors, or `None` if it should be read as safetensors.
pub(super) fn read(path: &Path) -> Parsed<Option<StateDict>> {
    let mut file = BufReader::new(File::open(path)?);
    let (size, stem) = (file.get_ref().metadata()?.len(), path.file_stem().unwrap_or_default().to_string_lossy());
    let head = file.fill_buf()?;
    let state = if head.starts_with(numpy::MAGIC) {
        let mut stream = Stream::new(file, size);
        let array = numpy::array(&mut stream)?;
        stream.finish().map(|()| StateDict::from([(stem.into_owned(), array)]))?
    } else if head.starts_with(b"PK\x03\x04") || head.starts_with(b"PK\x05\x06") {
        let mut archive = Archive::open(file, size)?;
        let names = archive.names()?;
        let folders = names.iter().filter_map(|name| name.strip_suffix("data.pkl"));
        match folders.filter(|folder| folder.ends_with('/')).min_by_key(|folder| folder.len()) {
            Some(folder) => torch::zipped(&mut archive, folder, &names, &stem)?,
            None => numpy::arrays(&mut archive, &names)?,
        }
    } else if head.get(4..9) == Some(b"\0\0\0\0{") {
        // The length of a safetensors header, and its start.
        return Ok(None);
    } else if head.starts_with(b"version https://git-lfs") {
        refuse!("it is a Git LFS pointer, and not the file itself. Run `git lfs pull`");
    } else if matches!(head, [0x80, 2..=5, ..]) {
        torch::legacy(&mut Stream::new(file, size), size, &stem)?
    } else {
        let kind = match path.extension().unwrap_or_default().to_str() {
            Some("pt" | "pth" | "bin" | "ckpt") => "PyTorch",
            Some("npy" | "npz") => "NumPy",
            _ => return Ok(None),
        };
        refuse!("not a {kind} file: its {size} bytes do not start as one");
    };
    Ok(Some(state))
}
