//! Encodings of a token's position. They have no state and no greatest length.

use crate::{
    Forward, Module, Tensor,
    graph::Value,
    nn::hooks::Hooks,
    origin::{enter, require},
};

/// Where the tokens of an input are.
#[derive(Clone, Copy)]
enum Places<'a> {
    From(usize),
    Given(&'a Tensor),
}

/// `[.., time, pairs]`: each position times `base^(-2i / features)` for pair `i`.
#[track_caller]
fn angles(x: &Tensor, features: usize, base: f64, places: Places) -> Tensor {
    require!(
        x.ndim() >= 2 && x.size(-1) == features && x.dtype().is_float(),
        "the input is {}{:?}, not floats of [.., time, {features}]",
        x.dtype(),
        x.shape()
    );
    let (dtype, time) = (x.dtype().computed_in(), x.size(-2));
    let count = |size, dim| Tensor::new(Value::positions(size, dim, 2, x.device()).cast(dtype));
    let positions = match places {
        Places::From(offset) => count(time, 0) + offset,
        Places::Given(positions) => {
            let (shape, batch) = (positions.shape(), x.size(0));
            require!(
                x.ndim() > 2 && (shape == [batch, time] || shape == [1, time]),
                "the positions {shape:?} are not [batch, time] or [1, time], for an input {:?} of [batch, .., time, features]",
                x.shape()
            );
            positions.to_dtype(dtype).reshape([&shape[..1], &vec![1; x.ndim() - 3], &[time, 1]].concat())
        }
    };
    positions * (count(features.div_ceil(2), 1) * (-2.0 * base.ln() / features as f64)).exp()
}

/// Adds the sines and cosines of "Attention Is All You Need" to `[.., time, features]`.
///
/// Features `2i` and `2i + 1` get the sine and the cosine of `position / base^(2i / features)`.
#[derive(Debug, Module)]
pub struct SinusoidalPositions {
    features: usize,
    base: f64,
}

impl SinusoidalPositions {
    /// With a base of 10,000.
    pub fn new(features: usize) -> SinusoidalPositions {
        SinusoidalPositions { features, base: 10_000.0 }
    }

    /// About the longest wavelength, over 2π.
    #[must_use]
    pub fn base(self, base: f64) -> SinusoidalPositions {
        SinusoidalPositions { base, ..self }
    }

    /// For an input whose first position is `offset`.
    #[track_caller]
    pub fn forward_at(&self, x: &Tensor, offset: usize) -> Tensor {
        self.encode(x, Places::From(offset))
    }

    /// For a `[batch, .., time, features]` input whose positions are `[batch, time]` or `[1, time]`, such as those that
    /// [`KvCache::advance`](crate::KvCache::advance) gives.
    #[track_caller]
    pub fn forward_with(&self, x: &Tensor, positions: &Tensor) -> Tensor {
        self.encode(x, Places::Given(positions))
    }

    #[track_caller]
    fn encode(&self, x: &Tensor, places: Places) -> Tensor {
        let (_op, angles) = (enter("sinusoidal_positions"), angles(x, self.features, self.base, places));
        let waves = Tensor::stack(&[angles.sin(), angles.cos()], -1).flatten(-2, -1).narrow(-1, 0, self.features);
        Hooks::of(self.hook_key()).apply((x.widened() + waves).to_dtype(x.dtype()))
    }
}

impl Forward for SinusoidalPositions {
    fn forward(&self, x: &Tensor) -> Tensor {
        self.forward_at(x, 0)
    }
}

/// Rotates pairs of the features of queries or keys, `[.., time, features]`, by their position (Su and others, 2021).
///
/// Pair `i` turns by `position / base^(2i / features)`.
#[derive(Debug, Module)]
pub struct RotaryPositions {
    features: usize,
    base: f64,
    interleaved: bool,
}

impl RotaryPositions {
    /// For heads of this size, with a base of 10,000. Feature `i` pairs with `i + features / 2`, as in Hugging Face's
    /// models.
    #[track_caller]
    pub fn new(features: usize) -> RotaryPositions {
        let _op = enter("RotaryPositions::new");
        require!(features.is_multiple_of(2), "{features} features do not make pairs");
        RotaryPositions { features, base: 10_000.0, interleaved: false }
    }

    /// About the longest wavelength, over 2π.
    #[must_use]
    pub fn base(self, base: f64) -> RotaryPositions {
        RotaryPositions { base, ..self }
    }

    /// Whether neighbouring features pair up, as in the paper.
    #[must_use]
    pub fn interleaved(self, interleaved: bool) -> RotaryPositions {
        RotaryPositions { interleaved, ..self }
    }

    /// For an input whose first position is `offset`.
    #[track_caller]
    pub fn forward_at(&self, x: &Tensor, offset: usize) -> Tensor {
        self.encode(x, Places::From(offset))
    }

    /// For a `[batch, .., time, features]` input whose positions are `[batch, time]` or `[1, time]`, such as those that
    /// [`KvCache::advance`](crate::KvCache::advance) gives.
    #[track_caller]
    pub fn forward_with(&self, x: &Tensor, positions: &Tensor) -> Tensor {
        self.encode(x, Places::Given(positions))
    }

    #[track_caller]
    fn encode(&self, x: &Tensor, places: Places) -> Tensor {
        let (_op, angles) = (enter("rotary_positions"), angles(x, self.features, self.base, places));
        let (pairs, (sin, cos)) = (self.features / 2, (angles.sin(), angles.cos()));
        let (split, dim) = if self.interleaved { ([pairs, 2], -1) } else { ([2, pairs], -2) };
        let paired = x.widened().reshape([&x.shape()[..x.ndim() - 1], &split].concat());
        let (a, b) = (paired.select(dim, 0), paired.select(dim, 1));
        let turned = Tensor::stack(&[&a * &cos - &b * &sin, a * sin + b * cos], dim);
        Hooks::of(self.hook_key()).apply(turned.reshape(x.shape()).to_dtype(x.dtype()))
    }
}

impl Forward for RotaryPositions {
    fn forward(&self, x: &Tensor) -> Tensor {
        self.forward_at(x, 0)
    }
}
