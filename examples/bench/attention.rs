//! Attention alone, forward and backward. `scripts/torch_attention.py` has the same cases.

use crate::step::{Case, Step, name_of, settle};
use clap::{Args, ValueEnum};
use oxyfuse::prelude::*;
use serde_json::json;
use std::num::NonZero;

/// A batch has about this many, unless it is given.
const TOKENS: usize = 32768;

/// All are causal.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Variant {
    /// With nothing else
    Causal,
    /// A mask hides up to the last half of each row's keys
    Padded,
    /// A query sees a quarter of the length, or 1,024 keys if that is fewer
    Windowed,
    /// Each row is about ten sequences
    Packed,
    /// The scores have a soft cap of 50
    Capped,
    /// A closure adds ALiBi's bias
    Alibi,
    /// A tenth of the weights are dropped
    Dropout,
    /// In f32
    F32,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Options of `attention`")]
pub struct Attention {
    /// Each of these is timed at each length
    #[arg(long, value_delimiter = ',', default_value = "causal")]
    variant: Vec<Variant>,
    /// [default: enough for about 32,768 tokens]
    #[arg(long)]
    batch: Option<NonZero<usize>>,
    #[arg(long, default_value = "16")]
    heads: NonZero<usize>,
    /// [default: as many as the heads]
    #[arg(long)]
    key_heads: Option<NonZero<usize>>,
    /// The features of a head
    #[arg(long, default_value = "64")]
    width: NonZero<usize>,
}

impl Attention {
    pub fn cases(&self, device: Device, dtype: DType, lengths: &[usize]) -> Vec<Case> {
        let (heads, key_heads, width) =
            (self.heads.get(), self.key_heads.unwrap_or(self.heads).get(), self.width.get());
        let case = |variant: Variant, length: usize| {
            let batch = self.batch.map_or((TOKENS / length).max(1), NonZero::get);
            let dtype = if variant == Variant::F32 { DType::F32 } else { dtype };
            let is_first = length == lengths[0];
            let build = move || {
                let options = variant.options([batch, heads, length], device).enable_gqa(true);
                let shapes = [heads, key_heads, key_heads].map(|heads| [batch, heads, length, width]);
                let mut step = forward_and_backward(shapes, dtype, device, options);
                if !is_first {
                    settle(&mut step, device);
                }
                step
            };
            let fields = json!({
                "variant": name_of(&variant), "length": length, "batch": batch,
                "heads": heads, "key_heads": key_heads, "width": width,
            });
            Case { fields, ..Case::new(build) }
        };
        self.variant.iter().flat_map(|&variant| lengths.iter().map(move |&length| case(variant, length))).collect()
    }
}

impl Variant {
    fn options(self, [batch, heads, length]: [usize; 3], device: Device) -> AttentionOptions {
        let causal = AttentionOptions::new().causal(true);
        match self {
            Variant::Causal | Variant::F32 => causal,
            Variant::Padded => {
                let unpadded = (0..batch).map(|row| length - length * (37 * row % 50) / 100);
                let mask = unpadded.flat_map(|unpadded| (0..length).map(move |key| key < unpadded));
                causal.mask(&Tensor::from_data(mask.collect(), [batch, 1, 1, length]).to(device))
            }
            Variant::Windowed => causal.sliding_window((length / 4).clamp(1, 1024)),
            Variant::Packed => causal.sequence_lengths(&packed_lengths(length)),
            Variant::Capped => causal.soft_cap(50.0),
            Variant::Alibi => {
                let slopes = (1..=heads).map(|head| (-8.0 * head as f32 / heads as f32).exp2());
                let slopes = Tensor::from_vec(slopes.collect(), [heads, 1, 1]).to(device);
                causal.score_mod(move |score, at| score + &slopes * (&at.key - &at.query))
            }
            Variant::Dropout => causal.dropout(0.1),
        }
    }
}

/// From 3% to 21% of the row each. The last is cut to fit.
fn packed_lengths(length: usize) -> Vec<usize> {
    let (mut lengths, mut left) = (Vec::new(), length);
    while left > 0 {
        let next = (length * (2 + 7 * lengths.len() % 13) / 67).clamp(1, left);
        lengths.push(next);
        left -= next;
    }
    lengths
}

fn forward_and_backward(shapes: [[usize; 4]; 3], dtype: DType, device: Device, options: AttentionOptions) -> Step {
    let draw = |shape| {
        let noise = Tensor::randn_like(&Tensor::zeros(shape).to_dtype(dtype).to(device));
        realize(&[&noise]);
        noise
    };
    let (operands, incoming) = (shapes.map(draw), draw(shapes[0]));
    Box::new(move || {
        let [q, k, v] = operands.each_ref().map(Tensor::with_grad);
        let output = scaled_dot_product_attention(&q, &k, &v, options.clone());
        output.backward_with(&incoming);
        let grads = [q, k, v].map(|x| x.grad().expect("it was tracked"));
        realize(&[&output, &grads[0], &grads[1], &grads[2]]);
        None
    })
}
