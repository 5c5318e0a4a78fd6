//! Balances a pole on a cart with REINFORCE (Williams, 1992), playing many games side by side.

use anyhow::{Context, Result};
use clap::Parser;
use oxyfuse::{Plot, prelude::*};
use std::{num::NonZero, path::PathBuf};

const GAMES: usize = 32;
const HORIZON: usize = 200;
const DISCOUNT: f64 = 0.99;

/// Learns to balance a pole on a cart.
#[derive(Parser)]
struct Args {
    /// Updates of the policy, each after 32 games
    #[arg(long, default_value = "60")]
    steps: NonZero<usize>,
    /// cpu, cuda, cuda:1 or wgpu [default: the best there is]
    #[arg(long)]
    device: Option<Device>,
    /// The folder for reinforce.svg
    #[arg(long, default_value = "out")]
    out: PathBuf,
}

/// The cart's place and speed, and the pole's angle and spin.
type State = [f32; 4];

/// The cart and pole of Barto, Sutton and Anderson (1983), 20 ms after a push.
fn advance([place, speed, angle, spin]: State, right: bool) -> State {
    let (sin, cos) = angle.sin_cos();
    let push = (if right { 10.0 } else { -10.0 } + 0.05 * spin * spin * sin) / 1.1;
    let twist = (9.8 * sin - cos * push) / (0.5 * (4.0 / 3.0 - 0.1 * cos * cos / 1.1));
    let shove = push - 0.05 * twist * cos / 1.1;
    [place + 0.02 * speed, speed + 0.02 * shove, angle + 0.02 * spin, spin + 0.02 * twist]
}

/// The states, the actions, and whether each game was still going, by game and time.
fn play(policy: &Sequential, device: Device) -> [Tensor; 3] {
    let mut games: Vec<State> = Tensor::uniform([GAMES, 4], -0.05, 0.05).to_vec().as_chunks().0.to_vec();
    let (mut states, mut actions, mut going) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..HORIZON {
        let seen = Tensor::from_vec(games.concat(), [GAMES, 4]).to(device);
        let pushes = no_grad(|| policy.forward(&seen).sigmoid().bernoulli()).to_vec();
        states.extend(games.concat());
        for (game, &push) in games.iter_mut().zip(&pushes) {
            let is_up = game[0].abs() < 2.4 && game[2].abs() < 0.21;
            going.push(f32::from(is_up));
            if is_up {
                *game = advance(*game, push == 1.0);
            }
        }
        actions.extend(pushes);
    }
    [states, actions, going].map(|data| {
        let width = data.len() / (HORIZON * GAMES);
        Tensor::from_vec(data, [HORIZON, GAMES, width]).to(device).transpose(0, 1)
    })
}

fn main() -> Result<()> {
    let args = Args::parse();
    let device = args.device.unwrap_or_else(Device::best);
    device.check()?;
    std::fs::create_dir_all(&args.out).with_context(|| format!("cannot create {}", args.out.display()))?;
    manual_seed(0);
    let policy = Sequential::new().add(Linear::new(4, 32)).add(Tanh).add(Linear::new(32, 1)).to(device);
    let mut optimizer = Adam::new(policy.parameters(), 0.02);

    let mut lengths = Vec::new();
    for step in 1..=args.steps.get() {
        let [states, actions, going] = play(&policy, device);
        // Each moment earns one, so its return follows from how many are left.
        let left = going.flip(1).cumsum(1).flip(1);
        let returns = (1.0 - (left * DISCOUNT.ln()).exp()) / (1.0 - DISCOUNT);
        let advantage = &returns - returns.sum_keepdim(0) / going.sum_keepdim(0).maximum(1.0);
        let surprise = BceWithLogitsLoss::new().reduction(Reduction::None).forward(&policy.forward(&states), &actions);
        optimizer.zero_grad();
        ((surprise * advantage * &going).sum() / going.sum()).backward();
        optimizer.step();

        lengths.push((step as f64, going.sum().item() / GAMES as f64));
        if step % 10 == 0 {
            println!("step {step}: {:.1} moves a game", lengths[step - 1].1);
        }
    }

    let picture = args.out.join("reinforce.svg");
    Plot::new("step", "moves a game").line("mean", lengths.clone()).save(&picture)?;
    println!("wrote {}", picture.display());
    println!("the pole stays up for {:.1} of {HORIZON} moves", lengths[lengths.len() - 1].1);
    Ok(())
}
