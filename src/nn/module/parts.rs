//! The parts of a model by their paths: their state, and their outputs.

use super::{Leaf, Module, Tree, Visitor, folded_state, walk};
use crate::{
    Result, Tensor,
    nn::{
        Adapter, AdapterSlot, Buffer, Mode, Param, check_fit,
        hooks::{Hook, HookKey, with_hooks},
    },
    origin::{enter, fail, require},
};
use rustc_hash::FxHashMap;
use std::{any::type_name, cell::RefCell, fmt, rc::Rc, sync::Arc};

/// A part of a model, as a module that shares its parameters, buffers and modes.
#[derive(Clone)]
pub struct Submodule {
    type_name: &'static str,
    /// Each under its path from here.
    leaves: Vec<(String, Owned)>,
}

#[derive(Clone)]
enum Owned {
    Param(Param),
    Buffer(Buffer),
    Mode(Mode),
    Linear(Param, AdapterSlot),
}

impl Submodule {
    /// The name of its type without its path, such as `Conv2d`, or else `tuple` or `array`.
    pub fn kind(&self) -> &'static str {
        let name = self.type_name.split('<').next().unwrap_or_default();
        match name.as_bytes() {
            [b'(', ..] => "tuple",
            [b'[', ..] => "array",
            _ => name.rsplit("::").next().unwrap_or(name),
        }
    }
}

impl Module for Submodule {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        self.leaves.iter().for_each(|(path, leaf)| visitor.child(path, leaf));
    }
}

impl Module for Owned {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        visitor.show(match self {
            Owned::Param(parameter) => Leaf::Param(parameter),
            Owned::Buffer(buffer) => Leaf::Buffer(buffer),
            Owned::Mode(mode) => Leaf::Mode(mode),
            Owned::Linear(weight, slot) => Leaf::Linear { weight, slot },
        });
    }

    fn hook_key(&self) -> Option<HookKey> {
        None
    }
}

impl fmt::Debug for Submodule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple(self.kind()).field(&self.named_parameters()).finish()
    }
}

fn leaves(model: &dyn Tree) -> Vec<(String, Owned)> {
    let mut leaves = Vec::new();
    walk(model, |path, leaf| {
        leaves.push((
            path.to_owned(),
            match leaf {
                Leaf::Param(parameter) => Owned::Param(parameter.clone()),
                Leaf::Buffer(buffer) => Owned::Buffer(buffer.clone()),
                Leaf::Mode(mode) => Owned::Mode(mode.clone()),
                Leaf::Linear { weight, slot } => Owned::Linear(weight.clone(), slot.clone()),
                Leaf::Part(_) => return,
            },
        ))
    });
    leaves
}

/// The model and each module in it. Of several under one path, the outermost counts.
fn parts(model: &dyn Tree) -> Vec<(String, HookKey)> {
    let state = [type_name::<Param>(), type_name::<Buffer>(), type_name::<Mode>()];
    let mut parts = Vec::from_iter(model.key().map(|own| (String::new(), own)));
    walk(model, |path, leaf| {
        if let Leaf::Part(part) = leaf
            && parts.last().is_none_or(|(last, _)| last != path)
        {
            parts.extend(
                part.hook_key().filter(|part| !state.contains(&part.type_name)).map(|part| (path.to_owned(), part)),
            );
        }
    });
    parts
}

fn under(path: &str, part: HookKey, leaves: &[(String, Owned)]) -> Submodule {
    let inner = |name: &str| match name.strip_prefix(path)? {
        rest if path.is_empty() || rest.is_empty() => Some(rest.to_owned()),
        rest => rest.strip_prefix('.').map(str::to_owned),
    };
    let leaves = leaves.iter().filter_map(|(name, leaf)| Some((inner(name)?, leaf.clone())));
    Submodule { type_name: part.type_name, leaves: leaves.collect() }
}

pub(super) fn named_modules(model: &dyn Tree) -> Vec<(String, Submodule)> {
    let leaves = leaves(model);
    parts(model).into_iter().map(|(path, part)| (path.clone(), under(&path, part, &leaves))).collect()
}

#[track_caller]
fn find(parts: &[(String, HookKey)], path: &str) -> HookKey {
    if let Some((_, part)) = parts.iter().find(|(known, _)| known == path) {
        return *part;
    }
    let parent = |path: &str| path.rsplit_once('.').map_or("", |(parent, _)| parent).to_owned();
    let beside =
        parts.iter().map(|(known, _)| known).filter(|known| !known.is_empty() && parent(known) == parent(path));
    fail!("there is no module {path:?}. Beside it are {:?}", Vec::from_iter(beside))
}

#[track_caller]
pub(super) fn submodule(model: &dyn Tree, path: &str) -> Submodule {
    let _op = enter("submodule");
    under(path, find(&parts(model), path), &leaves(model))
}

type Change = Box<dyn Fn(&Tensor) -> Tensor>;

#[track_caller]
pub(super) fn hooked<R>(
    op: &'static str,
    model: &dyn Tree,
    changes: Vec<(&str, Change)>,
    body: impl FnOnce() -> R,
) -> R {
    let (scope, parts, mut hooks, mut paths) = (enter(op), parts(model), Vec::new(), Vec::new());
    for (path, change) in changes {
        let module = find(&parts, path);
        let is_unclear = module.is_empty && parts.iter().filter(|(_, other)| *other == module).count() > 1;
        require!(!is_unclear, "{path:?} has no state to tell it from another of its type. Keep it in a `Box`");
        hooks.push(Rc::new(Hook { module, change, is_due: false.into(), calls: 0.into() }));
        paths.push(path);
    }
    drop(scope);
    let (result, _op) = (with_hooks(&hooks, body), enter(op));
    if let Some(at) = hooks.iter().position(|hook| hook.calls.get() == 0) {
        fail!(
            "{:?} did not run on this thread. A module of your own runs its hooks if it is in a `Box` or a `Sequential`, or is \
             applied with `call` in place of `forward`",
            paths[at]
        );
    }
    result
}

#[track_caller]
pub(super) fn capture<R>(model: &dyn Tree, paths: &[&str], body: impl FnOnce() -> R) -> (R, Vec<Tensor>) {
    let outputs = Rc::new(RefCell::new(vec![None; paths.len()]));
    let keep = |at: usize| -> Change {
        let outputs = outputs.clone();
        Box::new(move |output| {
            let kept = if output.dtype().is_float() { output.tracked() } else { output.clone() };
            outputs.borrow_mut()[at].insert(kept).clone()
        })
    };
    let result = hooked("capture", model, paths.iter().enumerate().map(|(at, path)| (*path, keep(at))).collect(), body);
    (result, outputs.take().into_iter().flatten().collect())
}

pub(super) fn copy(from: &dyn Tree, to: &dyn Tree) -> Result<()> {
    let own: FxHashMap<(String, bool), Owned> =
        leaves(from).into_iter().map(|(path, leaf)| ((path, matches!(leaf, Owned::Linear(..))), leaf)).collect();
    for (path, leaf) in leaves(to) {
        if let (Some(Owned::Linear(_, source)), Owned::Linear(_, slot)) = (own.get(&(path, true)), leaf) {
            slot.set(source.get().map(|adapter| {
                let [down, up] = [&adapter.down, &adapter.up].map(|matrix| Param::new(matrix.tensor()));
                Arc::new(Adapter {
                    down,
                    up,
                    scale: Buffer::new(adapter.scale.tensor()),
                    dropout: adapter.dropout,
                    mode: Mode::new(),
                })
            }));
        }
    }
    check_fit(&folded_state(from), &folded_state(to))?;
    for (path, leaf) in leaves(to) {
        match (own.get(&(path, false)), leaf) {
            (Some(Owned::Param(source)), Owned::Param(parameter)) => {
                parameter.replace(&source.tensor());
                parameter.set_requires_grad(source.tensor().requires_grad());
            }
            (Some(Owned::Buffer(source)), Owned::Buffer(buffer)) => buffer.replace(&source.tensor()),
            (Some(Owned::Mode(source)), Owned::Mode(mode)) => mode.set(source.get()),
            _ => {}
        }
    }
    Ok(())
}
