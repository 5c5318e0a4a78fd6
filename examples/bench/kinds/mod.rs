//! A model of each common kind, in plain user code. The CPU gets small sizes, and so does `--small`.
//! `scripts/torch_kinds.py` has the same.

mod convolutional;
mod lookups;
mod sequences;
mod transformers;

use crate::step::{Step, precision};
use clap::ValueEnum;
use oxyfuse::prelude::*;

#[derive(Clone, Copy, ValueEnum)]
pub enum Kind {
    /// Train RoBERTa-base on 16 × 512 padded tokens, with dropout
    Encoder,
    /// Train that encoder on 32 sequences, with a new length in each batch
    EncoderLengths,
    /// Train ViT-B/16 on 64 images
    Vit,
    /// Train EfficientNet-B0 on 128 images
    Efficientnet,
    /// Train a diffusion U-Net on 128 images of 32 × 32
    Unet,
    /// Train a two-way LSTM of 2 × 1,024 on 32 × 200 steps
    Bilstm,
    /// Train GraphSAGE on 250,000 nodes and 2 million edges
    Sage,
    /// Train a recommender with 26 tables of a million rows, by SGD
    Recommender,
    /// Train a decoder with 16 experts in each layer, and two for each token
    Moe,
    /// Train LoRA on a Llama of 3B
    Lora,
    /// Classify one image with ResNet-50, from the host to the host
    ResnetLatency,
    /// Embed one sentence with MiniLM, from the host to the host
    MinilmLatency,
}

#[derive(Clone, Copy)]
struct Setup {
    device: Device,
    is_small: bool,
    /// Of autocast.
    dtype: DType,
}

impl Kind {
    /// Of a window of timing. Most windows then have lengths that have come before, as in a long run.
    pub fn steps(self, device: Device, is_small: bool) -> Option<usize> {
        matches!(self, Kind::EncoderLengths).then_some(if is_small || device == Device::Cpu { 31 } else { 97 })
    }
    pub fn step(self, device: Device, dtype: Option<DType>, is_small: bool) -> Step {
        let is_f32 = matches!(self, Kind::Sage | Kind::Recommender | Kind::ResnetLatency | Kind::MinilmLatency);
        let dtype = dtype.unwrap_or(if is_f32 { DType::F32 } else { precision(device) });
        let setup = Setup { device, is_small: is_small || device == Device::Cpu, dtype };
        match self {
            Kind::Encoder => transformers::encoder(setup),
            Kind::EncoderLengths => transformers::encoder_on_lengths(setup),
            Kind::Vit => transformers::vit(setup),
            Kind::Efficientnet => convolutional::efficientnet(setup),
            Kind::Unet => convolutional::unet(setup),
            Kind::Bilstm => sequences::bilstm(setup),
            Kind::Sage => lookups::sage(setup),
            Kind::Recommender => lookups::recommender(setup),
            Kind::Moe => sequences::moe(setup),
            Kind::Lora => sequences::lora(setup),
            Kind::ResnetLatency => convolutional::resnet_latency(setup),
            Kind::MinilmLatency => transformers::minilm_latency(setup),
        }
    }
}

impl Setup {
    fn sizes<T>(self, large: T, small: T) -> T {
        if self.is_small { small } else { large }
    }

    /// Drawn on the device.
    fn noise<const RANK: usize>(self, shape: [usize; RANK]) -> Tensor {
        let noise = Tensor::randn_like(&Tensor::zeros(shape).to(self.device));
        realize(&[&noise]);
        noise
    }

    /// Channels last, as a decoded image is.
    fn images(self, batch: usize, side: usize) -> Tensor {
        self.noise([batch, side, side, 3]).permute((0, 3, 1, 2))
    }

    fn training(self, mut optimizer: impl Optimizer + 'static, mut loss_of: impl FnMut() -> Tensor + 'static) -> Step {
        Box::new(move || {
            optimizer.zero_grad();
            let loss = autocast(self.dtype, &mut loss_of);
            loss.backward();
            optimizer.step();
            Some(loss)
        })
    }
}

fn adamw(model: &impl Module) -> AdamW {
    AdamW::new(model.parameters(), 1e-4)
}
