//! What `torch.save` writes: a pickle, whose tensors are strided views of storages that are kept beside it.

mod contents;
mod storage;

use super::{
    found::Found,
    pickle::{self, Object, Pickle},
    stream::{Archive, Parsed, Stream, refuse},
};
use contents::Contents;
use std::io::Read;

/// The pickle, and likewise all the tensors' names together, may be this many times the size of the file.
const GROWTH: u64 = 64;

/// How the old format starts in pickle protocol 1, which has no header.
pub(super) const TEXT_MAGIC: &[u8] = b"L119547037146038801333356L\n";

/// The zip format, since PyTorch 1.6. `folder` holds `data.pkl`, and a bare tensor is named `stem`.
pub(super) fn zipped(archive: &mut Archive, folder: &str, names: &[String], stem: &str) -> Parsed<Found> {
    if names.contains(&format!("{folder}constants.pkl")) {
        refuse!("it is a TorchScript program. Load it with `torch.jit.load`, and save its `state_dict()`");
    }
    let (order, room) = (format!("{folder}byteorder"), archive.size.saturating_mul(GROWTH));
    let is_big_endian =
        names.contains(&order) && archive.entry(&order, |stream, len| stream.bytes(len.min(6), "it"))? == b"big";
    let pickle = archive.entry(&format!("{folder}data.pkl"), |stream, len| {
        if len > room {
            refuse!("it is corrupt: a pickle of {len} bytes is out of proportion to the file");
        }
        if len > pickle::MOST_BYTES {
            return Err(pickle::TOO_LARGE.into());
        }
        Pickle::read(&mut Stream::new(&stream.bytes(len, "the pickle")?[..], len))
    })?;
    let Contents { storages, mut found, .. } = Contents::of(&pickle, stem, room)?;
    for (key, storage) in storages {
        archive.entry(&format!("{folder}data/{key}"), |stream, _| storage.read(stream, is_big_endian, &mut found))?;
    }
    Ok(found)
}

/// The format before that: three pickles of preamble, the contents, the storages' keys, and then each storage.
pub(super) fn legacy(stream: &mut Stream<impl Read>, size: u64, stem: &str) -> Parsed<Found> {
    let magic = Pickle::read(stream)?;
    if !matches!(magic.objects[magic.root], Object::Other) {
        refuse!("it is a pickle, but `torch.save` did not write it");
    }
    let [_version, _system] = [Pickle::read(stream)?, Pickle::read(stream)?];
    let (pickle, keys) = (Pickle::read(stream)?, Pickle::read(stream)?);
    let Contents { mut storages, mut found, .. } = Contents::of(&pickle, stem, size.saturating_mul(GROWTH))?;
    for &key in keys.sequence(keys.root).unwrap_or_default() {
        let Some(storage) = keys.text(key).and_then(|key| storages.remove(key)) else {
            refuse!("it is corrupt: it lists a storage that nothing describes")
        };
        if u64::from_le_bytes(stream.array("a storage's length")?) != storage.len as u64 {
            refuse!("it is corrupt: it gives two lengths for one storage");
        }
        storage.read(stream, false, &mut found)?;
    }
    if !storages.is_empty() {
        refuse!("it is corrupt: it describes a storage that it does not hold");
    }
    Ok(found)
}
