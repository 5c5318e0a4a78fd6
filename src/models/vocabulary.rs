//! The two ends of a language model: its embedding, and the head that may be tied to it.

use super::{
    ModelConfig,
    parts::{Init, Named, STD, named},
};
use crate::{
    origin::{enter, require},
    prelude::*,
};

/// Gives a logit for each token.
#[derive(Debug)]
pub(super) struct TokenHead(Option<Named<Linear>>);

super::parts::module_of!(TokenHead: 0);

impl TokenHead {
    pub fn new(name: &str, embedding: &mut Embedding, is_tied: bool, init: Init) -> TokenHead {
        let weight = embedding.weight.tensor();
        embedding.weight.is_also_head = is_tied;
        TokenHead((!is_tied).then(|| named(name, init.linear(weight.size(1), weight.size(0), STD, false))))
    }

    pub fn is_tied(&self) -> bool {
        self.0.is_none()
    }

    pub fn logits(&self, x: &Tensor, embedding: &Embedding) -> Tensor {
        self.0.as_ref().map_or_else(|| linear(x, &embedding.weight.tensor(), None), |head| head.forward(x))
    }

    /// A new token starts as the mean of the others, so it takes little of their probability.
    #[track_caller]
    pub fn resize(&self, embedding: &Embedding, tokens: usize, config: &mut ModelConfig) {
        let (_op, known) = (enter("grow_vocabulary"), embedding.weight.tensor().size(0));
        require!(tokens >= known, "the model has {known} tokens, which is more than {tokens}");
        let has_adapter = self.0.as_ref().is_some_and(|head| head.parameters().len() > 1);
        require!(!has_adapter, "the head has an adapter. Merge or remove it first");
        for weight in [&embedding.weight].into_iter().chain(self.0.as_ref().map(|head| &head.weight)) {
            let old = weight.tensor().detach();
            let grown = Tensor::cat(&[&old, &old.mean_keepdim(0).expand([tokens - known, old.size(1)])], 0);
            realize(&[&grown]);
            weight.set_grad(None);
            weight.replace(&grown);
        }
        config.set("vocab_size", tokens);
    }
}
