//! Prints the words in a WAV file, by one of the Whisper models.

#[path = "pretrained/source.rs"]
mod source;

use anyhow::{Context, Error, Result, anyhow, ensure};
use clap::Parser;
use hound::{SampleFormat, WavReader};
use oxyfuse::{
    models::{PretrainedOptions, TranscribeOptions, Whisper},
    prelude::*,
};
use rubato::{
    Async, FixedAsync, Resampler, SincInterpolationParameters, audioadapter_buffers::direct::InterleavedSlice,
};
use std::{
    io::Write,
    ops::RangeInclusive,
    path::{Path, PathBuf},
};
use tokenizers::Tokenizer;

const RATES: RangeInclusive<u32> = 1_000..=768_000;

/// Transcribes speech of any length.
#[derive(Parser)]
struct Args {
    /// A folder in the Hugging Face layout or, with the `hub` feature, a name such as openai/whisper-tiny
    model: String,
    /// A WAV file of integers or floats, at any rate and with any channels
    file: PathBuf,
    /// The spoken language's code, such as en [default: the one that the model hears]
    #[arg(long)]
    language: Option<String>,
    /// Put the words into English
    #[arg(long)]
    translate: bool,
    /// Print each segment on a line, after its start and end in seconds
    #[arg(long)]
    timestamps: bool,
    /// cpu, cuda, cuda:1 or wgpu [default: the best there is]
    #[arg(long)]
    device: Option<Device>,
}

/// The mean of the channels, and its rate.
fn read_sound(path: &Path) -> Result<(Vec<f32>, usize)> {
    let mut reader = WavReader::open(path)?;
    let spec = reader.spec();
    ensure!(RATES.contains(&spec.sample_rate), "its rate of {} Hz is not within {RATES:?}", spec.sample_rate);
    let unit = 2f32.powi(1 - i32::from(spec.bits_per_sample));
    let samples: Vec<f32> = match spec.sample_format {
        SampleFormat::Float => reader.samples().collect::<Result<_, _>>()?,
        SampleFormat::Int => reader.samples::<i32>().map(|sample| Ok(sample? as f32 * unit)).collect::<Result<_>>()?,
    };
    let mean = |frame: &[f32]| frame.iter().sum::<f32>() / frame.len() as f32;
    Ok((samples.chunks(spec.channels.into()).map(mean).collect(), spec.sample_rate as usize))
}

fn resample(samples: Vec<f32>, from: usize, to: usize) -> Result<Vec<f32>> {
    if from == to || samples.is_empty() {
        return Ok(samples);
    }
    let parameters = SincInterpolationParameters::default();
    let mut resampler = Async::new_sinc(to as f64 / from as f64, 1.0, &parameters, 1024, 1, FixedAsync::Input)?;
    Ok(resampler.process_all(&InterleavedSlice::new(&samples, 1, samples.len())?, samples.len(), None)?.take_data())
}

fn main() -> Result<()> {
    let args = Args::parse();
    let (samples, rate) = read_sound(&args.file).with_context(|| format!("cannot read {}", args.file.display()))?;
    let (folder, device) = (source::locate(&args.model)?, args.device.unwrap_or_else(Device::best));
    let (model, path) = (
        Whisper::from_pretrained_with(&folder, PretrainedOptions::new().device(device))?,
        folder.join("tokenizer.json"),
    );
    let tokenizer: Tokenizer =
        source::read_json(&path)?.to_string().parse().map_err(|error| anyhow!("{}: {error}", path.display()))?;

    let options = TranscribeOptions::new().translate(args.translate).timestamps(args.timestamps);
    let options = args.language.iter().fold(options, |options, code| options.language(code));
    let segments = model.transcribe(&resample(samples, rate, model.sample_rate())?, options)?;
    let (words, mut out) =
        (|tokens: &[u32]| tokenizer.decode(tokens, true).map_err(Error::from_boxed), std::io::stdout());
    if !args.timestamps {
        let tokens = Vec::from_iter(segments.into_iter().flat_map(|segment| segment.tokens));
        return Ok(writeln!(out, "{}", words(&tokens)?.trim())?);
    }
    segments.iter().try_for_each(|segment| {
        Ok(writeln!(out, "{:8.2} {:8.2}  {}", segment.start, segment.end, words(&segment.tokens)?.trim())?)
    })
}
