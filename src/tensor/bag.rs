//! Sums and means of embeddings.

use super::{Tensor, modes::Modes};
use crate::{
    ir::op::Axes,
    origin::{enter, fail, require},
};

/// How [`embedding_bag`] combines a bag's vectors.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum EmbeddingBagMode {
    /// Their sum.
    Sum,
    /// Their mean.
    #[default]
    Mean,
}

/// The keyword arguments of [`embedding_bag`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct EmbeddingBagOptions {
    mode: EmbeddingBagMode,
    offsets: Option<Tensor>,
    include_last_offset: bool,
    per_sample_weights: Option<Tensor>,
    padding_idx: Option<i64>,
}

impl EmbeddingBagOptions {
    /// The mean over each row of a matrix of indices.
    pub fn new() -> EmbeddingBagOptions {
        EmbeddingBagOptions::default()
    }

    /// The sum or the mean.
    pub fn mode(self, mode: EmbeddingBagMode) -> EmbeddingBagOptions {
        EmbeddingBagOptions { mode, ..self }
    }

    /// Where each bag starts in a vector of indices. They rise from zero.
    pub fn offsets(self, offsets: &Tensor) -> EmbeddingBagOptions {
        EmbeddingBagOptions { offsets: Some(offsets.clone()), ..self }
    }

    /// Whether the last offset ends the last bag, in place of starting it.
    pub fn include_last_offset(self, include_last_offset: bool) -> EmbeddingBagOptions {
        EmbeddingBagOptions { include_last_offset, ..self }
    }

    /// A factor for each index, in the mode `Sum`.
    pub fn per_sample_weights(self, weights: &Tensor) -> EmbeddingBagOptions {
        EmbeddingBagOptions { per_sample_weights: Some(weights.clone()), ..self }
    }

    /// An index that counts for nothing. A negative one counts from the end.
    pub fn padding_idx(self, index: impl super::Dim) -> EmbeddingBagOptions {
        EmbeddingBagOptions { padding_idx: Some(index.signed()), ..self }
    }
}

/// For each bag of indices, the mean or the sum of those rows of `weight`. An empty bag gives zeros.
///
/// The bags are the rows of a matrix or, with [`offsets`](EmbeddingBagOptions::offsets), runs of a vector.
#[track_caller]
pub fn embedding_bag(input: &Tensor, weight: &Tensor, options: EmbeddingBagOptions) -> Tensor {
    let (_op, _exact) = (enter("embedding_bag"), Modes { autocast: None, ..Modes::current() }.apply());
    weight.require_float();
    let &[entries, features] = weight.shape() else { fail!("the weight is {:?}, not a matrix", weight.shape()) };
    require!(
        input.ndim() == if options.offsets.is_some() { 1 } else { 2 },
        "the input is {:?}, but it must be a vector with `offsets` or a matrix without",
        input.shape()
    );
    let (len, device) = (input.numel(), weight.device());
    let mut rows = weight.widened().index_select(0, &input.view(&[len]));
    let mut counted = Tensor::constant(1, &[len, 1], rows.dtype(), device);
    if let Some(factors) = &options.per_sample_weights {
        require!(options.mode == EmbeddingBagMode::Sum, "`per_sample_weights` needs the mode `Sum`");
        require!(
            factors.shape() == input.shape(),
            "`per_sample_weights` is {:?}, but the input is {:?}",
            factors.shape(),
            input.shape()
        );
        rows *= factors.to_dtype(rows.dtype()).view(&[len, 1]);
    }
    if let Some(padding) = options.padding_idx {
        let is_padding = input.is_padding(padding, entries).view(&[len, 1]);
        (rows, counted) = (rows.zero_where(&is_padding), counted.zero_where(&is_padding));
    }

    let (sums, counts) = match &options.offsets {
        None => {
            let (bags, each) = (input.shape()[0], input.shape()[1]);
            let sum = |x: Tensor, width| x.view(&[bags, each, width]).sum_over(Axes::one(1)).view(&[bags, width]);
            (sum(rows, features), sum(counted, 1))
        }
        Some(offsets) => {
            require!(offsets.ndim() == 1, "the offsets are {:?}, not a vector", offsets.shape());
            weight.check_index(offsets, len + 1);
            let first = offsets.value.known_range().map_or(0, |(least, _)| least);
            require!(first == 0, "the offsets must start at zero, not {first}");
            let Some(bags) = offsets.numel().checked_sub(options.include_last_offset.into()) else {
                fail!("`include_last_offset` needs at least one offset")
            };
            // What follows the last bag goes to a spare one.
            let bag = (offsets.count_up_to_each(len) - i64::from(offsets.numel() > 0)).view(&[len, 1]);
            let sum = |x: Tensor, width| {
                let zeros = Tensor::constant(0, &[bags + 1, width], x.dtype(), device);
                zeros.scattered_add(0, &bag.broadcast(x.shape()), &x).narrow(0, 0, bags)
            };
            (sum(rows, features), sum(counted, 1))
        }
    };
    match options.mode {
        EmbeddingBagMode::Sum => sums.to_dtype(weight.dtype()),
        EmbeddingBagMode::Mean => (sums / counts.maximum(1.0)).to_dtype(weight.dtype()),
    }
}
