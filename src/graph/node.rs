//! Nodes, which are pending until a plan gives them storage.

use super::Op;
use crate::{
    device::Device,
    dtype::DType,
    error::{Error, Result},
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
        Arc, OnceLock, Weak,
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
    /// A plan is writing or overwriting this value outside the device's lock.
    pub is_claimed: AtomicBool,
    /// Where its elements are to be fetched from if it `is_absent`, or else where they were.
    pub(super) remote: Option<Arc<Remote>>,
    pub is_absent: bool,
    /// `None` for data that was never pending.
    op: Option<Op>,
    /// Emptied after the outcome is set, so whoever locks them and then finds no outcome has them all.
    inputs: Mutex<Inputs>,
    /// Outside the lock, as every step asks for it many times over. An error goes to whatever needs the value.
    outcome: OnceLock<Box<Result<Computed>>>,
}

/// Fetches an absent value's elements, in any shape.
pub(crate) struct Remote(pub Box<dyn Fn() -> Result<Value> + Send + Sync>);

pub(crate) struct Computed {
    pub storage: Arc<Storage>,
    /// Without gaps, in any order of dimensions.
    pub strides: Strides,
    /// The least and the greatest element, known for integers that came from the host.
    pub range: Option<(i64, i64)>,
    /// Unless no bad index can have had a part in it: the verdict on its run, and its number among the run's outputs.
    pub check: Option<(Arc<Verdict>, u32)>,
}

/// Which of a run's outputs are made from a bad index. It is given once the device has finished the run.
#[derive(Default)]
pub(crate) struct Verdict(OnceLock<Vec<Option<Error>>>);

impl Verdict {
    /// By output. It may be empty if none has failed.
    pub fn give(&self, errors: Vec<Option<Error>>) {
        self.0.get_or_init(|| errors);
    }

    pub fn is_given(&self) -> bool {
        self.0.get().is_some()
    }

    pub fn has_failures(&self) -> bool {
        self.0.get().is_some_and(|errors| errors.iter().any(Option::is_some))
    }

    pub fn failure(&self, output: u32) -> Option<&Error> {
        self.0.get()?.get(output as usize)?.as_ref()
    }
}

static SEQUENCE: AtomicU64 = AtomicU64::new(0);

impl Value {
    /// No node that exists has this sequence or a later one.
    pub fn next_sequence() -> u64 {
        SEQUENCE.load(Ordering::Relaxed)
    }

    pub fn new(op: Op, inputs: Inputs, shape: Sizes, dtype: DType, device: Device) -> Value {
        if inputs.iter().any(|input| input.is_absent) {
            return Value::on_absent(op, inputs, shape, dtype, device);
        }
        Value::with(Some(op), inputs, shape, dtype, device)
    }

    pub fn settled(outcome: Result<Computed>, shape: Sizes, dtype: DType, device: Device) -> Value {
        let value = Value::with(None, Inputs::new(), shape, dtype, device);
        value.settle(outcome);
        value
    }

    #[inline]
    pub(super) fn with(op: Option<Op>, inputs: Inputs, shape: Sizes, dtype: DType, device: Device) -> Value {
        Value(Arc::new(Node {
            shape,
            dtype,
            device,
            origin: Origin::current(),
            sequence: SEQUENCE.fetch_add(1, Ordering::Relaxed),
            mark: AtomicU64::new(0),
            passed_over: AtomicBool::new(false),
            is_claimed: AtomicBool::new(false),
            remote: None,
            is_absent: false,
            op,
            inputs: Mutex::new(inputs),
            outcome: OnceLock::new(),
        }))
    }

    /// For a node that was just made.
    pub(super) fn tagged(mut self, remote: Arc<Remote>, is_absent: bool) -> Value {
        let node = Arc::get_mut(&mut self.0).expect("it has no other handle yet");
        (node.remote, node.is_absent) = (Some(remote), is_absent);
        self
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

    /// Follows pending ops that `passes` accepts down their first inputs, which a claimed value may be overwriting.
    pub fn peel(&self, passes: impl Fn(Op) -> bool) -> Value {
        let mut value = self.clone();
        while !value.is_claimed.load(Ordering::Relaxed)
            && let Some(source) = value.if_pending(|op, inputs| passes(op).then(|| inputs[0].clone())).flatten()
        {
            value = source;
        }
        value
    }

    /// The inputs of a pending op that no plan is running. Under the device's lock, they are then safe to build on.
    pub fn unclaimed_inputs(&self) -> Option<Inputs> {
        self.pending().filter(|_| !self.is_claimed.load(Ordering::Relaxed)).map(|(_, inputs)| inputs)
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
        self.op.filter(|_| self.outcome().is_none())
    }

    pub fn pending(&self) -> Option<(Op, Inputs)> {
        self.if_pending(|op, inputs| (op, inputs.iter().cloned().collect()))
    }

    /// Looks at the op and its inputs, with no change to their counts.
    pub fn if_pending<R>(&self, look: impl FnOnce(Op, &[Value]) -> R) -> Option<R> {
        let op = self.pending_op()?;
        if op.is_fill() {
            return Some(look(op, &[]));
        }
        let inputs = self.inputs.lock();
        self.outcome().is_none().then(|| look(op, &inputs))
    }

    pub fn outcome(&self) -> Option<&Result<Computed>> {
        self.outcome.get().map(Box::as_ref)
    }

    pub fn computed(&self) -> Option<&Computed> {
        self.outcome()?.as_ref().ok()
    }

    /// Its own error, as far as that is known yet. A pending value has none, whatever it is made from.
    pub fn failure(&self) -> Option<&Error> {
        match self.outcome()? {
            Ok(computed) => computed.check.as_ref().and_then(|(verdict, output)| verdict.failure(*output)),
            Err(error) => Some(error),
        }
    }

    /// The same, as a result.
    pub fn check(&self) -> Result<()> {
        self.failure().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Gives a pending value its outcome, and lets go of its inputs. One that has an outcome keeps it.
    pub fn settle(&self, outcome: Result<Computed>) {
        if self.outcome.set(Box::new(outcome)).is_ok() && self.op.is_some() {
            self.inputs.lock().clear();
        }
    }
}

// Graphs get deeper than the stack, so past some depth a node drops its ancestors in a loop. That has to move them.
impl Drop for Node {
    fn drop(&mut self) {
        const RECURSION: u8 = 32;
        thread_local!(static DEPTH: Cell<u8> = const { Cell::new(0) });
        let inputs = self.inputs.get_mut();
        if inputs.is_empty() {
            return;
        }
        let depth = DEPTH.get();
        if depth < RECURSION {
            DEPTH.set(depth + 1);
            inputs.clear();
            return DEPTH.set(depth);
        }
        while let Some(input) = inputs.pop() {
            if let Some(mut orphan) = Arc::into_inner(input.0) {
                inputs.extend(orphan.inputs.get_mut().drain(..));
            }
        }
    }
}
