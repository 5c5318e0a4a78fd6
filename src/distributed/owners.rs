//! Which rank keeps each parameter's state. A parameter is never split, so any optimizer works on it as it would alone.

use super::{ProcessGroup, group::Exchanges};
use crate::{Param, Result, Tensor, backend::collective::Collective, graph::Value, runtime};
use std::cmp::Reverse;

/// What the ranks of a [`DataParallel`](super::DataParallel) share out, in place of each keeping all of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sharding {
    /// The optimizer's state.
    Optimizer,
    /// That, the gradients and the weights. Any op on a weight is then a collective.
    All,
}

/// With its gradient and two averages, a parameter that is trained takes so many times its size.
const TRAINED_COPIES: usize = 4;
/// New weights are sent in rounds of about this size, as each is copied meanwhile.
const ROUND_BYTES: usize = 1 << 30;

/// Each parameter with its owner. The largest go first, each to the rank that has least.
pub(super) fn assign(parameters: Vec<Param>, ranks: usize) -> Vec<(Param, usize)> {
    let cost = |parameter: &Param| {
        let value = parameter.tensor();
        value.value.bytes() * if value.requires_grad() { TRAINED_COPIES } else { 1 }
    };
    let mut owned: Vec<(Param, usize)> = parameters.into_iter().map(|parameter| (parameter, 0)).collect();
    let (mut by_cost, mut loads): (Vec<_>, _) = (owned.iter_mut().collect(), vec![0; ranks]);
    by_cost.sort_by_key(|(parameter, _)| Reverse(cost(parameter)));
    for (parameter, owner) in by_cost {
        *owner = (0..ranks).min_by_key(|&rank| loads[rank]).unwrap_or(0);
        loads[*owner] += cost(parameter);
    }
    owned
}

/// Runs `update` with only this rank's share of the gradients, which all ranks have. Then each gets the others' results.
#[track_caller]
pub(super) fn update_shares(group: &ProcessGroup, owned: &[(Param, usize)], update: impl FnOnce()) -> Result<()> {
    let updated: Vec<&(Param, usize)> = owned.iter().filter(|(parameter, _)| parameter.grad().is_some()).collect();
    let foreign = || updated.iter().filter(|(_, owner)| *owner != group.rank()).map(|(parameter, _)| parameter);
    let hidden: Vec<Option<Tensor>> = foreign().map(|parameter| parameter.grad.lock().take()).collect();
    update();
    foreign().zip(hidden).for_each(|(parameter, gradient)| *parameter.grad.lock() = gradient);
    runtime::step()?;

    let mut bytes = 0;
    let rounds = updated.chunk_by(|(earlier, _), _| {
        bytes = if bytes < ROUND_BYTES { bytes + earlier.tensor().value.bytes() } else { 0 };
        bytes < ROUND_BYTES
    });
    for round in rounds.collect::<Vec<_>>() {
        let of = |root: usize| round.iter().filter(move |(_, owner)| *owner == root).map(|(parameter, _)| parameter);
        let mut exchanges = Exchanges::new(group);
        for root in 0..group.world_size() {
            let values = of(root).map(|parameter| flat(&parameter.tensor())).collect();
            exchanges.begin(Collective::Broadcast { root }, values, |values| runtime::start(values, 0))?;
        }
        let parameters = (0..group.world_size()).flat_map(of);
        for (parameter, new) in parameters.zip(exchanges.finish()?).filter(|(parameter, _)| parameter.is_foreign()) {
            parameter.replace(&Tensor::untracked(new.reshape(parameter.tensor().shape())));
        }
    }
    Ok(())
}

pub(super) fn flat(tensor: &Tensor) -> Value {
    tensor.value.reshape(&[tensor.numel()])
}
