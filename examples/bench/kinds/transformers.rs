//! Encoders of text and of images.

use super::{Setup, adamw};
use crate::step::{Step, labels};
use oxyfuse::prelude::*;

#[derive(Module)]
struct Encoder {
    tokens: Embedding,
    positions: Embedding,
    norm: LayerNorm,
    dropout: Dropout,
    layers: TransformerEncoder,
    head: Linear,
}

fn layer(width: usize, heads: usize) -> TransformerEncoderLayer {
    TransformerEncoderLayer::new(width, heads).dim_feedforward(4 * width).activation(Tensor::gelu).batch_first(true)
}

impl Encoder {
    fn new([layers, width, heads, vocab]: [usize; 4]) -> Encoder {
        Encoder {
            tokens: Embedding::new(vocab, width),
            positions: Embedding::new(512, width),
            norm: LayerNorm::new(width),
            dropout: Dropout::new(0.1),
            layers: TransformerEncoder::new(layer(width, heads), layers),
            head: Linear::new(width, 2),
        }
    }

    /// Token zero is padding.
    fn encode(&self, ids: &Tensor) -> Tensor {
        let x = self.tokens.forward(ids) + self.positions.weight.tensor().narrow(0, 0, ids.size(1));
        let masks = AttentionMasks::new().key_padding_mask(&ids.eq(0));
        self.layers.forward_with(&self.dropout.forward(&self.norm.forward(&x)), masks)
    }
}

/// A step takes the next of these lengths. Row `b` loses its last `37b mod 50` percent.
fn classifier(setup: Setup, batch: usize, lengths: impl Iterator<Item = usize>) -> Step {
    let sizes = setup.sizes([12, 768, 12, 50265], [4, 256, 4, 8192]);
    let model = Encoder::new(sizes).to(setup.device);
    let padded = |length: usize| {
        let real = (0..batch).map(|row| (length - length * (37 * row % 50) / 100) as i64).collect();
        let is_real = Tensor::arange(0, length, 1).lt(Tensor::from_data(real, [batch, 1]));
        is_real.if_else(labels([batch, length], sizes[3] - 1, Device::Cpu) + 1, 0).to(setup.device)
    };
    let mut batches = lengths.map(padded).collect::<Vec<_>>().into_iter().cycle();
    let y = Tensor::arange(0, batch, 1).remainder(4).eq(0).to_dtype(DType::I64).to(setup.device);
    setup.training(adamw(&model), move || {
        let ids = batches.next().expect("they go round");
        cross_entropy(&model.head.forward(&model.encode(&ids).select(1, 0)), &y)
    })
}

pub fn encoder(setup: Setup) -> Step {
    let [batch, length] = setup.sizes([16, 512], [8, 128]);
    classifier(setup, batch, [length].into_iter())
}

/// The lengths come round after 193 batches, or 61 small ones.
pub fn encoder_on_lengths(setup: Setup) -> Step {
    let [batch, least, count] = setup.sizes([32, 64, 193], [8, 32, 61]);
    classifier(setup, batch, (0..count).map(move |at| least + 71 * at % count))
}

pub fn minilm_latency(setup: Setup) -> Step {
    let model = Encoder::new([6, 384, 12, 30522]).to(setup.device);
    model.eval();
    let ids: Vec<i64> = (1..=32).map(|at| at * 911).collect();
    Box::new(move || {
        let ids = Tensor::from_data(ids.clone(), [1, ids.len()]).to(setup.device);
        std::hint::black_box(no_grad(|| autocast(setup.dtype, || model.encode(&ids).mean_dim(1))).to_vec());
        None
    })
}

#[derive(Module)]
struct Vit {
    patches: Conv2d,
    class: Param,
    positions: Param,
    layers: TransformerEncoder,
    norm: LayerNorm,
    head: Linear,
}

impl Forward for Vit {
    fn forward(&self, images: &Tensor) -> Tensor {
        let patches = self.patches.forward(images).flatten(2, 3).transpose(1, 2);
        let class = self.class.tensor().expand([images.size(0), 1, patches.size(2)]);
        let x = self.layers.forward(&(Tensor::cat(&[class, patches], 1) + self.positions.tensor()));
        self.head.forward(&self.norm.forward(&x.select(1, 0)))
    }
}

pub fn vit(setup: Setup) -> Step {
    let [layers, width, heads, batch, side] = setup.sizes([12, 768, 12, 64, 224], [4, 192, 3, 16, 128]);
    let model = Vit {
        patches: Conv2d::new(3, width, 16).stride(16),
        class: Param::new(Tensor::zeros([1, 1, width])),
        positions: Param::new(Tensor::randn([(side / 16).pow(2) + 1, width]) * 0.02),
        layers: TransformerEncoder::new(layer(width, heads).dropout(0.0).norm_first(true), layers),
        norm: LayerNorm::new(width),
        head: Linear::new(width, 1000),
    };
    let (model, x, y) = (model.to(setup.device), setup.images(batch, side), labels([batch], 1000, setup.device));
    setup.training(adamw(&model), move || cross_entropy(&model.forward(&x), &y))
}
