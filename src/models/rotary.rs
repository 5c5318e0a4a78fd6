//! Llama's rotary positions (Su et al., 2021), and the ways that checkpoints stretch them.

use super::pretrained::Config;
use crate::prelude::*;
use std::f64::consts::TAU;

/// How fast each pair of features turns.
#[derive(Clone, Copy, Debug)]
pub(super) struct Frequencies {
    pub theta: f64,
    pub scaling: Scaling,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Scaling {
    /// Every pair is slowed by this factor.
    Linear(f64),
    /// Pairs that turn fewer than `low` times in the original context are slowed by the factor, those that turn more
    /// than `high` times are left alone, and the others are blended.
    Llama3 { factor: f64, low: f64, high: f64, original_context: f64 },
}

impl Frequencies {
    pub const PLAIN: Frequencies = Frequencies { theta: 10_000.0, scaling: Scaling::Linear(1.0) };

    /// `transformers` 4 writes `rope_theta` and `rope_scaling`; version 5 has both in `rope_parameters`.
    pub fn read(file: &Config) -> Result<Frequencies> {
        file.only("partial_rotary_factor", 1.0)?;
        file.only("rope_interleaved", false)?;
        let theta = file.positive("rope_theta")?.unwrap_or(Frequencies::PLAIN.theta);
        let Some(rope) = file.section("rope_scaling")?.or(file.section("rope_parameters")?) else {
            return Ok(Frequencies { theta, ..Frequencies::PLAIN });
        };
        rope.only("partial_rotary_factor", 1.0)?;
        let kinds = ["default", "linear", "llama3"];
        let needed = |key: &str| rope.positive(key)?.ok_or_else(|| rope.missing(key));
        let scaling = match rope.one_of("rope_type", Some(rope.one_of("type", Some("default"), &kinds)?), &kinds)? {
            "default" => Frequencies::PLAIN.scaling,
            "linear" => Scaling::Linear(needed("factor")?),
            _ => {
                let (low, high) = (needed("low_freq_factor")?, needed("high_freq_factor")?);
                if low >= high {
                    return Err(rope.error(format_args!("low_freq_factor {low} is not below high_freq_factor {high}")));
                }
                let original_context = needed("original_max_position_embeddings")?;
                Scaling::Llama3 { factor: needed("factor")?, low, high, original_context }
            }
        };
        Ok(Frequencies { theta: rope.positive("rope_theta")?.unwrap_or(theta), scaling })
    }

    /// `[2, features / 2]` radians for each position. The first half is negated, which gives its sines their sign.
    pub fn table(self, features: usize) -> Tensor {
        let of_pair = |pair: usize| {
            let plain = self.theta.powf(-2.0 * pair as f64 / features as f64);
            match self.scaling {
                Scaling::Linear(factor) => plain / factor,
                Scaling::Llama3 { factor, low, high, original_context } => {
                    let kept = ((original_context * plain / TAU - low) / (high - low)).clamp(0.0, 1.0);
                    plain * (kept + (1.0 - kept) / factor)
                }
            }
        };
        let half = |sign: f64| (0..features / 2).map(move |pair| (sign * of_pair(pair)) as f32);
        Tensor::from_vec(half(-1.0).chain(half(1.0)).collect(), [2, features / 2])
    }
}

/// The cosines and sines for some tokens, which every layer shares.
pub(super) struct Rotation {
    cos: Tensor,
    sin: Tensor,
}

impl Rotation {
    /// From `[batch or 1, time]` positions and a [`Frequencies::table`].
    pub fn new(positions: &Tensor, table: &Tensor) -> Rotation {
        let angles = positions.reshape((positions.size(0), positions.size(1), 1, 1, 1)) * table;
        Rotation { cos: angles.cos(), sin: angles.sin() }
    }

    /// Turns `[batch, time, heads, 2, features / 2]`, pairing each feature of one half with that of the other.
    pub fn apply(&self, x: &Tensor) -> Tensor {
        (x * &self.cos + x.flip(3) * &self.sin).to_dtype(x.dtype())
    }
}
