//! llama.cpp's files. A quantised tensor stays so, with the values that it has there.

mod blocks;
mod header;

pub(super) use header::MAGIC;

use super::{
    fallible::{self, blame},
    found::{Found, Unreadable},
    safetensors::map_range,
};
use crate::{
    Device, Error, Result, Tensor, layout,
    tensor::{Block, Packed},
};
use blocks::Kind;
use header::{Entry, Header};
use serde_json::{Map, Value};
use std::{
    collections::BTreeSet,
    fs::File,
    io::BufReader,
    path::{Path, PathBuf},
};

/// A file names at most three tokens that end a turn, and often not the one that its template writes.
const ENDS: [&str; 7] =
    ["<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<end_of_turn>"];

/// An open file whose header has been checked.
pub(crate) struct Gguf {
    path: PathBuf,
    file: File,
    header: Header,
}

/// The bytes of a tensor's row.
fn row_bytes(entry: &Entry, kind: Kind) -> Option<usize> {
    let columns = entry.shape.last().copied().unwrap_or(1);
    match kind {
        Kind::Plain(dtype) => columns.checked_mul(dtype.size()),
        Kind::Blocks { packing, bytes, .. } => {
            (columns / packing.block()).checked_mul(bytes).filter(|_| columns.is_multiple_of(packing.block()))
        }
    }
}

fn rows(entry: &Entry) -> usize {
    layout::numel(&entry.shape[..entry.shape.len().saturating_sub(1)])
}

impl Gguf {
    pub fn open(path: &Path) -> Result<Gguf> {
        let file = File::open(path).map_err(|error| Error::file(path, error))?;
        let size = file.metadata().map_err(|error| Error::file(path, error))?.len();
        let header = header::read(BufReader::new(&file), size).map_err(|cause| blame(path, cause))?;
        // Tensors that overlapped would let a small file fill the memory.
        let mut entries = Vec::from_iter(&header.entries);
        entries.sort_by_key(|(_, entry)| (entry.offset, layout::numel(&entry.shape)));
        let mut free = 0;
        for (name, entry) in entries {
            let Ok(kind) = Kind::of(entry.kind) else { continue };
            let bytes = row_bytes(entry, kind).and_then(|bytes| bytes.checked_mul(rows(entry)));
            let bytes =
                bytes.ok_or_else(|| blame(path, format_args!("it is corrupt: {name} fills no whole blocks")))?;
            if entry.offset < free {
                return Err(blame(path, format_args!("it is corrupt: {name} overlaps another tensor")));
            }
            free = entry.offset.saturating_add(bytes as u64);
            if free.saturating_add(header.data_start) > size {
                return Err(blame(path, format_args!("it is cut short or corrupt: {name} ends past its {size} bytes")));
            }
        }
        Ok(Gguf { path: path.to_owned(), file, header })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// In order. As in llama.cpp, the usual ones count whatever type the file gives them.
    pub fn stop_tokens(&self) -> Vec<u32> {
        let get = |key: &str| self.metadata().get(&format!("tokenizer.ggml.{key}")).unwrap_or(&Value::Null);
        let named = ["eos", "eot", "eom"].map(|end| get(&format!("{end}_token_id")).as_u64()?.try_into().ok());
        let tokens = get("tokens").as_array().into_iter().flatten().zip(0..);
        let usual = tokens.filter(|(token, _)| ENDS.iter().any(|end| *token == end)).map(|(_, id)| id);
        BTreeSet::from_iter(named.into_iter().flatten().chain(usual)).into_iter().collect()
    }

    /// By keys such as `general.architecture`.
    pub fn metadata(&self) -> &Map<String, Value> {
        &self.header.metadata
    }

    pub fn shapes(&self) -> impl Iterator<Item = (&str, &[usize])> {
        self.header.entries.iter().map(|(name, entry)| (name.as_str(), entry.shape.as_slice()))
    }

    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        Some(&self.header.entries.get(name)?.shape)
    }

    /// Fails unless every tensor is of a type that is read.
    pub fn check_types(&self) -> Result<()> {
        self.header.entries.keys().try_for_each(|name| self.kind(name).map(drop))
    }

    fn kind(&self, name: &str) -> Result<Kind> {
        Kind::of(self.header.entries[name].kind).map_err(|what| blame(&self.path, format_args!("{name} {what}")))
    }

    /// One of the tensors in `shapes`. `source` gives the file's row for each of the result's, or the element for a vector.
    pub fn read(&self, name: &str, device: Device, source: Option<&(dyn Fn(usize) -> usize + Sync)>) -> Result<Tensor> {
        let (entry, kind) = (&self.header.entries[name], self.kind(name)?);
        let (shape, length) = (&entry.shape[..], row_bytes(entry, kind).expect("it was checked"));
        if shape.contains(&0) {
            return Ok(Tensor::zeros(shape).to(device));
        }
        let bytes = map_range(&self.file, self.header.data_start + entry.offset, length * rows(entry), &self.path)?;
        match (kind, source) {
            (Kind::Plain(dtype), None) => fallible::tensor(&bytes, shape, dtype, device),
            (Kind::Plain(dtype), Some(source)) => {
                let (mut ordered, length) = (fallible::reserve(bytes.len())?, bytes.len() / shape[0]);
                (0..shape[0]).for_each(|row| ordered.extend_from_slice(&bytes[source(row) * length..][..length]));
                fallible::tensor(&ordered, shape, dtype, device)
            }
            (Kind::Blocks { .. }, Some(_)) if shape.len() != 2 => {
                Err(blame(&self.path, format_args!("{name} is quantised, which only a matrix may be")))
            }
            (Kind::Blocks { packing, bytes: size, read }, _) => {
                let fill = |row: usize, at: usize, block: &mut Block| {
                    read(&bytes[source.map_or(row, |source| source(row)) * length + at * size..][..size], block);
                };
                let refuse = || blame(&self.path, format_args!("it is corrupt: {name} has a scale that is not finite"));
                let packed = Packed::new(packing, [rows(entry), shape[shape.len() - 1]], device, fill, refuse)?;
                Ok(Tensor::untracked(packed.tensor().value.reshape(shape)))
            }
        }
    }

    /// Onto the CPU, with those of other types noted.
    pub(super) fn found(&self) -> Result<Found> {
        let mut found = Found::default();
        for (name, entry) in &self.header.entries {
            let tensor = match Kind::of(entry.kind) {
                Ok(_) => Ok(self.read(name, Device::Cpu, None)?),
                Err(what) => Err(Unreadable { shape: entry.shape.clone(), what }),
            };
            found.add(name, tensor).map_err(|cause| blame(&self.path, cause))?;
        }
        Ok(found)
    }
}
