//! Solves a differential equation with a physics-informed network: the loss is the equation's residual, which takes
//! second derivatives of the network by its input.
//!
//! The equation is a damped oscillator's: `u'' + 2δ·u' + ω²·u = 0`, with `u(0) = 1` and `u'(0) = 0`.

use anyhow::{Context, Result};
use clap::Parser;
use oxyfuse::{Plot, prelude::*};
use std::{num::NonZero, path::PathBuf};

const DELTA: f64 = 0.3;
const OMEGA: f64 = 2.0;
const END: f64 = 6.0;

/// Solves a damped oscillator's equation with a neural network.
#[derive(Parser)]
struct Args {
    #[arg(long, default_value = "3000")]
    steps: NonZero<usize>,
    /// cpu, cuda, cuda:1 or wgpu [default: the best there is]
    #[arg(long)]
    device: Option<Device>,
    /// The folder for pinn.svg
    #[arg(long, default_value = "out")]
    out: PathBuf,
}

fn exact(t: &Tensor) -> Tensor {
    let frequency = (OMEGA * OMEGA - DELTA * DELTA).sqrt();
    (t * -DELTA).exp() * ((t * frequency).cos() + (t * frequency).sin() * (DELTA / frequency))
}

fn main() -> Result<()> {
    let args = Args::parse();
    let (device, steps) = (args.device.unwrap_or_else(Device::best), args.steps.get());
    device.check()?;
    std::fs::create_dir_all(&args.out).with_context(|| format!("cannot create {}", args.out.display()))?;
    manual_seed(0);
    let waves = Sequential::new().add(Linear::new(1, 32)).add(Lambda::new(Tensor::sin));
    let hidden = waves.add(Linear::new(32, 32)).add(Tanh);
    let model = hidden.add(Linear::new(32, 1)).to(device);
    let (mut optimizer, schedule) = (Adam::new(model.parameters(), 0.0), OneCycleLr::new(1e-2, steps));

    let times = Tensor::linspace(0.0, END, 128).unsqueeze(1).to(device);
    for step in 0..steps {
        let t = times.with_grad();
        let u = model.forward(&t);
        let velocity = grad(&u, &[&t]).remove(0);
        let acceleration = grad(&velocity, &[&t]).remove(0);
        let residual = acceleration + 2.0 * DELTA * &velocity + OMEGA * OMEGA * &u;
        let start = (u.slice((0, 0)) - 1.0).square() + velocity.slice((0, 0)).square();
        let loss = residual.square().mean() + start;
        optimizer.zero_grad();
        loss.backward();
        optimizer.set_lr(schedule.lr(step));
        optimizer.step();
        if step % 500 == 0 {
            println!("step {step}: loss {:.2e}", loss.item());
        }
    }

    let (found, truth, picture) = (model.forward(&times), exact(&times), args.out.join("pinn.svg"));
    let curve = |u: &Tensor| times.to_data::<f64>().into_iter().zip(u.to_data());
    Plot::new("t", "u").line("exact", curve(&truth)).line("network", curve(&found)).save(&picture)?;
    println!("wrote {}", picture.display());
    println!("greatest error {:.4}", (found - truth).abs().max().item());
    Ok(())
}
