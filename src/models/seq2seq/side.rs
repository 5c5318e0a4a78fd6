//! An encoder or a decoder of either family, and what a family's `config.json` asks for.

use super::buckets::RelativeBias;
use crate::{
    models::{
        Inputs,
        parts::{Named, module_of},
        transformer::{Pass, Stack},
    },
    origin::{enter, require},
    prelude::*,
};

/// What tells the two families apart.
#[derive(Debug)]
pub(super) struct Parts {
    pub tokens: Named<Embedding>,
    pub encoder: Named<Side>,
    pub decoder: Named<Side>,
    /// On the decoder's last state.
    pub output_scale: Option<f64>,
    pub context: usize,
}

module_of!(Parts: tokens, encoder, decoder);

#[derive(Debug)]
pub(super) struct Side {
    /// From log-mel features to tokens.
    pub convolutions: Vec<Named<Conv1d>>,
    /// What training hides of those features first, along the time and along the mel bins.
    pub spans: [Option<Spans>; 2],
    pub positions: Option<Named<Embedding>>,
    pub relative: Option<RelativeBias>,
    pub stack: Stack,
    pub is_causal: bool,
}

module_of!(Side: [convolutions], positions, relative, stack);

/// SpecAugment's masks (Park et al., 2019).
#[derive(Clone, Copy, Debug)]
pub(super) struct Spans {
    /// Of the whole length, if none overlap.
    pub share: f64,
    pub length: usize,
    pub fewest: usize,
}

impl Side {
    pub fn new(stack: Stack, is_causal: bool) -> Side {
        Side { convolutions: Vec::new(), spans: [None; 2], positions: None, relative: None, stack, is_causal }
    }

    /// `[batch, time, width]`
    #[track_caller]
    pub fn run(&self, inputs: &Inputs, tokens: &Embedding, pass: &mut Pass) -> Tensor {
        self.check(inputs);
        if let Some(table) = self.positions.as_ref().filter(|_| !self.convolutions.is_empty()) {
            let features = self.hide(inputs.ids.to_dtype(table.weight.tensor().dtype()));
            let heard = self.convolutions.iter().fold(features, |x, convolution| convolution.forward(&x).gelu());
            pass.tokens = [heard.size(0), heard.size(2)];
            return self.stack.run(heard.transpose(1, 2) + table.weight.tensor(), pass);
        }
        pass.tokens = inputs.tokens(self.positions.as_ref().map(|table| table.weight.tensor().size(0)));
        pass.options = self.relative.iter().fold(inputs.attention(self.is_causal), |options, bias| {
            let positions = Tensor::positions(pass.tokens[1], inputs.ids.device());
            options.and_mask(&bias.at(&(&positions - positions.unsqueeze(1))))
        });
        let x = self.positions.iter().fold(tokens.forward(&inputs.ids), |x, table| x + inputs.look_up_positions(table));
        self.stack.run(x, pass)
    }

    /// `[batch, width]`, for the last of the tokens that follow those in the pass's cache.
    pub fn run_next(&self, ids: &Tensor, tokens: &Embedding, pass: &mut Pass) -> Tensor {
        let cache = pass.cache.as_mut().expect("the pass has a cache");
        let positions = cache.advance(ids);
        pass.options = self
            .relative
            .iter()
            .fold(AttentionOptions::new(), |options, bias| options.mask(&bias.at(&cache.distances())));
        pass.tokens = [ids.size(0), ids.size(1)];
        self.stack.run_for_last(
            self.positions.iter().fold(tokens.forward(ids), |x, table| x + table.forward(&positions)),
            pass,
        )
    }

    #[track_caller]
    fn check(&self, inputs: &Inputs) {
        let _op = enter("forward");
        require!(!inputs.is_packed, "an encoder-decoder takes no packed rows. Pad them");
        if let (Some(first), Some(table)) = (self.convolutions.first(), &self.positions) {
            let (shape, needed) =
                (inputs.ids.shape(), [first.weight.tensor().size(1), 2 * table.weight.tensor().size(0)]);
            require!(
                shape.get(1..) == Some(&needed),
                "the features are {shape:?}, not [batch, {}, {}]",
                needed[0],
                needed[1]
            );
        }
    }

    fn hide(&self, features: Tensor) -> Tensor {
        let spans = self.spans.iter().zip([2, 1]).filter(|_| self.stack.mode.is_training());
        spans.fold(features, |x, (spans, dim)| {
            let Some(Spans { share, length, fewest }) = spans.filter(|spans| spans.length <= x.size(dim)) else {
                return x;
            };
            let (size, draw) =
                (x.size(dim), |shape: [usize; 2]| Tensor::rand_like(&Tensor::zeros(shape).to(x.device())));
            let count =
                (draw([1, 1]) + share * size as f64 / length as f64).floor().clamp_min(fewest).clamp_max(size / length);
            // The spans start at the places with the lowest draws, and this order ranks them.
            let is_start = draw([x.size(0), size - length + 1]).argsort(1).lt(count).to_dtype(DType::F32);
            let reach =
                pad(&is_start, (length - 1, length - 1), PadMode::Constant(0.0)).unfold(1, length, 1).max_dim(2);
            x.masked_fill(&reach.gt(0).unsqueeze(3 - dim), 0)
        })
    }
}
