//! Reading sizes that a file only claims.

use crate::{
    DType,
    layout::{self, MAX_RANK},
};
use std::{
    fs::File,
    io::{self, BufReader, ErrorKind, Read},
};
use zip::{
    CompressionMethod, ZipArchive, ZipReadOptions,
    read::{ArchiveOffset, Config},
};

/// Its error is the cause. The caller adds the file's name.
pub(super) type Parsed<T> = Result<T, Box<dyn std::error::Error>>;

/// Returns a cause, formatted.
macro_rules! refuse {
    ($($cause:tt)+) => {
        return Err(format!($($cause)+).into())
    };
}

pub(super) use refuse;

/// No deflated stream grows by more than this.
pub(super) const DEFLATE_RATIO: u64 = 1032;

/// A reader that knows how many bytes it could possibly give, and so refuses a greater claim before allocating.
pub(super) struct Stream<R> {
    reader: R,
    pub most: u64,
}

impl<R: Read> Stream<R> {
    pub fn new(reader: R, most: u64) -> Stream<R> {
        Stream { reader, most }
    }

    /// Memory grows only as the bytes arrive.
    pub fn bytes(&mut self, len: u64, what: &str) -> Parsed<Vec<u8>> {
        if len > self.most {
            refuse!("it is cut short or corrupt: {what} should take {len} bytes, but at most {} are left", self.most);
        }
        let mut bytes = Vec::new();
        let found = self.reader.by_ref().take(len).read_to_end(&mut bytes).map_err(|error| unreadable(what, error))?;
        if (found as u64) < len {
            refuse!("it is cut short or corrupt: {what} should take {len} bytes, but only {found} are left");
        }
        self.most -= len;
        Ok(bytes)
    }

    pub fn skip(&mut self, len: u64, what: &str) -> Parsed<()> {
        let mut bytes = self.reader.by_ref().take(len.min(self.most));
        let found = io::copy(&mut bytes, &mut io::sink()).map_err(|error| unreadable(what, error))?;
        if found < len {
            refuse!("it is cut short or corrupt: {what} should take {len} bytes, but only {found} are left");
        }
        self.most -= len;
        Ok(())
    }

    pub fn array<const N: usize>(&mut self, what: &str) -> Parsed<[u8; N]> {
        let mut bytes = [0; N];
        self.reader.read_exact(&mut bytes).map_err(|error| unreadable(what, error))?;
        self.most = self.most.saturating_sub(N as u64);
        Ok(bytes)
    }

    /// The row-major elements of this shape, which the file gives in either byte order, as little-endian bytes.
    pub fn elements(&mut self, shape: &[usize], dtype: DType, is_big_endian: bool) -> Parsed<Vec<u8>> {
        check_shape(shape)?;
        let len = shape.iter().map(|&size| size as u64).product::<u64>() * dtype.size() as u64;
        let mut bytes = self.bytes(len, &format!("the elements of {dtype}{shape:?}"))?;
        if is_big_endian {
            bytes.chunks_exact_mut(dtype.size()).for_each(<[u8]>::reverse);
        }
        Ok(bytes)
    }

    /// Reaching the end is also what has a gzip or zip reader compare its checksum.
    pub fn finish(mut self) -> Parsed<()> {
        match self.reader.read(&mut [0]).map_err(|error| unreadable("its end", error))? {
            0 => Ok(()),
            _ => refuse!("it is corrupt: it holds more data than its header describes"),
        }
    }
}

fn unreadable(what: &str, error: io::Error) -> String {
    match error.kind() {
        ErrorKind::OutOfMemory => format!("out of memory while reading {what}"),
        _ => format!("it is cut short or corrupt: cannot read {what}: {error}"),
    }
}

pub(super) fn check_shape(shape: &[usize]) -> Parsed<()> {
    if shape.len() > MAX_RANK {
        refuse!("a shape has {} dimensions, and a tensor can have {MAX_RANK}", shape.len());
    }
    if !layout::is_addressable(shape) {
        refuse!("the shape {shape:?} is more than a tensor can be");
    }
    Ok(())
}

/// A zip file, which is what .npz and .pt files are.
pub(super) struct Archive {
    zip: ZipArchive<BufReader<File>>,
    pub size: u64,
    /// PyTorch can be told to write none, and then leaves zero for every entry.
    has_checksums: bool,
}

impl Archive {
    pub fn open(file: BufReader<File>, size: u64) -> Parsed<Archive> {
        let broken = |error| format!("it is cut short or corrupt: not a whole zip archive: {error}");
        // Left to guess where the archive starts, zip is misled by PyTorch's zip64 records for some lengths of name.
        let config = Config { archive_offset: ArchiveOffset::Known(0) };
        let mut zip = ZipArchive::with_config(config, file).map_err(broken)?;
        if zip.has_overlapping_files().map_err(broken)? {
            refuse!("it is corrupt: the entries of its zip archive overlap");
        }
        let has_checksums = (0..zip.len()).any(|at| zip.by_index_data(at).is_ok_and(|entry| entry.crc32() != 0));
        Ok(Archive { zip, size, has_checksums })
    }

    pub fn names(&self) -> Parsed<Vec<String>> {
        self.zip.file_names().map(|name| Ok(name?.into_owned())).collect()
    }

    /// Has `read` take the whole of an entry, whose length it is told.
    pub fn entry<T>(
        &mut self,
        name: &str,
        read: impl FnOnce(&mut Stream<&mut dyn Read>, u64) -> Parsed<T>,
    ) -> Parsed<T> {
        let (zip, size) = (&mut self.zip, self.size);
        let options = ZipReadOptions::new().ignore_crc32(!self.has_checksums);
        let whole = || -> Parsed<T> {
            let mut entry = zip.by_name_with_options(name, options)?;
            let growth = if entry.compression() == CompressionMethod::Stored { 1 } else { DEFLATE_RATIO };
            let (len, most) = (entry.size(), entry.compressed_size().min(size).saturating_mul(growth));
            let mut stream = Stream::new(&mut entry as &mut dyn Read, len.min(most));
            let found = read(&mut stream, len)?;
            stream.finish().map(|()| found)
        };
        whole().map_err(|cause| format!("{name}: {cause}").into())
    }
}
