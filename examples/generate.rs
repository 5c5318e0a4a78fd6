//! Continues a prompt with a published language model, and prints the text as it comes.

#[path = "pretrained/precision.rs"]
mod precision;
#[path = "pretrained/source.rs"]
mod source;
#[path = "pretrained/text.rs"]
mod text;

use anyhow::{Error, Result};
use clap::Parser;
use oxyfuse::{
    models::{AutoLanguageModel, PretrainedOptions},
    prelude::*,
};
use precision::Precision;
use std::{io::Write, num::NonZero, path::PathBuf, time::Instant};

/// Continues a prompt. Each token is the likeliest, unless a temperature, --top-k or --top-p is given.
#[derive(Parser)]
struct Args {
    /// A folder in the Hugging Face layout or, with the `hub` feature, a name such as distilbert/distilgpt2
    model: String,
    prompt: String,
    /// The most new tokens
    #[arg(long, default_value_t = 64)]
    tokens: usize,
    #[arg(long)]
    temperature: Option<f64>,
    #[arg(long)]
    top_k: Option<NonZero<usize>>,
    #[arg(long)]
    top_p: Option<f64>,
    #[arg(long, default_value_t = 1.0)]
    repetition_penalty: f64,
    /// Search with this many beams, and print the best at the end
    #[arg(long, conflicts_with_all = ["temperature", "top_k", "top_p"])]
    beams: Option<NonZero<usize>>,
    #[arg(long)]
    seed: Option<u64>,
    /// Adapters from the `finetune` example, or a folder that peft saved
    #[arg(long)]
    lora: Option<PathBuf>,
    #[arg(long, value_enum, default_value = "f32")]
    dtype: Precision,
    /// cpu, cuda, cuda:1 or wgpu [default: the best there is]
    #[arg(long)]
    device: Option<Device>,
}

impl Args {
    fn options(&self) -> GenerateOptions {
        let options = GenerateOptions::new(self.tokens).repetition_penalty(self.repetition_penalty);
        let options = self.temperature.into_iter().fold(options, GenerateOptions::temperature);
        let options = self.top_k.into_iter().map(NonZero::get).fold(options, GenerateOptions::top_k);
        self.top_p.into_iter().fold(options, GenerateOptions::top_p)
    }
}

fn main() -> Result<()> {
    let args = Args::parse();
    let (options, device) = (args.options(), args.device.unwrap_or_else(Device::best));
    let dtype = DType::from(args.dtype);
    let folder = source::locate(&args.model)?;
    let tokenizer = text::open_tokenizer(&folder, None)?;
    let model = AutoLanguageModel::from_pretrained_with(&folder, PretrainedOptions::new().dtype(dtype).device(device))?;
    if let Some(path) = &args.lora {
        Lora::load(&model, path)?.merge();
    }
    let prompt = text::encode(&tokenizer, &[&args.prompt])?.remove(0);
    args.seed.into_iter().for_each(manual_seed);

    // A character may span tokens, and a token's leading space depends on the one before.
    let (mut decoder, mut out) = (tokenizer.decode_stream(true), std::io::stdout());
    let mut show = |id: u32| -> Result<()> {
        write!(out, "{}", decoder.step(id).map_err(Error::from_boxed)?.unwrap_or_default())?;
        Ok(out.flush()?)
    };
    prompt.iter().try_for_each(|&id| show(id))?;

    let (start, mut count, mut first) = (Instant::now(), 0, None);
    if let Some(beams) = args.beams {
        let best = generate(&model, &[prompt], options.beams(beams.get()))?.remove(0);
        count = best.len();
        best.into_iter().try_for_each(show)?;
    } else {
        for token in generate_stream(&model, &[prompt], options) {
            show(token?.id)?;
            first.get_or_insert_with(Instant::now);
            count += 1;
        }
    }
    let seconds = start.elapsed().as_secs_f64();
    writeln!(std::io::stdout())?;
    eprint!("{count} tokens in {seconds:.2} s on {device}: {:.1} tokens/s", count as f64 / seconds);
    match first.filter(|_| count > 1) {
        Some(first) => eprintln!(", and {:.1} after the first", (count - 1) as f64 / first.elapsed().as_secs_f64()),
        None => eprintln!(),
    }
    Ok(())
}
