//! Functions of one element that are composed of the primitives, so that they fuse on every device.

use super::{Tensor, arguments::lit, modes::no_grad};
use crate::{dtype::DType, origin::enter};
use std::f64::consts::{FRAC_2_SQRT_PI, LN_2, PI, TAU};

/// The Chebyshev series of `log(erfc(x) / t) + x²` in `2t - 1`, where `t = 2 / (2 + x)`.
const ERFC: [f64; 26] = [
    -6.513268598908547e-01,
    6.419697923564902e-01,
    1.947647320418584e-02,
    -9.56151478680863e-03,
    -9.4659534448204e-04,
    3.6683949785276e-04,
    4.252332480691e-05,
    -2.027857811253e-05,
    -1.62429000465e-06,
    1.30365583558e-06,
    1.562644172e-08,
    -8.523809591e-08,
    6.52905444e-09,
    5.05934350e-09,
    -9.9136416e-10,
    -2.2736512e-10,
    9.646791e-11,
    2.39404e-12,
    -6.88603e-12,
    8.9449e-13,
    3.1309e-13,
    -1.1271e-13,
    3.8e-16,
    7.11e-15,
    -1.52e-15,
    -9.5e-17,
];
/// The Bernoulli numbers B₂, B₄ and so on.
const BERNOULLI: [f64; 7] = [1.0 / 6.0, -1.0 / 30.0, 1.0 / 42.0, -1.0 / 30.0, 5.0 / 66.0, -691.0 / 2730.0, 7.0 / 6.0];
/// Stirling's series is exact from here on.
const STIRLING: usize = 8;
/// Past this, one is lost beside a square in any precision.
const LARGE: f64 = 1e9;

/// `Σ coefficients[k] · xᵏ`
#[track_caller]
fn polynomial(x: &Tensor, coefficients: impl IntoIterator<Item = f64>) -> Tensor {
    let coefficients: Vec<f64> = coefficients.into_iter().collect();
    let last = x.adopt(lit(coefficients[coefficients.len() - 1]), x.dtype());
    coefficients.iter().rev().skip(1).fold(last, |sum, &coefficient| sum * x + lit(coefficient))
}

/// So many terms from one on, each the last times `ratio` of its number.
fn terms(count: usize, ratio: impl Fn(f64) -> f64) -> Vec<f64> {
    (1..count).fold(vec![1.0], |terms, k| [&terms[..], &[terms[k - 1] * ratio(k as f64)]].concat())
}

impl Tensor {
    /// `value` in `f32` at least, with the derivative that `slope` gives from the operand and the result.
    #[track_caller]
    fn special(&self, value: impl FnOnce(&Tensor) -> Tensor, slope: fn(&Tensor, &Tensor) -> Tensor) -> Tensor {
        self.composed(|x| no_grad(|| value(x)).recorder().wrt_result(x, [x], move |g, y, [x]| g * slope(x, y)).done())
    }

    /// The same for a function whose formula has the right derivative.
    #[track_caller]
    fn composed(&self, value: impl FnOnce(&Tensor) -> Tensor) -> Tensor {
        let x = self.floating();
        value(&x.widened()).to_dtype(x.dtype())
    }

    fn by_precision<T>(&self, single: T, double: T) -> T {
        if self.dtype() == DType::F64 { double } else { single }
    }

    /// The inverse hyperbolic sine.
    #[track_caller]
    pub fn asinh(&self) -> Tensor {
        let _op = enter("asinh");
        let value = |x: &Tensor| {
            let (size, square) = (x.abs(), x * x);
            let near = (&size + &square / ((&square + lit(1.0)).sqrt() + lit(1.0))).log1p();
            size.gt(lit(LARGE)).if_else(size.log() + lit(LN_2), near).copysign(x)
        };
        self.special(value, |x, _| (x * x + lit(1.0)).rsqrt())
    }

    /// The inverse hyperbolic cosine.
    #[track_caller]
    pub fn acosh(&self) -> Tensor {
        let _op = enter("acosh");
        let value = |x: &Tensor| {
            let past = x - lit(1.0);
            let near = (&past + past.sqrt() * (x + lit(1.0)).sqrt()).log1p();
            x.gt(lit(LARGE)).if_else(x.log() + lit(LN_2), near)
        };
        self.special(value, |x, _| ((x - lit(1.0)) * (x + lit(1.0))).rsqrt())
    }

    /// The inverse hyperbolic tangent.
    #[track_caller]
    pub fn atanh(&self) -> Tensor {
        let _op = enter("atanh");
        let value = |x: &Tensor| ((x.abs() * lit(2.0) / x.abs().complement()).log1p() * lit(0.5)).copysign(x);
        self.special(value, |x, _| (x.complement() * (x + lit(1.0))).reciprocal())
    }

    /// `1 - erf(x)`, accurate where that is small.
    #[track_caller]
    pub fn erfc(&self) -> Tensor {
        let _op = enter("erfc");
        let value = |x: &Tensor| {
            let t = (x.abs() * lit(0.5) + lit(1.0)).reciprocal();
            let (twice, zero) = (&t * lit(4.0) - lit(2.0), x.adopt(lit(0.0), x.dtype()));
            let clenshaw = |(next, after): (Tensor, Tensor), &term: &f64| (&twice * &next - after + lit(term), next);
            let (next, after) =
                ERFC[1..x.by_precision(13, ERFC.len())].iter().rev().fold((zero.clone(), zero), clenshaw);
            let tail = (next * twice * lit(0.5) - after + lit(ERFC[0])).exp() * (-(x * x)).exp() * t;
            x.lt(lit(0.5)).if_else(x.erf().complement(), tail)
        };
        self.special(value, |x, _| (-(x * x)).exp() * lit(-FRAC_2_SQRT_PI))
    }

    /// The inverse of [`erf`](Tensor::erf).
    #[track_caller]
    pub fn erfinv(&self) -> Tensor {
        let _op = enter("erfinv");
        let value = |x: &Tensor| {
            // Winitzki's approximation has three digits, and each step of Halley's method triples them.
            let (size, rest) = (x.abs(), x.abs().complement());
            let log = (&rest * (&size + lit(1.0))).log();
            let middle = &log * lit(0.5) + lit(2.0 / (PI * 0.147));
            let far = ((&middle * &middle - log / lit(0.147)).sqrt() - middle).sqrt();
            let mut y = size.lt(lit(0.1)).if_else(&size / lit(FRAC_2_SQRT_PI), far);
            for _ in 0..x.by_precision(1, 3) {
                let excess = size.lt(lit(0.5)).if_else(y.erf() - &size, &rest - y.erfc());
                let step = excess * (&y * &y).exp() / lit(FRAC_2_SQRT_PI);
                y = &y - &step / (&y * &step + lit(1.0));
            }
            y.masked_fill(&rest.eq(lit(0.0)), lit(f64::INFINITY)).copysign(x)
        };
        self.special(value, |_, y| (y * y).exp() / lit(FRAC_2_SQRT_PI))
    }

    /// The logarithm of the gamma function's magnitude.
    #[track_caller]
    pub fn lgamma(&self) -> Tensor {
        let _op = enter("lgamma");
        let value = |x: &Tensor| {
            let is_reflected = x.le(lit(0.0));
            let positive = is_reflected.if_else(x.complement(), x);
            let is_small = positive.lt(lit(STIRLING as f64));
            let product = (1..STIRLING).fold(positive.clone(), |product, k| product * (&positive + lit(k as f64)));
            let z = is_small.if_else(&positive + lit(STIRLING as f64), &positive);
            let coefficients = BERNOULLI.iter().zip(1..).map(|(number, k)| number / f64::from(2 * k * (2 * k - 1)));
            let series = polynomial(&(&z * &z).reciprocal(), coefficients.take(x.by_precision(3, 7))) / &z;
            let stirling = (&z - lit(0.5)) * (z.log() - lit(1.0)) + lit((TAU.ln() - 1.0) / 2.0) + series;
            let direct =
                (stirling - product.log().only_where(&is_small)).zero_where(&positive.eq(1).either(&positive.eq(2)));
            let reflected = -((((x - x.round()) * lit(PI)).sin().abs() / lit(PI)).log() + &direct);
            is_reflected.if_else(reflected, direct).masked_fill(&x.isinf(), lit(f64::INFINITY))
        };
        self.special(value, |x, _| x.digamma())
    }

    /// The derivative of [`lgamma`](Tensor::lgamma).
    #[track_caller]
    pub fn digamma(&self) -> Tensor {
        let _op = enter("digamma");
        let value = |x: &Tensor| {
            let is_reflected = x.lt(lit(0.0));
            let positive = is_reflected.if_else(x.complement(), x);
            let z = &positive + lit(STIRLING as f64);
            let coefficients = BERNOULLI.iter().zip(1..).map(|(number, k)| number / f64::from(2 * k));
            let inverse = (&z * &z).reciprocal();
            let series = polynomial(&inverse, coefficients.take(x.by_precision(3, 7))) * inverse;
            let far = z.log() - (z * lit(2.0)).reciprocal() - series - positive.reciprocal();
            let direct = (1..STIRLING).fold(far, |sum, k| sum - (&positive + lit(k as f64)).reciprocal());
            let fraction = is_reflected.if_else(x - x.round(), lit(0.25));
            let reflected = &direct - (&fraction * lit(PI)).tan().reciprocal() * lit(PI);
            is_reflected.if_else(reflected, direct).masked_fill(&fraction.eq(lit(0.0)), lit(f64::NAN))
        };
        self.special(value, |x, _| x.trigamma())
    }

    /// The series stops where PyTorch's does, so that gradients in `f64` agree with it. Both are exact to about 1e-9.
    #[track_caller]
    fn trigamma(&self) -> Tensor {
        const SHIFT: u8 = 6;
        let is_reflected = self.lt(lit(0.5));
        let positive = is_reflected.if_else(self.complement(), self);
        let inverse = |shift: u8| (&positive + lit(f64::from(shift))).reciprocal();
        let (last, square) = (inverse(SHIFT), |x: Tensor| &x * &x);
        let series = polynomial(&(&last * &last), BERNOULLI.into_iter().take(3));
        let far = ((series * &last + lit(0.5)) * &last + lit(1.0)) * &last;
        let direct = (0..SHIFT).fold(far, |sum, shift| sum + square(inverse(shift)));
        let sine = (is_reflected.if_else(self - self.round(), lit(0.25)) * lit(PI)).sin();
        is_reflected.if_else(square(sine.reciprocal() * lit(PI)) - &direct, direct)
    }

    /// `sin(πx) / (πx)`, and one at zero.
    #[track_caller]
    pub fn sinc(&self) -> Tensor {
        let _op = enter("sinc");
        self.composed(|x| {
            let angle = x * lit(PI);
            let is_near = angle.abs().lt(lit(0.25));
            let (near, far) = (angle.only_where(&is_near), angle.masked_fill(&is_near, lit(1.0)));
            let series = polynomial(&(&near * &near), terms(6, |k| -1.0 / (2.0 * k * (2.0 * k + 1.0))));
            is_near.if_else(series, far.sin() / far)
        })
    }

    /// The modified Bessel function of the first kind and of order zero.
    #[track_caller]
    pub fn i0(&self) -> Tensor {
        let _op = enter("i0");
        self.composed(|x| {
            // The power series below the bound, and the asymptotic one above.
            let (bound, rising, falling) = x.by_precision((9.0, 17, 11), (18.0, 34, 24));
            let is_near = x.abs().lt(lit(bound));
            let (near, far) = (x.only_where(&is_near) / lit(bound), x.abs().masked_fill(&is_near, lit(bound)));
            let series = polynomial(&(&near * &near), terms(rising, |k| (bound / (2.0 * k)).powi(2)));
            let tail = polynomial(&far.reciprocal(), terms(falling, |k| (2.0 * k - 1.0).powi(2) / (8.0 * k)));
            is_near.if_else(series, far.exp() * (tail * (far * lit(TAU)).rsqrt()))
        })
    }

    /// `log(x / (1 - x))`, the inverse of [`sigmoid`](Tensor::sigmoid). With an `eps`, `x` is first kept that far from 0 and 1.
    #[track_caller]
    pub fn logit(&self, eps: impl Into<Option<f64>>) -> Tensor {
        let (_op, input) = (enter("logit"), self.floating());
        let x = eps.into().into_iter().fold(input.widened(), |x, eps| x.lt(eps).if_else(eps, x.clamp_max(1.0 - eps)));
        let slope = |x: &Tensor, _: &Tensor| {
            let spread = x * x.complement();
            spread.reciprocal().masked_fill(&spread.lt(lit(0.0)), lit(f64::NAN))
        };
        x.special(|x| (x / x.complement()).log(), slope).to_dtype(input.dtype())
    }

    /// `x - trunc(x)`
    #[track_caller]
    pub fn frac(&self) -> Tensor {
        let _op = enter("frac");
        self.require_float();
        self - self.trunc()
    }
}
