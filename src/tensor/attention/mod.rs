//! Scaled dot-product attention.

mod options;
mod score_mod;

pub use options::AttentionOptions;
pub use score_mod::ScorePositions;

use super::{Tensor, arguments::lit, backward::pull_back, matmul::require_alike, modes::Modes};
use crate::{
    dtype::DType,
    graph::{Attention, Extras, Inputs, Value},
    ir::op::AttentionPart,
    layout::{self, Sizes},
    origin::{enter, fail, require},
};
use score_mod::Probe;
use smallvec::SmallVec;
use std::sync::Arc;

/// `softmax(q · kᵀ / √features) · v`, on tensors of `[.., time, features]`. A query that sees no key gives zeros.
///
/// The scores are never stored whole, unless a mask or a `score_mod` closure is trained, or the gradient is taken with
/// [`grad`](crate::grad) so that it can be differentiated again.
#[track_caller]
pub fn scaled_dot_product_attention(q: &Tensor, k: &Tensor, v: &Tensor, options: AttentionOptions) -> Tensor {
    let _op = enter("scaled_dot_product_attention");
    let (q, k, v) = (q.autocast_down(), k.autocast_down(), v.autocast_down());
    q.require_float();
    require_alike(&q, &k);
    require_alike(&q, &v);
    let shapes = || format!("q {:?}, k {:?} and v {:?}", q.shape(), k.shape(), v.shape());
    let ([q_batch @ .., queries, features], [k_batch @ .., keys, k_features], [v_batch @ .., values, v_features]) =
        (q.shape(), k.shape(), v.shape())
    else {
        fail!("{} must each be [.., time, features]", shapes())
    };
    require!(
        features == k_features && keys == values,
        "of {}, q and k must agree in features, k and v in time",
        shapes()
    );
    let (batch, shared) = leading_sizes([q_batch, k_batch, v_batch], options.grouped, shapes);
    let scores = layout::joined(&[&batch, &[*queries, *keys]]);
    options.check(&q, &scores);

    let _exact = Modes { autocast: None, ..Modes::current() }.apply();
    let (heads, outer) = batch.split_last().map_or((1, &[][..]), |(heads, outer)| (*heads, outer));
    let operands = [(&q, heads), (&k, shared), (&v, shared)]
        .map(|(x, heads)| in_four_dimensions(x, outer, [heads, x.size(-2), x.size(-1)]));
    let masks = options.masks.each_ref().map(|mask| Some(broadcasting(mask.as_ref()?, outer)));
    let sequences = options.sequence_numbers(&scores, q.device());
    let extras = Extras {
        masks: masks.each_ref().map(|mask| Some(mask.as_ref()?.value.clone())),
        sequences: sequences.map(|numbers| numbers.map(|numbers| broadcasting(&numbers, outer).value)),
        ..Extras::none()
    };
    let output = attend(operands.each_ref(), masks.each_ref().map(Option::as_ref), extras, &options);
    output.view(&layout::joined(&[&batch, &[*queries, *v_features]]))
}

/// On operands of four dimensions. `extras` has the masks and the sequences.
#[track_caller]
fn attend(
    [q, k, v]: [&Tensor; 3],
    masks: [Option<&Tensor>; 2],
    mut extras: Extras<Value>,
    options: &AttentionOptions,
) -> Tensor {
    let is_tracked = |x: &Tensor| x.requires_grad() && Modes::current().records_grad;
    let needs_gradient = [q, k, v].into_iter().any(is_tracked);
    let (queries, keys) = (q.size(2), k.size(2));
    let score_mod = options.score_mod.as_ref().filter(|_| !q.shape()[..3].contains(&0) && keys > 0);
    let mut probe = None;
    if let Some(score_mod) = score_mod {
        extras.change = Some(probe.insert(score_mod.probe(q, keys, options.past)).lift(needs_gradient));
    }
    options.add_scalars(&mut extras, q, [queries, keys]);
    let scale = options.scale.unwrap_or((q.size(3).max(1) as f64).sqrt().recip());
    let mut inputs = Inputs::with_capacity(8);
    [q, k, v].into_iter().for_each(|x| inputs.push(x.value.clone()));
    let attention = Attention::new(scale, options.causal, Modes::current().tf32, extras, &mut inputs);

    let trains_scores = masks.into_iter().flatten().any(is_tracked) || probe.iter().any(Probe::is_trained);
    if trains_scores || [q, k, v].iter().any(|x| x.numel() == 0) {
        let change = |scores: Tensor| score_mod.iter().fold(scores, |x, score_mod| score_mod.call(&x, options.past));
        return composed(attention, &inputs, [q, k, v], masks, change);
    }
    inputs.push(attention.record(AttentionPart::Stats, inputs.clone()));
    match needs_gradient {
        true => tracked(attention, inputs, [q, k, v], probe),
        false => Tensor::new(attention.record(AttentionPart::Output, inputs)),
    }
}

/// The output's leading sizes, of which the last counts the heads; and how many heads the keys and values have.
#[track_caller]
fn leading_sizes([q, k, v]: [&[usize]; 3], grouped: bool, shapes: impl Fn() -> String) -> (Sizes, usize) {
    if let Some(&heads) = q.last().filter(|_| q == k && k == v) {
        return (layout::copied(q), heads);
    }
    let common = |k: &[usize], v: &[usize]| layout::broadcast(&layout::broadcast(q, k)?, v);
    let batch = match (q.last(), k.last()) {
        (Some(heads), Some(shared)) if grouped && heads != shared => {
            let divides = *shared > 0 && heads % shared == 0 && v.last() == Some(shared);
            require!(divides, "of {}, k and v must agree in heads, and those must divide q's", shapes());
            common(&layout::resized(k, k.len() - 1, 1), &layout::resized(v, v.len() - 1, 1))
        }
        _ => common(k, v),
    };
    let Some(batch) = batch else { fail!("the leading dimensions of {} do not broadcast", shapes()) };
    let [of_k, of_v] = [k, v].map(|sizes| sizes.last().copied().unwrap_or(1));
    (batch, if of_k == 1 { of_v } else { of_k })
}

/// Stretched to `outer` and then `inner`, with the outer dimensions as one.
#[track_caller]
fn in_four_dimensions(x: &Tensor, outer: &[usize], inner: [usize; 3]) -> Tensor {
    if matches!((x.shape(), outer), ([own, rest @ ..], [batch]) if own == batch && *rest == inner) {
        return x.clone();
    }
    let (stretched, shape) = (layout::joined(&[outer, &inner]), layout::joined(&[&[layout::numel(outer)], &inner]));
    if x.numel() == layout::numel(&shape) && x.numel() > 0 {
        x.view(&shape)
    } else {
        x.broadcast(&stretched).view(&shape)
    }
}

/// What broadcasts to the scores, made to do so once their `outer` dimensions are one.
#[track_caller]
fn broadcasting(x: &Tensor, outer: &[usize]) -> Tensor {
    match x.shape().split_last_chunk() {
        Some((own, &inner)) if outer.len() > 1 && layout::numel(own) != 1 => in_four_dimensions(x, outer, inner),
        Some((own, inner)) if own.len() > 1 => x.view(&layout::joined(&[&[1], inner])),
        _ => x.clone(),
    }
}

/// One op, whose gradients are ops too. `inputs` end with the stats.
#[track_caller]
fn tracked(attention: Attention, inputs: Inputs, [q, k, v]: [&Tensor; 3], probe: Option<Probe>) -> Tensor {
    let rest: SmallVec<[Tensor; 4]> = inputs[3..].iter().cloned().map(Tensor::untracked).collect();
    let saved: SmallVec<[&Tensor; 8]> = [q, k, v].into_iter().chain(&rest).collect();
    let gradients = move |g: &Tensor, saved: &[Tensor]| {
        let inputs: Inputs = saved.iter().chain([g]).map(|x| x.value.clone()).collect();
        if !Modes::current().records_grad {
            let parts = [AttentionPart::ValueGrad, AttentionPart::KeyGrad, AttentionPart::QueryGrad];
            let [v, k, q] = parts.map(|part| Tensor::new(attention.record(part, inputs.clone())));
            return vec![q, k, v];
        }
        // Three nodes of their own, as the operands may be one tensor.
        let operands = [0, 1, 2].map(|at| saved[at].clone().recorder().through(&saved[at]).done());
        let change = |scores: Tensor| probe.iter().fold(scores, |scores, probe| probe.apply(&scores));
        let output = composed(attention, &inputs, operands.each_ref(), attention.extras(saved).masks, change);
        pull_back(&output, g, &operands.each_ref())
    };
    Tensor::record(attention.record(AttentionPart::Output, inputs)).wrt_all(&saved, Arc::new(gradients)).done()
}

/// In plain ops, which have derivatives of every order, by the masks too. `inputs` are those that the op would have.
#[track_caller]
fn composed(
    attention: Attention,
    inputs: &[Value],
    [q, k, v]: [&Tensor; 3],
    masks: [Option<&Tensor>; 2],
    change: impl FnOnce(Tensor) -> Tensor,
) -> Tensor {
    let times = |a: &Tensor, b: &Tensor, dtype| {
        let folded = a.view(&[k.size(0), k.size(1), q.size(1) / k.size(1).max(1) * q.size(2), a.size(3)]);
        folded.times(b, dtype).view(&layout::resized(q.shape(), 3, b.size(3)))
    };
    let hidden = || lit(f64::NEG_INFINITY);
    let mut scores = times(q, &k.t(), q.dtype().computed_in()) * Tensor::untracked(attention.scale(inputs));
    if let Some(cap) = attention.extras(inputs).cap.cloned().map(Tensor::untracked) {
        scores = (scores / &cap).tanh() * cap;
    }
    scores = change(scores);
    for mask in masks.into_iter().flatten().filter(|mask| mask.dtype() != DType::Bool) {
        scores = &scores + mask.to_dtype(scores.dtype());
    }
    if let Some(visible) = attention.visible(inputs) {
        scores = Tensor::untracked(visible).if_else(&scores, hidden());
    }
    let blind = scores.eq(hidden()).all_keepdim(-1);
    let mut weights = scores.zero_where(&blind).softmax(-1).zero_where(&blind);
    if let Some((dropped, gain)) = attention.dropped(inputs) {
        weights = (weights * Tensor::untracked(gain)).zero_where(&Tensor::untracked(dropped));
    }
    times(&weights.to_dtype(v.dtype()), v, v.dtype())
}
