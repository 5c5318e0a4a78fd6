//! Draws by rejection, which are made on the host and then go to their parameters' device.

use crate::{
    Tensor,
    origin::{fail, require},
    tensor::random,
};
use rand_distr::Distribution;
use rand_xoshiro::{Xoshiro256PlusPlus, rand_core::SeedableRng};

/// From this concentration on, a gamma's cube root is normal to within the slope's 1e-7.
const NEARLY_NORMAL: f64 = 1e5;

#[track_caller]
fn generator(like: &Tensor) -> Xoshiro256PlusPlus {
    Xoshiro256PlusPlus::seed_from_u64(random::host_key(like.device()))
}

#[track_caller]
fn uploaded(numbers: Vec<f64>, like: &Tensor) -> Tensor {
    Tensor::from_data(numbers, like.shape()).to_dtype(like.dtype()).to(like.device())
}

#[track_caller]
pub(super) fn poisson(rate: &Tensor) -> Tensor {
    let (mut rng, mut numbers) = (generator(rate), rate.to_data::<f64>());
    for number in numbers.iter_mut().filter(|rate| **rate != 0.0) {
        let Ok(distribution) = rand_distr::Poisson::new(*number) else {
            fail!("the rate {number} is negative, too large or NaN")
        };
        *number = distribution.sample(&mut rng);
    }
    uploaded(numbers, rate)
}

/// Gamma draws for each concentration plus one, with their derivatives at a fixed quantile (Figurnov and others, 2018).
#[track_caller]
pub(super) fn boosted_gamma(concentration: &Tensor) -> Tensor {
    let (mut rng, mut shapes, mut draws) = (generator(concentration), concentration.to_data::<f64>(), Vec::new());
    for shape in &mut shapes {
        require!(*shape > 0.0 && shape.is_finite(), "the concentration {shape} is not a positive number");
        *shape += 1.0;
        draws.push(rand_distr::Gamma::new(*shape, 1.0).expect("the shape was checked").sample(&mut rng));
    }
    if !concentration.requires_grad() {
        return uploaded(draws, concentration);
    }
    let digammas = Tensor::from_slice(&shapes, [shapes.len()]).digamma().to_data::<f64>();
    let slopes = shapes.iter().zip(&draws).zip(digammas).map(|((&shape, &draw), digamma)| slope(shape, draw, digamma));
    let slopes = uploaded(slopes.collect(), concentration);
    uploaded(draws, concentration).with_derivative(&[concentration], move |g, inputs, _| {
        vec![g * slopes.clone().with_linear_rule(&inputs[0], |_| fail!("a gamma draw has no second derivative"))]
    })
}

/// `-(∂P/∂a) / (∂P/∂x)` for the regularised incomplete gamma function `P(a, x)`.
fn slope(a: f64, x: f64, digamma: f64) -> f64 {
    if a >= NEARLY_NORMAL {
        let (root, mean) = ((x / a).cbrt(), 1.0 - 1.0 / (9.0 * a));
        return x / a + 3.0 * root * root * (1.0 / (9.0 * a) - (root - mean) / 2.0);
    }
    // With the density's factor `xᵃ e⁻ˣ / Γ(a)` taken out, `P` is a series and `P - 1` a continued fraction.
    let rest = |b: f64| if x < a + 1.0 { series(b, x) } else { -fraction(b, x) };
    let step = 1e-5 * a.sqrt();
    -x * (rest(a) * (x.ln() - digamma) + (rest(a + step) - rest(a - step)) / (2.0 * step))
}

fn series(a: f64, x: f64) -> f64 {
    let (mut sum, mut term, mut k) = (0.0, 1.0 / a, 0.0);
    while term > sum * 1e-17 {
        k += 1.0;
        (sum, term) = (sum + term, term * x / (a + k));
    }
    sum
}

/// Legendre's, evaluated from a depth at which it has converged.
fn fraction(a: f64, x: f64) -> f64 {
    let depth = 100 + 4 * a.sqrt() as u32;
    let tail = (1..=depth).rev().map(f64::from).fold(0.0, |tail, k| k * (a - k) / (x + 2.0 * k + 1.0 - a + tail));
    (x + 1.0 - a + tail).recip()
}
