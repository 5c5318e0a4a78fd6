//! Records for a whole batch what was recorded for one sample. The batch is a new first dimension.

use super::{Attention, Inputs, Op, Value, op::Interned};
use crate::{
    ir::op::{AttentionPart, ConvolutionPart, MapOp},
    layout::{self, Sizes, joined},
};
use rustc_hash::{FxHashMap, FxHashSet};

pub(crate) struct Batcher {
    size: usize,
    /// No earlier value depends on a sample.
    first: u64,
    /// By sequence: a value's batch, or `None` if it is the same for all samples.
    batches: FxHashMap<u64, Option<Value>>,
    /// By sequence: one of the latter that waits for a sample, recorded anew without that barrier.
    freed: FxHashMap<u64, Value>,
    /// By body and by the sequences of its inputs: a loop's results, for one sample.
    loops: FxHashMap<(Interned<super::Body>, Vec<u64>), Vec<Value>>,
}

impl Batcher {
    /// From each stand-in for a sample, with its batch.
    pub fn new<'a>(size: usize, given: impl Iterator<Item = (&'a Value, &'a Value)>) -> Batcher {
        let batches: FxHashMap<_, _> = given.map(|(sample, batch)| (sample.sequence, Some(batch.clone()))).collect();
        let (first, (freed, loops)) = (batches.keys().copied().min().unwrap_or(u64::MAX), Default::default());
        Batcher { size, first, batches, freed, loops }
    }

    /// The value for every sample.
    pub fn stacked(&mut self, value: &Value) -> Value {
        self.batch(value).unwrap_or_else(|| self.free(value).expand(&self.with_batch(&value.shape)))
    }

    /// The same, unless it depends on none.
    pub fn batch(&mut self, root: &Value) -> Option<Value> {
        let (mut found, mut seen, mut open) = (Vec::new(), FxHashSet::default(), vec![root.clone()]);
        while let Some(value) = open.pop() {
            let is_new = value.sequence >= self.first && !self.batches.contains_key(&value.sequence);
            if is_new
                && seen.insert(value.sequence)
                && let Some((op, inputs)) = value.pending()
            {
                open.extend(inputs.iter().cloned());
                found.push((value, op, inputs));
            }
        }
        found.sort_unstable_by_key(|(value, ..)| value.sequence);
        for (value, op, inputs) in found {
            let _origin = value.origin.resume();
            let waits = inputs.iter().any(|input| self.freed.contains_key(&input.sequence));
            let inputs: Inputs = inputs.iter().map(|input| self.free(input)).collect();
            let varies = inputs.iter().any(|input| self.known(input).is_some());
            let mut batch = None;
            // A barrier does not make its value differ. A key behind one must still draw what it drew.
            if varies
                && op == Op::Map(MapOp::Select)
                && inputs[1].sequence == inputs[2].sequence
                && inputs[0].rank() == 0
            {
                batch = self.known(&inputs[1]).cloned();
                self.freed.extend(batch.is_none().then(|| (value.sequence, inputs[1].clone())));
            } else if varies {
                batch = Some(self.rule(op, &inputs, &value));
            } else if waits {
                self.freed
                    .insert(value.sequence, Value::new(op, inputs, value.shape.clone(), value.dtype, value.device));
            }
            self.batches.insert(value.sequence, batch);
        }
        self.known(root).cloned()
    }

    fn known(&self, value: &Value) -> Option<&Value> {
        self.batches.get(&value.sequence)?.as_ref()
    }

    fn free(&self, value: &Value) -> Value {
        self.freed.get(&value.sequence).unwrap_or(value).clone()
    }

    fn with_batch(&self, shape: &[usize]) -> Sizes {
        joined(&[&[self.size], shape])
    }

    /// The operand, to broadcast with a batch of values of this rank.
    fn aligned(&self, operand: &Value, rank: usize) -> Value {
        let ones = &[1; layout::MAX_RANK][..rank - operand.rank()];
        self.known(operand).map_or(operand.clone(), |batch| batch.regrouped(0, 1, &self.with_batch(ones)))
    }

    /// With the batch folded into its first dimension.
    fn folded(&mut self, operand: &Value) -> Value {
        self.stacked(operand).regrouped(0, 2, &[self.size * operand.shape[0]])
    }

    fn rule(&mut self, op: Op, inputs: &[Value], value: &Value) -> Value {
        let (shape, dtype, rank) = (self.with_batch(&value.shape), value.dtype, value.rank());
        let record = |op: Op, inputs: Inputs| Value::record(op, inputs, shape.clone(), dtype);
        let shifted = match op {
            Op::Reshape | Op::Contiguous => op,
            Op::Slice { dim, start, step } => Op::Slice { dim: dim + 1, start, step },
            Op::Unfold { dim, step, dilation } => Op::Unfold { dim: dim + 1, step, dilation },
            Op::Reduce { combiner, axes } => Op::Reduce { combiner, axes: axes.iter().map(|dim| dim + 1).collect() },
            Op::Gather { dim } => Op::Gather { dim: dim + 1 },
            Op::Scatter { dim, merge } => Op::Scatter { dim: dim + 1, merge },
            Op::Concat { dim } => Op::Concat { dim: dim + 1 },
            Op::Permute(order) => {
                let order: Sizes = [0].into_iter().chain(order.order(rank).into_iter().map(|dim| dim + 1)).collect();
                return self.stacked(&inputs[0]).permute(&order);
            }
            Op::Expand => return self.aligned(&inputs[0], rank).expand(&shape),
            Op::Map(_) => return record(op, inputs.iter().map(|input| self.aligned(input, rank)).collect()),
            Op::Random => {
                let key = self.stacked(&inputs[0]).slice(0, 0, 1, 1).reshape(&[]);
                return record(op, [key].into_iter().collect());
            }
            Op::Assign => {
                let (boxes, starts) = inputs.split_at(2);
                return record(op, boxes.iter().map(|x| self.stacked(x)).chain(starts.iter().cloned()).collect());
            }
            Op::Matmul { tf32 } => return self.matmul(inputs, value, tf32),
            Op::Convolution(_, part) if part != ConvolutionPart::WeightGrad && self.known(&inputs[1]).is_none() => {
                return self.as_one_batch(op, (inputs, 1), value);
            }
            Op::Convolution(convolution, part) => {
                return self.stacked(&convolution.decompose(part, [&inputs[0], &inputs[1]], &value.shape));
            }
            Op::Attention(attention, part) => return self.attention(attention, part, inputs, value),
            Op::Scan(_) | Op::Argsort { .. } | Op::Select { .. } | Op::Solver(_) | Op::Fourier(_) => {
                return self.as_one_batch(op, (inputs, inputs.len()), value);
            }
            Op::Loop { body, result } => {
                let key = (body, inputs.iter().map(|input| input.sequence).collect());
                let result = self.loops.entry(key).or_insert_with(|| body.unroll(inputs))[result as usize].clone();
                return self.stacked(&result);
            }
            Op::Composite(composite) => return self.stacked(&(composite.expand)(inputs).cast(dtype)),
            Op::PackedMatmul { .. } => return self.as_one_batch(op, (inputs, 1), value),
            Op::GroupedMatmul(_) | Op::Unpack(_) | Op::Custom(_) => return self.one_by_one(op, inputs, value),
            Op::Constant(_) | Op::Scalar(_) | Op::Iota | Op::Placeholder(_) => unreachable!("a leaf has no inputs"),
        };
        record(shifted, inputs.iter().map(|input| self.stacked(input)).collect())
    }

    /// For an op whose first dimension is a batch already, in its result and in so many of its inputs.
    fn as_one_batch(&mut self, op: Op, (inputs, count): (&[Value], usize), value: &Value) -> Value {
        let inputs =
            inputs[..count].iter().map(|input| self.folded(input)).chain(inputs[count..].iter().cloned()).collect();
        let shape = layout::resized(&value.shape, 0, self.size * value.shape[0]);
        Value::record(op, inputs, shape, value.dtype).reshape(&self.with_batch(&value.shape))
    }

    /// A matrix that the samples share is multiplied once, by all their rows.
    fn matmul(&mut self, inputs: &[Value], value: &Value, tf32: bool) -> Value {
        let ([a, b], dtype, shape) = ([&inputs[0], &inputs[1]], value.dtype, self.with_batch(&value.shape));
        let bias = inputs.get(2);
        let is_shared = [Some(a), Some(b), bias].map(|x| x.is_none_or(|x| self.known(x).is_none()));
        match is_shared {
            [false, true, true] if a.rank() == 2 => self.folded(a).matmul(b, bias, dtype, tf32).reshape(&shape),
            [true, false, true] if a.rank() == 2 && bias.is_none() => {
                let columns = self.stacked(b).t().regrouped(0, 2, &[self.size * b.shape[1]]);
                columns.matmul(&a.t(), None, dtype, tf32).regrouped(0, 1, &[self.size, b.shape[1]]).t()
            }
            [.., true] => self.stacked(a).matmul(&self.stacked(b), bias, dtype, tf32),
            [.., false] => {
                self.stacked(&(a.matmul(b, None, dtype.computed_in(), tf32) + inputs[2].widened()).cast(dtype))
            }
        }
    }

    /// It stays fused unless it has dropout, or a mask that is not shared by all of a sample's batch and by all samples.
    fn attention(&mut self, attention: Attention, part: AttentionPart, inputs: &[Value], value: &Value) -> Value {
        let extras = 3..attention.operands();
        let is_shared = |extra: &Value| self.known(extra).is_none() && (extra.rank() < 4 || extra.shape[0] == 1);
        if attention.dropout(inputs).is_some() || !inputs[extras.clone()].iter().all(is_shared) {
            return self.stacked(&attention.decompose(part, inputs));
        }
        let fold = |(at, input): (usize, &Value)| if extras.contains(&at) { input.clone() } else { self.folded(input) };
        attention.record(part, inputs.iter().enumerate().map(fold).collect()).reshape(&self.with_batch(&value.shape))
    }

    fn one_by_one(&mut self, op: Op, inputs: &[Value], value: &Value) -> Value {
        let of_sample = |sample: i64| {
            let own = |input: &Value| {
                self.known(input).map_or(input.clone(), |all| all.slice(0, sample, 1, 1).reshape(&input.shape))
            };
            let result = Value::record(op, inputs.iter().map(own).collect(), value.shape.clone(), value.dtype);
            result.regrouped(0, 0, &[1])
        };
        Value::concat(&Vec::from_iter((0..self.size as i64).map(of_sample)), 0)
    }
}
