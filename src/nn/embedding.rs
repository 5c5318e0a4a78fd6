//! Layers that look up rows of their weight.

use crate::{
    Dim, EmbeddingBagMode, EmbeddingBagOptions, EmbeddingOptions, Forward, Module, Param, Tensor, embedding_bag,
    embedding_with,
    nn::hooks::Hooks,
    origin::{enter, require},
    tensor::sparse_linear,
};

/// Looks up a vector for each integer.
#[derive(Debug, Module)]
#[non_exhaustive]
pub struct Embedding {
    /// `[entries, features]`
    pub weight: Param,
    #[module(skip)]
    options: EmbeddingOptions,
    #[module(skip)]
    is_pretrained: bool,
}

impl Embedding {
    /// The weight starts standard normal.
    #[track_caller]
    pub fn new(entries: usize, features: usize) -> Embedding {
        Embedding::with_weight(Param::new(Tensor::randn([entries, features])))
    }

    /// With these rows as its weight, which is frozen, as in PyTorch: [`Param::set_requires_grad`] thaws it.
    #[track_caller]
    pub fn from_pretrained(embeddings: Tensor) -> Embedding {
        let _op = enter("Embedding::from_pretrained");
        require!(embeddings.ndim() == 2, "the embeddings are {:?}, not a matrix", embeddings.shape());
        let weight = Param::new(embeddings);
        weight.set_requires_grad(false);
        Embedding { is_pretrained: true, ..Embedding::with_weight(weight) }
    }

    pub(crate) fn with_weight(weight: Param) -> Embedding {
        Embedding { weight, options: EmbeddingOptions::new(), is_pretrained: false }
    }

    pub(crate) fn with_options(self, options: EmbeddingOptions) -> Embedding {
        Embedding { options, ..self }
    }

    /// A row that gets no gradient, and is set to zero now unless it is pretrained. A negative one counts from the end.
    #[must_use]
    #[track_caller]
    pub fn padding_idx(self, index: impl Dim) -> Embedding {
        if !self.is_pretrained {
            clear_row(&self.weight, index);
        }
        Embedding { options: self.options.padding_idx(index), ..self }
    }
}

#[track_caller]
fn clear_row(weight: &Param, index: impl Dim) {
    let _op = enter("padding_idx");
    weight.variable.replace(&weight.tensor().detach().slice_assign(index.signed(), 0.0));
}

impl Forward for Embedding {
    fn forward(&self, x: &Tensor) -> Tensor {
        Hooks::of(self.hook_key()).apply(embedding_with(x, &self.weight.tensor(), self.options))
    }
}

/// [`embedding_bag`] with a weight of its own. `forward` takes a matrix of indices, with a bag in each row.
#[derive(Debug, Module)]
#[non_exhaustive]
pub struct EmbeddingBag {
    /// `[entries, features]`
    pub weight: Param,
    #[module(skip)]
    options: EmbeddingBagOptions,
}

impl EmbeddingBag {
    /// Gives each bag's mean. The weight starts standard normal.
    #[track_caller]
    pub fn new(entries: usize, features: usize) -> EmbeddingBag {
        EmbeddingBag { weight: Param::new(Tensor::randn([entries, features])), options: EmbeddingBagOptions::new() }
    }

    /// The sum or the mean.
    #[must_use]
    pub fn mode(self, mode: EmbeddingBagMode) -> EmbeddingBag {
        EmbeddingBag { options: self.options.mode(mode), ..self }
    }

    /// A row that is set to zero now, and counts for nothing. A negative one counts from the end.
    #[must_use]
    #[track_caller]
    pub fn padding_idx(self, index: impl Dim) -> EmbeddingBag {
        clear_row(&self.weight, index);
        EmbeddingBag { options: self.options.padding_idx(index), ..self }
    }

    /// Whether the last offset ends the last bag, in place of starting it.
    #[must_use]
    pub fn include_last_offset(self, include_last_offset: bool) -> EmbeddingBag {
        EmbeddingBag { options: self.options.include_last_offset(include_last_offset), ..self }
    }

    /// With the `offsets` at which the bags start in a vector of indices, or a factor for each index, or both.
    #[track_caller]
    pub fn forward_with(
        &self,
        input: &Tensor,
        offsets: Option<&Tensor>,
        per_sample_weights: Option<&Tensor>,
    ) -> Tensor {
        let options = offsets.into_iter().fold(self.options.clone(), EmbeddingBagOptions::offsets);
        let options = per_sample_weights.into_iter().fold(options, EmbeddingBagOptions::per_sample_weights);
        Hooks::of(self.hook_key()).apply(embedding_bag(input, &self.weight.tensor(), options))
    }
}

impl Forward for EmbeddingBag {
    fn forward(&self, x: &Tensor) -> Tensor {
        self.forward_with(x, None, None)
    }
}

/// A linear layer for inputs that are mostly zero: `bias + Σₖ valueₖ · weight[indexₖ]`.
///
/// `forward` takes the active inputs as `[batch, slots]` integers, padded with -1. A repeated index counts twice.
#[derive(Debug, Module)]
#[non_exhaustive]
pub struct SparseLinear {
    /// `[inputs, outputs]`, which is the transpose of a [`Linear`](crate::Linear)'s.
    pub weight: Param,
    /// `[outputs]`
    pub bias: Option<Param>,
}

impl SparseLinear {
    /// With a bias. Both parameters start uniform within ±1/√inputs.
    #[track_caller]
    pub fn new(inputs: usize, outputs: usize) -> SparseLinear {
        let _op = enter("SparseLinear::new");
        require!(inputs > 0, "there must be at least one input");
        SparseLinear { weight: super::init::within(&[inputs, outputs], inputs), bias: None }.bias(true)
    }

    /// With a bias or without one.
    #[must_use]
    pub fn bias(self, present: bool) -> SparseLinear {
        let weight = self.weight.tensor();
        let fresh =
            || super::init::within(&[weight.size(1)], weight.size(0)).to(weight.device()).to_dtype(weight.dtype());
        SparseLinear { bias: present.then(|| self.bias.unwrap_or_else(fresh)), ..self }
    }

    /// With a value for each slot, in place of one.
    #[track_caller]
    pub fn forward_with(&self, indices: &Tensor, values: &Tensor) -> Tensor {
        Hooks::of(self.hook_key()).apply(sparse_linear(
            indices,
            Some(values),
            &self.weight.tensor(),
            self.bias.as_ref().map(Param::tensor).as_ref(),
        ))
    }
}

impl Forward for SparseLinear {
    fn forward(&self, x: &Tensor) -> Tensor {
        Hooks::of(self.hook_key()).apply(sparse_linear(
            x,
            None,
            &self.weight.tensor(),
            self.bias.as_ref().map(Param::tensor).as_ref(),
        ))
    }
}
