//! The record of how tracked tensors were made. It is apart from the graph of values, and derivatives are tensor ops.

use super::{Tensor, modes::Modes};
use crate::{
    dtype::DType,
    graph::{Recipe, Value},
    layout::{self, Sizes},
    origin::{Origin, enter, require},
};
use parking_lot::Mutex;
use rustc_hash::FxHashSet;
use smallvec::SmallVec;
use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

/// Where `backward` leaves a gradient.
pub(crate) type GradCell = Mutex<Option<Tensor>>;

pub(super) type Edges = Vec<Edge>;

pub(super) struct TapeNode {
    pub shape: Sizes,
    pub dtype: DType,
    pub origin: Origin,
    pub sequence: u64,
    pub tf32: bool,
    pub sink: Option<Arc<GradCell>>,
    /// `None` once `backward` has freed them.
    pub edges: Mutex<Option<Arc<Edges>>>,
}

pub(super) struct Edge {
    pub parent: Arc<TapeNode>,
    pub rule: Rule,
}

type Derivative<T> = dyn Fn(&Tensor, &[Tensor]) -> T + Send + Sync;

/// From a result's gradient to an operand's. What it gives is then summed over broadcast dimensions, and cast.
pub(super) enum Rule {
    Identity,
    /// The result is the part of the operand from `start` along `dim`.
    Part {
        dim: usize,
        start: usize,
    },
    /// Holds no tensor, so `backward` need not free it.
    Stateless(Box<dyn Fn(&Tensor) -> Tensor + Send + Sync>),
    /// If `with_result`, the last that is saved is the result, without its history, which would hold itself.
    Saved {
        saved: Saved,
        with_result: bool,
        rule: Box<Derivative<Tensor>>,
    },
    /// The operand is the right side of a matmul, and the left is saved.
    Product {
        saved: Saved,
        dtype: DType,
        layout: ProductLayout,
    },
    /// All a node's edges share the rule, and each takes the gradient `at` its place. The result is saved last.
    Joint {
        saved: Saved,
        at: usize,
        rule: Arc<Derivative<Vec<Tensor>>>,
    },
    /// The parent has several results, and this is the one at that place.
    Result(usize),
    /// The first edge of a node with several results. From their gradients, it gives a term for each edge that one reaches.
    Several {
        saved: Saved,
        rule: Box<SeveralDerivative>,
    },
    /// Any other edge of such a node.
    Further,
}

/// Takes the node, its results' gradients, and what was saved.
type SeveralDerivative = dyn Fn(&Arc<TapeNode>, &[Option<Tensor>], &[Tensor]) -> Vec<Option<Term>> + Send + Sync;

/// A share of a node's gradient.
pub(super) enum Term {
    /// It may have any shape that the node broadcasts to.
    Whole(Tensor),
    /// It covers the range from a start along a dimension.
    Part(usize, usize, Tensor),
    Product(Factors),
}

/// How the right side of a matmul is given.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ProductLayout {
    /// `[k, n]`
    Plain,
    /// `[k, n]`, as a view of its transpose. The gradient is laid out likewise, so that an update reads both in order.
    Viewed,
    /// `[n, k]`, as a linear layer's weight is.
    Transposed,
}

/// `sides[0]ᵀ · sides[1]`, yet to be recorded.
pub(super) struct Factors {
    pub sides: [Tensor; 2],
    pub dtype: DType,
    /// It is to be laid out as its transpose.
    pub is_transposed: bool,
    pub tf32: bool,
    pub origin: Origin,
}

impl Factors {
    pub fn elements(&self) -> usize {
        self.sides.iter().map(Tensor::numel).sum()
    }

    /// Whether the two can be joined along their sums.
    pub fn is_like(&self, other: &Factors) -> bool {
        let kind = |factors: &Factors| (factors.sides[0].dtype(), factors.dtype, factors.is_transposed, factors.tf32);
        kind(self) == kind(other)
    }
}

/// The tensors that a rule needs.
pub(super) enum Saved {
    Held(Box<[Tensor]>),
    /// Each one's place in a checkpoint's recipe, and its history.
    Redone(Arc<Recipe>, Box<[(usize, Option<Arc<TapeNode>>)]>),
}

impl Rule {
    pub fn saved_mut(&mut self) -> Option<&mut Saved> {
        match self {
            Rule::Saved { saved, .. } | Rule::Product { saved, .. } | Rule::Joint { saved, .. } => Some(saved),
            Rule::Several { saved, .. } => Some(saved),
            Rule::Identity | Rule::Part { .. } | Rule::Stateless(_) | Rule::Result(_) | Rule::Further => None,
        }
    }

    pub fn saves(&self) -> bool {
        matches!(self, Rule::Saved { .. } | Rule::Product { .. } | Rule::Joint { .. } | Rule::Several { .. })
    }
}

impl Saved {
    fn new(tensors: &[&Tensor], result: Option<&Value>) -> Saved {
        Saved::Held(tensors.iter().copied().cloned().chain(result.cloned().map(Tensor::untracked)).collect())
    }

    pub fn held(&self) -> &[Tensor] {
        match self {
            Saved::Held(tensors) => tensors,
            Saved::Redone(..) => &[],
        }
    }
}

/// An op's result, with the derivative of each operand still to be named.
#[must_use]
pub(super) struct Recorder {
    result: Tensor,
    is_on: bool,
    edges: Edges,
}

impl Tensor {
    #[track_caller]
    pub(super) fn record(value: Value) -> Recorder {
        Tensor::new(value).recorder()
    }

    /// Gives this value derivatives of its own, in place of any history that it has.
    pub(super) fn recorder(self) -> Recorder {
        let is_on = self.dtype().is_float() && Modes::current().records_grad;
        Recorder { result: Tensor { tape: None, ..self }, is_on, edges: Edges::new() }
    }

    /// The same value, with no history, whose gradient goes to `sink`.
    pub(crate) fn leaf(&self, sink: Arc<GradCell>) -> Tensor {
        Tensor { value: self.value.clone(), tape: Some(TapeNode::new(&self.value, Edges::new(), Some(sink))) }
    }

    /// The same value, whose gradient [`backward`](Tensor::backward) will keep. A tracked tensor keeps its history too.
    #[track_caller]
    pub fn with_grad(&self) -> Tensor {
        let _op = enter("with_grad");
        require!(self.dtype().is_float(), "only a float tensor has a gradient, and this one is {}", self.dtype());
        let history = self.tape.iter().map(|parent| Edge { parent: parent.clone(), rule: Rule::Identity }).collect();
        Tensor { value: self.value.clone(), tape: Some(TapeNode::new(&self.value, history, Some(Arc::default()))) }
    }

    /// The same value, by which [`grad`](crate::grad) can differentiate what is made from it, unless gradients are off.
    pub(crate) fn tracked(&self) -> Tensor {
        if self.requires_grad() { self.clone() } else { self.clone().source(Modes::current().records_grad) }
    }

    /// The same, as a step's variable. If it `may_be_tracked`, it is so even if this tensor is not.
    pub(super) fn variable(&self, may_be_tracked: bool) -> Tensor {
        let value = self.value.variable();
        let history = self.tape.iter().map(|parent| Edge { parent: parent.clone(), rule: Rule::Identity }).collect();
        let is_tracked =
            Modes::current().records_grad && self.dtype().is_float() && (may_be_tracked || self.requires_grad());
        Tensor { tape: is_tracked.then(|| TapeNode::new(&value, history, None)), value }
    }

    /// The same value with no history. If it `is_tracked`, gradients reach it and go no further.
    pub(super) fn source(self, is_tracked: bool) -> Tensor {
        Tensor { tape: is_tracked.then(|| TapeNode::new(&self.value, Edges::new(), None)), ..self }
    }

    /// This value as one of a node's several results.
    pub(super) fn among_results(self, node: Option<&Arc<TapeNode>>, at: usize) -> Tensor {
        let mut recorder = self.recorder();
        let node = node.filter(|_| recorder.is_on);
        recorder.edges.extend(node.map(|node| Edge { parent: node.clone(), rule: Rule::Result(at) }));
        recorder.done()
    }

    /// Whether gradients flow through this tensor.
    pub fn requires_grad(&self) -> bool {
        self.tape.is_some()
    }

    /// The same value, through which no gradient flows.
    pub fn detach(&self) -> Tensor {
        Tensor { value: self.value.clone(), tape: None }
    }

    /// The sum of what `backward` has left here, for a tensor from [`with_grad`](Tensor::with_grad) or a parameter.
    pub fn grad(&self) -> Option<Tensor> {
        self.tape.as_ref()?.sink.as_ref()?.lock().clone()
    }

    /// This value as a linear function of `operand`, whose gradient `rule` gives.
    #[track_caller]
    pub(crate) fn with_linear_rule(
        self,
        operand: &Tensor,
        rule: impl Fn(&Tensor) -> Tensor + Send + Sync + 'static,
    ) -> Tensor {
        self.recorder().linear(operand, rule).done()
    }
}

impl Recorder {
    fn edge(mut self, operand: &Tensor, rule: impl FnOnce(&Value) -> Rule) -> Recorder {
        if let Some(parent) = operand.tape.as_ref().filter(|_| self.is_on) {
            self.push(parent, rule(&self.result.value));
        }
        self
    }

    #[inline(never)]
    fn push(&mut self, parent: &Arc<TapeNode>, rule: Rule) {
        parent.free_if_spent(6);
        self.edges.reserve_exact(2usize.saturating_sub(self.edges.len()));
        self.edges.push(Edge { parent: parent.clone(), rule });
    }

    /// The operand's gradient is the result's.
    pub fn through(self, operand: &Tensor) -> Recorder {
        self.edge(operand, |_| Rule::Identity)
    }

    pub fn part_of(self, operand: &Tensor, dim: usize, start: usize) -> Recorder {
        self.edge(operand, |_| Rule::Part { dim, start })
    }

    /// For a derivative that holds no tensor.
    pub fn linear(self, operand: &Tensor, rule: impl Fn(&Tensor) -> Tensor + Send + Sync + 'static) -> Recorder {
        self.edge(operand, |_| Rule::Stateless(Box::new(rule)))
    }

    /// The rule gets the result's gradient and the `saved` tensors.
    pub fn wrt<const N: usize>(
        self,
        operand: &Tensor,
        saved: [&Tensor; N],
        rule: impl Fn(&Tensor, &[Tensor; N]) -> Tensor + Send + Sync + 'static,
    ) -> Recorder {
        self.edge(operand, |_| Rule::Saved {
            saved: Saved::new(&saved, None),
            with_result: false,
            rule: Box::new(move |gradient, saved| rule(gradient, saved.first_chunk().expect("so many were saved"))),
        })
    }

    /// The result is `left` times the operand, whose gradient has this dtype.
    pub fn wrt_right(self, operand: &Tensor, left: &Tensor, layout: ProductLayout, dtype: DType) -> Recorder {
        self.edge(operand, |_| Rule::Product { saved: Saved::new(&[left], None), dtype, layout })
    }

    /// The rule gets the result's gradient, the result, and the `saved` tensors.
    pub fn wrt_result<const N: usize>(
        self,
        operand: &Tensor,
        saved: [&Tensor; N],
        rule: impl Fn(&Tensor, &Tensor, &[Tensor; N]) -> Tensor + Send + Sync + 'static,
    ) -> Recorder {
        self.edge(operand, |result| Rule::Saved {
            saved: Saved::new(&saved, Some(result)),
            with_result: true,
            rule: Box::new(move |gradient, saved| {
                rule(gradient, &saved[N], saved.first_chunk().expect("so many were saved"))
            }),
        })
    }

    /// The rule gets the result's gradient, and the operands followed by the result. It gives each operand's gradient.
    pub fn wrt_all(self, operands: &[&Tensor], rule: Arc<Derivative<Vec<Tensor>>>) -> Recorder {
        operands.iter().enumerate().fold(self, |recorder, (at, operand)| {
            recorder.edge(operand, |result| Rule::Joint {
                saved: Saved::new(operands, Some(result)),
                at,
                rule: rule.clone(),
            })
        })
    }

    pub fn done(self) -> Tensor {
        let tape = (!self.edges.is_empty()).then(|| TapeNode::new(&self.result.value, self.edges, None));
        Tensor { tape, ..self.result }
    }
}

static SEQUENCE: AtomicU64 = AtomicU64::new(0);

impl TapeNode {
    /// No node that exists has this sequence or a later one.
    pub fn next_sequence() -> u64 {
        SEQUENCE.load(Ordering::Relaxed)
    }

    fn new(value: &Value, edges: Edges, sink: Option<Arc<GradCell>>) -> Arc<TapeNode> {
        let (sequence, edges) = (SEQUENCE.fetch_add(1, Ordering::Relaxed), Mutex::new(Some(Arc::new(edges))));
        let (shape, dtype, tf32) = (layout::copied(&value.shape), value.dtype, Modes::current().tf32);
        Arc::new(TapeNode { shape, dtype, origin: Origin::current(), sequence, tf32, sink, edges })
    }

    /// A node with several results, unless it has no parents.
    pub fn of_several(
        parents: Vec<Arc<TapeNode>>,
        saved: &[Tensor],
        rule: impl Fn(&Arc<TapeNode>, &[Option<Tensor>], &[Tensor]) -> Vec<Option<Term>> + Send + Sync + 'static,
    ) -> Option<Arc<TapeNode>> {
        let first = Rule::Several { saved: Saved::Held(saved.into()), rule: Box::new(rule) };
        let rules = [first].into_iter().chain(std::iter::repeat_with(|| Rule::Further));
        let edges: Edges = parents.into_iter().zip(rules).map(|(parent, rule)| Edge { parent, rule }).collect();
        (!edges.is_empty()).then(|| TapeNode::new(&saved[0].value, edges, None))
    }

    pub fn is_leaf(&self) -> bool {
        self.sink.is_some() && self.edges.lock().as_ref().is_some_and(|edges| edges.is_empty())
    }

    /// Whether a gradient that reaches it would go to a sink, or to a node before this sequence.
    pub fn leads_beyond(self: &Arc<Self>, sequence: u64) -> bool {
        let (mut open, mut seen) = (vec![self.clone()], FxHashSet::default());
        while let Some(node) = open.pop() {
            if node.sequence < sequence || node.sink.is_some() {
                return true;
            }
            if seen.insert(node.sequence) {
                open.extend(node.edges.lock().iter().flat_map(|edges| edges.iter().map(|edge| edge.parent.clone())));
            }
        }
        false
    }

    /// The leaves, and the nodes before this sequence, that gradients reach from these by way of the others.
    pub fn reached_outside(roots: impl Iterator<Item = Arc<TapeNode>>, sequence: u64) -> Vec<Arc<TapeNode>> {
        let (mut open, mut seen, mut outside) = (Vec::from_iter(roots), FxHashSet::default(), Vec::new());
        while let Some(node) = open.pop() {
            match node.sequence < sequence || node.is_leaf() {
                _ if !seen.insert(node.sequence) => {}
                true => outside.push(node),
                false => {
                    open.extend(node.edges.lock().iter().flat_map(|edges| edges.iter().map(|edge| edge.parent.clone())))
                }
            }
        }
        outside
    }

    /// Frees a one-element node through which every path meets a freed one, so that a running loss which nobody
    /// detached keeps no history. Tells whether it is freed.
    fn free_if_spent(&self, depth: usize) -> bool {
        let is_scalar = layout::numel(&self.shape) == 1;
        if self.sink.is_some() || (!is_scalar && depth == 6) {
            return false;
        }
        let Some(edges) = self.edges.lock().clone() else { return true };
        let is_spent = depth > 0 && !edges.is_empty() && edges.iter().all(|edge| edge.parent.free_if_spent(depth - 1));
        if is_spent && is_scalar {
            self.edges.lock().take();
        }
        is_spent
    }
}

// Tapes get deeper than the stack. A rule is dropped while its parent is still held, so nothing recurses.
impl Drop for TapeNode {
    fn drop(&mut self) {
        let mut orphans: SmallVec<[Arc<TapeNode>; 4]> = SmallVec::new();
        let mut edges = self.edges.get_mut().take();
        loop {
            orphans.extend(edges.and_then(Arc::into_inner).into_iter().flatten().map(|edge| edge.parent));
            let Some(orphan) = orphans.pop() else { return };
            edges = Arc::into_inner(orphan).and_then(|mut node| node.edges.get_mut().take());
        }
    }
}
