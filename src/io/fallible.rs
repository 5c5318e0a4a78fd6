//! What a file decides the size of. A small one can inflate to more than there is memory for, which must not abort.

use crate::{DType, Device, Element, Error, Result, Tensor, dtype::with_element, runtime};
use std::{fmt::Display, path::Path};

/// A cause may quote the file, so its middle is left out if it is long.
pub(crate) fn blame(path: &Path, cause: impl Display) -> Error {
    const KEPT: usize = 400;
    let cause = cause.to_string();
    match cause.char_indices().nth_back(KEPT) {
        Some((end, _)) if cause.chars().count() > 2 * KEPT => {
            Error::file(path, format_args!("{cause:.KEPT$} … {}", &cause[end..]))
        }
        _ => Error::file(path, cause),
    }
}

/// `Vec::with_capacity`, with an error for a lack of memory.
pub(crate) fn reserve<T>(len: usize) -> Result<Vec<T>> {
    let mut items = Vec::new();
    items.try_reserve_exact(len).map_err(|_| runtime::out_of_host_memory(len.saturating_mul(size_of::<T>())))?;
    Ok(items)
}

/// From row-major bytes that fill the shape, and need not be aligned.
pub(crate) fn tensor(bytes: &[u8], shape: &[usize], dtype: DType, device: Device) -> Result<Tensor> {
    // Any bits are a float. Bools must be checked, and integers carry their range.
    let tensor = match dtype.is_float() {
        true => Tensor::new(runtime::upload(bytes, shape, dtype, None, device)),
        false => with_element!(dtype, T => Tensor::from_data(elements::<T>(bytes)?, shape)),
    };
    // An upload that failed keeps its error until the value is needed.
    if tensor.value.computed().is_none() {
        runtime::start(std::slice::from_ref(&tensor.value), 0)?;
    }
    Ok(tensor.to(device))
}

fn elements<T: Element>(bytes: &[u8]) -> Result<Vec<T>> {
    let mut elements = reserve(bytes.len() / size_of::<T>())?;
    bytes.chunks(1 << 16).for_each(|chunk| elements.extend(T::from_raw(bytemuck::pod_collect_to_vec(chunk))));
    Ok(elements)
}
