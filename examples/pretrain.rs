//! Pretrains a Llama on files of token ids. After Ctrl-C or a kill, the same command goes on from the last checkpoint.
//!
//! Under `torchrun --no-python`, `mpirun` or `srun`, each rank takes its own batches.

use anyhow::{Context, Result, bail, ensure};
use clap::{Parser, ValueEnum};
use oxyfuse::{
    distributed::{DataParallel, ProcessGroup, ReduceOp, Sharding},
    models::{Llama, LlamaConfig},
    prelude::*,
};
use std::{
    fs,
    num::NonZero,
    path::PathBuf,
    sync::atomic::{AtomicBool, Ordering},
    time::Instant,
};

const HEAD_WIDTH: usize = 64;
const REPORT_EVERY: usize = 10;
const VALIDATION_BATCHES: usize = 32;

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Pretrains a Llama. The default sizes are those of one with 1.2B parameters.
#[derive(Parser)]
struct Args {
    /// Little-endian ids: bare, or as NumPy or llm.c saves them
    #[arg(required = true)]
    files: Vec<PathBuf>,
    /// Scored at each checkpoint
    #[arg(long)]
    validation: Option<PathBuf>,
    /// How wide the files' ids are
    #[arg(long, value_enum, default_value = "u32")]
    ids: Ids,
    #[arg(long, default_value = "128256")]
    vocab: NonZero<usize>,
    #[arg(long, default_value = "16")]
    layers: NonZero<usize>,
    /// A multiple of 256
    #[arg(long, default_value = "2048")]
    width: NonZero<usize>,
    #[arg(long, default_value = "2048")]
    context: NonZero<usize>,
    /// The sequences in each rank's forward pass
    #[arg(long, default_value = "4")]
    batch: NonZero<usize>,
    /// The forward passes in a step
    #[arg(long, default_value = "1")]
    accumulate: NonZero<usize>,
    #[arg(long, default_value = "1000")]
    steps: NonZero<usize>,
    /// It rises to this over a tenth of the steps, and then falls to a tenth
    #[arg(long, default_value = "3e-4")]
    lr: f64,
    /// Multiply in 8 bits
    #[arg(long)]
    fp8: bool,
    /// Compute each block again in the backward pass, to save memory
    #[arg(long)]
    recompute: bool,
    /// What the ranks share out [default: nothing]
    #[arg(long, value_enum)]
    shard: Option<Shard>,
    /// One card's dense bf16 TFLOP/s [default: 989 for an H100 or an H200]
    #[arg(long)]
    peak: Option<f64>,
    #[arg(long, default_value = "500")]
    save_every: NonZero<usize>,
    /// The folder for checkpoint.safetensors
    #[arg(long, default_value = "out/pretrain")]
    out: PathBuf,
}

#[derive(Clone, Copy, ValueEnum)]
enum Ids {
    U16,
    U32,
}

#[derive(Clone, Copy, ValueEnum)]
enum Shard {
    /// The optimizer's state
    Optimizer,
    /// That, the gradients and the weights
    All,
}

impl Args {
    fn model(&self) -> Result<Llama> {
        let (width, heads) = (self.width.get(), self.width.get() / HEAD_WIDTH);
        ensure!(width.is_multiple_of(4 * HEAD_WIDTH), "--width must be a multiple of {}", 4 * HEAD_WIDTH);
        let config = LlamaConfig::new().vocab(self.vocab.get()).context(self.context.get()).layers(self.layers.get());
        let config = config.width(width).heads(heads).kv_heads(heads / 4).hidden(4 * width);
        Ok(Llama::new(config.tied(true).checkpoint(self.recompute)))
    }

    fn loader(&self, files: &[PathBuf], device: Device) -> Result<DataLoader> {
        let dtype = if matches!(self.ids, Ids::U16) { DType::U16 } else { DType::U32 };
        // A bare file does not say how wide its ids are. Read too wide they are huge, and too narrow every other is tiny.
        for file in files {
            let windows = TokenFiles::open([file], dtype, self.context.get())?;
            let first = if windows.is_empty() { Vec::new() } else { windows.get(0).0.to_data::<i64>() };
            if let Some(id) = first.iter().find(|id| !(0..self.vocab.get() as i64).contains(id)) {
                bail!("read as {dtype}, {} has the id {id}. Check --ids and --vocab", file.display());
            }
            let are_tiny = |start: usize| first.iter().skip(start).step_by(2).all(|&id| id < 4);
            let is_halved = dtype == DType::U16 && first.len() >= 32 && are_tiny(1) && !are_tiny(0);
            ensure!(!is_halved, "{} seems to hold ids of 32 bits. Give --ids u32", file.display());
        }
        let windows = TokenFiles::open(files, dtype, self.context.get())?;
        Ok(DataLoader::new(windows, self.batch.get()).device(device))
    }
}

fn main() -> Result<()> {
    let args = Args::parse();
    let group = ProcessGroup::join()?;
    let (device, steps, passes) = (group.device(), args.steps.get(), args.accumulate.get());
    let loader = args.loader(&args.files, device)?.seed(0).shuffle(true).drop_last(true).shard(&group)?;
    ensure!(!loader.is_empty(), "the files hold less than one batch for each rank");
    let validation = args.validation.clone().map(|file| args.loader(&[file], device)).transpose()?;

    manual_seed(0);
    let model = args.model()?;
    let parameters = model.parameters();
    let (matrices, vectors) = parameters.iter().cloned().partition(|parameter| parameter.tensor().ndim() == 2);
    let adam = AdamW::new(matrices, args.lr).betas(0.9, 0.95).weight_decay(0.1);
    let adam = adam.group(ParamGroup::new(vectors).weight_decay(0.0));
    let mut optimizer = match args.shard {
        Some(Shard::Optimizer) => DataParallel::sharded(adam, &model, &group, Sharding::Optimizer)?,
        Some(Shard::All) => DataParallel::sharded(adam, &model, &group, Sharding::All)?,
        None => DataParallel::new(adam, &Module::to(&model, device), &group)?,
    };
    let (path, mut done) = (args.out.join("checkpoint.safetensors"), 0);
    fs::create_dir_all(&args.out).with_context(|| format!("cannot make {}", args.out.display()))?;
    if path.exists() {
        let checkpoint = Checkpoint::load(&path)?;
        checkpoint.restore(&model, &mut optimizer)?;
        loader.load_state_dict(&checkpoint.get("loader")?)?;
        done = checkpoint.step();
    }
    ctrlc::set_handler(|| INTERRUPTED.store(true, Ordering::Relaxed))?;

    // Halves of 16 bits would need a loss scaler, so a device without bf16 stays in f32.
    let has_bf16 = device.fastest_dtype()? == DType::BF16;
    let precision = if args.fp8 {
        DType::F8E4M3
    } else if has_bf16 {
        DType::BF16
    } else {
        DType::F32
    };
    let loss_of = |(ids, next): (Tensor, Tensor)| {
        autocast(precision, || cross_entropy(&model.forward(&ids).flatten(0, 1), &next.flatten(0, 1)))
    };
    let size: usize = parameters.iter().map(|parameter| parameter.tensor().numel()).sum();
    // Six operations for each weight, and those of a causal attention.
    let work_per_token = 6 * (size + args.layers.get() * args.context.get() * args.width.get());
    let hardware = device.name()?;
    let peak = args.peak.or(["H100", "H200"].iter().any(|card| hardware.contains(card)).then_some(989.0));
    let say = |line: String| (group.rank() == 0).then(|| println!("{line}"));
    say(format!(
        "{:.0}M parameters in {precision}, on {} × {hardware}, from step {done}",
        size as f64 / 1e6,
        group.world_size()
    ));

    let warmup = steps / 10;
    let schedule = CosineAnnealingLr::new(args.lr, steps - warmup).eta_min(args.lr / 10.0).warmup(warmup);
    let (mut batches, mut last_report) = (std::iter::repeat_with(|| loader.iter()).flatten(), (done, Instant::now()));
    for step in done + 1..=steps {
        optimizer.zero_grad();
        let mut total = Tensor::zeros([]).to(device);
        for batch in batches.by_ref().take(passes) {
            let loss = loss_of(batch) / passes;
            loss.backward();
            total += loss.detach();
        }
        let _ = clip_grad_norm(&parameters, 1.0);
        optimizer.set_lr(schedule.lr(step - 1));
        optimizer.try_step()?;

        let is_due = step % args.save_every == 0 || step == steps;
        if step % REPORT_EVERY != 0 && !is_due {
            continue;
        }
        let loss = group.all_reduce(&total, ReduceOp::Mean)?.item();
        ensure!(loss.is_finite(), "the loss became {loss} at step {step}");
        let tokens = (step - last_report.0) * passes * args.batch.get() * args.context.get();
        let rate = tokens as f64 / last_report.1.elapsed().as_secs_f64();
        let share = peak.map(|peak| format!(", {:.1}% of the peak", rate * work_per_token as f64 / peak / 1e10));
        say(format!(
            "step {step}: loss {loss:.4}, {:.0} tokens/s{}",
            rate * group.world_size() as f64,
            share.unwrap_or_default()
        ));

        // The ranks hear of Ctrl-C at different steps, and must stop at one.
        let heard = Tensor::scalar(f32::from(INTERRUPTED.load(Ordering::Relaxed))).to(device);
        let stops = group.all_reduce(&heard, ReduceOp::Max)?.item() > 0.0;
        if is_due || stops {
            let checkpoint = Checkpoint::new(&model, &optimizer, step).with("loader", loader.state_dict());
            checkpoint.gather(&group)?.map(|whole| whole.save(&path)).transpose()?;
        }
        if let Some(validation) = validation.as_ref().filter(|_| is_due) {
            let losses: Vec<f64> =
                no_grad(|| validation.iter().take(VALIDATION_BATCHES).map(|batch| loss_of(batch).item()).collect());
            say(format!("step {step}: validation loss {:.4}", losses.iter().sum::<f64>() / losses.len() as f64));
        }
        if stops {
            say(format!("stopped and saved at step {step}: run the same command to resume"));
            break;
        }
        last_report = (step, Instant::now());
    }
    Ok(group.barrier()?)
}
