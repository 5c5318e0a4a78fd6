//! Files of token ids, which stay on disk.

use super::Dataset;
use crate::{
    DType, Error, Result, Tensor,
    io::{NPY_MAGIC, map_file, npy_elements},
    origin::{enter, require},
};
use memmap2::Mmap;
use std::{fmt, path::Path};

/// The first number of a header of 1,024 bytes, as llm.c writes it for ids of two bytes and of four.
const HEADERS: [(u32, usize); 2] = [(20240520, 2), (20240801, 4)];
const HEADER_BYTES: usize = 1024;

/// The windows of one or more files of token ids, which are mapped into memory.
///
/// A sample is `context` ids as `i64`, and the id after each. Windows follow each other, and none lies across two files.
pub struct TokenFiles {
    /// Each with the byte of its first id, and the number of the window after its last.
    files: Vec<(Mmap, usize, usize)>,
    id_bytes: usize,
    context: usize,
}

impl TokenFiles {
    /// Of little-endian `U16`, `U32` or `I32` ids: bare, as `numpy.ndarray.tofile` writes them, or after the header of a `.npy`
    /// file or of llm.c. No process may change the files meanwhile.
    #[track_caller]
    pub fn open(paths: impl IntoIterator<Item = impl AsRef<Path>>, dtype: DType, context: usize) -> Result<TokenFiles> {
        let _op = enter("TokenFiles::open");
        require!(matches!(dtype, DType::U16 | DType::U32 | DType::I32), "ids are u16, u32 or i32, not {dtype}");
        require!(context > 0, "the context must be at least one");
        let (mut files, mut windows, id_bytes) = (Vec::new(), 0, dtype.size());
        for path in paths {
            let (path, bytes) = (path.as_ref(), map_file(path.as_ref())?);
            let (start, claimed) = header(&bytes, id_bytes).ok_or_else(|| {
                Error::file(path, format_args!("its header is cut short, or is not for a row of {dtype}"))
            })?;
            let found = (bytes.len() - start) / id_bytes;
            if let Some(claimed) = claimed.filter(|&claimed| claimed != found) {
                return Err(Error::file(path, format_args!("it has {found} ids, but its header says {claimed}")));
            }
            if !(bytes.len() - start).is_multiple_of(id_bytes) {
                return Err(Error::file(
                    path,
                    format_args!("its {} bytes are no whole number of {dtype}", bytes.len() - start),
                ));
            }
            windows += found.saturating_sub(1) / context;
            files.push((bytes, start, windows));
        }
        Ok(TokenFiles { files, id_bytes, context })
    }

    #[track_caller]
    fn windows(&self, indices: &[usize], shape: &[usize]) -> (Tensor, Tensor) {
        let [mut inputs, mut targets] = [(); 2].map(|()| Vec::with_capacity(indices.len() * self.context));
        for &index in indices {
            require!(index < self.len(), "index {index} is out of range for {} samples", self.len());
            let file = self.files.partition_point(|(.., end)| *end <= index);
            let ((bytes, start, _), first) =
                (&self.files[file], file.checked_sub(1).map_or(0, |before| self.files[before].2));
            let window =
                &bytes[start + (index - first) * self.context * self.id_bytes..][..(self.context + 1) * self.id_bytes];
            let ids = window.chunks(self.id_bytes).map(|id| match *id {
                [a, b, c, d] => i64::from(i32::from_le_bytes([a, b, c, d])),
                _ => i64::from(u16::from_le_bytes([id[0], id[1]])),
            });
            inputs.extend(ids.clone().take(self.context));
            targets.extend(ids.skip(1));
        }
        (Tensor::from_data(inputs, shape), Tensor::from_data(targets, shape))
    }
}

/// The byte of the first id, and the number of ids if a header gives it. `None` if it has a header that does not fit.
fn header(bytes: &[u8], id_bytes: usize) -> Option<(usize, Option<usize>)> {
    if bytes.starts_with(NPY_MAGIC) {
        let dtypes: &[DType] = if id_bytes == 2 { &[DType::U16] } else { &[DType::U32, DType::I32] };
        return npy_elements(bytes, dtypes).map(|(start, count)| (start, Some(count)));
    }
    let Some(&(_, size)) = HEADERS.iter().find(|(magic, _)| bytes.starts_with(&magic.to_le_bytes())) else {
        return Some((0, None));
    };
    // The number of ids follows the magic number and the version.
    let count: u32 = bytemuck::pod_read_unaligned(&bytes.get(..HEADER_BYTES)?[8..12]);
    (size == id_bytes).then_some((HEADER_BYTES, Some(count as usize)))
}

impl Dataset for TokenFiles {
    type Item = (Tensor, Tensor);

    fn len(&self) -> usize {
        self.files.last().map_or(0, |(.., end)| *end)
    }

    #[track_caller]
    fn get(&self, index: usize) -> (Tensor, Tensor) {
        let _op = enter("Dataset::get");
        self.windows(&[index], &[self.context])
    }

    fn batch(&self, indices: &[usize]) -> (Tensor, Tensor) {
        let _op = enter("Dataset::batch");
        self.windows(indices, &[indices.len(), self.context])
    }

    fn never_draws(&self) -> bool {
        true
    }
}

impl fmt::Debug for TokenFiles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TokenFiles({} windows of {} in {} files)", self.len(), self.context, self.files.len())
    }
}
