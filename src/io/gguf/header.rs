//! A GGUF file's settings, and its list of tensors.

use crate::io::stream::{Parsed, Stream, check_shape, refuse};
use serde_json::{Map, Value};
use std::{collections::BTreeMap, io::Read};

pub(in crate::io) const MAGIC: &[u8] = b"GGUF";

/// The largest vocabularies take a third of this. Parsed, an item can be a hundred times its size in the file.
const MOST_ITEMS: u64 = 1 << 22;
const MOST_ENTRIES: u64 = 1 << 16;
const LONGEST: u64 = 256 << 20;

pub(super) struct Entry {
    /// The outermost first, as PyTorch has it.
    pub shape: Vec<usize>,
    pub kind: u32,
    /// From the start of the data.
    pub offset: u64,
}

pub(super) struct Header {
    pub metadata: Map<String, Value>,
    pub entries: BTreeMap<String, Entry>,
    pub data_start: u64,
}

struct Parser<R> {
    stream: Stream<R>,
    items_left: u64,
}

pub(super) fn read(file: impl Read, size: u64) -> Parsed<Header> {
    let mut parser = Parser { stream: Stream::new(file, size.min(LONGEST)), items_left: MOST_ITEMS };
    if parser.stream.array::<4>("its mark")? != MAGIC {
        refuse!("it is no GGUF file, and no model's folder");
    }
    match parser.u32("its version")? {
        2 | 3 => {}
        version if version.swap_bytes() <= 3 => refuse!("it is a big-endian GGUF file. Get a little-endian one"),
        version => refuse!("it is GGUF version {version}, and only 2 and 3 are read"),
    }
    let (tensors, keys) = (parser.u64("its count of tensors")?, parser.u64("its count of keys")?);
    if tensors.max(keys) > MOST_ENTRIES {
        refuse!("it claims {tensors} tensors and {keys} keys, and at most {MOST_ENTRIES} of each are read");
    }
    let (mut metadata, mut entries) = (Map::new(), BTreeMap::new());
    for _ in 0..keys {
        let key = parser.text("a key")?;
        let kind = parser.u32(&key)?;
        if metadata.insert(key.clone(), parser.value(kind, &key)?).is_some() {
            refuse!("it has the key {key} twice");
        }
    }
    for _ in 0..tensors {
        let name = parser.text("a tensor's name")?;
        if entries.insert(name.clone(), parser.entry(&name)?).is_some() {
            refuse!("it holds two tensors that are both named {name}");
        }
    }
    let alignment = metadata.get("general.alignment").map_or(Some(32), Value::as_u64);
    let Some(alignment) = alignment.filter(|alignment| alignment.is_power_of_two()) else {
        refuse!("general.alignment is no power of two");
    };
    let data_start = (size.min(LONGEST) - parser.stream.most).next_multiple_of(alignment);
    Ok(Header { metadata, entries, data_start })
}

impl<R: Read> Parser<R> {
    fn u32(&mut self, what: &str) -> Parsed<u32> {
        self.stream.array(what).map(u32::from_le_bytes)
    }

    fn u64(&mut self, what: &str) -> Parsed<u64> {
        self.stream.array(what).map(u64::from_le_bytes)
    }

    fn text(&mut self, what: &str) -> Parsed<String> {
        let length = self.u64(what)?;
        Ok(String::from_utf8_lossy(&self.stream.bytes(length, what)?).into_owned())
    }

    fn value(&mut self, kind: u32, key: &str) -> Parsed<Value> {
        const LIST: u32 = 9;
        let stream = &mut self.stream;
        Ok(match kind {
            0 => u8::from_le_bytes(stream.array(key)?).into(),
            1 => i8::from_le_bytes(stream.array(key)?).into(),
            2 => u16::from_le_bytes(stream.array(key)?).into(),
            3 => i16::from_le_bytes(stream.array(key)?).into(),
            4 => self.u32(key)?.into(),
            5 => i32::from_le_bytes(stream.array(key)?).into(),
            6 => float(f32::from_le_bytes(stream.array(key)?).into()),
            7 => (stream.array(key)? != [0]).into(),
            8 => self.text(key)?.into(),
            10 => self.u64(key)?.into(),
            11 => i64::from_le_bytes(stream.array(key)?).into(),
            12 => float(f64::from_le_bytes(stream.array(key)?)),
            LIST => {
                let (kind, count) = (self.u32(key)?, self.u64(key)?);
                let Some(left) = self.items_left.checked_sub(count) else {
                    refuse!("with {key}, its lists have over {MOST_ITEMS} items, the most that are read");
                };
                if kind == LIST {
                    refuse!("{key} is a list of lists, which is not read");
                }
                self.items_left = left;
                (0..count).map(|_| self.value(kind, key)).collect::<Parsed<_>>()?
            }
            _ => refuse!("it is corrupt: {key} has the unknown type {kind}"),
        })
    }

    fn entry(&mut self, name: &str) -> Parsed<Entry> {
        let rank = self.u32(name)?;
        if rank > 4 {
            refuse!("it is corrupt: {name} claims {rank} dimensions");
        }
        let sizes = (0..rank).map(|_| Ok(usize::try_from(self.u64(name)?)?));
        let mut shape = sizes.collect::<Parsed<Vec<_>>>()?;
        shape.reverse();
        check_shape(&shape).map_err(|cause| format!("it is corrupt: {name}: {cause}"))?;
        Ok(Entry { shape, kind: self.u32(name)?, offset: self.u64(name)? })
    }
}

/// What JSON has no number for is text, since a null would count as absent.
fn float(number: f64) -> Value {
    if number.is_finite() { number.into() } else { number.to_string().into() }
}
