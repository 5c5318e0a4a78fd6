//! Fourier transforms. A complex number is a last dimension of two, which `dim` does not count.

use super::{
    Dims, Tensor,
    arguments::{checked, lit, sealed::Integers},
    matmul::require_alike,
};
use crate::{
    ir::solver::Fourier,
    layout::{self, joined, resized},
    origin::{enter, require},
};

/// Which direction of a transform is divided by its length.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum FftNorm {
    /// The inverse.
    #[default]
    Backward,
    /// The forward one.
    Forward,
    /// Both, by its square root.
    Ortho,
}

/// The keyword arguments of [`Tensor::fft`] and its kin.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct FftOptions {
    n: Option<Integers>,
    dim: Option<Integers>,
    norm: FftNorm,
}

impl FftOptions {
    /// Over the whole of the last dimension, or of the last two.
    pub fn new() -> FftOptions {
        FftOptions::default()
    }

    /// The signal's length in each dimension, to which the input is cut or padded with zeros.
    pub fn n(self, lengths: impl Dims) -> FftOptions {
        FftOptions { n: Some(lengths.integers()), ..self }
    }

    /// The dimension to transform, or the two.
    pub fn dim(self, dims: impl Dims) -> FftOptions {
        FftOptions { dim: Some(dims.integers()), ..self }
    }

    /// Where the scaling goes.
    pub fn norm(self, norm: FftNorm) -> FftOptions {
        FftOptions { norm, ..self }
    }
}

macro_rules! transforms {
    ($($(#[$doc:meta])* $name:ident: $dims:literal, $is_real:literal, $is_inverse:literal;)+) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self, options: FftOptions) -> Tensor {
            let _op = enter(stringify!($name));
            self.transformed(options, $dims, $is_real, $is_inverse)
        }
    )+};
}

impl Tensor {
    transforms! {
        /// The transform of complex numbers. For real ones use [`rfft`](Tensor::rfft), or [`complex`](Tensor::complex) first.
        fft: 1, false, false;
        /// The inverse of [`fft`](Tensor::fft).
        ifft: 1, false, true;
        /// From `n` real numbers to the `n / 2 + 1` complex ones that decide their transform.
        rfft: 1, true, false;
        /// The inverse of [`rfft`](Tensor::rfft). Give `n` if it is odd.
        irfft: 1, true, true;
        /// [`fft`](Tensor::fft) in two dimensions.
        fft2: 2, false, false;
        /// The inverse of [`fft2`](Tensor::fft2).
        ifft2: 2, false, true;
        /// [`rfft`](Tensor::rfft) in the second of two dimensions, and [`fft`](Tensor::fft) in the first.
        rfft2: 2, true, false;
        /// The inverse of [`rfft2`](Tensor::rfft2).
        irfft2: 2, true, true;
    }

    /// The parts of complex numbers, side by side in a new last dimension.
    #[track_caller]
    pub fn complex(real: &Tensor, imaginary: &Tensor) -> Tensor {
        let _op = enter("complex");
        require_alike(real, imaginary);
        let shape = super::promote::common_shape(&[real, imaginary]);
        Tensor::stack(&[real.broadcast(&shape), imaginary.broadcast(&shape)], -1)
    }

    #[track_caller]
    fn transformed(&self, options: FftOptions, count: usize, is_real: bool, is_inverse: bool) -> Tensor {
        let (input, takes_pairs) = (self.floating(), is_inverse || !is_real);
        require!(
            !takes_pairs || self.shape().last() == Some(&2),
            "{:?} is not complex: its last dimension must be 2",
            self.shape()
        );
        let rank = self.ndim() - usize::from(takes_pairs);
        require!(rank >= count, "{:?} has too few dimensions to transform {count}", self.shape());
        let dims = options.dim.unwrap_or_else(|| (-(count as i64)..0).collect());
        let counts = [dims.len(), options.n.as_ref().map_or(count, Integers::len)];
        require!(counts == [count; 2], "it takes {count} of `dim` and of `n`, not {counts:?}");
        let mut axes: Vec<(usize, usize, bool)> = Vec::new();
        for (at, &dim) in dims.iter().enumerate() {
            let (dim, is_half) = (self.axis_among(dim, rank), is_real && at == count - 1);
            let size = self.shape()[dim] as i64;
            let n = options.n.as_ref().map_or(if is_half && is_inverse { 2 * (size - 1) } else { size }, |n| n[at]);
            require!(n > 0, "a signal of {n} points has no transform");
            require!(axes.iter().all(|&(other, ..)| other != dim), "dimension {dim} is named twice");
            checked(&resized(self.shape(), dim, n as usize));
            axes.push((dim, n as usize, is_half));
        }
        if !is_inverse {
            axes.reverse();
        }
        let mut x = input.widened();
        for &(dim, n, is_half) in &axes {
            x = match (is_half, is_inverse) {
                (true, true) => {
                    x.shifted(dim, 0, n / 2 + 1).weighted_for_both_halves(dim, n).from_half_spectrum(dim, n)
                }
                (true, false) => x.shifted(dim, 0, n).fourier(Fourier::Real, dim),
                (false, true) => x.shifted(dim, 0, n).fourier(Fourier::Inverse, dim),
                (false, false) => x.shifted(dim, 0, n).fourier(Fourier::Forward, dim),
            };
        }
        let points: f64 = axes.iter().map(|&(_, n, _)| n as f64).product();
        match (options.norm, is_inverse) {
            (FftNorm::Ortho, _) => x / points.sqrt(),
            (FftNorm::Backward, true) | (FftNorm::Forward, false) => x / points,
            _ => x,
        }
        .into_dtype(input.autocast_up_dtype())
    }

    #[track_caller]
    fn fourier(&self, fourier: Fourier, dim: usize) -> Tensor {
        let (last, n) = (self.ndim() - 1 - usize::from(fourier != Fourier::Real), self.shape()[dim]);
        let moved = self.detach().movedim(dim, last);
        let (outer, row) = moved.shape().split_at(last);
        let rows = Tensor::new(fourier.record(&moved.value.reshape(&joined(&[&[layout::numel(outer)], row]))));
        rows.view(&joined(&[outer, &rows.shape()[1..]])).movedim(last, dim).with_linear_rule(self, move |g| {
            match fourier {
                Fourier::Forward => g.fourier(Fourier::Inverse, dim),
                Fourier::Inverse => g.fourier(Fourier::Forward, dim),
                Fourier::Real => g.from_half_spectrum(dim, n),
            }
        })
    }

    /// The transpose of the real transform.
    #[track_caller]
    #[expect(clippy::wrong_self_convention, reason = "this is the spectrum")]
    fn from_half_spectrum(&self, dim: usize, n: usize) -> Tensor {
        self.shifted(dim, 0, n).fourier(Fourier::Inverse, dim).select(-1, 0)
    }

    /// Twice each frequency that also stands for its mirror image.
    #[track_caller]
    fn weighted_for_both_halves(&self, dim: usize, n: usize) -> Tensor {
        let frequency =
            Tensor::positions(n / 2 + 1, self.device()).view(&resized(&vec![1; self.ndim()], dim, n / 2 + 1));
        frequency.eq(0).either(&(frequency * 2).eq(n)).if_else(self, self * lit(2.0))
    }
}
