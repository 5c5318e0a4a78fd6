//! A GPT whose layer norm, GELU and cross-entropy are written in elementary ops, to show what fusion finds unaided.

use oxyfuse::prelude::*;
use std::f64::consts::PI;

#[derive(Module)]
pub struct SpelledGpt {
    tokens: Embedding,
    positions: Embedding,
    blocks: Vec<Block>,
    norm: Norm,
}

#[derive(Module)]
struct Block {
    norms: Vec<Norm>,
    qkv: Linear,
    out: Linear,
    up: Linear,
    down: Linear,
    heads: usize,
}

#[derive(Module)]
struct Norm {
    weight: Param,
    bias: Param,
}

impl SpelledGpt {
    pub fn new(layers: usize, width: usize, heads: usize, context: usize, vocab: usize) -> SpelledGpt {
        let norm = || Norm { weight: Param::new(Tensor::ones([width])), bias: Param::new(Tensor::zeros([width])) };
        let block = |_| Block {
            norms: vec![norm(), norm()],
            qkv: Linear::new(width, 3 * width),
            out: Linear::new(width, width),
            up: Linear::new(width, 4 * width),
            down: Linear::new(4 * width, width),
            heads,
        };
        let (tokens, positions) = (Embedding::new(vocab, width), Embedding::new(context, width));
        let model = SpelledGpt { tokens, positions, blocks: (0..layers).map(block).collect(), norm: norm() };
        for matrix in model.parameters().iter().filter(|parameter| parameter.tensor().ndim() == 2) {
            init::normal(matrix, 0.0, 0.02);
        }
        model
    }
}

impl Forward for SpelledGpt {
    fn forward(&self, ids: &Tensor) -> Tensor {
        let embedded = self.tokens.forward(ids) + self.positions.weight.tensor();
        let x = self.blocks.iter().fold(embedded, |x, block| block.apply(&x));
        linear(&self.norm.apply(&x), &self.tokens.weight.tensor(), None)
    }
}

impl Block {
    fn apply(&self, x: &Tensor) -> Tensor {
        let split = |part: &Tensor| part.reshape((x.size(0), x.size(1), self.heads, -1)).transpose(1, 2);
        let parts: Vec<Tensor> = self.qkv.forward(&self.norms[0].apply(x)).chunk(3, -1).iter().map(split).collect();
        let mixed = scaled_dot_product_attention(&parts[0], &parts[1], &parts[2], AttentionOptions::new().causal(true));
        let x = x + self.out.forward(&mixed.transpose(1, 2).reshape(x.shape()));
        &x + self.down.forward(&gelu(&self.up.forward(&self.norms[1].apply(&x))))
    }
}

impl Norm {
    fn apply(&self, x: &Tensor) -> Tensor {
        let centred = x - x.mean_keepdim(-1);
        let variance = (&centred * &centred).mean_keepdim(-1);
        centred / (variance + 1e-5).sqrt() * self.weight.tensor() + self.bias.tensor()
    }
}

fn gelu(x: &Tensor) -> Tensor {
    0.5 * x * (1.0 + ((2.0 / PI).sqrt() * (x + 0.044715 * x * x * x)).tanh())
}

pub fn cross_entropy(logits: &Tensor, targets: &Tensor) -> Tensor {
    let logits = logits.to_dtype(DType::F32);
    let shifted = &logits - logits.detach().max_keepdim(-1);
    (shifted.exp().sum_keepdim(-1).log() - shifted.gather(-1, &targets.unsqueeze(-1))).mean()
}
