//! The op that all attention is recorded as: what its scores are, and its form as matmuls and maps.

use super::{Attention, Formula, Inputs, Op, Value, op::Interned};
use crate::{
    dtype::DType,
    ir::op::{self, AttentionPart, Axes, Combiner, MapOp},
    layout::resized,
};

const QUERIES: usize = 2;
const KEYS: usize = 3;

/// The operands after `q`, `k` and `v`. Each broadcasts to the scores.
pub(crate) struct Extras<T> {
    pub scale: Option<T>,
    /// A score becomes `cap · tanh(score / cap)`.
    pub cap: Option<T>,
    /// Under causality a query sees the keys up to its position plus this.
    pub past: Option<T>,
    /// A query sees only keys after its position plus this and, without causality, before its position minus this.
    pub reach: Option<T>,
    /// Bool, or floats to add.
    pub masks: [Option<T>; 2],
    /// The number of each query's sequence, and of each key's. A query sees only its own.
    pub sequences: Option<[T; 2]>,
    /// Philox's key, the `u32` below which a weight is dropped, and the gain on the others.
    pub dropout: Option<[T; 3]>,
    /// A formula of the capped score, with its operands. Its second result, which a gradient needs, is its derivative.
    pub change: Option<(&'static Formula, Vec<T>)>,
}

impl<T> Extras<T> {
    pub fn none() -> Extras<T> {
        let [scale, cap, past, reach, masks @ ..] = [const { None }; 6];
        Extras { scale, cap, past, reach, masks, sequences: None, dropout: None, change: None }
    }

    pub fn is_empty(&self) -> bool {
        self.present() == 0 && self.change.is_none()
    }

    fn present(&self) -> u8 {
        let singles = [&self.scale, &self.cap, &self.past, &self.reach, &self.masks[0], &self.masks[1]];
        let flags = singles.map(Option::is_some).into_iter().chain([self.sequences.is_some(), self.dropout.is_some()]);
        flags.rev().fold(0, |present, flag| present << 1 | u8::from(flag))
    }
}

impl Attention {
    /// Appends the extras to `operands`, which has `q`, `k` and `v`. `scale` counts only if the extras have none.
    pub fn new(scale: f64, causal: bool, tf32: bool, extras: Extras<Value>, operands: &mut Inputs) -> Attention {
        let (scale, present) = (if extras.scale.is_some() { 0 } else { scale.to_bits() }, extras.present());
        let Extras { scale: given_scale, cap, past, reach, masks: [first, second], sequences, dropout, change } =
            extras;
        [given_scale, cap, past, reach, first, second].into_iter().flatten().for_each(|x| operands.push(x));
        sequences.into_iter().for_each(|pair| operands.extend(pair));
        dropout.into_iter().for_each(|scalars| operands.extend(scalars));
        let change = change.map(|(formula, own)| {
            operands.extend(own);
            Interned(formula)
        });
        Attention { scale, change, causal, tf32, present }
    }

    fn name<T>(self, mut next: impl FnMut() -> T) -> Extras<T> {
        let has = |at: usize| self.present >> at & 1 == 1;
        let [scale, cap, past, reach, masks @ ..] = std::array::from_fn::<_, 6, _>(|at| has(at).then(&mut next));
        let sequences = has(6).then(|| [next(), next()]);
        let dropout = has(7).then(|| [next(), next(), next()]);
        let change = self.change.map(|Interned(formula)| (formula, (0..formula.operands).map(|_| next()).collect()));
        Extras { scale, cap, past, reach, masks, sequences, dropout, change }
    }

    pub fn extras<T>(self, inputs: &[T]) -> Extras<&T> {
        let mut rest = inputs[3..].iter();
        self.name(|| rest.next().expect("the settings say how many operands there are"))
    }

    /// How many inputs come before the stats.
    pub fn operands(self) -> usize {
        let mut count = 3;
        self.name(|| count += 1);
        count
    }

    pub fn dropout<T: Clone>(self, inputs: &[T]) -> Option<[T; 3]> {
        self.extras(inputs).dropout.map(|scalars| scalars.map(T::clone))
    }

    /// The settings for a library, if there is nothing but a constant scale and perhaps square causality.
    pub fn plain(self) -> Option<op::Attention> {
        (self.present == 0 && self.change.is_none()).then_some(op::Attention {
            causal: self.causal,
            tf32: self.tf32,
            scale: self.scale,
        })
    }

    pub fn allows_tf32(self) -> bool {
        self.tf32
    }

    /// The dtype of `past` and `reach`, and of the positions that they are added to.
    pub fn position_dtype(queries: usize, keys: usize) -> DType {
        if queries.max(keys) < 1 << 30 { DType::I32 } else { DType::I64 }
    }

    pub fn record(self, part: AttentionPart, inputs: Inputs) -> Value {
        let [q, k, v] = [&inputs[0], &inputs[1], &inputs[2]];
        let (shape, dtype) = match part {
            AttentionPart::Stats => (resized(&q.shape, 3, 2), q.dtype.computed_in()),
            AttentionPart::Output => (resized(&q.shape, 3, v.shape[3]), q.dtype),
            AttentionPart::QueryGrad => (q.shape.clone(), q.dtype),
            AttentionPart::KeyGrad => (k.shape.clone(), q.dtype),
            AttentionPart::ValueGrad => (v.shape.clone(), q.dtype),
        };
        Value::record(Op::Attention(self, part), inputs, shape, dtype)
    }

    pub fn scale(self, inputs: &[Value]) -> Value {
        self.extras(inputs).scale.cloned().unwrap_or_else(|| inputs[0].literal(f64::from_bits(self.scale)))
    }

    /// What enters the softmax, from the product `q · kᵀ`. A hidden score is minus infinity.
    pub fn score(self, product: &Value, inputs: &[Value]) -> Value {
        let (extras, (mut score, _)) = (self.extras(inputs), self.capped(product, inputs));
        if let Some((formula, operands)) = &extras.change {
            score = formula.apply(0, &score, operands).expand(&product.shape);
        }
        for mask in extras.masks.into_iter().flatten().filter(|mask| mask.dtype != DType::Bool) {
            score = score + mask.cast(product.dtype);
        }
        match self.visible(inputs) {
            Some(visible) => visible.select(&score, &score.literal(f64::NEG_INFINITY)),
            None => score,
        }
    }

    /// Whether it has a [slope](Attention::slope). A formula has none if no gradient was asked of it.
    pub fn has_slope(self) -> bool {
        self.change.is_none_or(|Interned(formula)| formula.results.len() > 1)
    }

    /// The derivative of a score that is not hidden by its product. It broadcasts to the scores.
    pub fn slope(self, product: &Value, inputs: &[Value]) -> Value {
        let (capped, slope) = self.capped(product, inputs);
        let change = self.extras(inputs).change;
        change.into_iter().fold(slope, |slope, (formula, operands)| formula.apply(1, &capped, &operands) * slope)
    }

    /// The scaled score under any cap, and its derivative.
    fn capped(self, product: &Value, inputs: &[Value]) -> (Value, Value) {
        let scale = self.scale(inputs);
        let Some(cap) = self.extras(inputs).cap else { return (product * &scale, scale) };
        let tanh = (product * (&scale / cap)).unary(MapOp::Tanh);
        (&tanh * cap, (1.0 - &tanh * &tanh) * scale)
    }

    /// Which keys each query sees, unless it is all of them. Each shift is on the query's side, where it is paid once a row.
    pub fn visible(self, inputs: &[Value]) -> Option<Value> {
        let (extras, [queries, keys]) = (self.extras(inputs), [0, 1].map(|at| inputs[at].shape[2]));
        let dtype = Attention::position_dtype(queries, keys);
        let [query, key] = [(queries, QUERIES), (keys, KEYS)]
            .map(|(size, dim)| Value::positions(size, dim, 4, inputs[0].device).cast(dtype));
        let conditions = [
            self.causal
                .then(|| key.binary(MapOp::Le, &extras.past.map_or_else(|| query.clone(), |past| &query + past))),
            extras.reach.map(|reach| (&query + reach).binary(MapOp::Lt, &key)),
            extras.reach.filter(|_| !self.causal).map(|reach| key.binary(MapOp::Lt, &(&query - reach))),
            extras.sequences.map(|[of_query, of_key]| of_query.binary(MapOp::Eq, of_key)),
        ];
        let masks = extras.masks.into_iter().flatten().filter(|mask| mask.dtype == DType::Bool).cloned();
        conditions.into_iter().flatten().chain(masks).reduce(|a, b| a.binary(MapOp::And, &b))
    }

    /// Which weights are dropped, and the gain on the others.
    pub fn dropped(self, inputs: &[Value]) -> Option<(Value, Value)> {
        let [key, threshold, gain] = self.dropout(inputs)?;
        let scores = resized(&inputs[0].shape, KEYS, inputs[1].shape[2]);
        let bits = Value::record(Op::Random, Inputs::from_iter([key]), scores, DType::U32);
        Some((bits.binary(MapOp::Lt, &threshold), gain))
    }

    /// Each part spells out all that it needs; the compiler merges what they share.
    pub fn decompose(self, part: AttentionPart, inputs: &[Value]) -> Value {
        let [q, k, v] = [&inputs[0], &inputs[1], &inputs[2]];
        let (dtype, wide) = (q.dtype, q.dtype.computed_in());
        // The heads of a group stand as further queries of one head, so that no key is repeated.
        let fold = |x: &Value| x.reshape(&[k.shape[0], k.shape[1], q.shape[1] / k.shape[1] * q.shape[2], x.shape[3]]);
        let by_queries = |a: &Value, b: &Value, result| {
            fold(a).matmul(b, None, result, self.tf32).reshape(&resized(&q.shape, 3, b.shape[3]))
        };
        let by_keys = |a: &Value, b: &Value| fold(a).t().matmul(&fold(b), None, dtype, self.tf32);
        let thinned = |x: Value| match self.dropped(inputs) {
            Some((dropped, gain)) => dropped.select(&x.literal(0), &(&x * gain)),
            None => x,
        };

        let product = by_queries(q, &k.t(), wide);
        let scores = self.score(&product, inputs);
        // Not from the stats, which a library may have rounded to one number.
        let shift = scores.stable_shift(Axes::one(KEYS));
        let exp = (&scores - &shift).unary(MapOp::Exp);
        let sum = exp.reduce(Combiner::Sum, Axes::one(KEYS)).one_if_zero();
        let weights = exp / &sum;
        let incoming = || &inputs[self.operands() + 2];
        let product_grad = || {
            let weight_grad = thinned(by_queries(incoming(), &v.t(), wide));
            let mean = (&weight_grad * &weights).reduce(Combiner::Sum, Axes::one(KEYS));
            let grad = (weight_grad - mean) * &weights * self.slope(&product, inputs);
            let is_hidden = scores.binary(MapOp::Eq, &scores.literal(f64::NEG_INFINITY));
            is_hidden.select(&grad.literal(0), &grad).cast(dtype)
        };
        match part {
            AttentionPart::Stats => Value::concat(&[shift, sum.unary(MapOp::Log)], 3),
            AttentionPart::Output => by_queries(&thinned(weights.clone()).cast(dtype), v, dtype),
            AttentionPart::QueryGrad => by_queries(&product_grad(), k, dtype),
            AttentionPart::KeyGrad => by_keys(&product_grad(), q),
            AttentionPart::ValueGrad => by_keys(&thinned(weights.clone()).cast(dtype), incoming()),
        }
    }
}
