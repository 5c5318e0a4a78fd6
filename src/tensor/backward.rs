//! Walks the tape from a result to its sources. This only records: the gradients are pending values like any other.

use super::{
    GradCell, Tensor, anomaly,
    gradient_sum::Sum,
    modes::Modes,
    tape::{Edge, Factors, ProductLayout, Rule, Saved, TapeNode, Term},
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
        propagate(vec![(root.clone(), gradient.detach().to_dtype(self.dtype()))], Reach::All, |node, gradient| {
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
    // Each use of one is a leaf of its own, so this would find none of them.
    require!(!inputs.iter().any(|input| input.value.is_absent), "only `backward` gives a sharded weight's gradient");
    pull_back(output, &Tensor::ones_like(output), inputs)
}

/// The gradients of `(output · gradient).sum()` by tracked inputs.
#[track_caller]
pub(super) fn pull_back(output: &Tensor, gradient: &Tensor, inputs: &[&Tensor]) -> Vec<Tensor> {
    let (wanted, roots) =
        (sequences_of(inputs), Vec::from_iter(output.tape.clone().map(|root| (root, gradient.clone()))));
    let leading = output.tape.as_ref().map(|root| leading_to(root, &wanted)).unwrap_or_default();
    gradients_of(inputs, roots, Reach::Only(&leading)).0
}

/// Likewise within a loop's step, whose tape starts at the sequence `first`. With the terms for what lies outside it.
#[track_caller]
pub(super) fn pull_back_within(
    roots: Vec<(Arc<TapeNode>, Tensor)>,
    variables: &[&Tensor],
    first: u64,
) -> (Vec<Tensor>, Terms) {
    gradients_of(variables, roots, Reach::Within(first, &sequences_of(variables)))
}

fn sequences_of(tensors: &[&Tensor]) -> FxHashSet<u64> {
    tensors.iter().filter_map(|tensor| Some(tensor.tape.as_ref()?.sequence)).collect()
}

#[track_caller]
fn gradients_of(inputs: &[&Tensor], roots: Vec<(Arc<TapeNode>, Tensor)>, reach: Reach<'_>) -> (Vec<Tensor>, Terms) {
    let (wanted, mut found) = (sequences_of(inputs), FxHashMap::default());
    let leaving = propagate(roots, reach, |node, gradient| {
        if wanted.contains(&node.sequence) {
            found.insert(node.sequence, gradient.clone());
        }
    });
    let of = |input: &Tensor| found.get(&input.tape.as_ref()?.sequence).cloned();
    (inputs.iter().map(|input| of(input).unwrap_or_else(|| Tensor::zeros_like(input))).collect(), leaving)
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

/// Which edges a walk follows.
#[derive(Clone, Copy)]
enum Reach<'a> {
    /// It frees what was saved. In the other walks nothing is freed, and the gradients are tracked.
    All,
    /// Those to these nodes.
    Only(&'a FxHashSet<u64>),
    /// Those within a step that starts at this sequence, up to these variables.
    Within(u64, &'a FxHashSet<u64>),
}

/// Each with the node that it is for.
type Terms = Vec<(Arc<TapeNode>, Term)>;

/// Visits each node with its whole gradient, the newest first. Gives the terms that leave a step.
#[track_caller]
fn propagate(
    roots: Vec<(Arc<TapeNode>, Tensor)>,
    reach: Reach<'_>,
    mut visit: impl FnMut(&TapeNode, &Tensor),
) -> Terms {
    let expands = Modes::current().expands;
    if !expands {
        anomaly::check_latest();
        runtime::begin_step();
    }
    let (mut redone, _shield, frees) = (Redone::default(), Modes::shield(), matches!(reach, Reach::All));
    let records_grad = !frees && Modes::current().records_grad;
    let mut waiting = Waiting { reach, sums: BTreeMap::new(), leaving: Terms::new() };
    roots.into_iter().for_each(|(root, gradient)| waiting.add(&root, Term::Whole(gradient)));
    while let Some((_, newest)) = waiting.sums.pop_last() {
        let (node, sum) = *newest;
        let mut edges = {
            let mut own = node.edges.lock();
            own.take_if(|edges| frees && edges.iter().any(|edge| edge.rule.saves())).or_else(|| own.clone())
        };
        // A node that `grad` was asked for may be the end of the way.
        let is_end = match reach {
            Reach::All => false,
            Reach::Only(only) => edges.is_none() && only.iter().all(|&other| other >= node.sequence),
            Reach::Within(_, variables) => variables.contains(&node.sequence),
        };
        require!(
            edges.is_some() || is_end,
            "an earlier `backward` has freed what {} saved. Sum the losses and call it once, or `detach` what is reused",
            node.origin
        );
        edges.take_if(|_| is_end);
        let edges = edges.as_ref().map_or(&[][..], |edges| edges);

        let _origin = Origin { backward: true, ..node.origin }.resume();
        let _modes =
            Modes { records_grad, autocast: None, fp8: false, tf32: node.tf32, expands, ..Modes::current() }.apply();
        if let Some(Edge { rule: Rule::Several { saved, rule }, .. }) = edges.first() {
            let any = sum.of_results.iter().flatten().next().expect("a node waits only once a gradient has reached it");
            let terms = edges.iter().zip(rule(&node, &sum.of_results, &redone.restore(saved, None, any)));
            for (edge, term) in terms.filter(|(edge, _)| reach.follows(edge)) {
                term.into_iter().for_each(|term| waiting.add(&edge.parent, term));
            }
            continue;
        }
        let gradient = sum.total(&node);
        visit(&node, &gradient);
        let mut joint = None;
        // The first operand is mostly the activation. Made last, its gradient is still cached when the next rule reads it.
        for Edge { parent, rule } in edges.iter().rev().filter(|edge| reach.follows(edge)) {
            let term = match rule {
                Rule::Part { dim, start } => Term::Part(*dim, *start, gradient.clone()),
                Rule::Identity => Term::Whole(gradient.clone()),
                Rule::Stateless(rule) => Term::Whole(rule(&gradient)),
                Rule::Saved { saved: Saved::Held(saved), with_result: false, rule } => {
                    Term::Whole(rule(&gradient, saved))
                }
                Rule::Saved { saved, with_result, rule } => {
                    Term::Whole(rule(&gradient, &redone.restore(saved, with_result.then_some(&node), &gradient)))
                }
                &Rule::Product { ref saved, dtype, layout } => {
                    let left = redone.restore(saved, None, &gradient).pop().expect("the left side is saved");
                    let gradient = gradient.to_dtype(left.dtype());
                    let sides = if layout == ProductLayout::Transposed { [gradient, left] } else { [left, gradient] };
                    let is_transposed = layout == ProductLayout::Viewed;
                    Term::Product(Factors { sides, dtype, is_transposed, tf32: node.tf32, origin: Origin::current() })
                }
                Rule::Joint { saved, at, rule } => {
                    let all =
                        joint.get_or_insert_with(|| rule(&gradient, &redone.restore(saved, Some(&node), &gradient)));
                    Term::Whole(all[*at].clone())
                }
                Rule::Result(at) => {
                    waiting.sum_for(parent).add_of_result(*at, &gradient);
                    continue;
                }
                Rule::Several { .. } | Rule::Further => unreachable!("such a node has no other edges"),
            };
            waiting.add(parent, term);
        }
    }
    waiting.leaving
}

impl Reach<'_> {
    fn follows(self, edge: &Edge) -> bool {
        !matches!(self, Reach::Only(only) if !only.contains(&edge.parent.sequence))
    }
}

/// The nodes that some of their gradient has reached.
struct Waiting<'a> {
    reach: Reach<'a>,
    /// By sequence.
    sums: BTreeMap<u64, Box<(Arc<TapeNode>, Sum)>>,
    leaving: Terms,
}

impl Waiting<'_> {
    fn sum_for(&mut self, node: &Arc<TapeNode>) -> &mut Sum {
        &mut self.sums.entry(node.sequence).or_insert_with(|| Box::new((node.clone(), Sum::default()))).1
    }

    #[track_caller]
    fn add(&mut self, node: &Arc<TapeNode>, term: Term) {
        match self.reach {
            Reach::Within(first, _) if node.sequence < first || node.is_leaf() => {
                self.leaving.push((node.clone(), term))
            }
            _ => self.sum_for(node).add(term, node),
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
