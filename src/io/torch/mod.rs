//! What `torch.save` writes: a pickle of dicts, whose tensors are strided views of storages that are kept beside it.

use super::{
    fallible,
    pickle::{self, Id, Object, Pickle},
    stream::{Archive, Parsed, Stream, check_shape, refuse},
};
use crate::{
    DType, Device, StateDict, Tensor,
    layout::{self, MAX_RANK},
};
use std::{cmp::Reverse, collections::BTreeMap, io::Read};

const DEEPEST: usize = 32;
/// The pickle, and likewise all the tensors' names together, may be this many times the size of the file.
const GROWTH: u64 = 64;
/// And the names no more than this, however large the file. It is enough for the tensors of the largest pickle.
const MOST_ROOM: u64 = 128 << 20;
const LONGEST_KEY: usize = 256;

/// Of a dtype or of a storage.
fn dtype_named(name: &str) -> Option<DType> {
    Some(match name.strip_prefix("torch.")? {
        "bool" | "BoolStorage" => DType::Bool,
        "uint8" | "ByteStorage" | "storage.UntypedStorage" => DType::U8,
        "uint16" => DType::U16,
        "uint32" => DType::U32,
        "uint64" => DType::U64,
        "int8" | "CharStorage" => DType::I8,
        "int16" | "ShortStorage" => DType::I16,
        "int32" | "IntStorage" => DType::I32,
        "int64" | "LongStorage" => DType::I64,
        "float16" | "HalfStorage" => DType::F16,
        "bfloat16" | "BFloat16Storage" => DType::BF16,
        "float32" | "FloatStorage" => DType::F32,
        "float64" | "DoubleStorage" => DType::F64,
        _ => return None,
    })
}

fn is_allowed(name: &str) -> bool {
    const REBUILT: [&str; 4] = ["tensor", "tensor_v2", "tensor_v3", "parameter"];
    const PLAIN: [&str; 7] = [
        "collections.OrderedDict",
        "collections.Counter",
        "torch.Size",
        "torch.device",
        "_codecs.encode",
        "__builtin__.set",
        "builtins.set",
    ];
    let is_rebuilt = name.strip_prefix("torch._utils._rebuild_").is_some_and(|kind| REBUILT.contains(&kind));
    is_rebuilt || PLAIN.contains(&name) || dtype_named(name).is_some()
}

/// The zip format, since PyTorch 1.6. `folder` holds `data.pkl`, and a bare tensor is named `stem`.
pub(super) fn zipped(archive: &mut Archive, folder: &str, names: &[String], stem: &str) -> Parsed<StateDict> {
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
        Pickle::read(&mut Stream::new(&stream.bytes(len, "the pickle")?[..], len), is_allowed)
    })?;
    let mut state = StateDict::new();
    for (key, storage) in Contents::of(&pickle, stem, room)? {
        archive.entry(&format!("{folder}data/{key}"), |stream, _| storage.read(stream, is_big_endian, &mut state))?;
    }
    Ok(state)
}

/// The format before that: three pickles of preamble, the contents, the storages' keys, and then each storage.
pub(super) fn legacy(stream: &mut Stream<impl Read>, size: u64, stem: &str) -> Parsed<StateDict> {
    let magic = Pickle::read(stream, is_allowed)?;
    if !matches!(magic.objects[magic.root], Object::Other) {
        refuse!("it is a pickle, but `torch.save` did not write it");
    }
    let [_version, _system] = [Pickle::read(stream, is_allowed)?, Pickle::read(stream, is_allowed)?];
    let (pickle, keys) = (Pickle::read(stream, is_allowed)?, Pickle::read(stream, is_allowed)?);
    let (mut storages, mut state) = (Contents::of(&pickle, stem, size.saturating_mul(GROWTH))?, StateDict::new());
    for &key in keys.sequence(keys.root).unwrap_or_default() {
        let Some(storage) = keys.text(key).and_then(|key| storages.remove(key)) else {
            refuse!("it is corrupt: it lists a storage that nothing describes")
        };
        if u64::from_le_bytes(stream.array("a storage's length")?) != storage.len as u64 {
            refuse!("it is corrupt: it gives two lengths for one storage");
        }
        storage.read(stream, false, &mut state)?;
    }
    if !storages.is_empty() {
        refuse!("it is corrupt: it describes a storage that it does not hold");
    }
    Ok(state)
}

struct Storage {
    dtype: DType,
    len: usize,
    views: Vec<View>,
}

/// In elements of its own dtype, which differs from the storage's if that is untyped.
struct View {
    name: String,
    dtype: DType,
    offset: usize,
    shape: Vec<usize>,
    strides: Vec<usize>,
}

/// A walk through the pickle's dicts and lists.
struct Contents<'a> {
    pickle: &'a Pickle,
    storages: BTreeMap<&'a str, Storage>,
    /// The bytes of names that may still be made. A pickle can hold one dict many times over, and even within itself.
    room: u64,
}

impl<'a> Contents<'a> {
    /// The storages by key, each with the tensors that show it.
    fn of(pickle: &'a Pickle, stem: &str, room: u64) -> Parsed<BTreeMap<&'a str, Storage>> {
        let mut contents = Contents { pickle, storages: BTreeMap::new(), room: room.min(MOST_ROOM) };
        for id in (0..pickle.objects.len()).filter(|&id| matches!(pickle.objects[id], Object::Persistent(_))) {
            let (key, dtype, len) = contents.storage(id).ok_or("it is corrupt: a storage is described wrongly")?;
            contents.storages.entry(key).or_insert(Storage { dtype, len, views: Vec::new() });
        }
        let is_bare = matches!(pickle.objects[pickle.root], Object::Call { .. });
        contents.visit(pickle.root, if is_bare { stem } else { "" }, 0)?;
        Ok(contents.storages)
    }

    fn storage(&self, id: Id) -> Option<(&'a str, DType, usize)> {
        let (pickle, Object::Persistent(fields)) = (self.pickle, &self.pickle.objects[id]) else { return None };
        let &[_, kind, key, _location, len, ref window @ ..] = pickle.sequence(*fields)? else { return None };
        let is_whole = window.first().is_none_or(|&window| matches!(pickle.objects[window], Object::None));
        let key = pickle.text(key).filter(|key| is_whole && key.len() <= LONGEST_KEY)?;
        Some((key, dtype_named(pickle.global(kind)?)?, pickle.size(len)?))
    }

    fn visit(&mut self, id: Id, name: &str, depth: usize) -> Parsed<()> {
        let (pickle, cost) = (self.pickle, name.len() as u64 + GROWTH / 8);
        if depth > DEEPEST || cost > self.room {
            refuse!("it is corrupt: its pickle nests or repeats its contents beyond all reason");
        }
        self.room -= cost;
        let within =
            |key: &dyn std::fmt::Display| if name.is_empty() { key.to_string() } else { format!("{name}.{key}") };
        match &pickle.objects[id] {
            Object::Sequence(items) => {
                items.iter().enumerate().try_for_each(|(at, &item)| self.visit(item, &within(&at), depth + 1))
            }
            Object::Dict(items) => items.chunks(2).enumerate().try_for_each(|(at, item)| {
                let name = match &pickle.objects[item[0]] {
                    Object::Text(key) => within(key),
                    Object::Int(key) => within(key),
                    _ => within(&at),
                };
                self.visit(item[1], &name, depth + 1)
            }),
            &Object::Call { function, arguments } => {
                let kind = pickle.global(function).and_then(|name| name.strip_prefix("torch._utils._rebuild_"));
                match (kind, pickle.sequence(arguments).unwrap_or_default()) {
                    (None, _) => Ok(()),
                    (Some("parameter"), &[data, ..]) => self.visit(data, name, depth + 1),
                    (Some(kind), arguments) => self.add(name, kind == "tensor_v3", arguments),
                }
            }
            _ => Ok(()),
        }
    }

    /// The arguments are the storage, offset, shape and strides; two about gradients; perhaps the dtype; perhaps flags.
    fn add(&mut self, name: &str, has_dtype: bool, arguments: &[Id]) -> Parsed<()> {
        let pickle = self.pickle;
        let sizes = |id: Id| -> Option<Vec<usize>> {
            pickle.sequence(id).filter(|sizes| sizes.len() <= MAX_RANK)?.iter().map(|&size| pickle.size(size)).collect()
        };
        let view = || {
            let &[storage, offset, shape, strides, ..] = arguments else { return None };
            let ((key, stored, _), shape, strides) = (self.storage(storage)?, sizes(shape)?, sizes(strides)?);
            let dtype = if has_dtype { dtype_named(pickle.global(*arguments.get(6)?)?)? } else { stored };
            let view = View { name: name.to_owned(), dtype, offset: pickle.size(offset)?, shape, strides };
            (view.shape.len() == view.strides.len()).then_some((key, view))
        };
        let Some((key, view)) = view() else { refuse!("it is corrupt: the tensor {name:.200} is described wrongly") };
        let flags = arguments.get(6 + usize::from(has_dtype)).map(|&flags| &pickle.objects[flags]);
        if matches!(flags, Some(Object::Dict(flags)) if !flags.is_empty()) {
            refuse!(
                "{name} is a lazily negated or conjugated view. Call `resolve_neg` and `resolve_conj` before saving"
            );
        }
        // A tensor takes far more memory than a name does, and some thirty bytes of an honest file.
        self.room =
            self.room.checked_sub(8 * GROWTH).ok_or("it is corrupt: it repeats its tensors beyond all reason")?;
        self.storages.get_mut(key).expect("every storage was listed").views.push(view);
        Ok(())
    }
}

impl Storage {
    /// Adds the storage's tensors to `state`. They share one buffer, so views cost nothing however large they claim to be.
    fn read(self, stream: &mut Stream<impl Read>, is_big_endian: bool, state: &mut StateDict) -> Parsed<()> {
        let mut bytes = stream.elements(&[self.len], self.dtype, false)?;
        let Some(first) = self.views.first() else { return Ok(()) };
        let (dtype, len) = (first.dtype, bytes.len() / first.dtype.size());
        bytes.truncate(len * dtype.size());
        if is_big_endian {
            bytes.chunks_exact_mut(dtype.size()).for_each(<[u8]>::reverse);
        }
        self.views
            .iter()
            .try_for_each(|view| view.check(dtype, len).map_err(|cause| format!("{}: {cause}", view.name)))?;
        let shape = if first.is_all(len) { &first.shape } else { std::slice::from_ref(&len) };
        let whole = fallible::tensor(&bytes, shape, dtype, Device::Cpu)?;
        for view in &self.views {
            if state.insert(view.name.clone(), view.of(&whole)).is_some() {
                refuse!("it holds two tensors that are both named {}", view.name);
            }
        }
        Ok(())
    }
}

impl View {
    /// The dimensions that move through the storage, with the greatest stride first.
    fn moving(&self) -> Vec<usize> {
        let mut dims: Vec<usize> =
            (0..self.shape.len()).filter(|&dim| self.shape[dim] > 1 && self.strides[dim] > 0).collect();
        dims.sort_by_key(|&dim| Reverse(self.strides[dim]));
        dims
    }

    /// The elements from the first that these dimensions reach to the last. It saturates.
    fn span(&self, dims: &[usize]) -> usize {
        dims.iter()
            .fold(1, |span: usize, &dim| span.saturating_add((self.shape[dim] - 1).saturating_mul(self.strides[dim])))
    }

    /// The sizes after the first `count` moving dimensions have been split off the storage.
    fn partly_split(&self, dims: &[usize], count: usize) -> Vec<usize> {
        dims[..count].iter().map(|&dim| self.shape[dim]).chain([self.span(&dims[count..])]).collect()
    }

    fn check(&self, dtype: DType, len: usize) -> Parsed<()> {
        let (View { shape, strides, offset, .. }, dims) = (self, self.moving());
        check_shape(shape)?;
        if self.dtype != dtype {
            refuse!("it is corrupt: one storage is used as both {dtype} and {}", self.dtype);
        }
        if shape.contains(&0) {
            return Ok(());
        }
        if offset.saturating_add(self.span(&dims)) > len {
            refuse!("it is corrupt: {shape:?} with strides {strides:?} from {offset} passes the end of {len} elements");
        }
        (0..dims.len()).try_for_each(|count| check_shape(&self.partly_split(&dims, count)))
    }

    /// Whether it is the whole storage in row-major order.
    fn is_all(&self, len: usize) -> bool {
        let strides: Vec<i64> = self.strides.iter().map(|&stride| stride as i64).collect();
        layout::numel(&self.shape) == len
            && layout::same_strides(&self.shape, &strides, &layout::row_major(&self.shape))
    }

    fn of(&self, storage: &Tensor) -> Tensor {
        if self.shape.contains(&0) {
            return Tensor::from_bytes(&[], &self.shape, self.dtype);
        }
        if self.is_all(storage.numel()) {
            return storage.reshape(&self.shape);
        }
        let dims = self.moving();
        let mut x = storage.value.reshape(&[storage.numel()]).slice(0, self.offset as i64, 1, self.span(&dims));
        for (at, &dim) in dims.iter().enumerate() {
            let (size, stride, rest) = (self.shape[dim], self.strides[dim] as i64, &dims[at + 1..]);
            x = if rest.is_empty() {
                x.slice(at, 0, stride, size)
            } else {
                x.unfold(at, [size, self.span(rest)], stride, 1)
            };
        }
        let mut order: Vec<usize> = (0..dims.len()).collect();
        order.sort_by_key(|&at| dims[at]);
        let unstretched: Vec<usize> =
            (0..self.shape.len()).map(|dim| if dims.contains(&dim) { self.shape[dim] } else { 1 }).collect();
        Tensor::untracked(x.permute(&order).reshape(&unstretched).expand(&self.shape))
    }
}
