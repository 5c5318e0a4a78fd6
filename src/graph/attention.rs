//! Attention as matmuls and maps, for where no library computes it whole.

use super::{Op, Value};
use crate::{
    ir::op::{Attention, AttentionPart, Axes, Combiner, MapOp},
    layout::resized,
};

const KEYS: usize = 3;

impl Attention {
    pub fn record(self, part: AttentionPart, inputs: &[&Value]) -> Value {
        let [q, k, v] = [inputs[0], inputs[1], inputs[2]];
        let (shape, dtype) = match part {
            AttentionPart::Stats => (resized(&q.shape, 3, 1), q.dtype.computed_in()),
            AttentionPart::Output => (resized(&q.shape, 3, v.shape[3]), q.dtype),
            AttentionPart::QueryGrad => (q.shape.clone(), q.dtype),
            AttentionPart::KeyGrad => (k.shape.clone(), q.dtype),
            AttentionPart::ValueGrad => (v.shape.clone(), q.dtype),
        };
        Value::record(Op::Attention(self, part), inputs.iter().copied().cloned().collect(), shape, dtype)
    }

    /// Each part spells out all that it needs; the compiler merges what they share.
    pub fn decompose(self, part: AttentionPart, inputs: &[Value]) -> Value {
        let [q, k, v] = [&inputs[0], &inputs[1], &inputs[2]];
        let (dtype, wide, scale) = (q.dtype, q.dtype.computed_in(), f64::from_bits(self.scale));
        let product = |a: &Value, b: &Value, result| a.matmul(b, None, result, self.tf32);

        let mut scores = product(q, &k.t(), wide) * scale;
        if self.causal {
            let [query, key] = [2, 3].map(|dim| Value::positions(scores.shape[dim], dim, 4, q.device));
            scores = key.binary(MapOp::Le, &query).select(&scores, &scores.literal(f64::NEG_INFINITY));
        }
        // Not `exp(scores - stats)`, which loses the sum to rounding when the scores are large.
        let shift = scores.stable_shift(Axes::one(KEYS));
        let exp = (&scores - &shift).unary(MapOp::Exp);
        let sum = exp.reduce(Combiner::Sum, Axes::one(KEYS));
        let weights = exp / &sum;
        let score_grad = || {
            let weight_grad = product(&inputs[5], &v.t(), wide);
            let mean = (&weight_grad * &weights).reduce(Combiner::Sum, Axes::one(KEYS));
            ((weight_grad - mean) * &weights * scale).cast(dtype)
        };
        match part {
            AttentionPart::Stats => sum.unary(MapOp::Log) + shift,
            AttentionPart::Output => product(&weights.cast(dtype), v, dtype),
            AttentionPart::QueryGrad => product(&score_grad(), k, dtype),
            AttentionPart::KeyGrad => product(&score_grad().t(), q, dtype),
            AttentionPart::ValueGrad => product(&weights.cast(dtype).t(), &inputs[5], dtype),
        }
    }
}
