//! The IDX format of MNIST's files.

use super::{
    blame, fallible,
    stream::{DEFLATE_RATIO, Parsed, Stream, refuse},
};
use crate::{DType, Device, Result, Tensor};
use flate2::bufread::MultiGzDecoder;
use std::{
    fs::File,
    io::{BufRead, BufReader, Read},
    path::Path,
};

/// Reads an IDX file, gzipped or not, onto the CPU in the file's own dtype.
pub fn read_idx(path: impl AsRef<Path>) -> Result<Tensor> {
    let read = || -> Parsed<Tensor> {
        let mut file = BufReader::new(File::open(&path)?);
        let size = file.get_ref().metadata()?.len();
        match file.fill_buf()? {
            [0x1f, 0x8b, ..] => tensor(Stream::new(MultiGzDecoder::new(file), size.saturating_mul(DEFLATE_RATIO))),
            _ => tensor(Stream::new(file, size)),
        }
    };
    read().map_err(|cause| blame(path.as_ref(), cause))
}

fn tensor(mut stream: Stream<impl Read>) -> Parsed<Tensor> {
    let [0, 0, code, rank] = stream.array("the header")? else {
        refuse!("not an IDX file, which starts with two zero bytes")
    };
    let dtype = match code {
        0x08 => DType::U8,
        0x09 => DType::I8,
        0x0B => DType::I16,
        0x0C => DType::I32,
        0x0D => DType::F32,
        0x0E => DType::F64,
        _ => refuse!("not an IDX file: {code:#04x} is none of that format's types"),
    };
    let shape = (0..rank).map(|_| Ok(u32::from_be_bytes(stream.array("the shape")?) as usize));
    let shape = shape.collect::<Parsed<Vec<usize>>>()?;
    let bytes = stream.elements(&shape, dtype, true)?;
    stream.finish()?;
    Ok(fallible::tensor(&bytes, &shape, dtype, Device::Cpu)?)
}
