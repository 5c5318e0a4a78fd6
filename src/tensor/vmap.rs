//! One call that stands for all of a batch's samples. Its derivative is another such call.

use super::{
    Tensor,
    backward::pull_back_within,
    gradient_sum::Sum,
    modes::Modes,
    random,
    tape::{Factors, TapeNode, Term},
};
use crate::{
    dtype::DType,
    error::Error,
    graph::{Batcher, Value},
    layout::MAX_RANK,
    origin::{Origin, enter, fail, require},
    runtime,
};
use rustc_hash::FxHashMap;
use std::sync::Arc;

/// Applies `f` to each sample along the inputs' first dimension, and stacks each of its results.
///
/// `f` is called once, on stand-ins, and what it records is then recorded for the whole batch. So it can neither read a
/// sample nor set a buffer from one. Each sample draws its own random numbers. Gradients flow back to the inputs and to what
/// `f` captures, and [`grad`](crate::grad) inside `f` gives those of each sample:
///
/// ```
/// use oxyfuse::prelude::*;
///
/// let (model, x, labels) = (Linear::new(4, 3), Tensor::randn([128, 4]), Tensor::randint(0, 3, [128]));
/// let per_sample = vmap(
///     |sample| grad(&cross_entropy(&model.forward(&sample[0]), &sample[1]), &[&model.weight.tensor()]),
///     &[&x, &labels],
/// );
/// assert_eq!(per_sample[0].shape(), [128, 3, 4]);
/// ```
#[track_caller]
pub fn vmap(f: impl FnOnce(&[Tensor]) -> Vec<Tensor>, inputs: &[&Tensor]) -> Vec<Tensor> {
    let op = enter("vmap");
    let shapes = Vec::from_iter(inputs.iter().map(|input| input.shape()));
    let Some(&size) = shapes.first().and_then(|shape| shape.first()) else {
        fail!("the inputs {shapes:?} have no batch")
    };
    require!(
        shapes.iter().all(|shape| shape.first() == Some(&size)),
        "the inputs {shapes:?} differ in their first size"
    );
    inputs.iter().for_each(|input| inputs[0].require_same_device(input));
    // Keys are made from one more stand-in, so that each draw is recorded for the whole batch.
    let zeros = Tensor::constant(0, &[size], DType::U64, inputs[0].device());
    let operands = Vec::from_iter(inputs.iter().copied().cloned().chain([zeros]));
    let origin = Origin::current();
    drop(op);
    map(origin, &operands, |samples| {
        let (zero, samples) = samples.split_last().expect("it was added");
        random::with_keys_from(&zero.value, || f(samples))
    })
}

/// [`vmap`] of operands that are known to fit, with the same random numbers for all samples.
#[track_caller]
pub(super) fn map(origin: Origin, operands: &[Tensor], f: impl FnOnce(&[Tensor]) -> Vec<Tensor>) -> Vec<Tensor> {
    let (start, effects) = (TapeNode::next_sequence(), runtime::effects());
    let variables = Vec::from_iter(operands.iter().map(|operand| stand_in(operand, origin)));
    let results = {
        let _modes = (Modes { expands: true, ..Modes::current() }.apply(), Modes::shield());
        f(&variables)
    };
    let _origin = origin.resume();
    if runtime::effects() != effects {
        let is_undone = runtime::undo_changes_if(|value| batcher(&variables, operands).batch(value).is_some());
        require!(
            !is_undone,
            "a buffer was set from one sample. Put batch norms in eval mode, or use a norm of each sample"
        );
    }
    Arc::new(Samples { start, variables, results }).run(operands)
}

/// One sample of a batch. It is a failed value, so nothing can run or read it.
fn stand_in(batch: &Tensor, Origin { op, location, .. }: Origin) -> Tensor {
    let value =
        Value::settled(Err(Error::StandIn { op, location }), batch.shape()[1..].into(), batch.dtype(), batch.device());
    Tensor::untracked(value).source(batch.requires_grad() && Modes::current().records_grad)
}

fn batcher(variables: &[Tensor], operands: &[Tensor]) -> Batcher {
    Batcher::new(
        operands[0].size(0),
        variables.iter().zip(operands).map(|(sample, batch)| (&sample.value, &batch.value)),
    )
}

struct Samples {
    /// The first sequence of its tape.
    start: u64,
    variables: Vec<Tensor>,
    results: Vec<Tensor>,
}

impl Samples {
    #[track_caller]
    fn run(self: &Arc<Self>, operands: &[Tensor]) -> Vec<Tensor> {
        let (mut batcher, mut node) = (batcher(&self.variables, operands), None);
        if Modes::current().records_grad {
            let outside =
                TapeNode::reached_outside(self.results.iter().filter_map(|result| result.tape.clone()), self.start);
            let tracked = operands.iter().zip(&self.variables).filter(|(_, variable)| variable.requires_grad());
            let parents = tracked.filter_map(|(operand, _)| operand.tape.clone()).chain(outside.clone()).collect();
            let samples = self.clone();
            node = TapeNode::of_several(parents, operands, move |_, gradients, saved| {
                samples.pull_back(&outside, gradients, saved)
            });
        }
        let mut stacked = Vec::new();
        for (at, result) in self.results.iter().enumerate() {
            require!(result.ndim() < MAX_RANK, "a batch of {:?} has more than {MAX_RANK} dimensions", result.shape());
            let node = node.as_ref().filter(|_| result.requires_grad());
            stacked.push(Tensor::new(batcher.stacked(&result.value)).among_results(node, at));
        }
        stacked
    }

    /// A term for each tracked variable, and then for each node outside.
    #[track_caller]
    fn pull_back(
        &self,
        outside: &[Arc<TapeNode>],
        gradients: &[Option<Tensor>],
        saved: &[Tensor],
    ) -> Vec<Option<Term>> {
        let (mut variables, mut operands, mut roots) = (self.variables.clone(), saved.to_vec(), Vec::new());
        for (result, gradient) in self.results.iter().zip(gradients) {
            if let Some((root, gradient)) = result.tape.clone().zip(gradient.as_ref()) {
                let seed = stand_in(gradient, Origin::current());
                roots.push((root, seed.clone()));
                variables.push(seed);
                operands.push(gradient.clone());
            }
        }
        let tracked = Vec::from_iter(self.variables.iter().filter(|variable| variable.requires_grad()));
        let (mut results, leaving) = {
            let _modes = Modes { expands: true, ..Modes::current() }.apply();
            pull_back_within(roots, &tracked, self.start)
        };
        results.extend(
            leaving
                .iter()
                .flat_map(|(_, term)| match term {
                    Term::Whole(term) | Term::Part(.., term) => std::slice::from_ref(term),
                    Term::Product(factors) => &factors.sides[..],
                })
                .cloned(),
        );

        let mut batches = Arc::new(Samples { start: self.start, variables, results }).run(&operands).into_iter();
        let mut terms = Vec::from_iter(batches.by_ref().take(tracked.len()).map(Term::Whole).map(Some));
        let (mut next, mut sums) =
            (|| batches.next().expect("each term is a result"), FxHashMap::<u64, Sum>::default());
        for (node, term) in leaving {
            let term = match term {
                Term::Whole(_) => Term::Whole(next().widened().sum_dim(0)),
                Term::Part(dim, start, _) => Term::Part(dim, start, next().sum_dim(0)),
                // The batch joins the terms of the product's sums, so no weight's gradient is stored for each sample.
                Term::Product(factors) => {
                    Term::Product(Factors { sides: [(); 2].map(|()| next().movedim(0, -3).flatten(-3, -2)), ..factors })
                }
            };
            sums.entry(node.sequence).or_default().add(term, &node);
        }
        terms.extend(outside.iter().map(|node| Some(Term::Whole(sums.remove(&node.sequence)?.total(node)))));
        terms
    }
}
