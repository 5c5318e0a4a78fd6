//! Nodes, which are pending until a plan gives them storage.

use super::Op;
use crate::{
    DType, Device, Error,
    layout::{self, Sizes, Strides},
    memory::Storage,
    origin::Origin,
};
use parking_lot::Mutex;
use smallvec::SmallVec;
use std::{
    cell::Cell,
    ops::Deref,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
};

pub(crate) type Inputs = SmallVec<[Value; 3]>;

/// A counted handle on a node. The count tells the runtime whether anything outside a plan still needs the value.
#[derive(Clone)]
pub(crate) struct Value(Arc<Node>);

pub(crate) struct Node {
    pub shape: Sizes,
    pub dtype: DType,
    pub device: Device,
    pub origin: Origin,
    /// Recording order, which is also a topological order.
    pub sequence: u64,
    /// Scratch for walks of the graph, which take turns under the device's lock.
    pub mark: AtomicU64,
    /// A plan has used this value without storing it, though it was held.
    pub passed_over: AtomicBool,
    pub state: Mutex<State>,
}

pub(crate) enum State {
    Pending(Op, Inputs),
    Computed(Computed),
    /// An upload that found no room. Whatever needs the value gets the error.
    Failed(Box<Error>),
}

#[derive(Clone)]
pub(crate) struct Computed {
    pub storage: Arc<Storage>,
    /// Without gaps, in any order of dimensions.
    pub strides: Strides,
    /// The least and the greatest element, known for integers that came from the host.
    pub range: Option<(i64, i64)>,
    /// The thread whose fault entry hears of any bad index in the plan that computed this.
    pub checked_by: Option<u16>,
}

static SEQUENCE: AtomicU64 = AtomicU64::new(0);

impl Value {
    /// No node that exists has this sequence or a later one.
    pub fn next_sequence() -> u64 {
        SEQUENCE.load(Ordering::Relaxed)
    }

    pub fn new(state: State, shape: Sizes, dtype: DType, device: Device) -> Value {
        let sequence = SEQUENCE.fetch_add(1, Ordering::Relaxed);
        let (origin, mark, state) = (Origin::current(), AtomicU64::new(0), Mutex::new(state));
        let passed_over = AtomicBool::new(false);
        Value(Arc::new(Node { shape, dtype, device, origin, sequence, mark, passed_over, state }))
    }

    pub fn handles(&self) -> usize {
        Arc::strong_count(&self.0)
    }

    pub fn downgrade(&self) -> Weak<Node> {
        Arc::downgrade(&self.0)
    }

    pub fn upgrade(weak: &Weak<Node>) -> Option<Value> {
        weak.upgrade().map(Value)
    }

    /// Follows pending ops that `passes` accepts down their first inputs.
    pub fn peel(&self, passes: impl Fn(Op) -> bool) -> Value {
        let mut value = self.clone();
        loop {
            let source = match &*value.state.lock() {
                State::Pending(op, inputs) if passes(*op) => Some(inputs[0].clone()),
                _ => None,
            };
            match source {
                Some(source) => value = source,
                None => return value,
            }
        }
    }

    /// The least and the greatest element, if the host has seen them.
    pub fn known_range(&self) -> Option<(i64, i64)> {
        self.peel(|op| matches!(op, Op::Reshape | Op::Expand | Op::Permute(_))).computed()?.range
    }
}

impl Deref for Value {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.0
    }
}

impl Node {
    pub fn numel(&self) -> usize {
        layout::numel(&self.shape)
    }

    pub fn bytes(&self) -> usize {
        self.numel() * self.dtype.size()
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    pub fn pending_op(&self) -> Option<Op> {
        match *self.state.lock() {
            State::Pending(op, _) => Some(op),
            _ => None,
        }
    }

    pub fn pending(&self) -> Option<(Op, Inputs)> {
        match &*self.state.lock() {
            State::Pending(op, inputs) => Some((*op, inputs.clone())),
            _ => None,
        }
    }

    pub fn computed(&self) -> Option<Computed> {
        match &*self.state.lock() {
            State::Computed(computed) => Some(computed.clone()),
            _ => None,
        }
    }
}

// Graphs get deeper than the stack, so past some depth a node drops its ancestors in a loop. That has to move them.
impl Drop for Node {
    fn drop(&mut self) {
        const RECURSION: u8 = 32;
        thread_local!(static DEPTH: Cell<u8> = const { Cell::new(0) });
        let State::Pending(_, inputs) = self.state.get_mut() else { return };
        let depth = DEPTH.get();
        if depth < RECURSION {
            DEPTH.set(depth + 1);
            inputs.clear();
            return DEPTH.set(depth);
        }
        while let Some(input) = inputs.pop() {
            if let Some(mut orphan) = Arc::into_inner(input.0)
                && let State::Pending(_, ancestors) = orphan.state.get_mut()
            {
                inputs.extend(ancestors.drain(..));
            }
        }
    }
}
