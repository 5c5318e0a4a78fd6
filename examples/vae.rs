//! A variational autoencoder (Kingma and Welling, 2014). It writes vae.png, with samples from the prior.

mod support;

use clap::Parser;
use oxyfuse::prelude::*;
use support::{Args, GRID, PIXELS};

const HIDDEN: usize = 256;
const LATENT: usize = 8;

#[derive(Module)]
struct Vae {
    encoder: Sequential,
    decoder: Sequential,
}

fn mlp(inputs: usize, outputs: usize) -> Sequential {
    Sequential::new().add(Linear::new(inputs, HIDDEN)).add(Relu).add(Linear::new(HIDDEN, outputs))
}

impl Vae {
    /// The negative of the evidence lower bound, in nats an image.
    fn loss(&self, x: &Tensor) -> Tensor {
        let posterior = self.encoder.forward(x).chunk(2, 1);
        let (mean, log_var) = (&posterior[0], &posterior[1]);
        let z = mean + Tensor::randn_like(mean) * (log_var * 0.5).exp();
        let reconstruction = BceWithLogitsLoss::new().reduction(Reduction::Sum).forward(&self.decoder.forward(&z), x);
        let divergence = 0.5 * (mean.square() + log_var.exp() - log_var - 1.0).sum();
        (reconstruction + divergence) / x.size(0)
    }
}

fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let device = args.device.unwrap_or_else(Device::best);
    manual_seed(0);
    let loader = args.images(device)?;

    let model = Vae { encoder: mlp(PIXELS, 2 * LATENT), decoder: mlp(LATENT, PIXELS) }.to(device);
    let mut optimizer = Adam::new(model.parameters(), 2e-3);
    for epoch in 1..=args.epochs.get() {
        let mut total = Tensor::scalar(0.0).to(device);
        for (images, _) in &loader {
            let loss = model.loss(&images.flatten(1, -1));
            total += loss.detach();
            optimizer.zero_grad();
            loss.backward();
            optimizer.step();
        }
        println!("epoch {epoch}: loss {:.2} nats an image", total.item() / loader.len() as f64);
    }

    let z = Tensor::randn([GRID * GRID, LATENT]).to(device);
    args.write_grid("vae.png", &no_grad(|| model.decoder.forward(&z).sigmoid()))
}
