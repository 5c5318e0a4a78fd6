//! Walks the tape from a result to its sources. This only records: the gradients are pending values like any other.

use super::{
    GradCell, Tensor, anomaly,
    gradient_sum::Sum,
    modes::Modes,
    tape::{Edge, Factors, ProductLayout, Rule, Saved, TapeNode},
};
use crate::{
    graph::{Recipe, Value},
    origin::{Origin, enter, fail, require},
    runtime,
};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;
use std::{
    cell::RefCell,
    collections::BTreeMap,
    sync::{Arc, Weak},
};

thread_local! {
    /// Where this thread's last `backward` left gradients.
    static FILLED: RefCell<Vec<Weak<GradCell>>> = const { RefCell::new(Vec::new()) };
}

impl Tensor {
    /// Adds this one-element tensor's gradient to every parameter and [`with_grad`](Tensor::with_grad) tensor that it
    /// depends on. Frees what the forward pass saved.
    #[track_caller]
    pub fn backward(&self) {
        let _op = enter("backward");
        require!(self.numel() == 1, "{:?} is not one element. Reduce it first, or call `backward_with`", self.shape());
        self.backward_with(&Tensor::ones_like(self));
    }

    /// As [`backward`](Tensor::backward), for the sum of this tensor times `gradient`.
    #[track_caller]
    pub fn backward_with(&self, gradient: &Tensor) {
        let _op = enter("backward");
        self.require_same_device(gradient);
        require!(
            gradient.shape() == self.shape(),
            "the gradient is {:?} but the tensor is {:?}",
            gradient.shape(),
            self.shape()
        );
        let Some(root) = &self.tape else {
            fail!(
                "this tensor depends on nothing that is tracked. Was it made under `no_grad`, or without `with_grad`?"
            )
        };
        start_earlier_gradients();
        let mut filled = Vec::new();
        propagate(root, gradient.detach().to_dtype(self.dtype()), None, |node, gradient| {
            if let Some(sink) = &node.sink {
                let mut total = sink.lock();
                *total = Some(total.as_ref().map_or_else(|| gradient.clone(), |earlier| earlier + gradient));
                filled.push(Arc::downgrade(sink));
            }
        });
        FILLED.set(filled);
    }
}

/// Accumulating over several batches would otherwise plan them all as one.
fn start_earlier_gradients() {
    let gradients = FILLED.take().into_iter().filter_map(|sink| Some(sink.upgrade()?.lock().as_ref()?.value.clone()));
    let pending: Vec<Value> = gradients.filter(|value| value.pending_op().is_some()).collect();
    // What fails here stays pending, and fails again where there is a caller to tell.
    let _ = runtime::start(&pending, pending.iter().map(|value| value.sequence).max().unwrap_or(0));
}

/// The gradients of `output.sum()`, as values that can be differentiated again. Stores and frees nothing.
///
/// An input may be any tracked tensor, and gets zeros if the output does not depend on it.
///
/// ```
/// use oxyfuse::prelude::*;
///
/// let x = Tensor::scalar(3.0).with_grad();
/// let slope = grad(&x.pow(3), &[&x]).remove(0);
/// assert_eq!((slope.item(), grad(&slope, &[&x])[0].item()), (27.0, 18.0));
/// ```
#[track_caller]
pub fn grad(output: &Tensor, inputs: &[&Tensor]) -> Vec<Tensor> {
    let _op = enter("grad");
    if let Some(at) = inputs.iter().position(|input| !input.requires_grad()) {
        fail!("input {at} is not tracked. Call `with_grad` on it before computing the output");
    }
    pull_back(output, &Tensor::ones_like(output), inputs)
}

/// The gradients of `(output · gradient).sum()` by tracked inputs.
#[track_caller]
pub(super) fn pull_back(output: &Tensor, gradient: &Tensor, inputs: &[&Tensor]) -> Vec<Tensor> {
    let sequence = |input: &Tensor| input.tape.as_ref().map(|node| node.sequence);
    let wanted: FxHashSet<u64> = inputs.iter().filter_map(|input| sequence(input)).collect();
    let mut found = FxHashMap::default();
    if let Some(root) = &output.tape {
        propagate(root, gradient.clone(), Some(&leading_to(root, &wanted)), |node, gradient| {
            if wanted.contains(&node.sequence) {
                found.insert(Some(node.sequence), gradient.clone());
            }
        });
    }
    inputs
        .iter()
        .map(|input| found.get(&sequence(input)).cloned().unwrap_or_else(|| Tensor::zeros_like(input)))
        .collect()
}

/// The nodes from which a wanted one can be reached. A freed node might lead to any that is older.
fn leading_to(root: &Arc<TapeNode>, wanted: &FxHashSet<u64>) -> FxHashSet<u64> {
    let oldest = wanted.iter().copied().min().unwrap_or(u64::MAX);
    let (mut parents, mut frontier) = (BTreeMap::new(), vec![root.clone()]);
    while let Some(node) = frontier.pop() {
        if node.sequence > oldest && !parents.contains_key(&node.sequence) {
            let edges = node.edges.lock().clone();
            frontier.extend(edges.iter().flat_map(|edges| edges.iter().map(|edge| edge.parent.clone())));
            parents.insert(node.sequence, edges);
        }
    }
    let mut leading = wanted.clone();
    for (sequence, edges) in parents {
        if edges.is_none_or(|edges| edges.iter().any(|edge| leading.contains(&edge.parent.sequence))) {
            leading.insert(sequence);
        }
    }
    leading
}

/// Visits each node with its whole gradient, the newest first.
///
/// With `only`, it follows just the edges to those nodes, frees nothing, and the gradients are tracked.
#[track_caller]
fn propagate(
    root: &Arc<TapeNode>,
    gradient: Tensor,
    only: Option<&FxHashSet<u64>>,
    mut visit: impl FnMut(&TapeNode, &Tensor),
) {
    let expands = Modes::current().expands;
    if !expands {
        anomaly::check_latest();
        runtime::begin_step();
    }
    let (mut redone, _shield) = (Redone::default(), Modes::shield());
    let records_grad = only.is_some() && Modes::current().records_grad;
    let mut waiting = BTreeMap::from([(root.sequence, (root.clone(), Sum::of(gradient)))]);
    while let Some((_, (node, sum))) = waiting.pop_last() {
        let saves = |edge: &Edge| matches!(edge.rule, Rule::Saved { .. } | Rule::Product { .. } | Rule::Joint { .. });
        let edges = node.edges.lock().clone();
        // A node that `grad` was asked for may be the end of the way.
        let is_end = only.is_some_and(|only| only.iter().all(|&other| other >= node.sequence) && edges.is_none());
        require!(
            edges.is_some() || is_end,
            "an earlier `backward` has freed what {} saved. Sum the losses and call it once, or `detach` what is reused",
            node.origin
        );
        if only.is_none() && edges.as_ref().is_some_and(|edges| edges.iter().any(saves)) {
            node.edges.lock().take();
        }

        let _origin = Origin { backward: true, ..node.origin }.resume();
        let _modes = Modes { records_grad, autocast: None, tf32: node.tf32, expands }.apply();
        let gradient = sum.total(&node);
        visit(&node, &gradient);
        let mut joint = None;
        // The first operand is mostly the activation. Made last, its gradient is still cached when the next rule reads it.
        for Edge { parent, rule } in edges.iter().flat_map(|edges| edges.iter().rev()) {
            if only.is_some_and(|only| !only.contains(&parent.sequence)) {
                continue;
            }
            let sum = &mut waiting.entry(parent.sequence).or_insert_with(|| (parent.clone(), Sum::default())).1;
            match rule {
                Rule::Part { dim, start } => sum.add_part(*dim, *start, gradient.clone()),
                Rule::Identity => sum.add(gradient.clone(), parent),
                Rule::Stateless(rule) => sum.add(rule(&gradient), parent),
                Rule::Saved { saved, with_result, rule } => {
                    sum.add(rule(&gradient, &redone.restore(saved, with_result.then_some(&node), &gradient)), parent);
                }
                &Rule::Product { ref saved, dtype, layout } => {
                    let left = redone.restore(saved, None, &gradient).remove(0);
                    let gradient = gradient.to_dtype(left.dtype());
                    let sides = if layout == ProductLayout::Transposed { [gradient, left] } else { [left, gradient] };
                    let is_transposed = layout == ProductLayout::Viewed;
                    sum.add_product(
                        Factors { sides, dtype, is_transposed, tf32: node.tf32, origin: Origin::current() },
                        parent,
                    );
                }
                Rule::Joint { saved, at, rule } => {
                    let all =
                        joint.get_or_insert_with(|| rule(&gradient, &redone.restore(saved, Some(&node), &gradient)));
                    sum.add(all[*at].clone(), parent);
                }
            }
        }
    }
}

/// The values of the checkpoints that one backward pass has reached. Holding a recipe keeps its address its own.
#[derive(Default)]
struct Redone(FxHashMap<*const Recipe, (Arc<Recipe>, Vec<Value>)>);

impl Redone {
    /// What a rule saved, the last with the history of `result`. A checkpoint is redone behind the first `gradient`.
    fn restore(&mut self, saved: &Saved, result: Option<&Arc<TapeNode>>, gradient: &Tensor) -> SmallVec<[Tensor; 4]> {
        let mut tensors: SmallVec<[Tensor; 4]> = match saved {
            Saved::Held(tensors) => tensors.iter().cloned().collect(),
            Saved::Redone(recipe, entries) => {
                let redo = || (recipe.clone(), recipe.redo(&gradient.value));
                let (_, values) = self.0.entry(Arc::as_ptr(recipe)).or_insert_with(redo);
                entries
                    .iter()
                    .map(|(place, tape)| Tensor { value: values[*place].clone(), tape: tape.clone() })
                    .collect()
            }
        };
        if let Some((last, node)) = tensors.last_mut().zip(result) {
            last.tape = Some(node.clone());
        }
        tensors
    }
}
