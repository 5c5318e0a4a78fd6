//! A mixture of experts.

use super::{init, rebuild::settings};
use crate::{
    DType, Forward, Linear, Module, Param, Tensor, grouped_matmul,
    nn::hooks::Hooks,
    origin::{enter, require},
};

#[derive(Clone, Debug)]
struct Config {
    width: usize,
    hidden: usize,
    experts: usize,
    top_k: usize,
    activation: fn(&Tensor) -> Tensor,
    norm_topk_prob: bool,
}

/// Sends each token to the few gated feed-forward networks that a router scores highest, and adds up their weighted outputs.
///
/// No token is dropped, and the host reads nothing, so every step has the same plan. The parameters are those of Mixtral in
/// `transformers`: `gate.weight`, `experts.gate_up_proj` and `experts.down_proj`.
///
/// ```
/// use oxyfuse::prelude::*;
///
/// let layer = MixtureOfExperts::new(16, 32, 8, 2);
/// let (y, imbalance) = layer.forward_with(&Tensor::randn([4, 10, 16]));
/// (y.square().mean() + 0.01 * imbalance).backward();
/// ```
#[derive(Debug, Module)]
pub struct MixtureOfExperts {
    gate: Linear,
    experts: Experts,
    #[module(skip)]
    config: Config,
}

#[derive(Debug, Module)]
struct Experts {
    /// `[experts, 2 · hidden, width]`
    gate_up_proj: Param,
    /// `[experts, width, hidden]`
    down_proj: Param,
}

impl MixtureOfExperts {
    /// Each token of `width` features goes to `top_k` of the `experts`, which have `hidden` units and SiLU. The weights start
    /// as a [`Linear`]'s do.
    #[track_caller]
    pub fn new(width: usize, hidden: usize, experts: usize, top_k: usize) -> MixtureOfExperts {
        let _op = enter("MixtureOfExperts::new");
        require!((1..=experts).contains(&top_k), "a token cannot go to {top_k} of {experts} experts");
        require!(width > 0 && hidden > 0, "the width and the hidden size must be at least one");
        let (activation, norm_topk_prob) = (Tensor::silu, true);
        MixtureOfExperts::build(Config { width, hidden, experts, top_k, activation, norm_topk_prob })
    }

    #[track_caller]
    fn build(config: Config) -> MixtureOfExperts {
        let Config { width, hidden, experts, .. } = config;
        let gate = Linear::new(width, experts).bias(false);
        let gate_up_proj = init::within(&[experts, 2 * hidden, width], width);
        let down_proj = init::within(&[experts, width, hidden], hidden);
        MixtureOfExperts { gate, experts: Experts { gate_up_proj, down_proj }, config }
    }

    /// The output for `[.., width]`, and a loss that spreads the tokens over the experts (Fedus and others, 2022).
    ///
    /// That loss is `top_k` when they are spread evenly. Add about a hundredth of it to your own.
    #[track_caller]
    pub fn forward_with(&self, x: &Tensor) -> (Tensor, Tensor) {
        let (_op, (y, [probabilities, _], loads)) = (enter("mixture_of_experts"), self.route(x));
        let imbalance = (loads.to_dtype(DType::F32) * probabilities.mean_dim(0)).sum() * self.config.experts;
        (y, imbalance / probabilities.size(0))
    }

    /// The output; each token's probabilities and its choices; and how many tokens each expert took.
    #[track_caller]
    pub(crate) fn route(&self, x: &Tensor) -> (Tensor, [Tensor; 2], Tensor) {
        let (_op, Config { width, hidden, experts, top_k, .. }) = (enter("mixture_of_experts"), &self.config);
        require!(x.shape().last() == Some(width), "the input is {:?}, not [.., {width}]", x.shape());
        let (count, device) = (x.numel() / width, x.device());
        let tokens = x.reshape([count, *width]);
        let probabilities = self.gate.forward(&tokens).widened().softmax(1);
        let (mut weights, choices) = probabilities.topk(*top_k, 1);
        if self.config.norm_topk_prob {
            weights = &weights / weights.sum_keepdim(1);
        }

        let chosen = choices.flatten(0, 1);
        let loads = Tensor::positions(*experts, device).unsqueeze(1).eq(&chosen).sum_dim(1);
        let (order, ends) = (chosen.argsort(0), loads.cumsum(0));
        let places = Tensor::zeros_like(&order).scatter(0, &order, Tensor::positions(count * top_k, device));
        let copies = tokens.unsqueeze(1).expand([count, *top_k, *width]).flatten(0, 1);
        let through = |x: &Tensor, weight: &Param| grouped_matmul(x, &weight.tensor().transpose(1, 2), &ends);
        let both = through(&shuffled(&copies, &order, &places), &self.experts.gate_up_proj);
        let gated = (self.config.activation)(&both.narrow(1, 0, *hidden)) * both.narrow(1, *hidden, *hidden);
        // Weighted here and not afterwards, the outputs need not be kept for the router's gradient.
        let weights = shuffled(&weights.reshape([count * top_k, 1]), &order, &places);
        let weighted = (&gated * weights).to_dtype(gated.dtype());
        let outputs = shuffled(&through(&weighted, &self.experts.down_proj), &places, &order);
        let mixed = outputs.reshape([count, *top_k, *width]).sum_dim(1);
        let output = Hooks::of(self.hook_key()).apply(mixed.to_dtype(outputs.dtype()).reshape(x.shape()));
        (output, [probabilities, choices], loads)
    }
}

/// The rows in this order. Their gradient takes the inverse, where that of any other selection is a scatter.
#[track_caller]
fn shuffled(rows: &Tensor, order: &Tensor, inverse: &Tensor) -> Tensor {
    rows.detach().index_select(0, order).with_derivative(&[rows, order, inverse], |g, inputs, _| {
        vec![shuffled(g, &inputs[2], &inputs[1]), inputs[1].clone(), inputs[2].clone()]
    })
}

settings! {
    MixtureOfExperts:
    /// What is applied to the gate's half of the hidden units.
    activation(fn(&Tensor) -> Tensor);
    /// Whether a token's chosen probabilities are scaled to a sum of one, as they are by default.
    norm_topk_prob(bool);
}

impl Forward for MixtureOfExperts {
    fn forward(&self, x: &Tensor) -> Tensor {
        self.route(x).0
    }
}
