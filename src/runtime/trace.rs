//! A snapshot of all that some values depend on, split into structure, which finds a plan, and run-time numbers.
//!
//! This is paid on every step. It must be made and dropped under the device's lock: what it learns from the counts of
//! handles holds only while no other thread can reach a node that it has no handle on. While it lives, all its nodes look
//! held to other traces, so no other run overwrites one.

use super::{
    key::{Key, Words},
    lineage::Lineage,
    reused::{Reused, Spare},
};
use crate::{
    error::{Error, Result},
    graph::{Computed, Node, Op, Value},
    graph::{Program, Recorded, Source},
    origin::Origin,
};
use rustc_hash::FxHasher;
use smallvec::SmallVec;
use std::{
    cell::Cell,
    collections::VecDeque,
    hash::{Hash, Hasher},
    ops::Range,
    sync::{
        Weak,
        atomic::{AtomicU64, Ordering},
    },
};

/// The low bits of a node's mark are its place in the trace, and the others say which trace that is.
const PLACE_BITS: u32 = 28;

thread_local! {
    /// The next trace is likely as long.
    static LAST_LENGTH: Cell<usize> = const { Cell::new(0) };
    static NODES: Spare<Traced> = const { Cell::new(Vec::new()) };
}

pub(super) struct Trace {
    epoch: u64,
    /// In the order that they were found, which depends on structure alone.
    nodes: Reused<Traced>,
    /// Found, and next in that order, but not yet looked into.
    queue: VecDeque<Value>,
    /// By place: the handles on it that the trace's own nodes have.
    uses: Vec<u32>,
    /// The places of each node's inputs, one node after another.
    edges: Vec<u32>,
    /// The places of the computed values.
    inputs: Vec<u32>,
    /// The run-time numbers.
    pub scalars: Vec<u64>,
    /// The scalar arguments that hold the starts of slices.
    pub starts: Vec<usize>,
    pub indexing: SmallVec<[Indexing; 2]>,
    /// The places of the inputs whose runs are still open, and may yet turn out to have met a bad index.
    pub unsure: Vec<u32>,
    /// The places of the values that have failed. With any, there is no key and no program.
    failed: Vec<usize>,
    /// How many of the first nodes were asked for.
    asked: usize,
}

/// An op whose kernel checks indices.
#[derive(Clone, Copy)]
pub(super) struct Indexing {
    pub place: usize,
    /// Where its ticket goes.
    pub scalar: usize,
    pub origin: Origin,
    /// Of the indexed dimension.
    pub size: usize,
}

/// A pending node, for those who study a trace's structure.
pub(super) struct TracedOp<'a> {
    pub place: usize,
    pub op: Op,
    pub value: &'a Value,
    /// It is held, or has several users.
    pub is_shared: bool,
    pub is_root: bool,
    pub is_asked: bool,
    operands: &'a [u32],
}

impl TracedOp<'_> {
    /// Their places.
    pub fn operands(&self) -> impl Iterator<Item = usize> {
        self.operands.iter().map(|&place| place as usize)
    }
}

struct Traced {
    value: Value,
    found: Found,
    edges: Range<u32>,
    held: bool,
    root: bool,
}

#[derive(Clone, Copy)]
enum Found {
    Input(usize),
    Op(Op, Option<usize>),
    Failed,
}

impl Traced {
    fn is_held_map(&self) -> bool {
        self.held && matches!(self.found, Found::Op(op, _) if !op.is_view() && !op.is_fill())
    }

    fn was_passed_over(&self) -> bool {
        self.is_held_map() && self.value.passed_over.load(Ordering::Relaxed)
    }
}

impl Trace {
    /// Of the `candidates`, those still pending that are held and that nothing traced consumes become roots too.
    pub fn new<'a>(roots: impl Iterator<Item = &'a Value>, candidates: &[Weak<Node>]) -> Trace {
        static EPOCHS: AtomicU64 = AtomicU64::new(1);
        let epoch = EPOCHS.fetch_add(1, Ordering::Relaxed) << PLACE_BITS;
        let room = LAST_LENGTH.get();
        let mut trace = Trace {
            epoch,
            nodes: Reused::new(&NODES, room),
            queue: VecDeque::with_capacity(room / 4),
            uses: Vec::with_capacity(room),
            edges: Vec::with_capacity(2 * room),
            inputs: Vec::with_capacity(room / 2),
            scalars: Vec::with_capacity(room / 4),
            starts: Vec::new(),
            indexing: SmallVec::new(),
            unsure: Vec::new(),
            failed: Vec::new(),
            asked: 0,
        };
        for root in roots.filter(|root| root.computed().is_none() || root.failure().is_some()) {
            trace.visit(root);
        }
        let roots = trace.queue.len();
        trace.asked = roots;
        trace.explore();
        let ancestors = trace.nodes.len();
        for candidate in candidates.iter().filter_map(Value::upgrade).filter(|value| value.pending_op().is_some()) {
            trace.visit(&candidate);
        }
        let candidates = ancestors..trace.uses.len();
        trace.explore();
        for (place, (node, &uses)) in trace.nodes.iter_mut().zip(&trace.uses).enumerate() {
            node.held = place < roots || node.value.handles() > uses as usize + 1;
            node.root = place < roots || (candidates.contains(&place) && node.held && uses == 0);
        }
        LAST_LENGTH.set(trace.nodes.len());
        trace
    }

    fn visit(&mut self, value: &Value) -> usize {
        let mark = value.mark.load(Ordering::Relaxed);
        if mark >> PLACE_BITS == self.epoch >> PLACE_BITS {
            return (mark - self.epoch) as usize;
        }
        value.mark.store(self.epoch + self.uses.len() as u64, Ordering::Relaxed);
        self.queue.push_back(value.clone());
        self.uses.push(0);
        self.uses.len() - 1
    }

    fn explore(&mut self) {
        while let Some(value) = self.queue.pop_front() {
            let first_edge = self.edges.len() as u32;
            let found = match value.outcome() {
                Some(outcome) => self.take_in(outcome),
                None => {
                    let found = value.if_pending(|op, inputs| self.follow(op, &value, inputs));
                    found.expect("a value is settled only under the device's lock")
                }
            };
            self.nodes.push(Traced {
                value,
                found,
                edges: first_edge..self.edges.len() as u32,
                held: false,
                root: false,
            });
        }
    }

    #[inline]
    fn take_in(&mut self, outcome: &Result<Computed>) -> Found {
        let place = self.nodes.len();
        let has_failed = match outcome.as_ref().map(|computed| &computed.check) {
            Ok(None) => false,
            Ok(Some((verdict, output))) if verdict.is_given() => verdict.failure(*output).is_some(),
            Ok(Some(_)) => {
                if self.unsure.is_empty() {
                    self.unsure.reserve(self.inputs.capacity());
                }
                self.unsure.push(place as u32);
                false
            }
            Err(_) => true,
        };
        if has_failed {
            self.failed.push(place);
            return Found::Failed;
        }
        self.inputs.push(place as u32);
        Found::Input(self.inputs.len() - 1)
    }

    fn follow(&mut self, op: Op, value: &Value, inputs: &[Value]) -> Found {
        for input in inputs {
            let place = self.visit(input);
            self.uses[place] += 1;
            self.edges.push(place as u32);
        }
        Found::Op(op, self.scalar(op, value, inputs))
    }

    fn scalar(&mut self, op: Op, value: &Value, inputs: &[Value]) -> Option<usize> {
        let number = match op {
            Op::Scalar(bits) => bits,
            Op::Slice { start, .. } => {
                self.starts.push(self.scalars.len());
                start as u64
            }
            Op::Gather { dim } | Op::Scatter { dim, .. } => {
                let (place, scalar, size) = (self.nodes.len(), self.scalars.len(), inputs[0].shape[dim as usize]);
                self.indexing.push(Indexing { place, scalar, origin: value.origin, size });
                0
            }
            _ => return None,
        };
        self.scalars.push(number);
        Some(self.scalars.len() - 1)
    }

    /// After the plan has run: the next one that meets a held value still pending will know it.
    pub fn note_passed_over(&self) {
        let held = self.nodes.iter().filter(|node| node.is_held_map());
        held.for_each(|node| node.value.passed_over.store(true, Ordering::Relaxed));
    }

    /// The error of a failed value in it.
    pub fn check(&self) -> Result<()> {
        self.failed.first().map_or(Ok(()), |&place| self.value(place).check())
    }

    /// The pending values that are made from failed ones, each with its error.
    pub fn doomed(&self) -> Vec<(Value, Error)> {
        let failed = self.failed.iter().filter_map(|&place| Some((place, self.value(place).failure()?.clone())));
        let lineage = Lineage { edges: self.edges_in(&self.order()), outputs: Box::default() };
        let errors = lineage.spread(failed.collect()).into_iter();
        let pending = errors.filter(|&(place, _)| matches!(self.nodes[place].found, Found::Op(..)));
        pending.map(|(place, error)| (self.value(place).clone(), error)).collect()
    }

    /// Whether another thread's run is writing any of it.
    pub fn meets_claim(&self) -> bool {
        self.nodes.iter().any(|node| node.value.is_claimed.load(Ordering::Relaxed))
    }

    pub fn has_roots(&self) -> bool {
        self.nodes.iter().any(|node| node.root)
    }

    pub fn value(&self, place: usize) -> &Value {
        &self.nodes[place].value
    }

    pub fn input(&self, index: usize) -> &Computed {
        self.input_value(index).computed().expect("an input is computed")
    }

    pub fn input_value(&self, index: usize) -> &Value {
        self.value(self.inputs[index] as usize)
    }

    pub fn input_count(&self) -> usize {
        self.inputs.len()
    }

    /// The bytes of the computed values that only these pending nodes keep alive.
    pub fn pinned_bytes(&self) -> usize {
        let pinned = self.nodes.iter().filter(|node| matches!(node.found, Found::Input(_)) && !node.held);
        pinned.map(|node| node.value.bytes()).sum()
    }

    pub fn largest_pending(&self) -> Option<&Value> {
        let computing = self.nodes.iter().filter(|node| matches!(node.found, Found::Op(op, _) if !op.is_view()));
        computing.map(|node| &node.value).max_by_key(|value| value.bytes())
    }

    /// All that a plan depends on, word for word, apart from the starts of slices.
    pub fn key(&self, tag: u64) -> Key {
        let mut key = Words::with_room(8 * self.nodes.len());
        key.0.extend([tag, self.edges.len() as u64]);
        key.0.extend(self.edges.chunks(2).map(|pair| u64::from(pair[0]) << 32 | u64::from(pair[pair.len() - 1])));
        for node @ Traced { value, found, edges, held, root } in self.nodes.iter() {
            let is_input = matches!(found, Found::Input(_));
            let flags = [*held, *root, is_input, node.was_passed_over()]
                .into_iter()
                .fold(0, |flags, flag| flags << 1 | u64::from(flag));
            key.0.push(flags | (value.dtype as u64) << 8 | (value.rank() as u64) << 16 | (edges.len() as u64) << 24);
            key.write_list(&value.shape, |size| size as u64);
            match found {
                Found::Input(_) => {
                    key.write_list(&value.computed().expect("an input is computed").strides, |stride| stride as u64)
                }
                Found::Op(op @ (Op::Scalar(_) | Op::Slice { .. }), _) => without_numbers(*op).hash(&mut key),
                Found::Op(op, _) => op.hash(&mut key),
                Found::Failed => unreachable!("a trace is checked before it is looked up"),
            }
        }
        Key::new(key)
    }

    /// The places: the inputs in their order, and then the ops as they were recorded.
    fn order(&self) -> Vec<usize> {
        let mut order: Vec<usize> = (0..self.nodes.len()).collect();
        order.sort_unstable_by_key(|&place| match self.nodes[place].found {
            Found::Input(index) => (false, index as u64),
            Found::Op(..) | Found::Failed => (true, self.nodes[place].value.sequence),
        });
        order
    }

    fn operands(&self, place: usize) -> &[u32] {
        let Range { start, end } = self.nodes[place].edges;
        &self.edges[start as usize..end as usize]
    }

    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    fn op_at(&self, place: usize) -> Option<TracedOp<'_>> {
        let Traced { ref value, found: Found::Op(op, _), held, root, .. } = self.nodes[place] else { return None };
        let (is_shared, is_asked) = (held || self.uses[place] > 1, place < self.asked);
        Some(TracedOp { place, op, value, is_shared, is_root: root, is_asked, operands: self.operands(place) })
    }

    pub fn ops(&self) -> impl Iterator<Item = TracedOp<'_>> {
        (0..self.len()).filter_map(|place| self.op_at(place))
    }

    /// As they were recorded.
    pub fn ops_in_order(&self) -> Vec<TracedOp<'_>> {
        self.order().into_iter().filter_map(|place| self.op_at(place)).collect()
    }

    /// A hash of an op and of the shapes that it works on.
    pub fn signature(&self, node: &TracedOp<'_>) -> u64 {
        let mut hasher = FxHasher::default();
        (without_numbers(node.op), node.value.dtype, &node.value.shape).hash(&mut hasher);
        node.operands().for_each(|operand| self.value(operand).shape.hash(&mut hasher));
        hasher.finish()
    }

    /// Each operand and its user, with the users in this order.
    pub fn edges_in(&self, order: &[usize]) -> Box<[(u32, u32)]> {
        let into = |&user: &usize| self.operands(user).iter().map(move |&operand| (operand, user as u32));
        order.iter().flat_map(into).collect()
    }

    /// The compiler's input, and the place in the trace of each of its nodes. `varies` is by scalar argument.
    pub fn program(&self, varies: impl Fn(usize) -> bool) -> (Program, Vec<usize>) {
        let order = self.order();
        let numbers = crate::layout::inverse(&order);
        let nodes = order.iter().map(|&place| {
            let Traced { ref value, found, held, root, .. } = self.nodes[place];
            let source = match found {
                Found::Input(index) => Source::Input { index, strides: self.input(index).strides.clone() },
                Found::Op(op @ Op::Slice { .. }, scalar) => {
                    Source::Op { op, scalar: scalar.filter(|&scalar| varies(scalar)) }
                }
                Found::Op(op, scalar) => Source::Op { op, scalar },
                Found::Failed => unreachable!("a trace is checked before it is planned"),
            };
            let inputs = self.operands(place).iter().map(|&operand| numbers[operand as usize]).collect();
            Recorded {
                source,
                inputs,
                shape: value.shape.clone(),
                dtype: value.dtype,
                origin: value.origin,
                held,
                root,
                asked: place < self.asked,
                passed_over: self.nodes[place].was_passed_over(),
            }
        });
        (Program { nodes: nodes.collect() }, order)
    }
}

/// With zero for what a scalar argument holds.
#[inline]
fn without_numbers(op: Op) -> Op {
    match op {
        Op::Scalar(_) => Op::Scalar(0),
        Op::Slice { dim, step, .. } => Op::Slice { dim, start: 0, step },
        op => op,
    }
}
