//! A file's tensors, wherever their bytes are.

use crate::{
    DType, Device, Tensor,
    io::{folder_of, map_file, tensor_from_bytes},
    layout::{self, MAX_RANK},
    onnx::proto,
};
use memmap2::Mmap;
use std::{
    borrow::Cow,
    collections::{HashMap, hash_map::Entry},
    path::{Component, Path, PathBuf},
};

pub(super) struct Reader {
    folder: PathBuf,
    /// By their real paths, each with the bytes that no tensor has taken yet.
    files: HashMap<PathBuf, (Mmap, usize)>,
    /// By file and offset, as tied weights may share their bytes.
    known: HashMap<(PathBuf, usize), Tensor>,
}

impl Reader {
    pub fn beside(model: &Path) -> Reader {
        Reader { folder: folder_of(model).to_owned(), files: HashMap::new(), known: HashMap::new() }
    }

    pub fn read(&mut self, tensor: &proto::Tensor, dtype: DType) -> Result<Tensor, String> {
        let blame = |cause: String| format!("the tensor {:?} {cause}", tensor.name);
        if tensor.dims.len() > MAX_RANK {
            return Err(blame(format!("has more than {MAX_RANK} dimensions")));
        }
        let shape: Option<Vec<usize>> = tensor.dims.iter().map(|&size| size.try_into().ok()).collect();
        let shape = shape.filter(|shape| layout::is_addressable(shape));
        let shape = shape.ok_or_else(|| blame(format!("has the impossible shape {:?}", tensor.dims)))?;
        match tensor.is_external {
            true => self.external(tensor, &shape, dtype),
            false => filled(&inline(tensor, dtype), &shape, dtype),
        }
        .map_err(blame)
    }

    fn external(&mut self, tensor: &proto::Tensor, shape: &[usize], dtype: DType) -> Result<Tensor, String> {
        let entry = |key: &str| tensor.external_data.iter().find(|entry| entry.key == key).map(|entry| &*entry.value);
        let number = |key: &str| {
            let parse = |text: &str| text.parse::<usize>().map_err(|_| format!("has the {key} {text:?}"));
            entry(key).map(parse).transpose()
        };
        let location = entry("location").ok_or("is external, but has no location")?;
        let (path, offset) = (self.locate(location)?, number("offset")?.unwrap_or(0));
        let len = number("length")?.unwrap_or(layout::numel(shape).saturating_mul(dtype.size()));
        let key = (path.clone(), offset);
        if let Some(known) = self.known.get(&key).filter(|known| known.shape() == shape && known.dtype() == dtype) {
            return Ok(known.clone());
        }
        let (file, left) = match self.files.entry(path) {
            Entry::Occupied(open) => open.into_mut(),
            Entry::Vacant(new) => {
                let file = map_file(new.key()).map_err(|error| format!("is in {error}"))?;
                let len = file.len();
                new.insert((file, len))
            }
        };
        let Some(bytes) = file.get(offset..).and_then(|rest| rest.get(..len)) else {
            return Err(format!("takes {len} bytes from {offset} on in {location:?}, which has {}", file.len()));
        };
        *left = left.checked_sub(len).ok_or_else(|| format!("overlaps others in {location:?}"))?;
        let tensor = filled(bytes, shape, dtype)?;
        self.known.insert(key, tensor.clone());
        Ok(tensor)
    }

    /// The real path of a file in the model's folder. In the Hub's cache it may be a link to the repository's blobs.
    fn locate(&self, location: &str) -> Result<PathBuf, String> {
        let outside = || format!("is in {location:?}, which is outside the model's folder");
        if !Path::new(location).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
            return Err(outside());
        }
        let real = |path: &Path| path.canonicalize().map_err(|error| format!("is in {location:?}: {error}"));
        let (folder, path) = (real(&self.folder)?, real(&self.folder.join(location))?);
        let mut snapshots = folder.ancestors().filter(|above| above.ends_with("snapshots"));
        let is_blob = snapshots.any(|snapshots| path.parent() == Some(&snapshots.with_file_name("blobs")));
        if !path.starts_with(&folder) && !is_blob {
            return Err(outside());
        }
        if path.is_file() { Ok(path) } else { Err(format!("is in {location:?}, which is not a file")) }
    }
}

fn inline(tensor: &proto::Tensor, dtype: DType) -> Cow<'_, [u8]> {
    fn narrowed<T: bytemuck::Pod>(numbers: &[T], dtype: DType) -> Cow<'_, [u8]> {
        numbers.iter().flat_map(|number| &bytemuck::bytes_of(number)[..dtype.size()]).copied().collect()
    }
    match (&tensor.raw_data, dtype) {
        (Some(raw), _) if !raw.is_empty() => Cow::Borrowed(raw),
        (_, DType::F32) => Cow::Borrowed(bytemuck::cast_slice(&tensor.float_data)),
        (_, DType::F64) => Cow::Borrowed(bytemuck::cast_slice(&tensor.double_data)),
        (_, DType::I64) => Cow::Borrowed(bytemuck::cast_slice(&tensor.int64_data)),
        (_, DType::U32 | DType::U64) => narrowed(&tensor.uint64_data, dtype),
        _ => narrowed(&tensor.int32_data, dtype),
    }
}

fn filled(bytes: &[u8], shape: &[usize], dtype: DType) -> Result<Tensor, String> {
    if layout::numel(shape).checked_mul(dtype.size()) != Some(bytes.len()) {
        return Err(format!("is {dtype}{shape:?}, but has {} bytes", bytes.len()));
    }
    tensor_from_bytes(bytes, shape, dtype, Device::Cpu).map_err(|error| format!("cannot be held: {error}"))
}
