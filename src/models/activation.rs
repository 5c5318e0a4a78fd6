//! The activations of feed-forward networks, by the names that `transformers` gives them.

use crate::{Result, Tensor, io::Config};
use std::f64::consts::{FRAC_1_SQRT_2, SQRT_2};

pub(super) type Activation = fn(&Tensor) -> Tensor;

/// All but `prelu` and `xielu`, which have weights.
const NAMED: &[(&[&str], Activation)] = &[
    (&["gelu", "gelu_python"], |x| x.gelu()),
    (&["gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh"], |x| x.gelu_tanh()),
    (&["gelu_10"], |x| x.gelu().clamp(-10.0, 10.0)),
    (&["quick_gelu"], |x| x * (x * 1.702).sigmoid()),
    (&["silu", "swish"], |x| x.silu()),
    (&["relu"], |x| x.relu()),
    (&["relu2"], |x| x.relu().square()),
    (&["relu6"], |x| x.hardtanh(0.0, 6.0)),
    (&["leaky_relu"], |x| x.leaky_relu(0.01)),
    (&["hardswish"], |x| x.hardswish()),
    (&["mish"], |x| x.mish()),
    (&["laplace"], |x| (((x - FRAC_1_SQRT_2) / (0.282095 * SQRT_2)).erf() + 1.0) * 0.5),
    (&["sqrtsoftplus"], |x| x.softplus().sqrt()),
    (&["sigmoid"], |x| x.sigmoid()),
    (&["tanh"], |x| x.tanh()),
    (&["linear"], |x| x.clone()),
];

pub(super) fn read(file: &Config, key: &str) -> Result<Option<Activation>> {
    let names: Vec<&str> = NAMED.iter().flat_map(|known| known.0).copied().collect();
    file.text(key, format_args!("one of the supported {names:?}"), find)
}

pub(super) fn find(name: &str) -> Option<Activation> {
    NAMED.iter().find(|known| known.0.contains(&name)).map(|known| known.1)
}
