//! A generative adversarial network (Goodfellow and others, 2014). It writes gan.png, with samples from a moving
//! average of the generator.

mod support;

use clap::Parser;
use oxyfuse::prelude::*;
use support::{Args, GRID, PIXELS};

const HIDDEN: usize = 128;
const LATENT: usize = 16;

fn mlp(inputs: usize, outputs: usize) -> Sequential {
    let hidden = |inputs| Sequential::new().add(Linear::new(inputs, HIDDEN)).add(LeakyRelu::new(0.2));
    hidden(inputs).add(hidden(HIDDEN)).add(Linear::new(HIDDEN, outputs))
}

fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let device = args.device.unwrap_or_else(Device::best);
    manual_seed(0);
    let loader = args.images(device)?;

    let (generator, critic) = (mlp(LATENT, PIXELS).add(Sigmoid).to(device), mlp(PIXELS, 1).to(device));
    let adam = |model: &Sequential| Adam::new(model.parameters(), 1e-3).betas(0.5, 0.999);
    let (mut generator_optimizer, mut critic_optimizer) = (Ema::new(adam(&generator), 0.99), adam(&critic));
    let draw = |count: usize| generator.forward(&Tensor::randn_like(&Tensor::zeros([count, LATENT]).to(device)));
    // Noise on what the critic sees keeps it from winning so clearly that the generator learns nothing.
    let judge = |images: &Tensor| critic.forward(&(images + Tensor::randn_like(images) * 0.3));

    for epoch in 1..=args.epochs.get() {
        let mut totals = Tensor::zeros([2]).to(device);
        for (images, _) in &loader {
            let real = images.flatten(1, -1);
            let fake = no_grad(|| draw(real.size(0)));
            let critic_loss = (-judge(&real)).softplus().mean() + judge(&fake).softplus().mean();
            critic_optimizer.zero_grad();
            critic_loss.backward();
            critic_optimizer.step();

            let generator_loss = (-judge(&draw(real.size(0)))).softplus().mean();
            totals += Tensor::stack(&[critic_loss.detach(), generator_loss.detach()], 0);
            generator_optimizer.zero_grad();
            generator_loss.backward();
            generator_optimizer.step();
        }
        let losses = (totals / loader.len()).to_vec();
        println!("epoch {epoch}: critic's loss {:.3}, generator's loss {:.3}", losses[0], losses[1]);
    }
    generator_optimizer.with_averages(|| args.write_grid("gan.png", &no_grad(|| draw(GRID * GRID))))
}
