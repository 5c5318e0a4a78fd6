//! Gradient clipping.

use super::hooks::prepared;
use crate::{
    Param, Tensor,
    origin::{enter, require},
    tensor::SparseRows,
};
use rustc_hash::FxHashSet;

/// Scales the gradients so that their joint 2-norm is at most `max_norm`.
///
/// Gives the norm from before that, as a tensor, so that the step does not wait for it.
#[track_caller]
pub fn clip_grad_norm(parameters: &[Param], max_norm: f64) -> Tensor {
    let _op = enter("clip_grad_norm");
    require!(max_norm >= 0.0, "the norm {max_norm} is negative");
    let (prepared, mut seen) = (prepared(parameters), FxHashSet::default());
    let distinct = parameters.iter().filter(|parameter| seen.insert(parameter.identity()));
    let gradients: Vec<(&Param, Tensor)> =
        distinct.filter_map(|parameter| Some((parameter, parameter.grad()?))).collect();
    let elements =
        |gradient: &Tensor| SparseRows::of(gradient).map_or_else(|| gradient.widened(), |rows| rows.distinct());
    let squares =
        prepared.pooled(gradients.iter().map(|(own, gradient)| (*own, elements(gradient).square().sum())).collect());
    if squares.is_empty() {
        return Tensor::scalar(0.0).to(parameters.first().map_or(crate::Device::Cpu, |first| first.tensor().device()));
    }
    let norm = Tensor::stack(&squares, 0).sum().sqrt();
    let scale = (max_norm / (&norm + 1e-6)).minimum(1.0);
    for (parameter, gradient) in gradients {
        parameter.set_grad(Some((&gradient * &scale).to_dtype(gradient.dtype())));
    }
    norm
}

/// Brings each element of the gradients within ±`clip_value`.
#[track_caller]
pub fn clip_grad_value(parameters: &[Param], clip_value: f64) {
    let _op = enter("clip_grad_value");
    require!(clip_value >= 0.0, "the bound {clip_value} is negative");
    let _prepared = prepared(parameters);
    for parameter in parameters {
        parameter.set_grad(parameter.grad().map(|gradient| gradient.clamp(-clip_value, clip_value)));
    }
}
