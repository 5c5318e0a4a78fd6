//! Gives a [`Param`] new values, in its own shape, dtype and device. As in PyTorch, its fan in is the size of all its
//! dimensions but the first, and its fan out that of all but the second.

use crate::{
    Param, Tensor,
    origin::{enter, fail, require},
};

/// Sets every element to `value`.
#[track_caller]
pub fn constant(parameter: &Param, value: f64) {
    let _op = enter("init::constant");
    fill(parameter, |like| Tensor::zeros_like(like) + value);
}

/// Uniform between `lo` and `hi`.
#[track_caller]
pub fn uniform(parameter: &Param, lo: f64, hi: f64) {
    let _op = enter("init::uniform");
    require!(lo <= hi && (hi - lo).is_finite(), "{lo} to {hi} is not a finite range");
    fill(parameter, |like| Tensor::rand_like(like) * (hi - lo) + lo);
}

/// Normal, with this mean and standard deviation.
#[track_caller]
pub fn normal(parameter: &Param, mean: f64, std: f64) {
    let _op = enter("init::normal");
    require!(std >= 0.0 && std.is_finite(), "the standard deviation {std} is negative or not finite");
    fill(parameter, |like| Tensor::randn_like(like) * std + mean);
}

/// Uniform within ±√(6 / (fan in + fan out)). [`Xavier`] has the keyword arguments.
#[track_caller]
pub fn xavier_uniform(parameter: &Param) {
    Xavier::new().uniform(parameter);
}

/// Normal, with a variance of 2 / (fan in + fan out). [`Xavier`] has the keyword arguments.
#[track_caller]
pub fn xavier_normal(parameter: &Param) {
    Xavier::new().normal(parameter);
}

/// Uniform within ±√(6 / fan in). [`Kaiming`] has the keyword arguments.
#[track_caller]
pub fn kaiming_uniform(parameter: &Param) {
    Kaiming::new().uniform(parameter);
}

/// Normal, with a variance of 2 / fan in. [`Kaiming`] has the keyword arguments.
#[track_caller]
pub fn kaiming_normal(parameter: &Param) {
    Kaiming::new().normal(parameter);
}

/// Values whose standard deviation is `gain · √(2 / (fan in + fan out))` (Glorot and Bengio, 2010).
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Xavier {
    gain: f64,
}

impl Xavier {
    /// With a gain of one.
    pub fn new() -> Xavier {
        Xavier { gain: 1.0 }
    }

    /// The factor on the standard deviation.
    pub fn gain(self, gain: f64) -> Xavier {
        Xavier { gain }
    }

    fn std(self, [fan_in, fan_out]: [f64; 2]) -> f64 {
        self.gain * (2.0 / (fan_in + fan_out)).sqrt()
    }
}

/// Values whose standard deviation is `gain / √fan` (He and others, 2015).
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Kaiming {
    gain: f64,
    fan_out: bool,
}

impl Kaiming {
    /// With the fan in, and a ReLU's gain of √2.
    pub fn new() -> Kaiming {
        Kaiming { gain: 2f64.sqrt(), fan_out: false }
    }

    /// Takes the gain of a leaky ReLU with this slope, which is PyTorch's `a`.
    pub fn negative_slope(self, slope: f64) -> Kaiming {
        self.gain((2.0 / (1.0 + slope * slope)).sqrt())
    }

    /// The factor on the standard deviation.
    pub fn gain(self, gain: f64) -> Kaiming {
        Kaiming { gain, ..self }
    }

    /// Whether the fan out is used, which keeps the scale of gradients and not that of activations.
    pub fn fan_out(self, fan_out: bool) -> Kaiming {
        Kaiming { fan_out, ..self }
    }

    fn std(self, fans: [f64; 2]) -> f64 {
        self.gain / fans[usize::from(self.fan_out)].sqrt()
    }
}

macro_rules! draws {
    ($($name:ident $uniform:literal $normal:literal),+) => {$(
        impl $name {
            /// Draws the parameter from a uniform distribution.
            #[track_caller]
            pub fn uniform(self, parameter: &Param) {
                let (_op, bound) = (enter($uniform), 3f64.sqrt() * self.std(fans(parameter)));
                uniform(parameter, -bound, bound);
            }

            /// Draws the parameter from a normal distribution.
            #[track_caller]
            pub fn normal(self, parameter: &Param) {
                let _op = enter($normal);
                normal(parameter, 0.0, self.std(fans(parameter)));
            }
        }

        impl Default for $name {
            fn default() -> $name {
                $name::new()
            }
        }
    )+};
}

draws!(Xavier "init::xavier_uniform" "init::xavier_normal", Kaiming "init::kaiming_uniform" "init::kaiming_normal");

/// Normal, but only between `least` and `most`.
#[track_caller]
pub fn trunc_normal(parameter: &Param, mean: f64, std: f64, least: f64, most: f64) {
    let _op = enter("trunc_normal");
    if !(std > 0.0 && least <= most) {
        fail!("the deviation {std} must be positive, and {least} no greater than {most}");
    }
    let spread = std * std::f64::consts::SQRT_2;
    let [low, high] = [least, most].map(|bound| Tensor::from_data(vec![(bound - mean) / spread], []).erf().item());
    // At the very ends the inverse is infinite.
    let edge = 1.0 - f64::from(f32::EPSILON);
    fill(parameter, |old| {
        let shares = (Tensor::rand_like(old) * (high - low) + low).clamp(-edge, edge);
        (shares.erfinv() * spread + mean).clamp(least, most)
    });
}

/// Orthonormal rows or columns, whichever are fewer, times `gain`. All dimensions but the first count as one.
///
/// They are drawn on the CPU, so this needs the feature `linalg`.
#[track_caller]
pub fn orthogonal(parameter: &Param, gain: f64) {
    let (_op, _) = (enter("init::orthogonal"), fans(parameter));
    fill(parameter, |old| {
        let [rows, columns] = [old.size(0), old.shape()[1..].iter().product()];
        let (q, r) = Tensor::randn([rows.max(columns), rows.min(columns)]).to_dtype(old.dtype()).qr();
        // Without the signs, the matrices would not be equally likely.
        let q = q * r.diagonal(0, 0, 1).sign() * gain;
        if rows < columns { q.t() } else { q }.reshape(old.shape()).to(old.device())
    });
}

/// In and out, each at least one.
#[track_caller]
fn fans(parameter: &Param) -> [f64; 2] {
    let value = parameter.tensor();
    let [outputs, inputs, field @ ..] = value.shape() else {
        fail!("{:?} has no fan in and fan out: those need two dimensions", value.shape())
    };
    [inputs, outputs].map(|size| (size * field.iter().product::<usize>()).max(1) as f64)
}

#[track_caller]
fn fill(parameter: &Param, draw: impl FnOnce(&Tensor) -> Tensor) {
    let old = parameter.tensor().detach();
    parameter.variable.replace(&draw(&old.widened()).to_dtype(old.dtype()));
}

/// A parameter that is uniform within ±1/√`fan`.
#[track_caller]
pub(super) fn within(shape: &[usize], fan: usize) -> Param {
    let bound = if fan == 0 { 0.0 } else { (fan as f64).sqrt().recip() };
    Param::new(Tensor::uniform(shape, -bound, bound))
}
