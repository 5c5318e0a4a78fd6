//! The options of attention, and the operands that they become.

use super::score_mod::{ScoreMod, ScorePositions};
use crate::{
    device::Device,
    dtype::DType,
    graph::{Attention, Extras, Value},
    layout,
    origin::{fail, require},
    tensor::{Tensor, modes::Modes, random::dropout_scalars},
};
use std::sync::{Arc, OnceLock};

/// The keyword arguments of [`scaled_dot_product_attention`](crate::scaled_dot_product_attention).
///
/// They combine freely. A score is scaled, capped, changed by the closure and added to a float mask, in that order. A
/// query sees the keys that no option hides.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct AttentionOptions {
    pub(super) causal: bool,
    pub(super) past: Option<usize>,
    /// `past` as an operand that other calls share.
    shared_past: Option<Tensor>,
    pub(super) masks: [Option<Tensor>; 2],
    pub(super) scale: Option<f64>,
    dropout: f64,
    pub(super) grouped: bool,
    window: Option<usize>,
    cap: Option<f64>,
    sequences: Option<Sequences>,
    pub(super) score_mod: Option<ScoreMod>,
}

#[derive(Clone, Debug)]
enum Sequences {
    /// With each token's number, which clones of the options upload only once.
    Lengths(Arc<(Box<[usize]>, OnceLock<Tensor>)>),
    Ids(Tensor),
}

impl AttentionOptions {
    /// Every query sees every key.
    pub fn new() -> AttentionOptions {
        AttentionOptions::default()
    }

    /// Query `i` sees keys `0..=i`. The call panics if the lengths differ: say `causal_offset` then.
    pub fn causal(self, causal: bool) -> AttentionOptions {
        AttentionOptions { causal, past: None, shared_past: None, ..self }
    }

    /// Query `i` is at position `past + i`, and sees keys `0..=past + i`.
    pub fn causal_offset(self, past: usize) -> AttentionOptions {
        AttentionOptions { past: Some(past), ..self.causal(true) }
    }

    /// With a scalar that holds `past`, in [`Attention::position_dtype`]. Calls that share it share their tile maps.
    pub(crate) fn causal_offset_in(self, past: usize, scalar: &Tensor) -> AttentionOptions {
        AttentionOptions { shared_past: Some(scalar.clone()), ..self.causal_offset(past) }
    }

    /// Bool, where true takes part, or floats that are added to the scores. It broadcasts to `[.., queries, keys]`.
    pub fn mask(self, mask: &Tensor) -> AttentionOptions {
        self.masks([Some(mask.clone()), None])
    }

    /// Beside any mask that it has.
    pub(crate) fn and_mask(self, mask: &Tensor) -> AttentionOptions {
        let masks = match self.masks.clone() {
            [None, _] => [Some(mask.clone()), None],
            [first, _] => [first, Some(mask.clone())],
        };
        self.masks(masks)
    }

    /// Two stay apart, as their combination may be far larger than either.
    pub(crate) fn masks(self, masks: [Option<Tensor>; 2]) -> AttentionOptions {
        AttentionOptions { masks, ..self }
    }

    /// The factor on the scores, in place of `1 / √features`.
    pub fn scale(self, scale: f64) -> AttentionOptions {
        AttentionOptions { scale: Some(scale), ..self }
    }

    /// The probability of [`dropout`](crate::dropout) on the attention weights. Pass zero outside training.
    pub fn dropout(self, p: f64) -> AttentionOptions {
        AttentionOptions { dropout: p, ..self }
    }

    /// Lets `k` and `v` have fewer heads than `q`, in `[.., heads, time, features]`. Each serves a run of `q`'s.
    pub fn enable_gqa(self, grouped: bool) -> AttentionOptions {
        AttentionOptions { grouped, ..self }
    }

    /// A query sees only the keys that are fewer than `size` positions from it.
    ///
    /// With causality those are `size` keys, its own and the ones before, as with `transformers`' `sliding_window`. Without,
    /// they lie on both sides, and there must be as many queries as keys.
    ///
    /// ```
    /// use oxyfuse::prelude::*;
    ///
    /// // With equal scores, each query gives the mean of the values that it sees.
    /// let (x, v) = (Tensor::zeros([4, 1]), Tensor::from_vec(vec![0.0, 2.0, 4.0, 6.0], [4, 1]));
    /// let options = AttentionOptions::new().causal(true).sliding_window(2);
    /// assert_eq!(scaled_dot_product_attention(&x, &x, &v, options).to_vec(), [0.0, 1.0, 3.0, 5.0]);
    /// ```
    pub fn sliding_window(self, size: usize) -> AttentionOptions {
        AttentionOptions { window: Some(size), ..self }
    }

    /// Keeps the scaled scores within ±`cap`, as `cap · tanh(score / cap)`. This is Gemma 2's `attn_logit_softcapping`.
    ///
    /// ```
    /// use oxyfuse::prelude::*;
    ///
    /// // Both scores reach the cap, so they weigh the same.
    /// let (q, k) = (Tensor::ones([1, 1]), Tensor::from_vec(vec![1000.0, 3000.0], [2, 1]));
    /// let output = scaled_dot_product_attention(&q, &k, &k, AttentionOptions::new().soft_cap(50.0));
    /// assert_eq!(output.item().round(), 2000.0);
    /// ```
    pub fn soft_cap(self, cap: f64) -> AttentionOptions {
        AttentionOptions { cap: Some(cap), ..self }
    }

    /// The keys are sequences of these lengths, one after another, and a query sees only those of its own.
    ///
    /// The lengths add up to the number of keys, so give any padding as a last sequence. They hold for the whole batch.
    /// Clones of the options share one upload, so make them once for all the layers of a step.
    ///
    /// ```
    /// use oxyfuse::prelude::*;
    ///
    /// let (x, v) = (Tensor::zeros([4, 1]), Tensor::from_vec(vec![0.0, 2.0, 4.0, 6.0], [4, 1]));
    /// let options = AttentionOptions::new().causal(true).sequence_lengths(&[2, 2]);
    /// assert_eq!(scaled_dot_product_attention(&x, &x, &v, options).to_vec(), [0.0, 1.0, 4.0, 5.0]);
    /// ```
    pub fn sequence_lengths(self, lengths: &[usize]) -> AttentionOptions {
        AttentionOptions { sequences: Some(Sequences::Lengths(Arc::new((lengths.into(), OnceLock::new())))), ..self }
    }

    /// In place of [`sequence_lengths`](AttentionOptions::sequence_lengths), for rows that are packed differently, or on the
    /// device. A query sees only the keys with its own integer in `ids`, which is `[batch, keys]` or `[keys]`.
    ///
    /// ```
    /// use oxyfuse::prelude::*;
    ///
    /// // A token after the separator 0 starts a sequence.
    /// let tokens = Tensor::from_data(vec![7i64, 0, 3, 9, 5, 4, 0, 8], [2, 4]);
    /// let ids = tokens.eq(0).cumsum(1) - tokens.eq(0);
    /// let x = Tensor::randn([2, 8, 4, 16]);
    /// let output = scaled_dot_product_attention(&x, &x, &x, AttentionOptions::new().sequence_ids(&ids));
    /// // The last token is alone in its sequence.
    /// assert!((output - x).slice((1, .., 3)).abs().max().item() < 1e-6);
    /// ```
    pub fn sequence_ids(self, ids: &Tensor) -> AttentionOptions {
        AttentionOptions { sequences: Some(Sequences::Ids(ids.clone())), ..self }
    }

    /// Changes each score, as in PyTorch's `flex_attention`. Minus infinity hides a key.
    ///
    /// The closure takes all the scores as `[batch, heads, queries, keys]`, in `f32` for halves, and their positions. It is
    /// ordinary tensor code, in which a score may depend on no other. It runs when attention is called, on a stand-in that
    /// cannot be read, and what it does is compiled into attention's kernels.
    ///
    /// If it uses a tensor that needs a gradient, it runs again on real scores, which are then stored.
    ///
    /// ```
    /// use oxyfuse::prelude::*;
    ///
    /// let x = Tensor::randn([2, 8, 100, 16]);
    ///
    /// // ALiBi: each head prefers near keys, by a slope of its own.
    /// let alibi = AttentionOptions::new().causal(true).score_mod(|score, at| {
    ///     let slope = (-(&at.head + 1.0)).exp2();
    ///     score + slope * (&at.key - &at.query)
    /// });
    /// assert_eq!(scaled_dot_product_attention(&x, &x, &x, alibi).shape(), x.shape());
    ///
    /// // A document mask, under which all tokens also see the first four.
    /// let document = Tensor::arange(0, 100, 1).div_floor(30);
    /// let documents = AttentionOptions::new().score_mod(move |score, at| {
    ///     let is_same = document.reshape((-1, 1)).eq(&document);
    ///     is_same.logical_or(at.key.lt(4)).if_else(score, f64::NEG_INFINITY)
    /// });
    /// assert_eq!(scaled_dot_product_attention(&x, &x, &x, documents).shape(), x.shape());
    /// ```
    pub fn score_mod(
        self,
        change: impl Fn(&Tensor, &ScorePositions) -> Tensor + Send + Sync + 'static,
    ) -> AttentionOptions {
        AttentionOptions { score_mod: Some(ScoreMod(Arc::new(change))), ..self }
    }

    /// The options without their window, and that window, which a cache places itself.
    #[track_caller]
    pub(crate) fn for_cache(self) -> (AttentionOptions, Option<usize>) {
        let placed = [
            (self.masks.iter().any(Option::is_some), "a mask"),
            (self.past.is_some(), "an offset"),
            (self.sequences.is_some(), "packing"),
            (self.score_mod.is_some(), "`score_mod`"),
        ];
        if let Some((_, option)) = placed.into_iter().find(|(is_set, _)| *is_set) {
            fail!("{option} goes by where the keys lie, which only the cache knows");
        }
        self.check_window();
        let window = self.window;
        (AttentionOptions { window: None, ..self }, window)
    }

    #[track_caller]
    fn check_window(&self) {
        require!(self.window != Some(0), "a sliding window of 0 has no key. One of 1 has the query's own");
    }

    /// Panics unless they suit scores of this shape, from these queries.
    #[track_caller]
    pub(super) fn check(&self, q: &Tensor, scores: &[usize]) {
        let &[.., queries, keys] = scores else { unreachable!("scores are matrices") };
        if self.past.is_none() && queries != keys {
            let placed = [
                (self.causal, "`causal`"),
                (self.window.is_some(), "a sliding window"),
                (self.sequences.is_some(), "packing"),
            ];
            if let Some((_, option)) = placed.into_iter().find(|(is_set, _)| *is_set) {
                fail!(
                    "{option} is ambiguous for {queries} queries and {keys} keys. Say how many keys come first with `causal_offset`"
                );
            }
        }
        for mask in self.masks.iter().flatten() {
            q.require_same_device(mask);
            let fits = layout::stretches_to(mask.shape(), scores);
            require!(fits, "the mask {:?} does not broadcast to the scores' {scores:?}", mask.shape());
            require!(!mask.dtype().is_integer(), "the mask must be bool or float, not {}", mask.dtype());
        }
        self.check_window();
        if let Some(cap) = self.cap {
            require!(cap > 0.0 && (cap as f32).is_normal(), "the soft cap must be positive and finite, not {cap:?}");
        }
        if let Some(sequences) = &self.sequences {
            let past = self.past.unwrap_or(0);
            require!(
                past.saturating_add(queries) <= keys,
                "{queries} queries from position {past} pass the {keys} keys, so they are in no sequence"
            );
            sequences.check(q, scores);
        }
    }

    /// Which sequence each query is in and which each key, to broadcast to scores of this shape.
    #[track_caller]
    pub(super) fn sequence_numbers(&self, scores: &[usize], device: Device) -> Option<[Tensor; 2]> {
        let (numbers, rank) = (self.sequences.as_ref()?.numbers(device), scores.len());
        let rows = if numbers.ndim() == 2 { numbers.size(0) } else { 1 };
        let along = |numbers: &Tensor, dim: usize| {
            let batch = layout::resized(&[1; layout::MAX_RANK][..rank], 0, rows);
            numbers.view(&layout::resized(&batch, dim, scores[dim]))
        };
        Some([
            along(&numbers.narrow(-1, self.past.unwrap_or(0), scores[rank - 2]), rank - 2),
            along(&numbers, rank - 1),
        ])
    }

    /// Adds the options that are numbers. Each is a run-time scalar, so that a new one builds no plan.
    #[track_caller]
    pub(super) fn add_scalars(&self, extras: &mut Extras<Value>, q: &Tensor, [queries, keys]: [usize; 2]) {
        let (device, wide) = (q.device(), q.dtype().computed_in());
        let number = |number: f64| Value::scalar(number, &[], wide, device);
        // Beyond these bounds a shift hides the same keys. An export must hold for longer sequences too.
        let keys_held = if Modes::current().exports { keys.max(1 << 24) } else { keys };
        let shift = |by: i128| {
            let clamped = by.clamp(-(queries.max(keys_held) as i128), keys_held as i128) as i64;
            Value::scalar(clamped, &[], Attention::position_dtype(queries, keys), device)
        };
        extras.dropout = dropout_scalars(self.dropout, wide, device);
        extras.cap = self.cap.map(number);
        extras.reach = self.window.map(|size| shift(self.past.unwrap_or(0) as i128 - size as i128));
        // A library takes only square causality and a constant scale.
        let past = self.past.filter(|&past| !extras.is_empty() || past > 0 || queries != keys);
        extras.past =
            past.map(|past| self.shared_past.as_ref().map_or_else(|| shift(past as i128), |x| x.value.clone()));
        extras.scale = self.scale.filter(|_| !extras.is_empty()).map(number);
    }
}

impl Sequences {
    #[track_caller]
    fn check(&self, q: &Tensor, scores: &[usize]) {
        let keys = scores[scores.len() - 1];
        match self {
            Sequences::Lengths(lengths) => {
                let total: u128 = lengths.0.iter().map(|&length| length as u128).sum();
                require!(
                    total == keys as u128,
                    "the sequences' lengths add up to {total}, not to the {keys} keys. Give any padding as a last sequence"
                );
            }
            Sequences::Ids(ids) => {
                q.require_same_device(ids);
                require!(ids.dtype().is_integer(), "the sequence ids must be integers, not {}", ids.dtype());
                let batch = if scores.len() > 2 { scores[0] } else { 1 };
                require!(
                    [&[keys][..], &[1, keys], &[batch, keys]].contains(&ids.shape()),
                    "the sequence ids are {:?}, not [{batch}, {keys}] or [{keys}]",
                    ids.shape()
                );
            }
        }
    }

    #[track_caller]
    fn numbers(&self, device: Device) -> Tensor {
        match self {
            Sequences::Lengths(shared) => {
                let upload = || {
                    let lengths = shared.0.iter().filter(|&&length| length > 0);
                    let numbers: Vec<i32> =
                        lengths.zip(0..).flat_map(|(&length, number)| std::iter::repeat_n(number, length)).collect();
                    Tensor::upload(&numbers, &[numbers.len()], device)
                };
                shared.1.get_or_init(upload).to(device)
            }
            // They are compared for each score, which is cheaper in 32 bits.
            Sequences::Ids(ids) if ids.is_known_below(1 << 31) => ids.to_dtype(DType::I32),
            Sequences::Ids(ids) => ids.clone(),
        }
    }
}
