//! Tells PyTorch's and NumPy's files from safetensors and GGUF, by their first bytes.

use super::{
    found::Found,
    gguf, numpy,
    stream::{Archive, Parsed, Stream, refuse},
    torch,
};
use std::{
    fs::File,
    io::{BufRead, BufReader},
    path::Path,
};

/// Files that are often given in place of one that can be read: where their mark is, the mark, and what they are.
const OTHERS: [(usize, &[u8], &str); 6] = [
    (0, b"version https://git-lfs", "a Git LFS pointer, and not the file itself. Run `git lfs pull`"),
    (0, b"\x89HDF", "an HDF5 file, which oxyfuse does not read. Get the model as safetensors"),
    (0, b"\x1f\x8b\x08", "compressed with gzip. Unpack it"),
    (0, b"<!DOCTYPE html", "a web page, and not the file itself"),
    (0, b"<!doctype html", "a web page, and not the file itself"),
    (257, b"ustar", "a tar archive. Unpack it or, if it is in PyTorch's first format, load it there and save it again"),
];

pub(super) enum Contents {
    Read(Found),
    /// This and the next are mapped, a tensor at a time.
    Safetensors,
    Gguf,
}

pub(super) fn read(path: &Path) -> Parsed<Contents> {
    let mut file = BufReader::new(File::open(path)?);
    let (size, stem) = (file.get_ref().metadata()?.len(), path.file_stem().unwrap_or_default().to_string_lossy());
    let head = file.fill_buf()?;
    let other = OTHERS.iter().find(|(at, mark, _)| head.get(*at..).is_some_and(|rest| rest.starts_with(mark)));
    let found = if head.starts_with(numpy::MAGIC) {
        numpy::lone(Stream::new(file, size), &stem)?
    } else if head.starts_with(b"PK\x03\x04") || head.starts_with(b"PK\x05\x06") {
        let mut archive = Archive::open(file, size)?;
        let names = archive.names()?;
        let folders = names.iter().filter_map(|name| name.strip_suffix("data.pkl"));
        match folders.filter(|folder| folder.ends_with('/')).min_by_key(|folder| folder.len()) {
            Some(folder) => torch::zipped(&mut archive, folder, &names, &stem)?,
            None => numpy::zipped(&mut archive, &names)?,
        }
    } else if head.get(4..9) == Some(b"\0\0\0\0{") {
        // The length of a safetensors header, and its start.
        return Ok(Contents::Safetensors);
    } else if head.starts_with(gguf::MAGIC) {
        return Ok(Contents::Gguf);
    } else if let Some((.., what)) = other {
        refuse!("it is {what}");
    } else if matches!(head, [0x80, 2..=5, ..]) || head.starts_with(torch::TEXT_MAGIC) {
        torch::legacy(&mut Stream::new(file, size), size, &stem)?
    } else {
        let kind = match path.extension().unwrap_or_default().to_str() {
            Some("pt" | "pth" | "bin" | "ckpt") => "PyTorch",
            Some("npy" | "npz") => "NumPy",
            Some("onnx") => refuse!("it is named as an ONNX model. Use `onnx::Model::load`, of the feature `onnx`"),
            _ => return Ok(Contents::Safetensors),
        };
        refuse!("not a {kind} file: its {size} bytes do not start as one");
    };
    Ok(Contents::Read(found))
}
