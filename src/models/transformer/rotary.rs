//! Rotary positions (Su et al., 2021), and the ways that checkpoints stretch them.

use crate::{io::Config, prelude::*};
use std::{
    f64::consts::TAU,
    sync::{Mutex, PoisonError},
};

/// What a file says of one kind of layer's rotations.
pub(in crate::models) struct Rope {
    pub parameters: Config,
    /// Unless the parameters have their own.
    pub theta: f64,
    /// Whether it is Phi-3's, in which only a share of each head may turn, and LongRoPE has older names.
    pub is_partial: bool,
}

/// How fast each pair of a head's features turns.
#[derive(Debug)]
pub(in crate::models) struct Frequencies {
    theta: f64,
    pairs: usize,
    scaling: Scaling,
    /// A factor on the cosines and sines.
    gain: f64,
    /// With the length that it is for, on the device of its last use. It is no `Buffer`, as a cast to half precision
    /// would ruin the angles.
    table: Mutex<Option<(usize, Tensor)>>,
}

#[derive(Debug)]
enum Scaling {
    /// So many pairs are slowed by the factor, and the others stand still.
    Linear { factor: f64, turning: usize },
    /// Pairs that turn fewer than `low` times in the original context are slowed by the factor, those that turn more
    /// than `high` times are left alone, and the others are blended.
    Llama3 { factor: f64, low: f64, high: f64, original_context: f64 },
    /// Pairs before the `first` are left alone, those after the `last` are slowed, and the others are blended.
    Yarn { factor: f64, first: f64, last: f64 },
    /// Theta grows with a sequence that is longer than the context.
    Dynamic { factor: f64, context: usize },
    /// A factor for each pair, from one list up to the original context and from another beyond it.
    Long { short: Vec<f64>, long: Vec<f64>, original_context: usize },
}

impl Frequencies {
    fn plain(theta: f64, features: usize) -> Frequencies {
        let scaling = Scaling::Linear { factor: 1.0, turning: features / 2 };
        Frequencies { theta, pairs: features / 2, scaling, gain: 1.0, table: Mutex::new(None) }
    }

    /// For heads with so many features.
    pub fn read(file: &Config, given: Rope, features: usize, context: usize) -> Result<Frequencies> {
        let Rope { parameters: rope, theta, is_partial } = given;
        rope.absent("full_attention")?;
        let key = if rope.keys().any(|key| key == "rope_type") { "rope_type" } else { "type" };
        let kinds = ["default", "linear", "proportional", "llama3", "yarn", "dynamic", "longrope"];
        let kind = match is_partial {
            true if rope.one_of(key, Some("default"), &["default", "longrope", "su", "yarn"])? != "default" => {
                "longrope"
            }
            _ => rope.one_of(key, Some("default"), &kinds)?,
        };

        // In other families the default frequencies ignore it, and the other kinds fail on it in `transformers` too.
        let share = rope.probability("partial_rotary_factor")?.or(file.probability("partial_rotary_factor")?);
        let share = share.unwrap_or(1.0);
        if share != 1.0 && !is_partial && !matches!(kind, "default" | "proportional") {
            return Err(file.error(format_args!("partial_rotary_factor is {share}, but with {kind:?} it must be 1")));
        }
        let features = if is_partial { (features as f64 * share) as usize } else { features };
        if features == 0 || features % 2 != 0 {
            return Err(
                file.error(format_args!("{features} of a head's features turn, and that must be an even number"))
            );
        }
        let plain = Frequencies::plain(rope.positive("rope_theta")?.unwrap_or(theta), features);
        let original = "original_max_position_embeddings";
        let original_context = || Ok(file.size(original)?.or(rope.size(original)?).unwrap_or(context));
        let needed = |key: &str| rope.positive(key)?.ok_or_else(|| rope.missing(key));
        let scaling = match kind {
            "default" => return Ok(plain),
            "yarn" => return plain.yarn(&rope, context, original_context()?),
            "longrope" => return plain.long(&rope, context, original_context()?),
            "linear" => Scaling::Linear { factor: needed("factor")?, turning: plain.pairs },
            "proportional" => {
                let turning = (share * features as f64 / 2.0) as usize;
                Scaling::Linear { factor: rope.positive("factor")?.unwrap_or(1.0), turning }
            }
            "dynamic" => Scaling::Dynamic { factor: needed("factor")?, context },
            _ => {
                let (low, high) = (needed("low_freq_factor")?, needed("high_freq_factor")?);
                if low > high {
                    return Err(rope.error(format_args!("low_freq_factor {low} is above high_freq_factor {high}")));
                }
                Scaling::Llama3 { factor: needed("factor")?, low, high, original_context: original_context()? as f64 }
            }
        };
        Ok(Frequencies { scaling, ..plain })
    }

    /// YaRN (Peng et al., 2023).
    fn yarn(self, rope: &Config, context: usize, original_context: usize) -> Result<Frequencies> {
        let factor = rope.positive("factor")?.unwrap_or(context as f64 / original_context as f64);
        let unless_zero = |key| rope.not_negative(key).map(|number| number.filter(|&number| number != 0.0));
        let gain_at = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
        let gain = match unless_zero("mscale")?.zip(unless_zero("mscale_all_dim")?) {
            Some((own, all)) => gain_at(own) / gain_at(all),
            None => gain_at(1.0),
        };
        let pair_with = |turns: f64| self.pairs as f64 * (original_context as f64 / (turns * TAU)).log(self.theta);
        let mut first = pair_with(unless_zero("beta_fast")?.unwrap_or(32.0));
        let mut last = pair_with(unless_zero("beta_slow")?.unwrap_or(1.0));
        if rope.flag("truncate")?.unwrap_or(true) {
            (first, last) = (first.floor(), last.ceil());
        }
        let (first, last) = (first.max(0.0), last.min(2.0 * self.pairs as f64 - 1.0));
        let scaling = Scaling::Yarn { factor, first, last: if first == last { last + 1e-3 } else { last } };
        Ok(Frequencies { scaling, gain: rope.number("attention_factor")?.unwrap_or(gain), ..self })
    }

    /// LongRoPE (Ding et al., 2024).
    fn long(self, rope: &Config, context: usize, original_context: usize) -> Result<Frequencies> {
        let factors = |key| match rope.positives(key)?.ok_or_else(|| rope.missing(key))? {
            factors if factors.len() == self.pairs => Ok(factors),
            factors => Err(rope.error(format_args!("{key} has {} numbers, not {}", factors.len(), self.pairs))),
        };
        let scaling =
            Scaling::Long { short: factors("short_factor")?, long: factors("long_factor")?, original_context };
        let factor = rope.positive("factor")?.unwrap_or(context as f64 / original_context as f64);
        let gain = (1.0 + factor.max(1.0).log(original_context as f64)).sqrt();
        Ok(Frequencies { scaling, gain: rope.number("attention_factor")?.unwrap_or(gain), ..self })
    }

    /// Radians for each position, in a sequence of this length.
    fn of_pair(&self, pair: usize, length: usize) -> f64 {
        let (at, pairs) = (pair as f64, self.pairs as f64);
        let plain = self.theta.powf(-at / pairs);
        let blend = |factor: f64, kept: f64| plain * (kept.clamp(0.0, 1.0) * (1.0 - 1.0 / factor) + 1.0 / factor);
        match self.scaling {
            Scaling::Linear { factor, turning } => f64::from(pair < turning) * plain / factor,
            Scaling::Llama3 { factor, low, high, original_context } => {
                blend(factor, (original_context * plain / TAU - low) / (high - low))
            }
            Scaling::Yarn { factor, first, last } => blend(factor, (last - at) / (last - first)),
            Scaling::Dynamic { factor, context } => {
                let stretch = 1.0 + factor * (length as f64 / context as f64 - 1.0);
                plain * stretch.powf(-at / (pairs - 1.0).max(1.0))
            }
            Scaling::Long { ref short, ref long, original_context } => {
                plain / if length > original_context { long[pair] } else { short[pair] }
            }
        }
    }

    /// The length beyond which the frequencies change, if they do.
    pub fn turning_point(&self) -> Option<usize> {
        match self.scaling {
            Scaling::Long { ref short, ref long, .. } if short == long => None,
            Scaling::Dynamic { context: length, .. } | Scaling::Long { original_context: length, .. } => Some(length),
            _ => None,
        }
    }

    /// For `[batch or 1, time]` positions, which are below `length`.
    pub fn rotation(&self, positions: &Tensor, length: usize) -> Rotation {
        // One length stands for all that have the same table.
        let length = match self.scaling {
            Scaling::Dynamic { context, .. } => length.max(context),
            Scaling::Long { original_context, .. } => length.clamp(original_context, original_context + 1),
            _ => 0,
        };
        let mut known = self.table.lock().unwrap_or_else(PoisonError::into_inner);
        known.take_if(|known| known.0 != length);
        let (_, table) = known.get_or_insert_with(|| {
            // The first half is negated, which gives its sines their sign.
            let half = |sign: f64| (0..self.pairs).map(move |pair| (sign * self.of_pair(pair, length)) as f32);
            (length, Tensor::from_vec(half(-1.0).chain(half(1.0)).collect(), [2, self.pairs]))
        });
        *table = table.to(positions.device());
        let angles = positions.reshape((positions.size(0), positions.size(1), 1, 1, 1)) * &*table;
        let [cos, sin] = [angles.cos(), angles.sin()].map(|x| if self.gain == 1.0 { x } else { x * self.gain });
        Rotation { cos, sin }
    }
}

/// The cosines and sines for some tokens, which every layer shares.
pub(in crate::models) struct Rotation {
    cos: Tensor,
    sin: Tensor,
}

impl Rotation {
    /// Turns elements in the order of this shape, pairing each feature of one half with that of the other. Features
    /// that have no frequency stay as they are.
    pub fn apply(&self, x: &Tensor, shape @ [batch, time, heads, features]: [usize; 4]) -> Tensor {
        let pairs = self.cos.size(4);
        let turn = |x: &Tensor| {
            let halves = x.reshape((batch, time, heads, 2, pairs));
            (&halves * &self.cos + halves.flip(3) * &self.sin).to_dtype(x.dtype()).flatten(3, 4)
        };
        if 2 * pairs == features {
            return turn(x);
        }
        let parts = x.reshape(shape).split_with_sizes([2 * pairs, features - 2 * pairs], 3);
        Tensor::cat(&[&turn(&parts[0]), &parts[1]], 3)
    }
}
