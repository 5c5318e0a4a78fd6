//! Prints an ONNX file's inputs and outputs, runs it on arrays from NumPy, and times it.
//!
//! `cargo run --release --features onnx --example onnx -- model.onnx inputs.npz`

use anyhow::{Context, Result};
use clap::Parser;
use oxyfuse::{onnx, prelude::*};
use std::{path::PathBuf, time::Instant};

/// Prints an ONNX file's inputs and outputs, runs it, and times it.
#[derive(Parser)]
struct Args {
    model: PathBuf,
    /// An .npz of the inputs by name, or an .npy for each, named after its input or else in the model's order
    inputs: Vec<PathBuf>,
    /// cpu, cuda, cuda:1 or wgpu [default: the best there is]
    #[arg(long)]
    device: Option<Device>,
    /// How many runs to time after the first
    #[arg(long, default_value_t = 20)]
    runs: usize,
    /// Writes the outputs here, as safetensors
    #[arg(long)]
    out: Option<PathBuf>,
    /// Prints the time of each kernel
    #[arg(long)]
    profile: bool,
}

fn read_inputs(args: &Args, model: &onnx::Model, device: Device) -> Result<StateDict> {
    let mut inputs = StateDict::new();
    for (at, path) in args.inputs.iter().enumerate() {
        let is_lone = path.extension().is_some_and(|extension| extension == "npy");
        for (mut name, tensor) in load_tensors(path)? {
            if is_lone && model.inputs().iter().all(|port| port.name != name) {
                name = model.inputs().get(at).context("there are more files than the model has inputs")?.name.clone();
            }
            inputs.insert(name, tensor.to(device));
        }
    }
    Ok(inputs)
}

/// The outputs, once they are computed, and the milliseconds that took.
fn run(model: &onnx::Model, inputs: &StateDict) -> Result<(StateDict, f64)> {
    let start = Instant::now();
    let outputs = no_grad(|| model.run(inputs))?;
    for output in outputs.values() {
        output.try_to_data::<f32>()?;
    }
    Ok((outputs, start.elapsed().as_secs_f64() * 1e3))
}

fn main() -> Result<()> {
    let args = Args::parse();
    let device = args.device.unwrap_or_else(Device::best);
    device.check()?;
    let model = onnx::Model::load(&args.model)?.to(device);
    model.inputs().iter().for_each(|port| println!("input  {port}"));
    model.outputs().iter().for_each(|port| println!("output {port}"));
    println!("{} parameters", model.parameters().iter().map(|parameter| parameter.tensor().numel()).sum::<usize>());
    if args.inputs.is_empty() && !model.inputs().is_empty() {
        return Ok(());
    }

    let inputs = read_inputs(&args, &model, device)?;
    let (outputs, first) = run(&model, &inputs)?;
    outputs.iter().for_each(|(name, output)| println!("{name} = {output}"));
    if let Some(path) = &args.out {
        save_tensors(&outputs, path)?;
    }
    println!("the first run on {device} took {first:.2} ms");
    let mut times = (0..args.runs).map(|_| Ok(run(&model, &inputs)?.1)).collect::<Result<Vec<f64>>>()?;
    times.sort_by(f64::total_cmp);
    if let Some(median) = times.get(times.len() / 2) {
        println!("of {} more, the median took {median:.2} ms and the fastest {:.2} ms", times.len(), times[0]);
    }
    if args.profile {
        println!("{}", profile(|| drop(run(&model, &inputs))));
    }
    Ok(())
}
