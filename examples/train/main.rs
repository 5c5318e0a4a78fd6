//! Trains a byte-level GPT on a text file, then writes a checkpoint and a plot of the loss, and prints a sample.
//!
//! After Ctrl-C or a kill, the same command goes on from the last checkpoint. Under `torchrun --no-python`, `mpirun` or
//! `srun`, the ranks share each batch out.

mod corpus;
mod run;

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};
use corpus::Corpus;
use indicatif::{ProgressBar, ProgressStyle};
use oxyfuse::{
    distributed::{DataParallel, ProcessGroup, ReduceOp},
    models::{Gpt2, Gpt2Config},
    prelude::*,
};
use run::Run;
use std::{
    num::NonZero,
    path::PathBuf,
    process::ExitCode,
    sync::atomic::{AtomicBool, Ordering},
    time::Instant,
};

/// Under a minute on two slow cores.
const DEMONSTRATION_STEPS: usize = 600;
const WARMUP_STEPS: usize = 100;
const PEAK_LR: f64 = 1e-3;
const FINAL_LR: f64 = 1e-4;
const REPORT_EVERY: usize = 10;
const VALIDATE_EVERY: usize = 250;
const SAMPLE_BYTES: usize = 400;
const TEMPERATURE: f64 = 0.8;
/// What a shell expects of a program that Ctrl-C ended.
const EXIT_INTERRUPTED: u8 = 130;

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Trains a byte-level GPT. The last tenth of the text is held out.
#[derive(Parser)]
struct Args {
    /// The text [default: oxyfuse's own docs]
    file: Option<PathBuf>,
    /// cpu, cuda, cuda:1 or wgpu [default: the best there is]
    #[arg(long)]
    device: Option<Device>,
    /// [default: small]
    #[arg(long, value_enum)]
    preset: Option<Preset>,
    /// [default: the preset's, or 600 on a CPU with no file]
    #[arg(long)]
    steps: Option<NonZero<usize>>,
    /// The folder for model.safetensors, loss.svg, and checkpoint.safetensors, from which a run resumes
    #[arg(long, default_value = "out")]
    out: PathBuf,
}

#[derive(Clone, Copy, ValueEnum)]
enum Preset {
    /// 4 layers, 128 wide, 12 × 64 bytes a step, 2,000 steps
    Small,
    /// 6 layers, 384 wide, 64 × 256 bytes a step, 3,000 steps, dropout, halves on tensor cores
    Large,
}

struct Settings {
    model: Gpt2Config,
    batch: usize,
    context: usize,
    steps: usize,
    precision: DType,
}

impl Preset {
    fn settings(self, fastest: DType) -> Settings {
        let bytes = Gpt2Config::new().vocab(256);
        let (model, batch, context, steps, precision) = match self {
            Preset::Small => (bytes.layers(4).heads(4).width(128), 12, 64, 2000, DType::F32),
            Preset::Large => (bytes.layers(6).heads(6).width(384).dropout(0.2), 64, 256, 3000, fastest),
        };
        Settings { model: model.context(context), batch, context, steps, precision }
    }
}

fn main() -> Result<ExitCode> {
    let args = Args::parse();
    let group = ProcessGroup::join()?;
    let (ranks, leads) = (group.world_size(), group.rank() == 0);
    ensure!(
        ranks == 1 || args.device.is_none_or(|device| device == Device::Cuda(0)),
        "each rank takes its own GPU: leave --device out"
    );
    let device = args.device.filter(|_| ranks == 1).unwrap_or_else(|| group.device());
    let (hardware, preset) = (device.name()?, args.preset.unwrap_or(Preset::Small));
    let Settings { model, batch, context, steps, precision } = preset.settings(device.fastest_dtype()?);
    let steps = if args.file.is_none() && device == Device::Cpu { DEMONSTRATION_STEPS } else { steps };
    let steps = args.steps.map_or(steps, NonZero::get);
    ensure!(batch % ranks == 0, "the preset's batch of {batch} does not split evenly among {ranks} ranks");
    let corpus = Corpus::open(args.file.as_deref(), batch, context, device)?;

    manual_seed(0);
    let model = Gpt2::new(model).to(device);
    let parameters = model.parameters();
    let (matrices, vectors) = parameters.iter().cloned().partition(|parameter| parameter.tensor().ndim() == 2);
    let optimizer = AdamW::new(matrices, PEAK_LR)
        .betas(0.9, 0.99)
        .weight_decay(0.1)
        .group(ParamGroup::new(vectors).weight_decay(0.0));
    let mut optimizer = DataParallel::new(optimizer, &model, &group)?;
    let loss_of = |ids: &Tensor, targets: &Tensor| {
        autocast(precision, || cross_entropy(&model.forward(ids).flatten(0, 1), targets))
    };

    let size: usize = parameters.iter().map(|parameter| parameter.tensor().numel()).sum();
    if leads {
        let others = if ranks > 1 { format!(", as the first of {ranks} ranks") } else { String::new() };
        let millions = size as f64 / 1e6;
        println!("training {millions:.2}M parameters on {corpus}, in {precision} on {device} ({hardware}){others}");
    }
    let identity = vec![preset as i64, corpus.checksum().into()];
    let mut run = Run::open(&args.out, identity, steps, &model, &mut optimizer, &group)?;
    ctrlc::set_handler(|| INTERRUPTED.store(true, Ordering::Relaxed))?;
    let decay = CosineAnnealingLr::new(PEAK_LR, steps.saturating_sub(WARMUP_STEPS).max(1)).eta_min(FINAL_LR);
    let schedule = decay.warmup(WARMUP_STEPS);
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len}  {msg}  {eta} left")?;
    let bar = if leads { ProgressBar::new(steps as u64) } else { ProgressBar::hidden() };
    let bar = bar.with_style(style).with_position(run.step as u64);
    bar.reset_eta();
    let (start, mut last_report) = (Instant::now(), (run.step, Instant::now()));
    for step in run.step + 1..=steps {
        let (ids, targets) = corpus.training_batch(step, &group);
        let loss = loss_of(&ids, &targets);
        optimizer.zero_grad();
        optimizer.set_lr(schedule.lr(step - 1));
        if precision == DType::F16 {
            run.scaler.scale(&loss).backward();
            run.scaler.unscale(&optimizer);
            let _ = clip_grad_norm(&parameters, 1.0);
            run.scaler.try_step(&mut optimizer)?;
            run.scaler.update();
        } else {
            loss.backward();
            let _ = clip_grad_norm(&parameters, 1.0);
            optimizer.try_step()?;
        }
        run.step = step;

        let mut is_interrupted = false;
        if step % REPORT_EVERY == 0 || step == 1 || step == steps {
            let loss = group.all_reduce(&loss.detach(), ReduceOp::Mean)?.item();
            // The ranks hear of Ctrl-C at different steps, and must stop at one.
            let heard = Tensor::scalar(f32::from(INTERRUPTED.load(Ordering::Relaxed))).to(device);
            is_interrupted = group.all_reduce(&heard, ReduceOp::Max)?.item() > 0.0;
            ensure!(loss.is_finite(), "the loss became {loss} at step {step}");
            let rate = ((step - last_report.0) * batch * context) as f64 / last_report.1.elapsed().as_secs_f64();
            bar.set_message(format!("loss {loss:.3}  {rate:.0} tokens/s"));
            run.training.push([step as f64, loss]);
            last_report = (step, Instant::now());
        }
        if leads && (step % VALIDATE_EVERY == 0 || step == steps) {
            model.eval();
            let loss = no_grad(|| corpus.validation_loss(loss_of));
            model.train();
            ensure!(loss.is_finite(), "the validation loss became {loss} at step {step}");
            if loss < run.best_loss() {
                save(&model, run.best_path())?;
            }
            run.validation.push([step as f64, loss]);
            bar.suspend(|| {
                println!("step {step}: validation loss {loss:.4} after {:.1} s", start.elapsed().as_secs_f64())
            });
        }
        if leads && (is_interrupted || step == steps || run.is_save_due(step % VALIDATE_EVERY == 0)) {
            ensure!(loss.item().is_finite(), "the loss became {} at step {step}", loss.item());
            run.save(&model, &optimizer)?;
        }
        if is_interrupted {
            bar.finish_and_clear();
            if leads {
                println!("stopped and saved at step {step}: run the same command to resume");
            }
            // A launcher kills the other ranks once one has ended.
            group.barrier()?;
            return Ok(ExitCode::from(EXIT_INTERRUPTED));
        }
        bar.inc(1);
    }
    bar.finish_and_clear();

    if leads {
        load(&model, run.best_path())?;
        model.eval();
        println!("\n{}\n", no_grad(|| autocast(precision, || sample(&model, corpus.prompt(), context, device))));
        println!("wrote {} and {}", run.best_path().display(), run.picture_path().display());
        println!("best validation loss {:.4}", run.best_loss());
    }
    group.barrier()?;
    Ok(ExitCode::SUCCESS)
}

/// Continues a prompt of `context` bytes, and gives what is new.
fn sample(model: &Gpt2, prompt: &[u8], context: usize, device: Device) -> String {
    let mut text = prompt.to_vec();
    for _ in 0..SAMPLE_BYTES {
        let window = Tensor::from_data(text[text.len() - context..].to_vec(), [1, context]).to(device);
        let logits = model.forward(&window).slice((0, -1)).to_dtype(DType::F32) / TEMPERATURE;
        // The greatest of the logits plus Gumbel noise is a draw from their softmax.
        let noise = -(-Tensor::rand_like(&logits).log()).log();
        text.push((logits + noise).argmax().item() as u8);
    }
    String::from_utf8_lossy(&text[prompt.len()..]).replace(|c: char| c.is_control() && !matches!(c, '\n' | '\t'), "")
}
