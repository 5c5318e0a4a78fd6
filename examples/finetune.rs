//! Fine-tunes a published language model on a text file with LoRA, and saves the adapters.

#[path = "pretrained/source.rs"]
mod source;
#[path = "pretrained/text.rs"]
mod text;

use anyhow::{Error, Result, ensure};
use clap::Parser;
use indicatif::{ProgressBar, ProgressStyle};
use oxyfuse::{
    models::{AutoLanguageModel, PretrainedOptions},
    prelude::*,
};
use std::{num::NonZero, path::PathBuf};

const HELD_OUT_BATCHES: usize = 8;
const SAMPLE_PROMPT: usize = 8;
const SAMPLE_TOKENS: usize = 40;

/// Trains adapters on every linear layer. The last tenth of the text is held out.
#[derive(Parser)]
struct Args {
    /// A folder in the Hugging Face layout or, with the `hub` feature, a name such as distilbert/distilgpt2
    model: String,
    /// The text, in UTF-8 or UTF-16
    file: PathBuf,
    #[arg(long, default_value = "100")]
    steps: NonZero<usize>,
    #[arg(long, default_value = "8")]
    rank: NonZero<usize>,
    #[arg(long, default_value = "4")]
    batch: NonZero<usize>,
    /// The tokens in a window
    #[arg(long, default_value = "128")]
    context: NonZero<usize>,
    /// The first step's learning rate, which falls to zero
    #[arg(long, default_value_t = 2e-3)]
    lr: f64,
    /// Where the adapters go: a file, or a folder for peft if the name has no extension
    #[arg(long, default_value = "out/lora.safetensors")]
    out: PathBuf,
    /// cpu, cuda, cuda:1 or wgpu [default: the best there is]
    #[arg(long)]
    device: Option<Device>,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let [steps, rank, batch, context] = [args.steps, args.rank, args.batch, args.context].map(NonZero::get);
    ensure!(args.lr > 0.0 && args.lr.is_finite(), "--lr must be positive");
    let (text, device) = (source::read_text(&args.file)?, args.device.unwrap_or_else(Device::best));
    let folder = source::locate(&args.model)?;
    let tokenizer = text::open_tokenizer(&folder, None)?;
    let network = &AutoLanguageModel::from_pretrained_with(&folder, PretrainedOptions::new().device(device))?;
    let tokens = text::encode(&tokenizer, &[&text])?.remove(0);
    ensure!(context <= network.context(), "--context must be at most the model's {}", network.context());
    let (training, held_out) = tokens.split_at(tokens.len() - tokens.len() / 10);
    ensure!(
        held_out.len() > context,
        "{} is too short: it has {} tokens, and a context of {context} needs {}",
        args.file.display(),
        tokens.len(),
        10 * (context + 1)
    );
    args.out.parent().map(std::fs::create_dir_all).transpose()?;

    let precision = if matches!(device, Device::Cuda(_)) { DType::BF16 } else { DType::F32 };
    let loss_at = |text: &[u32], starts: &[usize]| {
        let [ids, targets] = [0, 1].map(|shift| {
            let windows = starts.iter().flat_map(|start| &text[start + shift..][..context]);
            Tensor::from_data(windows.map(|&id| i64::from(id)).collect(), [batch, context]).to(device)
        });
        autocast(precision, || cross_entropy(&network.forward(&ids).flatten(0, 1), &targets.flatten(0, 1)))
    };
    let held_out_loss = || {
        let windows = HELD_OUT_BATCHES * batch;
        let starts: Vec<usize> = (0..windows).map(|window| window * (held_out.len() - context) / windows).collect();
        let losses = starts.chunks(batch).map(|starts| no_grad(|| loss_at(held_out, starts)).item());
        losses.sum::<f64>() / HELD_OUT_BATCHES as f64
    };
    let before = held_out_loss();

    manual_seed(0);
    let count = |parameters: Vec<Param>| parameters.iter().map(|parameter| parameter.tensor().numel()).sum::<usize>();
    let frozen = count(network.parameters());
    let lora = Lora::attach(network, LoraOptions::new(rank).alpha(2.0 * rank as f64));
    let trained = count(lora.parameters());
    let share = 100.0 * trained as f64 / frozen as f64;
    println!("training {trained} weights beside {frozen} ({share:.2}%) on {} tokens, on {device}", training.len());

    let (mut optimizer, mut rng) = (AdamW::new(lora.parameters(), args.lr), fastrand::Rng::with_seed(0));
    let bar = ProgressBar::new(steps as u64)
        .with_style(ProgressStyle::with_template("{wide_bar} {pos}/{len}  {msg}  {eta} left")?);
    network.train();
    for step in 0..steps {
        let loss = loss_at(training, &(0..batch).map(|_| rng.usize(..training.len() - context)).collect::<Vec<_>>());
        optimizer.zero_grad();
        loss.backward();
        let _ = clip_grad_norm(&lora.parameters(), 1.0);
        optimizer.set_lr(args.lr * (1.0 - step as f64 / steps as f64));
        optimizer.try_step()?;
        let loss = loss.item();
        ensure!(loss.is_finite(), "the loss became {loss} at step {step}. Try a lower --lr");
        bar.set_message(format!("loss {loss:.3}"));
        bar.inc(1);
    }
    bar.finish_and_clear();
    network.eval();
    ensure!(held_out_loss().is_finite(), "the held-out loss is no longer finite. Try a lower --lr");
    match args.out.extension() {
        Some(_) if !args.out.is_dir() => save(&lora, &args.out)?,
        _ => lora.save_pretrained(&args.out)?,
    }
    lora.merge();

    let prompt = &held_out[..SAMPLE_PROMPT.min(context - 1).max(1)];
    let options = GenerateOptions::new(SAMPLE_TOKENS).temperature(0.8).top_p(0.95);
    let sample = [prompt, &generate(network, &[prompt], options)?[0]].concat();
    println!("\n{}\n", tokenizer.decode(&sample, true).map_err(Error::from_boxed)?);
    println!("wrote {}", args.out.display());
    println!("held-out loss {before:.4} -> {:.4}", held_out_loss());
    Ok(())
}
