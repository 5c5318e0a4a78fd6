//! Finding the tensors in a PyTorch file's pickle, and naming them.

use super::storage::{Storage, View};
use crate::{
    DType,
    io::{
        found::{Found, Unreadable},
        pickle::{Id, Object, Pickle},
        stream::{Parsed, refuse},
    },
    layout::MAX_RANK,
};
use std::{
    collections::{BTreeMap, HashSet},
    fmt::Display,
};

const DEEPEST: usize = 32;
/// The room for names, however large the file. It is enough for the tensors of the largest pickle.
const MOST_ROOM: u64 = 128 << 20;
/// A tensor takes far more memory than a name does, and some thirty bytes of an honest file.
const TENSOR_COST: usize = 512;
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
        "float8_e4m3fn" => DType::F8E4M3,
        "float8_e5m2" => DType::F8E5M2,
        "float16" | "HalfStorage" => DType::F16,
        "bfloat16" | "BFloat16Storage" => DType::BF16,
        "float32" | "FloatStorage" => DType::F32,
        "float64" | "DoubleStorage" => DType::F64,
        _ => return None,
    })
}

/// Also of the storages that have no dtype here, since the old format must step over them.
fn element_size(storage: &str) -> Option<usize> {
    match storage.strip_prefix("torch.")? {
        "QInt8Storage" | "QUInt8Storage" | "QUInt4x2Storage" | "QUInt2x4Storage" => Some(1),
        "QInt32Storage" => Some(4),
        "ComplexFloatStorage" => Some(8),
        "ComplexDoubleStorage" => Some(16),
        _ => dtype_named(storage).map(DType::size),
    }
}

/// What the pickle says of a storage.
struct Reference<'a> {
    key: &'a str,
    class: &'a str,
    len: usize,
    /// Before PyTorch 1.0, a tensor's storage could start within a larger one.
    start: usize,
}

/// A walk through the pickle's dicts, lists and modules.
pub(super) struct Contents<'a> {
    pickle: &'a Pickle,
    /// By key, each with the tensors that show it.
    pub storages: BTreeMap<&'a str, Storage>,
    /// So far, the tensors that cannot be read.
    pub found: Found,
    tensors: usize,
    /// The objects that are known to hold no tensor, and those that the walk is within.
    is_closed: Vec<bool>,
    /// Whether to look into objects of unknown classes.
    opens_objects: bool,
    /// The work that may still be done, mostly in bytes of names. A pickle can hold one dict many times over.
    room: u64,
}

impl<'a> Contents<'a> {
    /// A bare tensor is named `stem`.
    pub fn of(pickle: &'a Pickle, stem: &str, room: u64) -> Parsed<Contents<'a>> {
        // Unknown objects are passed over where they lie beside tensors. Otherwise the weights must be in them.
        for opens_objects in [false, true] {
            let contents = Contents::walk(pickle, stem, room.min(MOST_ROOM), opens_objects)?;
            if contents.tensors > 0 {
                return Ok(contents);
            }
        }
        match (0..pickle.objects.len()).rev().find_map(|id| pickle.call(id)) {
            Some((function, _)) => {
                refuse!("it holds no tensors. It refers to {}, and nothing in it was run", function.escape_debug())
            }
            None if matches!(pickle.objects[pickle.root], Object::Dict(_)) => Contents::walk(pickle, stem, room, false),
            None => refuse!("it holds no tensors"),
        }
    }

    fn walk(pickle: &'a Pickle, stem: &str, room: u64, opens_objects: bool) -> Parsed<Contents<'a>> {
        let is_leaf = |object| !matches!(object, &(Object::Sequence(_) | Object::Dict(_) | Object::Call { .. }));
        let (is_closed, found) = (pickle.objects.iter().map(is_leaf).collect(), Found::default());
        let mut contents =
            Contents { pickle, storages: BTreeMap::new(), found, tensors: 0, is_closed, opens_objects, room };
        (0..pickle.objects.len()).try_for_each(|id| contents.list_storage(id))?;
        contents.visit(pickle.root, if contents.tensor_call(pickle.root).is_some() { stem } else { "" }, 0)?;
        Ok(contents)
    }

    fn list_storage(&mut self, id: Id) -> Parsed<()> {
        let (pickle, &Object::Persistent(fields)) = (self.pickle, &self.pickle.objects[id]) else { return Ok(()) };
        // The old format also keeps the source of a module's class in this way.
        if pickle.sequence(fields).and_then(|fields| pickle.text(*fields.first()?)) == Some("module") {
            return Ok(());
        }
        let Reference { key, class, len, .. } =
            self.reference(id).ok_or("it is corrupt: a storage is described wrongly")?;
        let Some(element_size) = element_size(class) else {
            refuse!("it has a storage of the unknown class {}", class.escape_debug())
        };
        self.storages.entry(key).or_insert(Storage { len, element_size, views: Vec::new() });
        Ok(())
    }

    fn reference(&self, id: Id) -> Option<Reference<'a>> {
        let (pickle, &Object::Persistent(fields)) = (self.pickle, &self.pickle.objects[id]) else { return None };
        let &[_, class, key, _location, len, ref window @ ..] = pickle.sequence(fields)? else { return None };
        let start = match window.first().filter(|&&window| !matches!(pickle.objects[window], Object::None)) {
            Some(&window) => pickle.size(*pickle.sequence(window)?.get(1)?)?,
            None => 0,
        };
        let key = pickle.text(key).filter(|key| key.len() <= LONGEST_KEY)?;
        Some(Reference { key, class: pickle.global(class)?, len: pickle.size(len)?, start })
    }

    fn spend(&mut self, cost: usize) -> Parsed<()> {
        let left = self.room.checked_sub(cost as u64);
        self.room = left.ok_or("it is corrupt: its pickle repeats its contents beyond all reason")?;
        Ok(())
    }

    fn visit(&mut self, id: Id, name: &str, depth: usize) -> Parsed<()> {
        if std::mem::replace(&mut self.is_closed[id], true) {
            return Ok(());
        }
        if depth > DEEPEST {
            refuse!("its pickle nests deeper than {DEEPEST} levels");
        }
        self.spend(name.len() + 8)?;
        let (pickle, before, depth) = (self.pickle, self.tensors, depth + 1);
        match &pickle.objects[id] {
            Object::Sequence(items) => {
                items.iter().enumerate().try_for_each(|(at, &item)| self.visit_item(item, name, &at, depth))?;
            }
            Object::Dict(items) => {
                for (at, item) in items.chunks(2).enumerate() {
                    let key: &dyn Display = match &pickle.objects[item[0]] {
                        Object::Text(key) => key,
                        Object::Int(key) => key,
                        _ => &at,
                    };
                    self.visit_item(item[1], name, key, depth)?;
                }
            }
            &Object::Call { arguments, state, .. } => match self.tensor_call(id) {
                Some((kind, arguments)) => self.add(name, kind, arguments)?,
                None => self.visit_object(arguments, state, name, depth)?,
            },
            _ => {}
        }
        self.is_closed[id] = self.tensors == before;
        Ok(())
    }

    fn visit_item(&mut self, id: Id, name: &str, key: &dyn Display, depth: usize) -> Parsed<()> {
        match (self.is_closed[id], name) {
            (true, _) => self.spend(1),
            (false, "") => self.visit(id, &key.to_string(), depth),
            (false, _) => self.visit(id, &format!("{name}.{key}"), depth),
        }
    }

    /// An `nn.Module` is known by its attributes, and gives what its `state_dict` would.
    fn visit_object(&mut self, arguments: Id, state: Id, name: &str, depth: usize) -> Parsed<()> {
        let pickle = self.pickle;
        self.spend(pickle.attributes(state).count())?;
        let attribute = |wanted| pickle.attributes(state).find(|&(key, _)| key == Some(wanted)).map(|(_, id)| id);
        if let [Some(parameters), Some(buffers), Some(modules)] = ["_parameters", "_buffers", "_modules"].map(attribute)
        {
            let unsaved =
                attribute("_non_persistent_buffers_set").and_then(|id| pickle.sequence(id)).unwrap_or_default();
            let unsaved = unsaved.iter().map(|&id| pickle.text(id).unwrap_or_default());
            let unsaved: HashSet<&str> =
                unsaved.map(|key| self.spend(key.len() + 1).map(|()| key)).collect::<Parsed<_>>()?;
            for (key, id) in [parameters, buffers, modules].into_iter().flat_map(|dict| pickle.attributes(dict)) {
                let key = key.unwrap_or_default();
                self.spend(key.len() + 1)?;
                if !unsaved.contains(key) {
                    self.visit_item(id, name, &key, depth)?;
                }
            }
        } else if self.opens_objects {
            self.visit(arguments, name, depth)?;
            match pickle.sequence(state) {
                // A class with slots has them in a second dict.
                Some(&[plain, slots]) if matches!(pickle.objects[slots], Object::Dict(_)) => {
                    [plain, slots].into_iter().try_for_each(|dict| self.visit(dict, name, depth))?;
                }
                _ => self.visit(state, name, depth)?,
            }
        }
        Ok(())
    }

    /// The `KIND` and the arguments of the `_rebuild_KIND` that makes a tensor, within any parameter or subclass.
    fn tensor_call(&self, id: Id) -> Option<(&'a str, &'a [Id])> {
        let (pickle, mut call) = (self.pickle, self.pickle.call(id)?);
        for _ in 0..DEEPEST {
            call = match call {
                (
                    "torch._tensor._rebuild_from_type_v2"
                    | "torch._tensor._rebuild_from_type"
                    | "torch.tensor._rebuild_from_type",
                    &[function, _class, arguments, ..],
                ) => (pickle.global(function)?, pickle.sequence(arguments)?),
                (
                    "torch._utils._rebuild_parameter"
                    | "torch._utils._rebuild_parameter_with_state"
                    | "torch._utils._rebuild_device_tensor_from_cpu_tensor"
                    | "torch.nn.parameter.Parameter",
                    &[data, ..],
                ) => pickle.call(data)?,
                (function, arguments) => return Some((function.strip_prefix("torch._utils._rebuild_")?, arguments)),
            };
        }
        None
    }

    fn sizes(&self, id: Id) -> Option<Vec<usize>> {
        let sizes = self.pickle.sequence(id).filter(|sizes| sizes.len() <= MAX_RANK)?;
        sizes.iter().map(|&size| self.pickle.size(size)).collect()
    }

    fn add(&mut self, name: &str, kind: &str, arguments: &[Id]) -> Parsed<()> {
        self.spend(TENSOR_COST)?;
        self.tensors += 1;
        let what = match kind {
            "tensor" | "tensor_v2" | "tensor_v3" => match self.view(name, kind == "tensor_v3", arguments) {
                Some(Ok((key, view))) => {
                    self.storages.get_mut(key).ok_or("it is corrupt: a storage is described wrongly")?.views.push(view);
                    return Ok(());
                }
                Some(Err(what)) => what,
                None => refuse!("it is corrupt: the tensor {name:.200} is described wrongly"),
            },
            "sparse_tensor" | "sparse_csr_tensor" => "is sparse. Call `to_dense` before saving".to_owned(),
            "qtensor" => "is quantised. Call `dequantize` before saving".to_owned(),
            "meta_tensor_no_storage" => "was on the meta device, and has no values".to_owned(),
            _ => format!(
                "is a {:.40}, which oxyfuse cannot read. Save a plain tensor",
                kind.escape_default().to_string()
            ),
        };
        // Each kind has its shape as the first tuple of sizes. A sparse tensor's is among its parts.
        let parts = arguments.get(1).and_then(|&parts| self.pickle.sequence(parts)).unwrap_or_default();
        let shape = arguments.iter().take(3).chain(parts.iter().take(4)).find_map(|&id| self.sizes(id));
        self.found.add(name, Err(Unreadable { shape: shape.unwrap_or_default(), what }))
    }

    /// The view and its storage's key, or why it cannot be read; or nothing if it is corrupt.
    ///
    /// The arguments are the storage, offset, shape and strides; two about gradients; perhaps the dtype; perhaps flags.
    fn view(&self, name: &str, has_dtype: bool, arguments: &[Id]) -> Option<Result<(&'a str, View), String>> {
        let (pickle, &[storage, offset, shape, strides, ..]) = (self.pickle, arguments) else { return None };
        let (storage, shape, strides) = (self.reference(storage)?, self.sizes(shape)?, self.sizes(strides)?);
        let stored = if has_dtype { pickle.global(*arguments.get(6)?)? } else { storage.class };
        let Some(dtype) = dtype_named(stored) else {
            return Some(Err(format!("is {:.60}, which oxyfuse has no dtype for", stored.trim_end_matches("Storage"))));
        };
        let flags = arguments.get(6 + usize::from(has_dtype)).map(|&flags| &pickle.objects[flags]);
        if matches!(flags, Some(Object::Dict(flags)) if !flags.is_empty()) {
            return Some(Err("is a lazily negated view. Call `resolve_neg` before saving".to_owned()));
        }
        let offset = pickle.size(offset)?.checked_add(storage.start)?;
        let view = View { name: name.to_owned(), dtype, offset, shape, strides };
        (view.shape.len() == view.strides.len()).then_some(Ok((storage.key, view)))
    }
}
