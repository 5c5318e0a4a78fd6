//! Optimizers. An update only records, so it is planned together with the forward and backward passes.

mod adam;
mod adaptive;
mod amount;
mod builders;
mod checks;
mod clip;
mod combined;
mod hooks;
mod lbfgs;
mod members;
mod normalized;
mod plateau;
mod rows;
mod scaler;
mod schedule;
mod sgd;
mod wrappers;

pub use adam::{Adam, AdamW, RAdam, SparseAdam};
pub use adaptive::{Adadelta, Adagrad, RmsProp};
pub use clip::{clip_grad_norm, clip_grad_value};
pub use combined::Combined;
pub use lbfgs::Lbfgs;
pub use members::ParamGroup;
pub use normalized::{Lion, Muon};
pub use plateau::ReduceLrOnPlateau;
pub use scaler::GradScaler;
pub use schedule::*;
pub use sgd::Sgd;
pub use wrappers::{Ema, Lookahead, Ranger};

pub(crate) use hooks::in_step;

use crate::{Param, Result, StateDict, error::OrPanic, no_grad, runtime};

/// Turns gradients into updates. An implementation of your own is fused and replayed like the built-in ones.
pub trait Optimizer: Send {
    /// Sets each parameter that has a gradient to its next value. Only records.
    fn update(&mut self);

    /// The parameters that it updates.
    fn parameters(&self) -> Vec<Param>;

    /// The base learning rate. A parameter group holds a multiple of it.
    fn lr(&self) -> f64;

    /// Sets the base learning rate. This is run-time data, so a schedule builds no new plans.
    fn set_lr(&mut self, lr: f64);

    /// Sets the momentum, or the first of the betas, as run-time data too.
    ///
    /// # Panics
    /// If it has none.
    #[track_caller]
    fn set_momentum(&mut self, momentum: f64) {
        panic!("set_momentum: this optimizer has no momentum to set to {momentum}");
    }

    /// The learning rate that it was made with. By it a [`Checkpoint`](crate::Checkpoint) tells that the program which
    /// resumes gives another. With `None`, the saved rate always holds.
    fn initial_lr(&self) -> Option<f64> {
        None
    }

    /// A snapshot of the learning rate and of all that it keeps for each parameter.
    fn state_dict(&self) -> StateDict;

    /// Loads a [`state_dict`](Optimizer::state_dict), all or nothing.
    fn load_state_dict(&mut self, state: &StateDict) -> Result<()>;

    /// Clears the gradients.
    fn zero_grad(&mut self) {
        self.parameters().iter().for_each(|parameter| parameter.set_grad(None));
    }

    /// Updates, and starts the whole step without waiting for it.
    ///
    /// On [`Error::OutOfMemory`](crate::Error::OutOfMemory) the step has not happened: parameters, buffers and the
    /// optimizer's state are as they were. After [`Error::IndexOutOfRange`](crate::Error::IndexOutOfRange) or
    /// [`Error::DivisionByZero`](crate::Error::DivisionByZero) they are either that, or errors until they are loaded anew.
    #[track_caller]
    fn try_step(&mut self) -> Result<()> {
        update_and_start(self)
    }

    /// As [`try_step`](Optimizer::try_step), but panics on an error.
    #[track_caller]
    fn step(&mut self) {
        self.try_step().or_panic();
    }
}

#[track_caller]
pub(crate) fn update_and_start(optimizer: &mut (impl Optimizer + ?Sized)) -> Result<()> {
    let scope = crate::origin::enter("step");
    in_step(optimizer, |optimizer| {
        runtime::begin_step();
        no_grad(|| optimizer.update());
        drop(scope);
        runtime::step()
    })
}

macro_rules! pointers {
    ($($pointer:ty),+) => {$(
        impl<O: Optimizer + ?Sized> Optimizer for $pointer {
            fn update(&mut self) {
                O::update(self);
            }

            fn parameters(&self) -> Vec<Param> {
                O::parameters(self)
            }

            fn lr(&self) -> f64 {
                O::lr(self)
            }

            #[track_caller]
            fn set_lr(&mut self, lr: f64) {
                O::set_lr(self, lr);
            }

            fn set_momentum(&mut self, momentum: f64) {
                O::set_momentum(self, momentum);
            }

            fn initial_lr(&self) -> Option<f64> {
                O::initial_lr(self)
            }

            fn state_dict(&self) -> StateDict {
                O::state_dict(self)
            }

            fn load_state_dict(&mut self, state: &StateDict) -> Result<()> {
                O::load_state_dict(self, state)
            }

            fn zero_grad(&mut self) {
                O::zero_grad(self);
            }

            fn try_step(&mut self) -> Result<()> {
                O::try_step(self)
            }

            fn step(&mut self) {
                O::step(self);
            }
        }
    )+};
}

pointers!(Box<O>, &mut O);
