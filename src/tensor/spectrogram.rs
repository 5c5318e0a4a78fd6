//! The short-time Fourier transform, its windows, and mel filters.

use super::{FftNorm, FftOptions, PadMode, Tensor, arguments::checked, pad};
use crate::{
    dtype::DType,
    ir::op::Window,
    origin::{enter, fail, require},
};
use std::f64::consts::TAU;

/// The keyword arguments of [`Tensor::stft`] and [`Tensor::istft`].
#[derive(Clone, Debug)]
#[must_use]
pub struct StftOptions {
    hop_length: Option<usize>,
    window: Option<Tensor>,
    center: bool,
    pad_mode: PadMode,
    normalized: bool,
    length: Option<usize>,
}

impl Default for StftOptions {
    fn default() -> StftOptions {
        StftOptions {
            hop_length: None,
            window: None,
            center: true,
            pad_mode: PadMode::Reflect,
            normalized: false,
            length: None,
        }
    }
}

impl StftOptions {
    /// Centred frames a quarter of a frame apart, with a window of ones.
    pub fn new() -> StftOptions {
        StftOptions::default()
    }

    /// The samples from one frame to the next.
    pub fn hop_length(self, hop_length: usize) -> StftOptions {
        StftOptions { hop_length: Some(hop_length), ..self }
    }

    /// What each frame is multiplied by. A shorter one is padded with zeros on both sides.
    pub fn window(self, window: &Tensor) -> StftOptions {
        StftOptions { window: Some(window.clone()), ..self }
    }

    /// Whether the signal is padded by half a frame at each end.
    pub fn center(self, center: bool) -> StftOptions {
        StftOptions { center, ..self }
    }

    /// With what it is padded.
    pub fn pad_mode(self, pad_mode: PadMode) -> StftOptions {
        StftOptions { pad_mode, ..self }
    }

    /// Whether the spectrum is divided by the square root of a frame's length.
    pub fn normalized(self, normalized: bool) -> StftOptions {
        StftOptions { normalized, ..self }
    }

    /// The length of the signal that `istft` gives.
    pub fn length(self, length: usize) -> StftOptions {
        StftOptions { length: Some(length), ..self }
    }

    /// The frames, the window in their length and in `x`'s dtype, and the options of their transform.
    #[track_caller]
    fn resolve(&self, n_fft: usize, x: &Tensor) -> (Window, Tensor, FftOptions) {
        let stride = self.hop_length.unwrap_or(n_fft / 4);
        require!(n_fft > 0 && stride > 0, "the frame's length {n_fft} and the hop {stride} must be positive");
        let window = self.window.clone().unwrap_or_else(|| Tensor::constant(1, &[n_fft], x.dtype(), x.device()));
        x.require_same_device(&window);
        require!(
            window.ndim() == 1 && window.numel() <= n_fft,
            "the window {:?} is no vector of up to {n_fft}",
            window.shape()
        );
        let window = window.to_dtype(x.dtype()).shifted(0, -((n_fft - window.numel()) as i64 / 2), n_fft);
        let norm = if self.normalized { FftNorm::Ortho } else { FftNorm::Backward };
        (Window { len: n_fft, stride, padding: 0, dilation: 1 }, window, FftOptions::new().n(n_fft).norm(norm))
    }
}

/// How [`Tensor::mel_filters`] spaces and scales its triangles.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum MelScale {
    /// `2595 log₁₀(1 + f / 700)`, with peaks of one, as torchaudio has by default.
    #[default]
    Htk,
    /// Linear up to 1 kHz and then logarithmic, with equal areas, as librosa and Whisper have.
    Slaney,
}

impl MelScale {
    /// The mels from 1 kHz to 6.4 kHz, over the logarithm of their ratio.
    fn slope() -> f64 {
        27.0 / 6.4f64.ln()
    }

    fn mels(self, hertz: f64) -> f64 {
        match self {
            MelScale::Htk => 2595.0 * (1.0 + hertz / 700.0).log10(),
            MelScale::Slaney if hertz < 1000.0 => hertz * 0.015,
            MelScale::Slaney => 15.0 + (hertz / 1000.0).ln() * MelScale::slope(),
        }
    }

    fn hertz(self, mels: f64) -> f64 {
        match self {
            MelScale::Htk => 700.0 * (10f64.powf(mels / 2595.0) - 1.0),
            MelScale::Slaney if mels < 15.0 => mels / 0.015,
            MelScale::Slaney => 1000.0 * ((mels - 15.0) / MelScale::slope()).exp(),
        }
    }
}

macro_rules! windows {
    ($($(#[$doc:meta])* $name:ident: $height:expr;)+) => {$(
        $(#[$doc])*
        ///
        /// In `f32`. A `periodic` one, as for [`stft`](Tensor::stft), is a symmetric one without its last point.
        #[track_caller]
        pub fn $name(n: usize, periodic: bool) -> Tensor {
            let (_op, height): (_, fn(Tensor) -> Tensor) = (enter(stringify!($name)), $height);
            let share = Tensor::arange(0, n, 1).to_dtype(DType::F64) / (n + usize::from(periodic)).saturating_sub(1);
            if n == 1 { Tensor::ones([1]) } else { height(share).to_dtype(DType::F32) }
        }
    )+};
}

impl Tensor {
    windows! {
        /// A raised cosine.
        hann_window: |x| 0.5 - (x * TAU).cos() * 0.5;
        /// A raised cosine that ends at 0.08.
        hamming_window: |x| 0.54 - (x * TAU).cos() * 0.46;
        /// A sum of two cosines.
        blackman_window: |x| 0.42 - (&x * TAU).cos() * 0.5 + (x * (2.0 * TAU)).cos() * 0.08;
        /// A triangle.
        bartlett_window: |x| 1.0 - (x * 2.0 - 1.0).abs();
    }

    /// The spectra of a real signal's frames: from `[.., time]` to `[.., n_fft / 2 + 1, frames, 2]`.
    #[track_caller]
    pub fn stft(&self, n_fft: usize, options: StftOptions) -> Tensor {
        let _op = enter("stft");
        self.require_float();
        require!(self.ndim() > 0, "a 0-d tensor is no signal");
        let (x, half) = (self.widened(), n_fft / 2);
        let (frames, window, transform) = options.resolve(n_fft, &x);
        let x = if options.center { pad(&x, (half, half), options.pad_mode) } else { x };
        let count = frames.count(x.size(-1));
        require!(count > 0, "the signal {:?} is shorter than a frame of {n_fft}", self.shape());
        (x.windows(x.ndim() - 1, frames, count) * window)
            .rfft(transform)
            .transpose(-3, -2)
            .into_dtype(self.autocast_up_dtype())
    }

    /// The inverse of [`stft`](Tensor::stft). A sample that no window covers is NaN.
    #[track_caller]
    pub fn istft(&self, n_fft: usize, options: StftOptions) -> Tensor {
        let (_op, x) = (enter("istft"), self.widened());
        self.require_float();
        let (frames, window, transform) = options.resolve(n_fft, &x);
        let count = match *self.shape() {
            [.., frequencies, count @ (1..), 2] if frequencies == n_fft / 2 + 1 => count,
            _ => fail!("the spectrum is {:?}, not [.., {}, frames, 2]", self.shape(), n_fft / 2 + 1),
        };
        let (whole, start) = (
            checked(&[(count - 1).saturating_mul(frames.stride).saturating_add(n_fft)])[0],
            if options.center { n_fft / 2 } else { 0 },
        );
        let (dim, length) = (x.ndim() - 3, options.length.unwrap_or(whole - 2 * start));
        let sums = (x.transpose(-3, -2).irfft(transform) * &window).overlap_add(dim, frames, whole);
        let weights = window.square().broadcast(&[count, n_fft]).overlap_add(0, frames, whole);
        let [sums, weights] = [sums, weights].map(|x| x.narrow(-1, start, length.min(whole - start)));
        (sums / weights).shifted(dim, 0, length).into_dtype(self.autocast_up_dtype())
    }

    /// `[n_freqs, n_mels]` in `f32`: triangles over a spectrum's frequencies, evenly spaced in mels over a range of hertz.
    #[track_caller]
    pub fn mel_filters(
        n_freqs: usize,
        [least, most]: [f64; 2],
        n_mels: usize,
        sample_rate: usize,
        scale: MelScale,
    ) -> Tensor {
        let _op = enter("mel_filters");
        require!(0.0 <= least && least < most && most.is_finite(), "{least} to {most} Hz is no range of frequencies");
        checked(&[n_freqs, n_mels]);
        let step = (scale.mels(most) - scale.mels(least)) / (n_mels + 1) as f64;
        let corners = (0..n_mels + 2).map(|at| scale.hertz(scale.mels(least) + step * at as f64));
        let corners = Tensor::from_data(corners.collect(), [n_mels + 2]);
        let [low, peak, high] = [0, 1, 2].map(|start| corners.narrow(0, start, n_mels));
        let spacing = (sample_rate / 2) as f64 / (n_freqs.max(2) - 1) as f64;
        let hertz = Tensor::arange(0, n_freqs, 1).to_dtype(DType::F64).unsqueeze(1) * spacing;
        let heights = ((&hertz - &low) / (&peak - &low)).minimum((&high - hertz) / (&high - peak)).relu();
        if scale == MelScale::Slaney { heights * 2.0 / (high - low) } else { heights }.to_dtype(DType::F32)
    }
}
