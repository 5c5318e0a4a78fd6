//! Losses that compare two things: which is greater, or whether they are alike.

use super::{CrossEntropyLoss, Reduction, computable};
use crate::{
    dtype::DType,
    graph::Value,
    origin::require,
    tensor::{Tensor, arguments::lit, modes::Modes, normalize},
};

loss! {
    /// The mean of `max(0, margin - t · (x₁ - x₂))`, where `t` is 1 if `x₁` should be greater and -1 if `x₂` should.
    margin_ranking_loss(input1, input2, target), MarginRankingLoss {
        /// By how much it should be greater.
        margin: f64 = 0.0;
    }
}

impl MarginRankingLoss {
    #[track_caller]
    fn compute(&self, input1: &Tensor, input2: &Tensor, target: &Tensor) -> Tensor {
        require!(
            input1.ndim() == input2.ndim() && input1.ndim() == target.ndim(),
            "the inputs {:?} and {:?} and the target {:?} must have as many dimensions as each other",
            input1.shape(),
            input2.shape(),
            target.shape()
        );
        let ([a, b, t], dtype) = computable([input1, input2, target]);
        self.reduction.apply((t * (b - a) + self.margin).clamp_min(lit(0.0)), dtype)
    }
}

/// Two sets of vectors and a target for each pair, ready to compute with; and the dtype of their loss.
#[track_caller]
fn labelled_pairs(input1: &Tensor, input2: &Tensor, target: &Tensor) -> ([Tensor; 3], DType) {
    require!(
        input1.shape() == input2.shape() && input1.shape().split_last().is_some_and(|(_, rest)| rest == target.shape()),
        "the inputs {:?} and {:?} must have one shape, and the target {:?} that shape without its last dimension",
        input1.shape(),
        input2.shape(),
        target.shape()
    );
    let ([a, b], dtype) = computable([input1, input2]);
    ([a, b, target.to_dtype(dtype.computed_in())], dtype)
}

loss! {
    /// The mean of `1 - cos` for the pairs whose target is 1, and of `max(0, cos - margin)` for those whose target is -1.
    ///
    /// The cosines are along the last dimension.
    cosine_embedding_loss(input1, input2, target), CosineEmbeddingLoss {
        /// The cosine below which unlike vectors cost nothing.
        margin: f64 = 0.0;
    }
}

impl CosineEmbeddingLoss {
    #[track_caller]
    fn compute(&self, input1: &Tensor, input2: &Tensor, target: &Tensor) -> Tensor {
        let ([a, b, t], dtype) = labelled_pairs(input1, input2, target);
        let squared_length = |x: &Tensor| x.square().sum_dim(-1) + lit(1e-12);
        let cosine = (&a * &b).sum_dim(-1) / (squared_length(&a) * squared_length(&b)).sqrt();
        let unlike = (&cosine - self.margin).clamp_min(lit(0.0)).only_where(&t.eq(lit(-1.0)));
        self.reduction.apply(t.eq(lit(1.0)).if_else(cosine.complement(), unlike), dtype)
    }
}

loss! {
    /// The mean of `d² / 2` for the pairs whose target is 1, and of `max(0, margin - d)² / 2` for those whose target is 0.
    ///
    /// `d` is the Euclidean distance along the last dimension (Hadsell, Chopra and LeCun, 2006).
    contrastive_loss(input1, input2, target), ContrastiveLoss {
        /// The distance beyond which unlike vectors cost nothing.
        margin: f64 = 1.0;
    }
}

impl ContrastiveLoss {
    #[track_caller]
    fn compute(&self, input1: &Tensor, input2: &Tensor, target: &Tensor) -> Tensor {
        let ([a, b, t], dtype) = labelled_pairs(input1, input2, target);
        let distance = (a - b).vector_norm_dim(2.0, -1);
        let shortfall = (self.margin - &distance).relu();
        self.reduction.apply((&t * distance.square() + t.complement() * shortfall.square()) * lit(0.5), dtype)
    }
}

loss! {
    /// The mean cross-entropy of picking key `i` for query `i` among all the keys, both `[batch, features]`.
    ///
    /// The logits are cosine similarities over the temperature (van den Oord, Li and Vinyals, 2018).
    info_nce_loss(queries, keys), InfoNceLoss {
        /// What the similarities are divided by.
        temperature: f64 = 0.07;
        /// Whether it is averaged with the loss of picking query `i` for key `i`, as in CLIP.
        symmetric: bool = false;
    }
}

impl InfoNceLoss {
    #[track_caller]
    fn compute(&self, queries: &Tensor, keys: &Tensor) -> Tensor {
        require!(self.temperature > 0.0, "the temperature must be positive, not {}", self.temperature);
        require!(
            queries.ndim() == 2 && queries.shape() == keys.shape(),
            "the queries {:?} and the keys {:?} must be the same [batch, features]",
            queries.shape(),
            keys.shape()
        );
        let (operands, dtype) = computable([queries, keys]);
        let _exact = Modes { autocast: None, ..Modes::current() }.apply();
        let [queries, keys] = operands.map(|x| normalize(&x, 2.0, 1, 1e-12));
        let logits = queries.matmul(&keys.t()) / self.temperature;
        let (own, each) = (
            Tensor::new(Value::positions(keys.size(0), 0, 1, keys.device())),
            CrossEntropyLoss::new().reduction(Reduction::None),
        );
        let mut losses = each.forward(&logits, &own);
        if self.symmetric {
            losses = (losses + each.forward(&logits.t(), &own)) * lit(0.5);
        }
        self.reduction.apply(losses, dtype)
    }
}
