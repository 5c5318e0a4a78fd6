//! NumPy's .npy and .npz files.

use super::{
    fallible,
    stream::{Archive, Parsed, Stream, refuse},
};
use crate::{DType, Device, StateDict, Tensor};
use std::io::Read;

pub(super) const MAGIC: &[u8; 6] = b"\x93NUMPY";

/// NumPy's own limit is 10,000, and only records need more than 200.
const LONGEST_HEADER: u32 = 1 << 16;

/// Each entry under its name without `.npy`.
pub(super) fn arrays(archive: &mut Archive, names: &[String]) -> Parsed<StateDict> {
    let mut state = StateDict::new();
    for name in names {
        let Some(key) = name.strip_suffix(".npy") else {
            refuse!("its zip archive is neither PyTorch's, as it has no data.pkl, nor NumPy's, as it holds {name:?}")
        };
        state.insert(key.to_owned(), archive.entry(name, |stream, _| array(stream))?);
    }
    Ok(state)
}

pub(super) fn array(stream: &mut Stream<impl Read>) -> Parsed<Tensor> {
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
    let (dtype, is_big_endian) = element_type(field("descr")?)?;
    let Some(mut shape) = sizes(field("shape")?) else { refuse!("it is corrupt: its shape is not a tuple of sizes") };
    let is_fortran = match field("fortran_order")? {
        order if order.starts_with("True") => true,
        order if order.starts_with("False") => false,
        _ => refuse!("it is corrupt: its fortran_order is neither True nor False"),
    };

    let bytes = stream.elements(&shape, dtype, is_big_endian)?;
    if !is_fortran {
        return Ok(fallible::tensor(&bytes, &shape, dtype, Device::Cpu)?);
    }
    shape.reverse();
    Ok(fallible::tensor(&bytes, &shape, dtype, Device::Cpu)?.permute((0..shape.len()).rev().collect::<Vec<_>>()))
}

/// The dtype at the start of `text`, such as `'<f4'`, and whether it is big-endian.
fn element_type(text: &str) -> Parsed<(DType, bool)> {
    let Some((code, _)) = text.strip_prefix('\'').and_then(|rest| rest.split_once('\'')) else {
        refuse!("its elements are records, which oxyfuse has no dtype for")
    };
    let dtype = match code.trim_start_matches(['<', '>', '|', '=']) {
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
        "O" => refuse!("its elements are pickled Python objects, which oxyfuse does not load"),
        _ => refuse!("its elements are {code:.20}, which oxyfuse has no dtype for"),
    };
    Ok((dtype, code.starts_with('>')))
}

/// The tuple at the start of `text`. Python 2 wrote an `L` after each size.
fn sizes(text: &str) -> Option<Vec<usize>> {
    let (inside, _) = text.strip_prefix('(')?.split_once(')')?;
    inside.trim().split_terminator(',').map(|size| size.trim().trim_end_matches('L').parse().ok()).collect()
}
