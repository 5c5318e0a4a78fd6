//! The only things that are shared and mutable: parameters and buffers, beside the training mode.

use super::{
    gradient_hook::GradientHook,
    placement::{Placement, Weights},
};
use crate::{
    Tensor,
    graph::{Node, Value},
    origin::{enter, require},
    runtime::{self, Journaled},
    shield::shield,
    tensor::{GradCell, Packed},
};
use parking_lot::Mutex;
use scopeguard::guard;
use smallvec::SmallVec;
use std::{
    cell::RefCell,
    fmt,
    panic::{RefUnwindSafe, UnwindSafe},
    sync::{Arc, Weak},
};

thread_local! {
    static CONDITION: RefCell<Option<Tensor>> = const { RefCell::new(None) };
}

/// Runs `body` so that each `set` in it takes effect only if this one Bool turns out true.
pub(crate) fn with_condition<R>(condition: Option<Tensor>, body: impl FnOnce() -> R) -> R {
    let _outer = (guard(CONDITION.replace(condition), |outer| CONDITION.set(outer)), shield(&CONDITION));
    body()
}

/// What a `set` on this thread depends on.
pub(crate) fn condition() -> Option<Tensor> {
    CONDITION.with_borrow(Option::clone)
}

/// A tensor that can be replaced. The next step computes the replacement or, if it fails, takes it back.
pub(crate) struct Variable(Mutex<Current>);

struct Current {
    tensor: Tensor,
    /// Set if it is quantised. `tensor` is then only for its shape and place, and is never handed out.
    packed: Option<Packed>,
    /// Where gradients go, unless it is frozen or a buffer.
    sink: Option<Arc<GradCell>>,
    fallback: Fallback,
    journal: Option<usize>,
    placement: Placement,
}

/// What a failed step goes back to: the oldest value since the last step that has not been overwritten.
#[derive(Default)]
struct Fallback {
    /// Weak, so that an update can overwrite one. Until then the update holds it.
    values: SmallVec<[Weak<Node>; 1]>,
    /// Holds the oldest in place of an update that may not.
    keeper: Option<Value>,
}

impl Fallback {
    fn note(&mut self, old: &Value, new: &Value) {
        if is_computed(old) {
            *self = Fallback::default();
        }
        if self.keeper.is_none() {
            self.values.push(old.downgrade());
            self.keeper = if is_made_from(new, old, 3) { None } else { self.oldest() };
        }
    }

    fn oldest(&self) -> Option<Value> {
        self.values.iter().find_map(Value::upgrade)
    }
}

/// Whether `value` is pending on `source` through at most `depth` ops.
fn is_made_from(value: &Value, source: &Value, depth: usize) -> bool {
    let look = |_, inputs: &[Value]| {
        inputs.iter().any(|input| input.sequence == source.sequence)
            || (depth > 1 && inputs.iter().any(|input| is_made_from(input, source, depth - 1)))
    };
    value.if_pending(look) == Some(true)
}

fn is_computed(value: &Value) -> bool {
    value.computed().is_some() && value.failure().is_none()
}

impl Current {
    /// Takes one with no history, and gives the one before.
    fn hold(&mut self, value: Tensor) -> Tensor {
        let value = if self.placement.lacks_weights() { Tensor::zeros_like(&value) } else { value.into_floats() };
        self.placement.weights.iter_mut().for_each(Weights::change);
        self.packed = None;
        let value = match &self.sink {
            Some(sink) if value.dtype().is_float() => value.leaf(sink.clone()),
            _ => value,
        };
        std::mem::replace(&mut self.tensor, value)
    }
}

impl Variable {
    fn new(value: &Tensor, sink: Option<Arc<GradCell>>) -> Arc<Variable> {
        let (value, (fallback, placement)) = (&Tensor::untracked(value.value.present_for_good()), Default::default());
        let mut current = Current { tensor: value.clone(), packed: None, sink, fallback, journal: None, placement };
        _ = current.hold(value.clone());
        Arc::new(Variable(Mutex::new(current)))
    }

    pub fn tensor(&self) -> Tensor {
        let current = self.0.lock();
        match (&current.placement.weights, &current.packed) {
            (Some(weights), _) if !weights.is_open => weights.stand_in(&current.tensor),
            (_, Some(packed)) => packed.tensor(),
            _ => current.tensor.clone(),
        }
    }

    /// The value as this rank has it, or `None` if only another rank does.
    pub fn stored(&self) -> Option<Tensor> {
        let current = self.0.lock();
        let tensor = current.packed.as_ref().map_or_else(|| current.tensor.detach(), Packed::tensor);
        (!current.placement.lacks_weights()).then_some(tensor)
    }

    pub fn with_placement<R>(&self, body: impl FnOnce(&mut Placement) -> R) -> R {
        body(&mut self.0.lock().placement)
    }

    #[track_caller]
    fn set(self: &Arc<Self>, value: &Tensor, can_be_undone: bool) {
        let _op = enter("set");
        // Not under the lock, as recording may start work, which may look at the journal.
        let value = Tensor::untracked(value.value.present_for_good());
        let chosen = condition().map(|holds| {
            let old = self.tensor();
            require_same_type(&value, &old);
            holds.to(value.device()).if_else(&value, &old).detach()
        });
        let mut current = self.0.lock();
        require_same_type(&value, &current.tensor);
        let old = current.hold(chosen.unwrap_or(value)).value;
        let Current { tensor, fallback, .. } = &mut *current;
        if can_be_undone && !is_computed(&tensor.value) {
            fallback.note(&old, &tensor.value);
        } else {
            *fallback = Fallback::default();
        }
        runtime::note_change(self, &mut current.journal);
    }

    /// Takes a value of any dtype and device, for good. A pending unpacking makes it quantised, and frozen.
    pub fn replace(&self, value: &Tensor) {
        let value = &Tensor::untracked(value.value.present_for_good());
        let mut current = self.0.lock();
        match Packed::behind(value) {
            Some(packed) => (current.tensor, current.packed, current.sink) = (packed.tensor(), Some(packed), None),
            None => _ = current.hold(value.clone()),
        }
        current.fallback = Fallback::default();
    }
}

#[track_caller]
fn require_same_type(new: &Tensor, old: &Tensor) {
    let describe = |x: &Tensor| format!("{}{:?} on {}", x.dtype(), x.shape(), x.device());
    let same = (new.shape(), new.dtype(), new.device()) == (old.shape(), old.dtype(), old.device());
    require!(same, "the value is {}, but it must be {}", describe(new), describe(old));
}

impl Journaled for Variable {
    fn to_compute(&self) -> Option<Value> {
        let mut current = self.0.lock();
        // Something else may hold it after all. If that is the update, a second handle would stop the overwrite.
        let Current { tensor, packed, fallback, placement, .. } = &mut *current;
        fallback.keeper.take_if(|old| old.handles() > 1 && tensor.value.failure().is_none());
        (packed.is_none() && !placement.lacks_weights()).then(|| tensor.value.clone())
    }

    fn hold_fallback(&self, is_doomed: &dyn Fn(&Value) -> bool) {
        let Current { tensor, fallback, .. } = &mut *self.0.lock();
        if is_doomed(&tensor.value) {
            fallback.keeper = fallback.oldest();
        }
    }

    fn settle(&self, holds: bool) {
        let mut current = self.0.lock();
        current.journal = None;
        let fallback = std::mem::take(&mut current.fallback);
        if !holds
            && !is_computed(&current.tensor.value)
            && let Some(earlier) = fallback.oldest()
        {
            _ = current.hold(Tensor::untracked(earlier));
        }
    }
}

/// A tensor that is trained. A clone shares the value and the gradient, which is how weights are tied.
#[derive(Clone)]
pub struct Param {
    pub(crate) variable: Arc<Variable>,
    pub(crate) grad: Arc<GradCell>,
    hooks: Arc<Mutex<Vec<Weak<dyn GradientHook>>>>,
    /// Whether `save` writes this matrix transposed, as the published model has it.
    pub(crate) is_saved_transposed: bool,
    /// Whether this embedding also gives the logits, in a model that lists it only once.
    pub(crate) is_also_head: bool,
}

impl Param {
    /// A parameter that starts at `value`, without its history.
    #[track_caller]
    pub fn new(value: Tensor) -> Param {
        let (_op, grad) = (enter("Param::new"), Arc::<GradCell>::default());
        require!(value.dtype().is_float(), "only floats can be trained, not {}. Use a `Buffer`", value.dtype());
        Param {
            variable: Variable::new(&value, Some(grad.clone())),
            grad,
            hooks: Arc::default(),
            is_saved_transposed: false,
            is_also_head: false,
        }
    }

    /// The current value: the same leaf until the next [`set`](Param::set), and tracked unless frozen.
    pub fn tensor(&self) -> Tensor {
        self.variable.tensor()
    }

    /// Replaces the value, without its history.
    ///
    /// # Panics
    /// On another shape, dtype or device.
    #[track_caller]
    pub fn set(&self, value: Tensor) {
        // Before there are gradients, a change is an initialisation or the end of the last step, such as a clamp.
        self.variable.set(&value, runtime::step_has_begun());
    }

    /// The sum of the gradients since they were last cleared.
    pub fn grad(&self) -> Option<Tensor> {
        self.grad.lock().clone()
    }

    /// Replaces or clears the gradient.
    ///
    /// # Panics
    /// On another shape, dtype or device than the value's.
    #[track_caller]
    pub fn set_grad(&self, grad: Option<Tensor>) {
        let _op = enter("set_grad");
        if let Some(grad) = &grad {
            require_same_type(grad, &self.tensor());
        }
        if grad.is_none() {
            self.variable
                .with_placement(|placement| placement.weights.iter().for_each(|own| *own.unsent.lock() = None));
        }
        *self.grad.lock() = grad.as_ref().map(Tensor::detach);
    }

    /// Freezes the parameter or thaws it. A frozen one gets no gradient, so optimizers pass over it. A
    /// [quantised](crate::quantize) one thaws to floats.
    pub fn set_requires_grad(&self, on: bool) {
        let mut current = self.variable.0.lock();
        if current.sink.is_some() != on {
            current.sink = on.then(|| self.grad.clone());
            let value = current.tensor.clone();
            _ = current.hold(value.detach());
        }
    }

    /// Takes a value of any dtype and device. A failed step does not undo this.
    pub(crate) fn replace(&self, value: &Tensor) {
        self.variable.replace(value);
    }

    /// Whether another rank updates it.
    pub(crate) fn is_foreign(&self) -> bool {
        self.variable.with_placement(|placement| placement.is_foreign)
    }

    /// What an optimizer shows of the `state` that it keeps for this parameter: nothing, if another rank updates it.
    pub(crate) fn shown_state(&self, state: Tensor) -> Tensor {
        match self.is_foreign() {
            true => Tensor::untracked(Value::elsewhere(state.shape(), state.dtype(), state.device())),
            false => state,
        }
    }

    /// The same for a parameter and all its clones.
    pub(crate) fn identity(&self) -> usize {
        Arc::as_ptr(&self.variable).addr()
    }

    /// It applies to all clones, for as long as something else holds it.
    pub(crate) fn add_hook(&self, hook: &Arc<impl GradientHook>) {
        let mut hooks = self.hooks.lock();
        hooks.retain(|known| known.strong_count() > 0);
        hooks.push(Arc::downgrade(hook) as _);
    }
}

/// Each hook of these parameters once, in the order that they are met.
pub(crate) fn hooks_of(parameters: &[Param]) -> Vec<Arc<dyn GradientHook>> {
    let mut hooks = Vec::new();
    for parameter in parameters {
        for hook in parameter.hooks.lock().iter().filter_map(Weak::upgrade) {
            if !hooks.iter().any(|known| Arc::ptr_eq(known, &hook)) {
                hooks.push(hook);
            }
        }
    }
    hooks
}

/// State that is moved and saved but not trained, such as a running mean. A clone shares the value.
#[derive(Clone)]
pub struct Buffer {
    pub(super) variable: Arc<Variable>,
    pub(super) saved: bool,
    /// Whether a state dict that lacks it still loads.
    pub(super) optional: bool,
}

impl Buffer {
    /// A buffer that starts at `value`, without its history.
    pub fn new(value: Tensor) -> Buffer {
        Buffer { variable: Variable::new(&value, None), saved: true, optional: false }
    }

    /// It keeps its value when a state dict lacks it.
    pub(super) fn optional(self) -> Buffer {
        Buffer { optional: true, ..self }
    }

    /// Whether it is in the state dict, as it is by default.
    #[must_use]
    pub fn persistent(self, saved: bool) -> Buffer {
        Buffer { saved, ..self }
    }

    /// The current value.
    pub fn tensor(&self) -> Tensor {
        self.variable.tensor()
    }

    /// Replaces the value, without its history.
    ///
    /// # Panics
    /// On another shape, dtype or device.
    #[track_caller]
    pub fn set(&self, value: Tensor) {
        self.variable.set(&value, true);
    }

    /// Takes a value of any dtype and device. A failed step does not undo this.
    pub(crate) fn replace(&self, value: &Tensor) {
        self.variable.replace(value);
    }
}

macro_rules! handles {
    ($($name:ident),+) => {$(
        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let value = self.tensor();
                write!(f, "{}({}{:?} on {})", stringify!($name), value.dtype(), value.shape(), value.device())
            }
        }

        // Every check comes before the change that it guards.
        impl UnwindSafe for $name {}
        impl RefUnwindSafe for $name {}
    )+};
}

handles!(Param, Buffer);
