//! Files made byte by byte, so that they can say anything.

use std::io::{Cursor, Write};

pub fn npy(descr: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header = format!("{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}, }}\n");
    [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data].concat()
}

pub fn zipped(entries: &[(&str, &[u8])]) -> Vec<u8> {
    archive(entries, zip::CompressionMethod::Deflated)
}

pub fn archive(entries: &[(&str, &[u8])], method: zip::CompressionMethod) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in entries {
        archive.start_file(*name, zip::write::SimpleFileOptions::default().compression_method(method)).unwrap();
        archive.write_all(bytes).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

pub fn idx(code: u8, shape: &[u32], data: &[u8]) -> Vec<u8> {
    let sizes: Vec<u8> = shape.iter().flat_map(|size| size.to_be_bytes()).collect();
    [&[0, 0, code, shape.len() as u8], &sizes[..], data].concat()
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

pub fn safetensors(header: &[u8], data: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header, data].concat()
}

/// A lone tensor over the storage `0`, which is said to hold `stored` floats.
pub fn pickled_view(stored: i64, offset: i64, shape: &[i64], strides: &[i64]) -> Vec<u8> {
    let longs = |numbers: &[i64]| -> Vec<u8> {
        numbers.iter().flat_map(|number| [b"\x8a\x08", &number.to_le_bytes()[..]].concat()).collect()
    };
    let call = b"\x80\x02ctorch._utils\n_rebuild_tensor_v2\n((U\x07storagectorch\nFloatStorage\nU\x010U\x03cpu";
    let (stored, offset) = (longs(&[stored]), longs(&[offset]));
    [&call[..], &stored, b"tQ", &offset, b"(", &longs(shape), b"t(", &longs(strides), b"t\x89}tR."].concat()
}
