//! Times a workload and prints a line of JSON for each of its cases. `docs/benchmarks.md` has the method and the results.

mod attention;
mod inference;
mod irregular;
mod kinds;
mod lengths;
mod ops;
mod pretraining;
mod prompts;
mod serving;
mod spelled;
mod step;
mod tuning;
mod workloads;

use anyhow::{Result, ensure};
use clap::Parser;
use oxyfuse::prelude::*;
use std::{
    hint::black_box,
    panic::{AssertUnwindSafe, catch_unwind},
    time::Instant,
};
use step::{Case, name_of};
use workloads::{Settings, Workload};

const WARMUP_STEPS: usize = 5;
const WINDOWS: usize = 7;
const LATER_LOSSES: usize = 100;

/// Times one step of a workload.
#[derive(Parser)]
struct Args {
    workload: Workload,
    /// cpu, cuda, cuda:1 or wgpu [default: the best there is]
    #[arg(long)]
    device: Option<Device>,
    /// Also print one step's time by kernel
    #[arg(long)]
    profile: bool,
    /// Read the loss after every step
    #[arg(long)]
    read_loss: bool,
    /// How long each window of timing is
    #[arg(long, default_value = "0.3")]
    seconds: f64,
    #[command(flatten)]
    settings: Settings,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let group = oxyfuse::distributed::ProcessGroup::join()?;
    let device = args.device.unwrap_or_else(|| group.device());
    device.check()?;
    manual_seed(0);
    if let Workload::Serve = args.workload {
        let dtype = args.settings.dtype.unwrap_or(step::precision(device));
        println!("{}", serving::measure(&args.settings.served, device, dtype, args.settings.small)?);
        return Ok(());
    }
    let mut failures = 0;
    for (at, case) in args.workload.cases(device, &args.settings)?.into_iter().enumerate() {
        // A case that panics, as one does for lack of memory, has said why and leaves the device usable.
        match catch_unwind(AssertUnwindSafe(|| measure(case, at == 0, device, &args))) {
            Ok(line) => println!("{}", line?),
            Err(_) => failures += 1,
        }
    }
    ensure!(failures == 0, "{failures} of the cases failed");
    Ok(())
}

/// The device's peak is the whole process's, so only the first case has one of its own.
fn measure(case: Case, is_first: bool, device: Device, args: &Args) -> Result<serde_json::Value> {
    let mut step = (case.build)();
    let start = Instant::now();
    let first_loss = step().map(|loss| loss.item());
    let mut seconds_per_step = |steps: usize| -> Result<f64> {
        let start = Instant::now();
        for _ in 0..steps {
            black_box(step().filter(|_| args.read_loss).map(|loss| loss.item()));
        }
        device.synchronize()?;
        Ok(start.elapsed().as_secs_f64() / steps as f64)
    };
    seconds_per_step(WARMUP_STEPS - 1)?;
    let warmup = start.elapsed().as_secs_f64();
    let steps = case.steps.unwrap_or(((args.seconds / seconds_per_step(5)?).round() as usize).max(3));

    let before = device.stats();
    let mut times = (0..WINDOWS).map(|_| seconds_per_step(steps)).collect::<Result<Vec<f64>>>()?;
    let after = device.stats();
    times.sort_by(f64::total_cmp);

    // Batches that differ, or dropout, may raise one loss.
    let mut later_losses = std::iter::from_fn(&mut step).take(LATER_LOSSES).map(|loss| loss.item());
    if let Some(first) = first_loss {
        let last = later_losses.find(|&loss| loss < first);
        ensure!(last.is_some(), "the loss did not fall from {first}");
    }
    if args.profile {
        eprintln!("{}", profile(&mut step));
    }
    let per_step = |count: fn(&Stats) -> u64| (count(&after) - count(&before)) as f64 / (WINDOWS * steps) as f64;
    eprintln!(
        "each step: {} launches, {} graph replays, {} plans built, {} kernels compiled, {} allocations",
        per_step(|stats| stats.launches),
        per_step(|stats| stats.graph_replays),
        per_step(|stats| stats.plans_built),
        per_step(|stats| stats.kernels_compiled),
        per_step(|stats| stats.allocations),
    );
    let rounded = |x: f64, digits: i32| (x * 10f64.powi(digits)).round() / 10f64.powi(digits);
    let mut result = serde_json::json!({
        "workload": name_of(&args.workload),
        "mode": "oxyfuse",
        "device": if device == Device::Cpu { "cpu".to_owned() } else { device.name()? },
        "step_ms": rounded(1e3 * times[WINDOWS / 2], 4),
        "spread": rounded(times[WINDOWS - 1] / times[0] - 1.0, 3),
        "warmup_s": rounded(warmup, 2),
        "peak_mib": is_first.then(|| after.peak_bytes.div_ceil(1 << 20)),
    });
    for (name, value) in case.fields.as_object().into_iter().flatten() {
        result[name] = value.clone();
    }
    Ok(result)
}
