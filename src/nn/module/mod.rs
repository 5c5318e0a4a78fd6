//! The trait that finds a model's state, and all that follows from that.

mod parts;

pub use parts::Submodule;

use super::{
    Buffer, LoadOptions, LoadReport, Mode, Param, StateDict, Summary,
    adapter::{Adapter, AdapterSlot},
    hooks::{HookKey, Hooks},
    mode::TRAINING,
    packed_state::{fold, spread},
    state::Variable,
    state_dict::{self, Variables},
};
use crate::{
    DType, Device, Result, Tensor,
    error::OrPanic,
    graph::Value,
    origin::{enter, require},
    tensor::Packed,
};
use rustc_hash::FxHashSet;
use std::{
    collections::{BTreeMap, HashMap},
    fmt::Display,
    sync::Arc,
};

/// Anything that holds parameters, buffers or a mode. Write `#[derive(Module)]`, or implement [`visit`](Module::visit).
///
/// ```compile_fail
/// use oxyfuse::prelude::*;
///
/// #[derive(Module)]
/// struct Scale {
///     factor: Tensor, // This would be neither trained, moved nor saved: it must be a `Param` or a `Buffer`.
/// }
/// ```
#[diagnostic::on_unimplemented(
    note = "keep a tensor in a `Param` or a `Buffer`, derive `Module` for a part of the model, and mark any other field `#[module(skip)]`"
)]
pub trait Module: Send + Sync {
    /// Shows the visitor each child, in a fixed order.
    fn visit(&self, visitor: &mut Visitor<'_>);

    /// Every parameter, frozen ones too, each once however often it is shared.
    fn parameters(&self) -> Vec<Param> {
        self.named_parameters().into_iter().map(|(_, parameter)| parameter).collect()
    }

    /// The [`parameters`](Module::parameters), each under its first dotted path.
    fn named_parameters(&self) -> Vec<(String, Param)> {
        let (mut named, mut seen) = (Vec::new(), FxHashSet::default());
        walk(self, |path, leaf| match leaf {
            Leaf::Param(parameter) if seen.insert(parameter.identity()) => {
                named.push((path.to_owned(), parameter.clone()))
            }
            _ => {}
        });
        named
    }

    /// This module under an empty path, and then each module in it, a parent before its children.
    fn named_modules(&self) -> Vec<(String, Submodule)> {
        parts::named_modules(self)
    }

    /// The module at a dotted path, such as `layer4.1.conv2`.
    ///
    /// # Panics
    /// If there is none. The message lists those beside it.
    #[track_caller]
    fn submodule(&self, path: &str) -> Submodule {
        parts::submodule(self, path)
    }

    /// Runs `body`, and also gives the last output of the module at each path. Those are tracked, so [`grad`](crate::grad) can
    /// differentiate by them.
    ///
    /// ```
    /// use oxyfuse::prelude::*;
    ///
    /// let model = Sequential::new().add(Linear::new(4, 8)).add(Relu).add(Linear::new(8, 2));
    /// let (logits, hidden) = model.capture(&["1"], || model.forward(&Tensor::ones([3, 4])));
    /// assert_eq!(grad(&logits, &[&hidden[0]])[0].shape(), [3, 8]);
    /// ```
    ///
    /// # Panics
    /// If one of them does not run its hooks: see [`Forward::call`].
    #[track_caller]
    fn capture<R>(&self, paths: &[&str], body: impl FnOnce() -> R) -> (R, Vec<Tensor>)
    where
        Self: Sized,
    {
        parts::capture(self, paths, body)
    }

    /// Runs `body`, in which each output of the module at `path` is replaced by what `hook` makes of it. It panics as
    /// [`capture`](Module::capture) does.
    #[track_caller]
    fn with_forward_hook<R>(
        &self,
        path: &str,
        hook: impl Fn(&Tensor) -> Tensor + 'static,
        body: impl FnOnce() -> R,
    ) -> R
    where
        Self: Sized,
    {
        parts::hooked("with_forward_hook", self, vec![(path, Box::new(hook))], body)
    }

    /// Makes `fresh`, which is built as this module was, a copy that shares nothing with it: the same values, device, dtype,
    /// modes, frozen parts and adapters. No memory is taken until one of the two changes.
    fn deep_copy<M: Module>(&self, fresh: M) -> Result<M>
    where
        Self: Sized,
    {
        parts::copy(self, &fresh).map(|()| fresh)
    }

    /// What a hook knows it by. A pointer or an option gives that of what it holds.
    #[doc(hidden)]
    fn hook_key(&self) -> Option<HookKey> {
        Some(HookKey::of(self))
    }

    /// A snapshot of the parameters and persistent buffers. A tied parameter is there under each of its names.
    ///
    /// A [quantised](crate::quantize) one is its packed words, with `NAME_format` and perhaps `NAME_order` beside it.
    fn state_dict(&self) -> StateDict {
        spread(folded_state(self))
    }

    /// Loads all or nothing: the error lists the missing, extra and misshapen keys.
    ///
    /// Values take the destination's dtype and device. A tied parameter loads from any of its names. A weight is
    /// quantised afterwards if it is so in `state`.
    fn load_state_dict(&self, state: &StateDict) -> Result<()> {
        state_dict::load(expected(self, state), &fold(state)?)
    }

    /// Loads under other names or in part, and reports what became of each key. On an error nothing is loaded.
    fn load_state_dict_with(&self, state: &StateDict, options: LoadOptions) -> Result<LoadReport> {
        let mut state = options.renamed(&fold(state)?)?;
        let report = options.fit(&expected(self, &state), || folded_state(self), &mut state);
        self.load_state_dict(&spread(state)).map(|()| report)
    }

    /// The parameters' names, shapes and counts, to print.
    fn summary(&self) -> Summary {
        Summary::of(self.named_parameters())
    }

    /// Freezes or thaws every parameter: see [`Param::set_requires_grad`].
    fn set_requires_grad(&self, on: bool) {
        self.parameters().iter().for_each(|parameter| Param::set_requires_grad(parameter, on));
    }

    /// Moves the shared values and their gradients, so an optimizer that was made earlier follows.
    #[track_caller]
    fn to(self, device: Device) -> Self
    where
        Self: Sized,
    {
        let _op = enter("to");
        device.check().or_panic();
        convert(&self, |tensor| {
            if let Some(packed) = Packed::behind(&tensor) {
                return packed.to(device).or_panic().tensor();
            }
            // Left a fill, a vector of ones or zeros would give the first step kernels that no later one can use.
            if tensor.ndim() <= 1 && tensor.value.pending_op().is_some_and(|op| op.is_fill()) {
                crate::realize(&[&tensor]);
            }
            tensor.to(device)
        });
        self
    }

    /// Casts the float parameters and buffers.
    #[track_caller]
    fn to_dtype(self, dtype: DType) -> Self
    where
        Self: Sized,
    {
        let _op = enter("to_dtype");
        require!(dtype.is_float(), "a module's dtype must be a float, not {dtype}");
        convert(&self, |tensor| {
            if let Some(packed) = Packed::behind(&tensor) {
                return Packed { dtype, ..packed }.tensor();
            }
            let cast = if tensor.dtype().is_float() { tensor.to_dtype(dtype) } else { tensor };
            crate::realize(&[&cast]);
            cast
        });
        self
    }

    /// Turns on what only training does, such as dropout.
    fn train(&self) {
        modes(self).0.iter().for_each(|mode| mode.set(TRAINING));
    }

    /// Turns off what only training does.
    fn eval(&self) {
        let (modes, leaves) = modes(self);
        modes.iter().for_each(|mode| mode.eval(leaves));
    }
}

/// A module that maps one tensor to another.
pub trait Forward: Module {
    /// Applies the module.
    #[track_caller]
    fn forward(&self, x: &Tensor) -> Tensor;

    /// `forward`, and then the module's [hooks](Module::capture). The built-in layers, and any module in a `Box` or a
    /// `Sequential`, run theirs in `forward` too.
    #[track_caller]
    fn call(&self, x: &Tensor) -> Tensor {
        Hooks::of(self.hook_key()).apply(self.forward(x))
    }
}

/// What [`Module::visit`] shows its children to.
pub struct Visitor<'a> {
    path: String,
    found: &'a mut dyn FnMut(&str, Leaf<'_>),
}

pub(crate) enum Leaf<'a> {
    Param(&'a Param),
    Buffer(&'a Buffer),
    Mode(&'a Mode),
    /// Any child, shown before what it holds.
    Part(&'a dyn Module),
    /// Shown before its parameters, so that an adapter can find it.
    Linear {
        weight: &'a Param,
        slot: &'a AdapterSlot,
    },
}

impl Visitor<'_> {
    /// Visits a child, whose state is named `name.…` under this module's path.
    pub fn child(&mut self, name: &str, module: &dyn Module) {
        let parent = self.path.len();
        if parent > 0 && !name.is_empty() {
            self.path.push('.');
        }
        self.path.push_str(name);
        self.show(Leaf::Part(module));
        module.visit(self);
        self.path.truncate(parent);
    }

    pub(super) fn show(&mut self, leaf: Leaf<'_>) {
        (self.found)(&self.path, leaf);
    }
}

pub(crate) fn walk(module: &(impl Module + ?Sized), mut found: impl FnMut(&str, Leaf<'_>)) {
    module.visit(&mut Visitor { path: String::new(), found: &mut found });
}

fn convert(module: &impl Module, change: impl Fn(Tensor) -> Tensor) {
    walk(module, |_, leaf| match leaf {
        Leaf::Param(parameter) => {
            parameter.variable.replace(&change(parameter.tensor().detach()));
            parameter.set_grad(parameter.grad().map(&change));
        }
        Leaf::Buffer(buffer) => buffer.variable.replace(&change(buffer.tensor())),
        Leaf::Mode(_) | Leaf::Linear { .. } | Leaf::Part(_) => {}
    });
}

/// A module's modes, and how many leaves it has.
pub(super) fn modes(module: &(impl Module + ?Sized)) -> (Vec<Mode>, usize) {
    let (mut modes, mut leaves) = (Vec::new(), 0);
    walk(module, |_, leaf| {
        leaves += usize::from(!matches!(leaf, Leaf::Part(_)));
        if let Leaf::Mode(mode) = leaf {
            modes.push(mode.clone());
        }
    });
    (modes, leaves)
}

/// All that is saved, under every name that it has.
pub(crate) fn variables(module: &(impl Module + ?Sized)) -> Variables {
    variables_with(module, |_| true)
}

/// Its state dict, with each quantised weight as a pending unpacking.
pub(crate) fn folded_state(module: &(impl Module + ?Sized)) -> StateDict {
    let elsewhere = |like: Tensor| Tensor::untracked(Value::elsewhere(like.shape(), like.dtype(), like.device()));
    let stored = |variable: &Variable| variable.stored().unwrap_or_else(|| elsewhere(variable.tensor()));
    variables(module).into_iter().map(|(name, variable)| (name, stored(&variable))).collect()
}

/// All that `state` should give: an optional buffer only if it is there.
fn expected(module: &(impl Module + ?Sized), state: &StateDict) -> Variables {
    variables_with(module, |name| state.contains_key(name))
}

fn variables_with(module: &(impl Module + ?Sized), optional: impl Fn(&str) -> bool) -> Variables {
    let mut variables = Vec::new();
    walk(module, |path, leaf| match leaf {
        Leaf::Param(parameter) => variables.push((path.to_owned(), parameter.variable.clone())),
        Leaf::Buffer(buffer) if buffer.saved && (!buffer.optional || optional(path)) => {
            variables.push((path.to_owned(), buffer.variable.clone()))
        }
        _ => {}
    });
    variables
}

/// Takes values as they are, in any dtype and on any device. There must be one for each name.
pub(crate) fn replace_state(module: &impl Module, state: &StateDict) {
    variables(module).iter().for_each(|(name, variable)| variable.replace(&state[name]));
}

/// Every buffer, saved or not.
pub(crate) fn buffers(module: &(impl Module + ?Sized)) -> Vec<Buffer> {
    let mut buffers = Vec::new();
    walk(module, |_, leaf| {
        if let Leaf::Buffer(buffer) = leaf {
            buffers.push(buffer.clone());
        }
    });
    buffers
}

macro_rules! leaves {
    ($($leaf:ident),+) => {$(
        impl Module for $leaf {
            fn visit(&self, visitor: &mut Visitor<'_>) {
                visitor.show(Leaf::$leaf(self));
            }
        }
    )+};
}

leaves!(Param, Buffer, Mode);

impl Module for AdapterSlot {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        let Some(adapter) = self.get() else { return };
        visitor.child(Adapter::DOWN, &adapter.down);
        visitor.child(Adapter::UP, &adapter.up);
        visitor.child(Adapter::SCALE, &adapter.scale);
        visitor.child("lora_dropout", &adapter.mode);
    }
}

macro_rules! pointers {
    ($($pointer:ty),+) => {$(
        impl<M: Module + ?Sized> Module for $pointer {
            fn visit(&self, visitor: &mut Visitor<'_>) {
                M::visit(self, visitor);
            }

            fn hook_key(&self) -> Option<HookKey> {
                M::hook_key(self).map(|inner| inner.behind(self))
            }
        }

        impl<M: Forward + ?Sized> Forward for $pointer {
            fn forward(&self, x: &Tensor) -> Tensor {
                Hooks::of(Module::hook_key(self)).apply(M::forward(self, x))
            }
        }
    )+};
}

pointers!(Box<M>, Arc<M>, &M);

impl<M: Module> Module for Option<M> {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        self.iter().for_each(|module| module.visit(visitor));
    }

    fn hook_key(&self) -> Option<HookKey> {
        self.as_ref()?.hook_key()
    }
}

impl<M: Module> Module for [M] {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        self.iter().enumerate().for_each(|(index, module)| visitor.child(&index.to_string(), module));
    }
}

impl<M: Module> Module for Vec<M> {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        self[..].visit(visitor);
    }
}

impl<M: Module, const N: usize> Module for [M; N] {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        self[..].visit(visitor);
    }
}

impl<K: Display + Send + Sync, M: Module> Module for BTreeMap<K, M> {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        self.iter().for_each(|(key, module)| visitor.child(&key.to_string(), module));
    }
}

/// In the order of its keys' text, as its own differs from run to run.
impl<K: Display + Send + Sync, M: Module, S: Send + Sync> Module for HashMap<K, M, S> {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        let sorted: BTreeMap<String, &M> = self.iter().map(|(key, module)| (key.to_string(), module)).collect();
        sorted.into_iter().for_each(|(key, module)| visitor.child(&key, module));
    }
}

macro_rules! tuples {
    ($(($($field:tt $part:ident)+))+) => {$(
        impl<$($part: Module),+> Module for ($($part,)+) {
            fn visit(&self, visitor: &mut Visitor<'_>) {
                $(visitor.child(stringify!($field), &self.$field);)+
            }
        }
    )+};
}

tuples!((0 A 1 B) (0 A 1 B 2 C) (0 A 1 B 2 C 3 D) (0 A 1 B 2 C 3 D 4 E) (0 A 1 B 2 C 3 D 4 E 5 F));
