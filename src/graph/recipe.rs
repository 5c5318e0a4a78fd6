//! Doing recorded work a second time, in a way that the compiler neither merges with the first nor moves early.

use super::{Inputs, Op, Value, remote::fetch_together};
use crate::{device::Device, dtype::DType, ir::op::MapOp, layout::Sizes, origin::Origin};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

impl Value {
    /// One stored Bool, of no meaning, that exists only once this value is being computed.
    pub fn signal(&self) -> Value {
        let first = (0..self.rank()).fold(self.clone(), |value, dim| value.slice(dim, 0, 1, 1)).reshape(&[]);
        first.cast(DType::Bool).contiguous()
    }

    /// The same elements, by a choice between this value and itself. That is a barrier made of a real dependency, so
    /// every pass respects it, and it is a map, so it copies nothing.
    pub fn after(&self, signal: &Value) -> Value {
        signal.select(self, self)
    }
}

/// How some values were recorded. It holds none of them, so no plan stores them on its account.
pub(crate) struct Recipe {
    steps: Vec<Step>,
    /// All that was fetched the first time. Ranks fetch these again alike, though their steps differ by what they have read.
    absent: Vec<Value>,
}

enum Step {
    Given(Value),
    Record { op: Op, inputs: SmallVec<[usize; 3]>, shape: Sizes, dtype: DType, device: Device, origin: Origin },
}

impl Recipe {
    /// The recipe, and each wanted value's place in it. It starts from the values that are computed or `is_given`.
    pub fn new(wanted: &[Value], absent: Vec<Value>, is_given: impl Fn(&Value) -> bool) -> (Recipe, Vec<usize>) {
        let (mut found, mut frontier) = (FxHashMap::default(), wanted.to_vec());
        while let Some(value) = frontier.pop() {
            found.entry(value.sequence).or_insert_with(|| {
                // A weight that was fetched is fetched again.
                if let Some(absent) = value.sent_back() {
                    return (absent, None);
                }
                let pending = value.pending().filter(|_| !is_given(&value));
                frontier.extend(pending.iter().flat_map(|(_, inputs)| inputs).cloned());
                (value, pending)
            });
        }
        let mut order: Vec<u64> = found.keys().copied().collect();
        order.sort_unstable();
        let place = |value: &Value| order.partition_point(|&sequence| sequence < value.sequence);
        let steps = order.iter().map(|sequence| match &found[sequence] {
            (value, None) => Step::Given(value.clone()),
            (value, Some((op, inputs))) => Step::Record {
                op: *op,
                inputs: inputs.iter().map(place).collect(),
                shape: value.shape.clone(),
                dtype: value.dtype,
                device: value.device,
                origin: value.origin,
            },
        });
        (Recipe { steps: steps.collect(), absent }, wanted.iter().map(place).collect())
    }

    /// Records every step anew, to run no sooner than `trigger` is computed.
    pub fn redo(&self, trigger: &Value) -> Vec<Value> {
        let redo = || {
            self.absent.iter().for_each(|absent| _ = absent.present());
            self.record(trigger)
        };
        fetch_together(redo).0
    }

    fn record(&self, trigger: &Value) -> Vec<Value> {
        let signal = trigger.signal();
        // Each value, and whether it is behind the barrier.
        let mut redone: Vec<(Value, bool)> = Vec::with_capacity(self.steps.len());
        for step in &self.steps {
            let (op, inputs, shape, dtype, device, origin) = match step {
                Step::Given(value) => {
                    redone.push((value.clone(), false));
                    continue;
                }
                Step::Record { op, inputs, shape, dtype, device, origin } => {
                    (*op, inputs, shape, *dtype, *device, origin)
                }
            };
            let _origin = origin.resume();
            let mut is_behind = inputs.iter().any(|&input| redone[input].1);
            // Views and casts of what is given are mostly weights, which a library should read where they are.
            let is_shared = op.is_view() || op == Op::Map(MapOp::Cast);
            if let Some(&first) = inputs.first().filter(|_| !is_behind && !is_shared && device == signal.device) {
                (redone[first], is_behind) = ((redone[first].0.after(&signal), true), true);
            }
            let inputs: Inputs = inputs.iter().map(|&input| redone[input].0.clone()).collect();
            redone.push((Value::new(op, inputs, shape.clone(), dtype, device), is_behind));
        }
        redone.into_iter().map(|(value, _)| value).collect()
    }
}
