//! The trait that finds a model's state, and all that follows from that.

mod parts;
mod state;

pub use parts::Submodule;
pub(super) use state::modes;
pub(crate) use state::{buffers, folded_state, replace_state, variables};

use super::{
    Buffer, LoadOptions, LoadReport, Mode, Param, StateDict, Summary,
    adapter::{Adapter, AdapterSlot},
    hooks::{HookKey, Hooks},
    packed_state::spread,
};
use crate::{DType, Device, Result, Tensor};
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
        state::without_names(self.named_parameters())
    }

    /// The [`parameters`](Module::parameters), each under its first dotted path.
    fn named_parameters(&self) -> Vec<(String, Param)> {
        state::named_parameters(&self)
    }

    /// This module under an empty path, and then each module in it, a parent before its children.
    fn named_modules(&self) -> Vec<(String, Submodule)> {
        parts::named_modules(&self)
    }

    /// The module at a dotted path, such as `layer4.1.conv2`.
    ///
    /// # Panics
    /// If there is none. The message lists those beside it.
    #[track_caller]
    fn submodule(&self, path: &str) -> Submodule {
        parts::submodule(&self, path)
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
        spread(folded_state(&self))
    }

    /// Loads all or nothing: the error lists the missing, extra and misshapen keys.
    ///
    /// Values take the destination's dtype and device. A tied parameter loads from any of its names. A weight is
    /// quantised afterwards if it is so in `state`.
    fn load_state_dict(&self, state: &StateDict) -> Result<()> {
        state::load(&self, state)
    }

    /// Loads under other names or in part, and reports what became of each key. On an error nothing is loaded.
    fn load_state_dict_with(&self, state: &StateDict, options: LoadOptions) -> Result<LoadReport> {
        let (state, report) = state::fitted(&self, state, options)?;
        self.load_state_dict(&state).map(|()| report)
    }

    /// The parameters' names, shapes and counts, to print.
    fn summary(&self) -> Summary {
        Summary::of(self.named_parameters())
    }

    /// Freezes or thaws every parameter: see [`Param::set_requires_grad`].
    fn set_requires_grad(&self, on: bool) {
        state::set_requires_grad(self.parameters(), on);
    }

    /// Moves the shared values and their gradients, so an optimizer that was made earlier follows.
    #[track_caller]
    fn to(self, device: Device) -> Self
    where
        Self: Sized,
    {
        state::move_to(&self, device);
        self
    }

    /// Casts the float parameters and buffers.
    #[track_caller]
    fn to_dtype(self, dtype: DType) -> Self
    where
        Self: Sized,
    {
        state::cast(&self, dtype);
        self
    }

    /// Turns on what only training does, such as dropout.
    fn train(&self) {
        state::train(&self);
    }

    /// Turns off what only training does.
    fn eval(&self) {
        state::eval(&self);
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

/// A module without its type. The trait's methods are compiled anew for each module, so they leave their work to functions of this.
pub(crate) trait Tree {
    fn show_to(&self, visitor: &mut Visitor<'_>);
    fn key(&self) -> Option<HookKey>;
}

impl<M: Module + ?Sized> Tree for M {
    fn show_to(&self, visitor: &mut Visitor<'_>) {
        self.visit(visitor);
    }

    fn key(&self) -> Option<HookKey> {
        self.hook_key()
    }
}

pub(crate) fn walk(module: &dyn Tree, mut found: impl FnMut(&str, Leaf<'_>)) {
    module.show_to(&mut Visitor { path: String::new(), found: &mut found });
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
