//! Two optimizers as one.

use super::Optimizer;
use crate::{
    Param, Result, StateDict,
    nn::{check_fit, nested, section},
    origin::{enter, require},
};
use rustc_hash::FxHashSet;

/// Two optimizers for different parameters, such as [`Muon`](super::Muon) for the hidden matrices and
/// [`AdamW`](super::AdamW) for the rest, which take one step together. Either may be another such pair.
///
/// Its learning rate is the first's. Setting it keeps the two in the ratio that they were made with.
#[derive(Debug)]
pub struct Combined<A, B> {
    first: A,
    second: B,
    ratio: f64,
}

impl<A: Optimizer, B: Optimizer> Combined<A, B> {
    /// # Panics
    /// If they share a parameter, or if only the first has a rate of zero.
    #[track_caller]
    pub fn new(first: A, second: B) -> Combined<A, B> {
        let (_op, own) = (enter("Combined::new"), FxHashSet::from_iter(first.parameters().iter().map(Param::identity)));
        if let Some(shared) = second.parameters().iter().find(|parameter| own.contains(&parameter.identity())) {
            crate::origin::fail!("both optimizers have the {shared:?}");
        }
        let ratio = if first.lr() == second.lr() { 1.0 } else { second.lr() / first.lr() };
        require!(ratio.is_finite(), "the first rate is zero, so the second, {}, is no multiple of it", second.lr());
        Combined { first, second, ratio }
    }
}

impl<A: Optimizer, B: Optimizer> Optimizer for Combined<A, B> {
    fn update(&mut self) {
        self.first.update();
        self.second.update();
    }

    fn parameters(&self) -> Vec<Param> {
        [self.first.parameters(), self.second.parameters()].concat()
    }

    fn lr(&self) -> f64 {
        self.first.lr()
    }

    fn set_lr(&mut self, lr: f64) {
        self.first.set_lr(lr);
        self.second.set_lr(lr * self.ratio);
    }

    fn set_momentum(&mut self, momentum: f64) {
        self.first.set_momentum(momentum);
        self.second.set_momentum(momentum);
    }

    fn initial_lr(&self) -> Option<f64> {
        self.first.initial_lr()
    }

    fn state_dict(&self) -> StateDict {
        nested("first", self.first.state_dict()).chain(nested("second", self.second.state_dict())).collect()
    }

    fn load_state_dict(&mut self, state: &StateDict) -> Result<()> {
        check_fit(state, &self.state_dict())?;
        let earlier = self.first.state_dict();
        self.first.load_state_dict(&section(state, "first"))?;
        let loaded = self.second.load_state_dict(&section(state, "second"));
        loaded.or_else(|error| self.first.load_state_dict(&earlier).and(Err(error)))
    }

    fn zero_grad(&mut self) {
        self.first.zero_grad();
        self.second.zero_grad();
    }
}
