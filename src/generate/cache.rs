//! What a model keeps of the tokens that it has seen.

use super::paged::Paged;
use crate::{
    graph::{Attention, Value},
    origin::{enter, fail, require},
    prelude::*,
};

/// Capacities are powers of two from this up, so that a long text needs few plans.
const LEAST_CAPACITY: usize = 256;

/// The keys and values, and any other state, that a [`LanguageModel`] keeps from one token to the next.
///
/// They are written in place, and the position is run-time data, so one plan serves every token until the capacity
/// doubles. [`generate()`](crate::generate()) makes its own; a loop of yours needs one, and belongs under [`no_grad`].
///
/// A clone goes on from the same tokens. It shares their memory until either cache is written to.
#[derive(Clone, Debug, Default)]
pub struct KvCache {
    /// Keys and values, each `[batch, heads, capacity, features]`.
    layers: Vec<[Tensor; 2]>,
    /// For each call of `with_previous` in a step, `[batch, capacity, features]`.
    histories: Vec<Tensor>,
    /// For each call of `scan` in a step, its state after the last token.
    states: Vec<Vec<Tensor>>,
    /// How many of those two calls the tokens in hand have had.
    calls: Calls,
    /// What a model works out once for each sequence, such as the keys and values of an encoder's output.
    remembered: Vec<Vec<Tensor>>,
    /// `0..capacity`, on the device.
    slots: Option<Tensor>,
    /// `[batch, 1]`: how many slots come before each sequence's first token, if any has some.
    padding: Option<Tensor>,
    /// Positions stay below this, as a sequence that has filled the context stays in the batch while others go on.
    context: Option<usize>,
    /// The slots of the tokens in hand.
    start: usize,
    end: usize,
    /// `[batch, 1, 1, slots]`: those that hold a token, unless causality hides all the others.
    mask: Option<Tensor>,
    /// `start` as one scalar for all the layers, if it is not zero.
    past: Option<Tensor>,
    is_causal: bool,
    /// The greatest `end` since the first token was written.
    reached: usize,
    /// In an engine, this takes the place of all the rest.
    pub(crate) paged: Option<Paged>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Calls {
    histories: usize,
    scans: usize,
}

impl KvCache {
    /// With no tokens. It takes its sizes, dtype and device from its first use.
    pub fn new() -> KvCache {
        KvCache::default()
    }

    pub(super) fn padded(padding: Tensor, context: usize) -> KvCache {
        KvCache { padding: Some(padding), context: Some(context.min(i32::MAX as usize)), ..KvCache::new() }
    }

    pub(crate) fn over(paged: Paged) -> KvCache {
        KvCache { end: paged.longest, paged: Some(paged), ..KvCache::new() }
    }

    /// Takes the next `[batch, time]` tokens in hand, and gives their positions: `[batch, time]`, or `[1, time]` if all
    /// sequences agree. Padding comes first in a row, and has the position zero.
    #[track_caller]
    pub fn advance(&mut self, ids: &Tensor) -> Tensor {
        self.advance_with(ids, true)
    }

    /// Unless `causal`, the tokens in hand all see one another.
    #[track_caller]
    pub(crate) fn advance_with(&mut self, ids: &Tensor, causal: bool) -> Tensor {
        let (shape, device) = (ids.shape(), ids.device());
        assert!(
            shape.len() == 2 && shape[1] > 0,
            "KvCache::advance: the ids are {shape:?}, not [batch, time] with a time of at least one"
        );
        self.calls = Calls::default();
        if let Some(paged) = &mut self.paged {
            return paged.advance(shape, causal);
        }
        let time = shape[1];
        (self.start, self.end) = (self.end, self.end + time);
        self.reached = if self.start == 0 { self.end } else { self.reached.max(self.end) };
        let (capacity, known) = (self.capacity(), self.slots.take());
        let slots = known
            .filter(|slots| slots.numel() == capacity)
            .unwrap_or_else(|| Tensor::from_data((0..capacity as i64).collect(), [1, 1, 1, capacity]).to(device));
        let own = slots.narrow(3, 0, time).reshape((1, time)) + self.start;

        // The first tokens attend to one another alone, not to a cache that is mostly empty.
        let keys = if self.start == 0 { slots.narrow(3, 0, time) } else { slots.clone() };
        let written = (!causal && self.start > 0).then(|| keys.lt(self.end));
        let unpadded = self.padding.as_ref().map(|padding| keys.ge(padding.reshape((-1, 1, 1, 1))));
        self.mask = written.into_iter().chain(unpadded).reduce(|a, b| a.logical_and(b));
        let past = || Tensor::new(Value::scalar(self.start, &[], Attention::position_dtype(time, capacity), device));
        (self.past, self.is_causal) = ((causal && self.start > 0).then(past), causal);
        self.slots = Some(slots);
        match &self.padding {
            Some(padding) => (own - padding).clamp(0, self.longest() - 1),
            None => own,
        }
    }

    /// The length of the longest sequence.
    pub(crate) fn longest(&self) -> usize {
        self.end.min(self.context.unwrap_or(usize::MAX))
    }

    /// Stores a layer's keys and values for the tokens in hand, and gives their causal attention over all so far.
    ///
    /// Each tensor is `[batch, heads, time, features]`. The keys and values may have fewer heads than the queries, and the
    /// values another number of features.
    ///
    /// # Panics
    /// Unless [`advance`](KvCache::advance) was given this many tokens, and the layers come in order from zero.
    #[track_caller]
    pub fn attend(&mut self, layer: usize, q: &Tensor, k: &Tensor, v: &Tensor) -> Tensor {
        self.attend_within(layer, [q, k, v], AttentionOptions::new(), None)
    }

    /// Likewise, with a scale, a soft cap or a sliding window. It is causal whatever the options say.
    ///
    /// # Panics
    /// For an option that goes by where a key lies, which only the cache knows: a mask, an offset, packing or `score_mod`.
    #[track_caller]
    pub fn attend_with(
        &mut self,
        layer: usize,
        q: &Tensor,
        k: &Tensor,
        v: &Tensor,
        options: AttentionOptions,
    ) -> Tensor {
        let (_op, (options, window)) = (enter("KvCache::attend_with"), options.for_cache());
        self.attend_within(layer, [q, k, v], options.causal(false), window)
    }

    /// With a scale, a dropout, a cap or one mask; and a sliding window.
    #[track_caller]
    pub(crate) fn attend_within(
        &mut self,
        layer: usize,
        [q, k, v]: [&Tensor; 3],
        mut options: AttentionOptions,
        window: Option<usize>,
    ) -> Tensor {
        if let Some(paged) = &mut self.paged {
            return paged.attend(layer, [q, k, v], options, window);
        }
        options = match window {
            // Only causality can say where the queries are among the keys.
            Some(size) if !self.is_causal && self.start > 0 => options.and_mask(&self.distances().abs().lt(size)),
            Some(size) => options.sliding_window(size),
            None => options,
        };
        let (time, capacity, known) = (self.end - self.start, self.capacity(), self.layers.len());
        for x in [q, k, v] {
            assert!(
                x.ndim() == 4 && x.shape()[2] == time,
                "KvCache::attend: {:?} is not [batch, heads, {time}, features], for the tokens given to `advance`",
                x.shape()
            );
        }
        if layer == known && self.start == 0 {
            self.layers.push([k, v].map(|x| empty(x, capacity)));
        }
        let Some(stores) = self.layers.get_mut(layer) else {
            panic!("KvCache::attend: layer {layer} is unknown. The first tokens must pass each, in order from zero")
        };
        for (store, new) in stores.iter_mut().zip([k, v]) {
            let (batch, held) = (store.shape()[0], store.shape()[2]);
            assert!(batch == new.shape()[0], "KvCache::attend: {:?} is not for a batch of {batch}", new.shape());
            if held < capacity {
                *store = empty(store, capacity).slice_assign((.., .., ..held), &*store);
            }
            *store = store.slice_assign((.., .., self.start..self.end), new);
        }
        let [k, v] = if self.start == 0 { [k, v] } else { stores.each_ref() };
        let options = self.mask.iter().fold(options.enable_gqa(true), AttentionOptions::and_mask);
        let options = match &self.past {
            Some(past) => options.causal_offset_in(self.start, past),
            None => options.causal(self.is_causal),
        };
        scaled_dot_product_attention(q, k, v, options)
    }

    /// Stores `x`, which is `[batch, time, features]` for the tokens in hand, and gives it after its values for the `count`
    /// tokens before them: `[batch, count + time, features]`. Zeros come before a sequence's first token.
    ///
    /// That is the input of a causal convolution with `count + 1` taps and no padding. Calls are told apart by their
    /// order, so make the same ones in each step.
    #[track_caller]
    pub fn with_previous(&mut self, x: &Tensor, count: usize) -> Tensor {
        let (_op, call) = (enter("KvCache::with_previous"), self.calls.histories);
        self.calls.histories += 1;
        if let Some(paged) = &mut self.paged {
            return paged.with_previous(call, x, count);
        }
        let (time, capacity) = (self.in_hand(), self.capacity());
        require!(
            x.ndim() == 3 && x.size(1) == time,
            "{:?} is not [batch, {time}, features], for the tokens given to `advance`",
            x.shape()
        );
        if call == self.histories.len() {
            require!(self.start == 0, "the first tokens had fewer calls than these");
            self.histories.push(empty(x, capacity));
        }
        let store = &mut self.histories[call];
        require!(store.size(0) == x.size(0), "{:?} is not for a batch of {}", x.shape(), store.size(0));
        if store.size(1) < capacity {
            *store = empty(store, capacity).slice_assign((.., ..store.size(1)), &*store);
        }
        *store = store.slice_assign((.., self.start..self.end), x);
        let slots = Tensor::positions(count + time, x.device()) + (self.start as i64 - count as i64);
        let is_token = self.padding.as_ref().map_or_else(|| slots.ge(0), |padding| slots.ge(padding));
        store.index_select(1, &slots.clamp_min(0)).only_where(&is_token.unsqueeze(-1))
    }

    /// Runs a recurrence over the tokens in hand, as [`scan`] does, and gives its outputs. It begins with the `initial`
    /// state, then goes on from where the last tokens left it, and passes over padding.
    ///
    /// The inputs and outputs begin with `[time, batch]`, and the state with the batch. Calls are told apart by their order.
    /// Only the latest state is kept, so an [`Engine`](crate::serve::Engine) refuses the model.
    #[track_caller]
    pub fn scan<const S: usize, const I: usize, const O: usize>(
        &mut self,
        initial: [Tensor; S],
        inputs: [&Tensor; I],
        step: impl Fn([Tensor; S], [Tensor; I]) -> ([Tensor; S], [Tensor; O]),
    ) -> [Tensor; O] {
        if let Some(paged) = &mut self.paged {
            paged.is_recurrent = true;
            return scan(initial, inputs, ScanOptions::new(), step).1;
        }
        let (op, call, time) = (enter("KvCache::scan"), self.calls.scans, self.in_hand());
        self.calls.scans += 1;
        let batch = inputs.first().and_then(|x| x.shape().get(1).copied()).unwrap_or(0);
        for x in inputs {
            require!(
                x.shape().starts_with(&[time, batch]),
                "{:?} is not [{time}, batch, ..], for the tokens given to `advance`",
                x.shape()
            );
        }
        for x in &initial {
            require!(
                x.shape().starts_with(&[batch]),
                "the state {:?} does not begin with the batch of {batch}",
                x.shape()
            );
        }
        if self.start == 0 {
            self.states.truncate(call);
            self.states.push(initial.into());
        }
        let state = self.states.get(call).and_then(|state| state.clone().try_into().ok());
        let Some(state) = state else { fail!("the first tokens had other calls than these") };
        let slots = |device| Tensor::positions(time, device).unsqueeze(1) + self.start;
        let is_token = self.padding.as_ref().map(|padding| slots(padding.device()).ge(padding.t()));
        // The step's own mistakes have the names of its ops.
        drop(op);
        let (state, outputs) = scan(state, inputs, ScanOptions::new().real(is_token), step);
        self.states[call] = state.into();
        outputs
    }

    /// `[1, 1, time, keys]`: how far each key that is attended to lies after each token in hand.
    pub(crate) fn distances(&self) -> Tensor {
        let (slots, time) = (self.slots.as_ref().expect("tokens are in hand"), self.end - self.start);
        let own = slots.narrow(3, 0, time);
        if self.start == 0 { &own - own.t() } else { slots - (own.t() + self.start) }
    }

    /// Tensors with the batch first, which are made at the first call for each `key`. Keys come in order from zero.
    pub(crate) fn remembered(&mut self, key: usize, make: impl FnOnce() -> Vec<Tensor>) -> &mut Vec<Tensor> {
        if key == self.remembered.len() {
            self.remembered.push(make());
        }
        &mut self.remembered[key]
    }

    /// How many tokens each sequence has so far, padding included. So it is no position: [`advance`](KvCache::advance)
    /// gives those.
    ///
    /// # Panics
    /// In an [`Engine`](crate::serve::Engine), whose sequences differ. So does `is_empty`.
    #[track_caller]
    pub fn len(&self) -> usize {
        let _op = enter("KvCache::len");
        require!(
            self.paged.is_none(),
            "the sequences in an engine differ in length. Take their positions from `advance`"
        );
        self.end
    }

    /// Whether it has no tokens.
    #[track_caller]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Keeps only the first `len` tokens of each sequence, so that others can follow them. The capacity stays.
    ///
    /// # Panics
    /// If that needs an earlier state of a [`scan`](KvCache::scan). Keep a clone to go back to.
    #[track_caller]
    pub fn truncate(&mut self, len: usize) {
        assert!(
            self.states.is_empty() || len == 0 || len >= self.end,
            "KvCache::truncate: a recurrent state cannot be taken back to {len} tokens. Go on from a clone made then"
        );
        self.end = self.end.min(len);
        self.start = self.start.min(len);
    }

    /// The most tokens that it has held since the first was written.
    pub(crate) fn reached(&self) -> usize {
        self.reached
    }

    /// Makes these sequences the batch.
    pub(super) fn select(&mut self, rows: &Tensor) {
        let lists = self.remembered.iter_mut().chain(&mut self.states).flatten();
        for x in self.layers.iter_mut().flatten().chain(&mut self.histories).chain(lists).chain(&mut self.padding) {
            *x = x.index_select(0, rows);
        }
    }

    /// The latest states of the recurrences.
    pub(super) fn states(&self) -> impl Iterator<Item = &Tensor> {
        self.states.iter().flatten()
    }

    #[track_caller]
    fn in_hand(&self) -> usize {
        require!(self.end > self.start, "no tokens are in hand. Call `advance` first, even if you need no positions");
        self.end - self.start
    }

    fn capacity(&self) -> usize {
        self.end.next_power_of_two().max(self.slots.as_ref().map_or(LEAST_CAPACITY, Tensor::numel))
    }
}

/// Zeros, as a hidden slot's value may still be multiplied by its weight of zero.
fn empty(like: &Tensor, capacity: usize) -> Tensor {
    let mut shape = like.shape().to_vec();
    shape[like.ndim() - 2] = capacity;
    Tensor::zeros(shape).to_dtype(like.dtype()).to(like.device())
}
