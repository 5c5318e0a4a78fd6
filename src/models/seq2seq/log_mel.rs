//! Whisper's input: the log-mel spectrogram of a sound.

use crate::{io::Config, models::pretrained::PREPROCESSOR_FILE, prelude::*};

/// The filters reach up to this many hertz, whatever the rate.
const HIGHEST: f64 = 8000.0;
/// Powers below the loudest by more than this many decades are raised to that.
const RANGE: f64 = 8.0;
const LONGEST_FRAME: usize = 1 << 14;

#[derive(Debug)]
pub(super) struct LogMel {
    pub rate: usize,
    pub hop: usize,
    /// In one window of the encoder.
    pub frames: usize,
    n_fft: usize,
    bins: usize,
}

impl LogMel {
    /// `model` is `config.json`, with its defaults.
    pub fn read(model: &Config) -> Result<LogMel> {
        let file = model.beside(PREPROCESSOR_FILE)?.unwrap_or_else(|| model.emptied());
        for key in ["dither", "padding_value"] {
            file.get(key, "zero, as nothing else is supported", |_| {
                (file.number(key).ok()? == Some(0.0)).then_some(())
            })?;
        }
        let (bins, n_fft) = (model.count(&["num_mel_bins"])?, file.size("n_fft")?.unwrap_or(400));
        let (hop, frames) = (file.size("hop_length")?.unwrap_or(160), 2 * model.count(&["max_source_positions"])?);
        if file.size("feature_size")?.is_some_and(|size| size != bins) {
            return Err(file.error(format_args!("feature_size must be the model's {bins} mel bins")));
        } else if n_fft > LONGEST_FRAME.min(hop * frames) || hop > n_fft {
            return Err(file.error(format_args!(
                "n_fft is {n_fft} and hop_length {hop}, which suit no window of {frames} frames"
            )));
        }
        Ok(LogMel { rate: file.size("sampling_rate")?.unwrap_or(16_000), hop, frames, n_fft, bins })
    }

    /// From `[batch, samples]` to `[batch, bins, frames]`. Silence fills a sound up to one window.
    pub fn of(&self, sounds: &Tensor) -> Tensor {
        let (device, &LogMel { hop, n_fft, .. }) = (sounds.device(), self);
        let sounds = pad(
            &sounds.to_dtype(DType::F32),
            (0, (self.frames * hop).saturating_sub(sounds.size(1))),
            PadMode::Constant(0.0),
        );
        let (frames, padded) = (sounds.size(1) / hop, pad(&sounds, (n_fft / 2, n_fft / 2), PadMode::Reflect));
        let filters =
            Tensor::mel_filters(n_fft / 2 + 1, [0.0, HIGHEST], self.bins, self.rate, MelScale::Slaney).t().to(device);
        let options =
            StftOptions::new().hop_length(hop).window(&Tensor::hann_window(n_fft, true).to(device)).center(false);
        realize(&[&padded]);
        // A window at a time, as the spectra are five times as large as the sound.
        let window = |start: usize| {
            let length = (self.frames.min(frames - start) - 1) * hop + n_fft;
            let powers = padded.narrow(1, start * hop, length).stft(n_fft, options.clone()).square().sum_dim(-1);
            let logs = autocast(DType::F32, || filters.matmul(&powers)).clamp_min(1e-10).log10();
            drop(powers);
            realize(&[&logs]);
            logs
        };
        let logs = Tensor::cat(&Vec::from_iter((0..frames).step_by(self.frames).map(window)), 2);
        (logs.maximum(logs.max_keepdim((1, 2)) - RANGE) + 4.0) / 4.0
    }
}
