//! The places in a model that can take an adapter.

use crate::{
    nn::{AdapterSlot, Leaf, walk},
    prelude::*,
};

/// One of a model's layers.
#[derive(Clone, Debug)]
pub(super) struct Site {
    pub path: String,
    pub weight: Param,
    pub slot: AdapterSlot,
    /// Something else in the model has the same weight.
    pub is_tied: bool,
}

/// Each layer once, under its first path.
pub(super) fn sites_of(model: &(impl Module + ?Sized)) -> Vec<Site> {
    let (mut sites, mut uses) = (Vec::<Site>::new(), Vec::new());
    walk(&model, |path, leaf| match leaf {
        Leaf::Linear { weight, slot } => {
            sites.push(Site { path: path.to_owned(), weight: weight.clone(), slot: slot.clone(), is_tied: false });
        }
        Leaf::Param(parameter) => uses.push(parameter.identity()),
        _ => {}
    });
    let mut distinct = Vec::new();
    for (at, site) in sites.iter().enumerate() {
        let is_same = |other: &&Site| other.slot.is_shared_with(&site.slot);
        if sites[..at].iter().filter(is_same).count() == 0 {
            let weight_uses = uses.iter().filter(|&&used| used == site.weight.identity()).count();
            let is_tied = weight_uses > sites.iter().filter(is_same).count();
            distinct.push(Site { is_tied, ..site.clone() });
        }
    }
    distinct
}

impl Site {
    /// The matrix that it multiplies by.
    pub fn matrix(&self) -> Tensor {
        self.slot.rows.clone().into_iter().fold(self.weight.tensor(), |whole, rows| whole.slice(rows))
    }

    /// Its path in `transformers` or PyTorch, if it has one.
    pub fn peft_name(&self) -> Option<String> {
        let is_a_module = self.slot.rows.is_none() && !self.path.is_empty();
        self.slot.peft_name.map_or(Some(self.path.clone()), |rename| rename(&self.path)).filter(|_| is_a_module)
    }

    pub fn matches(&self, target: &str) -> bool {
        self.path.strip_suffix(target).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
    }

    pub fn name(&self, state: &str) -> String {
        if self.path.is_empty() { state.to_owned() } else { format!("{}.{state}", self.path) }
    }
}
