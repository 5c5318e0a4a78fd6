//! NumPy's .npy and .npz files.

use super::{
    fallible,
    found::{Found, Unreadable},
    stream::{Archive, Parsed, Stream, refuse},
};
use crate::{DType, Device, Tensor};
use std::io::Read;

pub(crate) const MAGIC: &[u8; 6] = b"\x93NUMPY";

/// NumPy's own limit is 10,000, and only records need more than 200.
const LONGEST_HEADER: u32 = 1 << 16;

enum Array {
    Numbers(Result<Tensor, Unreadable>),
    /// What its elements are instead.
    Other(&'static str),
}

/// A .npy file, whose array is named `stem`.
pub(super) fn lone(mut stream: Stream<impl Read>, stem: &str) -> Parsed<Found> {
    let (array, mut found) = (array(&mut stream)?, Found::default());
    stream.finish()?;
    match array {
        Array::Numbers(tensor) => found.add(stem, tensor).map(|()| found),
        Array::Other(elements) => refuse!("its elements are {elements}, not numbers"),
    }
}

/// Each array of numbers in a .npz file, under its name without `.npy`.
pub(super) fn zipped(archive: &mut Archive, names: &[String]) -> Parsed<Found> {
    let (mut found, mut other) = (Found::default(), None);
    for name in names {
        let Some(key) = name.strip_suffix(".npy") else { continue };
        match archive.entry(name, |stream, _| array(stream))? {
            Array::Numbers(tensor) => found.add(key, tensor)?,
            Array::Other(elements) => other = Some((key, elements)),
        }
    }
    match (other, names.first()) {
        (Some((key, elements)), _) if found.is_empty() => {
            refuse!("it has no array of numbers: the elements of {key} are {elements}")
        }
        (_, Some(name)) if found.is_empty() => {
            refuse!("its zip archive is neither PyTorch's, as it has no data.pkl, nor NumPy's, as it holds {name:?}")
        }
        _ => Ok(found),
    }
}

struct Header {
    /// Such as `<u2`.
    code: String,
    shape: Vec<usize>,
    is_fortran: bool,
}

/// Records have none that we read.
fn header(stream: &mut Stream<impl Read>) -> Parsed<Option<Header>> {
    if stream.array("the header")? != *MAGIC {
        refuse!("not a .npy file: it does not start as one");
    }
    let len = match stream.array("the version")? {
        [1, _] => u16::from_le_bytes(stream.array("the header")?).into(),
        [2 | 3, _] => u32::from_le_bytes(stream.array("the header")?),
        [major, minor] => refuse!("its .npy version is {major}.{minor}, and oxyfuse reads 1 to 3"),
    };
    if len > LONGEST_HEADER {
        refuse!("it is corrupt: its header claims to be {len} bytes long");
    }
    let header = String::from_utf8_lossy(&stream.bytes(len.into(), "the header")?).replace('"', "'");
    let field = |name: &str| {
        let value = header.split_once(&format!("'{name}'")).and_then(|(_, rest)| rest.trim_start().strip_prefix(':'));
        value.map(str::trim_start).ok_or_else(|| format!("it is corrupt: its header has no {name}"))
    };
    let Some((code, _)) = field("descr")?.strip_prefix('\'').and_then(|rest| rest.split_once('\'')) else {
        return Ok(None);
    };
    let Some(shape) = sizes(field("shape")?) else { refuse!("it is corrupt: its shape is not a tuple of sizes") };
    let is_fortran = match field("fortran_order")? {
        order if order.starts_with("True") => true,
        order if order.starts_with("False") => false,
        _ => refuse!("it is corrupt: its fortran_order is neither True nor False"),
    };
    Ok(Some(Header { code: code.to_owned(), shape, is_fortran }))
}

/// Where the elements of a .npy file start, and how many it claims, if they are row-major and of one of these dtypes.
pub(crate) fn npy_elements(file: &[u8], dtypes: &[DType]) -> Option<(usize, usize)> {
    let mut stream = Stream::new(file, file.len() as u64);
    let Header { code, shape, is_fortran } = header(&mut stream).ok()??;
    let count = shape.into_iter().try_fold(1, usize::checked_mul)?;
    let fits = !is_fortran && dtypes.contains(&dtype_coded(code.strip_prefix('<')?)?);
    fits.then(|| (file.len() - stream.most as usize, count))
}

fn array(stream: &mut Stream<impl Read>) -> Parsed<Array> {
    let Some(Header { code, mut shape, is_fortran }) = header(stream)? else {
        return pass_over(stream, Array::Other("records"));
    };
    let bare = code.trim_start_matches(['<', '>', '|', '=']);
    let Some(dtype) = dtype_coded(bare) else {
        let array = match bare.as_bytes().first() {
            Some(b'O') => Array::Other("pickled Python objects"),
            Some(b'S' | b'U') => Array::Other("text"),
            Some(b'M' | b'm') => Array::Other("times"),
            _ => Array::Numbers(Err(Unreadable {
                shape,
                what: format!("is {code:.20}, which oxyfuse has no dtype for"),
            })),
        };
        return pass_over(stream, array);
    };

    let bytes = stream.elements(&shape, dtype, code.starts_with('>'))?;
    let tensor = if is_fortran {
        shape.reverse();
        fallible::tensor(&bytes, &shape, dtype, Device::Cpu)?.permute((0..shape.len()).rev().collect::<Vec<_>>())
    } else {
        fallible::tensor(&bytes, &shape, dtype, Device::Cpu)?
    };
    Ok(Array::Numbers(Ok(tensor)))
}

fn pass_over(stream: &mut Stream<impl Read>, array: Array) -> Parsed<Array> {
    stream.skip(stream.most, "the elements").map(|()| array)
}

fn dtype_coded(code: &str) -> Option<DType> {
    Some(match code {
        "b1" => DType::Bool,
        "u1" => DType::U8,
        "u2" => DType::U16,
        "u4" => DType::U32,
        "u8" => DType::U64,
        "i1" => DType::I8,
        "i2" => DType::I16,
        "i4" => DType::I32,
        "i8" => DType::I64,
        "f2" => DType::F16,
        "f4" => DType::F32,
        "f8" => DType::F64,
        _ => return None,
    })
}

/// The tuple at the start of `text`. Python 2 wrote an `L` after each size.
fn sizes(text: &str) -> Option<Vec<usize>> {
    let (inside, _) = text.strip_prefix('(')?.split_once(')')?;
    inside.trim().split_terminator(',').map(|size| size.trim().trim_end_matches('L').parse().ok()).collect()
}
