//! State dicts as safetensors.

use super::{
    atomic::stream_atomically,
    blame, fallible,
    found::{Found, Unreadable},
    stream::{Parsed, Stream, check_shape, refuse},
};
use crate::{DType, Device, Error, Result, StateDict, Tensor, runtime};
use memmap2::{Mmap, MmapOptions};
use safetensors::{
    Dtype,
    tensor::{Metadata, TensorInfo},
};
use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap},
    fs::File,
    hint::black_box,
    io, iter,
    path::{Path, PathBuf},
};

/// The metadata key of the format's version. A file without it is someone else's, and is read as it stands.
const VERSION_KEY: &str = "oxyfuse_format";
const VERSION: u32 = 2;
/// Since version 2: the matrices that are stored transposed, as a JSON list of names.
const TRANSPOSED_KEY: &str = "oxyfuse_transposed";
/// The format's own limit.
const LONGEST_HEADER: u64 = 100_000_000;

const DTYPES: [(DType, Dtype); 15] = [
    (DType::Bool, Dtype::BOOL),
    (DType::U8, Dtype::U8),
    (DType::U16, Dtype::U16),
    (DType::U32, Dtype::U32),
    (DType::U64, Dtype::U64),
    (DType::I8, Dtype::I8),
    (DType::I16, Dtype::I16),
    (DType::I32, Dtype::I32),
    (DType::I64, Dtype::I64),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
    (DType::F8E4M3, Dtype::F8_E4M3),
    (DType::F8E5M2, Dtype::F8_E5M2),
];

/// Its error follows the tensor's name.
fn dtype_of(stored: Dtype) -> Result<DType, String> {
    let known = DTYPES.iter().find(|pair| pair.1 == stored);
    known.map(|pair| pair.0).ok_or_else(|| format!("is {stored}, which oxyfuse has no dtype for"))
}

/// Only one tensor at a time is copied to the host. The library's own writer could not report a read that fails.
pub(super) fn write(state: &StateDict, transposed: &BTreeSet<String>, path: &Path) -> Result<()> {
    if state.contains_key("__metadata__") {
        return Err(Error::file(path, "no tensor can be named __metadata__, which safetensors keeps for itself"));
    }
    let stored = |name: &String| if transposed.contains(name) { state[name].t() } else { state[name].clone() };
    let dtype = |x: &Tensor| DTYPES.iter().find(|pair| pair.0 == x.dtype()).expect("the table has every dtype").1;
    // The widest come first, so that all are aligned.
    let mut names = Vec::from_iter(state.keys());
    names.sort_by_key(|&name| (Reverse(dtype(&state[name])), name));
    let entries = names.iter().scan(0, |end: &mut usize, &name| {
        let (x, start) = (stored(name), *end);
        *end = start.saturating_add(x.value.bytes());
        Some((name.clone(), TensorInfo { dtype: dtype(&x), shape: x.shape().to_vec(), data_offsets: (start, *end) }))
    });
    let header = Metadata::new(metadata(transposed), entries.collect()).map_err(|error| Error::file(path, error))?;
    let mut header = serde_json::to_vec(&header).map_err(|error| Error::file(path, error))?;
    header.resize(header.len().next_multiple_of(8), b' ');
    if header.len() as u64 > LONGEST_HEADER {
        return Err(Error::file(path, "its names and shapes would take more than safetensors' 100 MB"));
    }
    stream_atomically(path, |file| {
        file.write_all(&(header.len() as u64).to_le_bytes())?;
        file.write_all(&header)?;
        names.iter().try_for_each(|name| file.write_all(&stored(name).try_to_bytes().map_err(io::Error::other)?))
    })
}

fn metadata(transposed: &BTreeSet<String>) -> Option<HashMap<String, String>> {
    // transformers 4 refuses a file that does not say whose layouts it has.
    let mut entries = vec![("format", "pt".to_owned())];
    if transposed.is_empty() {
        // Every release can read it.
        entries.push((VERSION_KEY, "1".to_owned()));
    } else {
        entries
            .extend([(VERSION_KEY, VERSION.to_string()), (TRANSPOSED_KEY, serde_json::json!(transposed).to_string())]);
    }
    // The keys are written in the map's order, which is random. The same tensors must give the same bytes.
    let map = || entries.iter().map(|(key, value)| (key.to_string(), value.clone())).collect::<HashMap<_, _>>();
    iter::repeat_with(map).find(|map| map.keys().is_sorted())
}

/// An open file whose header has been checked.
pub(crate) struct Safetensors {
    path: PathBuf,
    file: File,
    entries: BTreeMap<String, TensorInfo>,
    transposed: BTreeSet<String>,
    /// Where the entries' offsets count from.
    data_start: u64,
}

impl Safetensors {
    pub fn open(path: &Path) -> Result<Safetensors> {
        let file = File::open(path).map_err(|error| Error::file(path, error))?;
        if path.is_dir() {
            return Err(Error::file(path, "it is a folder, not a file"));
        }
        let (header, data_start) = header(&file).map_err(|cause| match cause.is::<Error>() {
            true => blame(path, format_args!("its header is too large: {cause}")),
            false => blame(path, format_args!("not a whole safetensors file: {cause}")),
        })?;
        if let Some(version) = header.metadata().as_ref().and_then(|metadata| metadata.get(VERSION_KEY))
            && !version.parse().is_ok_and(|version: u32| version <= VERSION)
        {
            return Err(blame(path, format_args!("its format is version {version}, which needs a newer oxyfuse")));
        }
        let entries = header.tensors().into_iter().map(|(name, info)| (name, info.clone())).collect();
        let transposed = header.metadata().as_ref().and_then(|metadata| metadata.get(TRANSPOSED_KEY));
        let transposed = serde_json::from_str(transposed.map_or("[]", String::as_str)).map_err(|error| {
            blame(path, format_args!("it is corrupt: {TRANSPOSED_KEY} is no list of names: {error}"))
        })?;
        Ok(Safetensors { path: path.to_owned(), file, entries, transposed, data_start })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn shapes(&self) -> impl Iterator<Item = (&str, &[usize])> {
        self.entries.iter().map(|(name, info)| (name.as_str(), info.shape.as_slice()))
    }

    /// One of the tensors in `shapes`, as it is stored. It is mapped alone, so its pages leave the process once it is copied.
    pub fn read(&self, name: &str, device: Device) -> Result<Tensor> {
        let TensorInfo { dtype: stored, shape, data_offsets: (start, end) } = &self.entries[name];
        let refuse = |reason: String| blame(&self.path, format_args!("{name} {reason}"));
        let dtype = dtype_of(*stored).map_err(refuse)?;
        check_shape(shape).map_err(|cause| refuse(format!("is corrupt: {cause}")))?;
        let bytes = map_range(&self.file, self.data_start + *start as u64, end - start, &self.path)?;
        fallible::tensor(&bytes, shape, dtype, device)
    }

    /// Onto the CPU. Every tensor must be readable.
    pub fn read_all(&self) -> Result<StateDict> {
        self.largest_first().map(|(name, _)| Ok((name.clone(), self.read_to_host(name)?))).collect()
    }

    /// Onto the CPU, with those of other dtypes noted.
    pub(super) fn found(&self) -> Result<Found> {
        let mut found = Found::default();
        for (name, info) in self.largest_first() {
            let tensor = match dtype_of(info.dtype) {
                Ok(_) => Ok(self.read_to_host(name)?),
                Err(what) => Err(Unreadable { shape: info.shape.clone(), what }),
            };
            found.add(name, tensor).map_err(|cause| blame(&self.path, cause))?;
        }
        Ok(found)
    }

    /// Each tensor is in memory twice while it is copied, which matters least while the others are still on disk.
    fn largest_first(&self) -> impl Iterator<Item = (&String, &TensorInfo)> {
        let mut entries: Vec<_> = self.entries.iter().collect();
        entries.sort_by_key(|(_, info)| Reverse(info.data_offsets.1 - info.data_offsets.0));
        entries.into_iter()
    }

    /// As it was in the state dict.
    fn read_to_host(&self, name: &str) -> Result<Tensor> {
        let restore = |stored: Tensor| match stored.ndim() == 2 && self.transposed.contains(name) {
            true => {
                let value = stored.value.t().contiguous();
                runtime::start(std::slice::from_ref(&value), 0).map(|()| Tensor::untracked(value))
            }
            false => Ok(stored),
        };
        self.read(name, Device::Cpu).and_then(restore).map_err(|error| match error {
            Error::File { .. } => error,
            _ => blame(&self.path, error),
        })
    }
}

/// The header, and where the data starts. `SafeTensors::read_metadata` overflows on offsets near 2⁶⁴.
fn header(file: &File) -> Parsed<(Metadata, u64)> {
    let size = file.metadata()?.len();
    let mut stream = Stream::new(file, size);
    let len = u64::from_le_bytes(stream.array("the header's length")?);
    if len > LONGEST_HEADER {
        refuse!("its header claims to be {len} bytes long");
    }
    let text = stream.bytes(len, "the header")?;
    // The parser holds every value at once and aborts if it cannot, so the most that it could need is asked for first.
    let cost = |byte: &u8| match byte {
        b'[' | b'{' => 300,
        b',' | b':' => 80,
        _ => 2,
    };
    drop(black_box(fallible::reserve::<u8>(text.iter().map(cost).fold(0, usize::saturating_add))?));
    let header: Metadata = serde_json::from_slice(&text)?;
    if header.data_len() as u64 != stream.most {
        refuse!("its header describes {} bytes of data, but {} follow", header.data_len(), stream.most);
    }
    Ok((header, size - stream.most))
}

#[allow(unsafe_code)]
fn map(file: &File, range: &MmapOptions, path: &Path) -> Result<Mmap> {
    // SAFETY: no process may write to the file while it is being loaded. `save` replaces a file, and never writes to it.
    unsafe { range.map(file) }.map_err(|error| Error::file(path, error))
}

pub(super) fn map_range(file: &File, start: u64, len: usize, path: &Path) -> Result<Mmap> {
    map(file, MmapOptions::new().offset(start).len(len), path)
}

/// A whole file.
pub(crate) fn map_file(path: &Path) -> Result<Mmap> {
    map(&File::open(path).map_err(|error| Error::file(path, error))?, &MmapOptions::new(), path)
}
