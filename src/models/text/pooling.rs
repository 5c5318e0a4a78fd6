//! From the states of a text's tokens to one vector, in the ways of sentence-transformers.

use crate::{
    io::{Config, Json},
    models::inputs::{pick, pick_last},
    prelude::*,
};

/// Takes `[batch, time, width]` states, and which tokens are no padding.
pub(super) type Pooling = fn(&Tensor, &Tensor) -> Tensor;

pub(super) const MEAN: Pooling = |states, is_token| weighted(states, is_token, 1.0);
pub(super) const LAST: Pooling = pick_last;

/// Each with its name, and the flag that older files have for it.
const MODES: [(&str, &str, Pooling); 6] = [
    ("cls", "cls_token", pick),
    ("max", "max_tokens", |states, is_token| is_token.unsqueeze(2).if_else(states, f64::NEG_INFINITY).max_dim(1)),
    ("mean", "mean_tokens", MEAN),
    ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens", |states, is_token| weighted(states, is_token, 0.5)),
    ("weightedmean", "weightedmean_tokens", |states, is_token| weighted(states, &(is_token.cumsum(1) * is_token), 1.0)),
    ("lasttoken", "lasttoken", LAST),
];

/// The weighted sum, over a power of the weights' own.
fn weighted(states: &Tensor, weights: &Tensor, power: f64) -> Tensor {
    let weights = weights.to_dtype(states.dtype().computed_in()).unsqueeze(2);
    ((states * &weights).sum_dim(1) / weights.sum_dim(1).clamp_min(1e-9).pow(power)).to_dtype(states.dtype())
}

/// Those whose results are put side by side.
pub(super) fn read(file: &Config) -> Result<Vec<Pooling>> {
    let known =
        |name: &Json| MODES.iter().find(|mode| matches!(name, Json::Str(name) if name == mode.0)).map(|mode| mode.2);
    let expected = format!("among the supported {:?}", MODES.map(|mode| mode.0));
    let mut modes = file.list("pooling_mode", &expected, known)?.unwrap_or_default();
    if modes.is_empty() {
        for (_, flag, pooling) in MODES {
            modes.extend((file.flag(&format!("pooling_mode_{flag}"))? == Some(true)).then_some(pooling));
        }
    }
    Ok(if modes.is_empty() { vec![MEAN] } else { modes })
}
