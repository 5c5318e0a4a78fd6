//! A small diffusion model, which predicts the velocity (Salimans and Ho, 2022). It writes diffusion.png, with its samples.

mod support;

use clap::Parser;
use oxyfuse::prelude::*;
use std::f64::consts::FRAC_PI_2;
use support::{Args, GRID, SIDE};

const WIDTH: usize = 16;
const FREQUENCIES: usize = 16;
const SAMPLING_STEPS: usize = 50;

/// A residual convolution that is told how much noise there is.
#[derive(Module)]
struct Block {
    norm: GroupNorm,
    time: Linear,
    convolution: Conv2d,
}

impl Block {
    fn new(channels: usize) -> Block {
        let convolution = Conv2d::new(channels, channels, 3).padding(1);
        Block { norm: GroupNorm::new(4, channels), time: Linear::new(2 * FREQUENCIES, channels), convolution }
    }

    fn forward(&self, x: &Tensor, time: &Tensor) -> Tensor {
        let shift = self.time.forward(time).unsqueeze(2).unsqueeze(3);
        x + self.convolution.forward(&(self.norm.forward(x) + shift).silu())
    }
}

/// Two halvings of the image and back, with a shortcut past each.
#[derive(Module)]
struct UNet {
    down: [Conv2d; 2],
    middle: [Block; 3],
    up: [(Block, ConvTranspose2d); 2],
}

impl UNet {
    fn new() -> UNet {
        let sizes = [(1, 2 * WIDTH), (2 * WIDTH, 4 * WIDTH)];
        UNet {
            down: sizes.map(|(outer, inner)| Conv2d::new(outer, inner, 4).stride(2).padding(1)),
            middle: [(); 3].map(|()| Block::new(4 * WIDTH)),
            up: sizes
                .map(|(outer, inner)| (Block::new(inner), ConvTranspose2d::new(inner, outer, 4).stride(2).padding(1))),
        }
    }

    /// A noisy image is `cos(angle) · image + sin(angle) · noise`, and this is its derivative by the angle.
    fn velocity(&self, noisy: &Tensor, angle: &Tensor) -> Tensor {
        let phases =
            angle.reshape((-1, 1)) * Tensor::ones_like(&angle.reshape((-1, 1))).expand((-1, FREQUENCIES)).cumsum(1);
        let time = Tensor::cat(&[phases.sin(), phases.cos()], 1);
        let half = self.down[0].forward(noisy);
        let quarter = self.middle.iter().fold(self.down[1].forward(&half.silu()), |x, block| block.forward(&x, &time));
        let up = |(block, widen): &(Block, ConvTranspose2d), x: Tensor| widen.forward(&block.forward(&x, &time));
        up(&self.up[0], half + up(&self.up[1], quarter))
    }
}

fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let device = args.device.unwrap_or_else(Device::best);
    manual_seed(0);
    let (loader, model) = (args.images(device)?, UNet::new().to(device));
    let loss = |(images, _): &(Tensor, Tensor)| {
        let (images, noise) = (images * 2.0 - 1.0, Tensor::randn_like(images));
        let angle = Tensor::rand_like(&images.slice((.., ..1, ..1, ..1))) * FRAC_PI_2;
        let (cos, sin) = (angle.cos(), angle.sin());
        mse_loss(&model.velocity(&(&cos * &images + &sin * &noise), &angle), &(cos * noise - sin * images))
    };
    let schedule = OneCycleLr::new(3e-3, args.epochs.get() * loader.len());
    let mut optimizer = AdamW::new(model.parameters(), 0.0);
    Trainer::with_step(&model, &mut optimizer, loss).epochs(args.epochs.get()).schedule(schedule).fit(&loader)?;

    // Each step guesses the image, and puts a little less noise on it.
    let mut x = Tensor::randn([GRID * GRID, 1, SIDE, SIDE]).to(device);
    for step in (0..SAMPLING_STEPS).rev() {
        let [now, next] = [step + 1, step].map(|at| FRAC_PI_2 * at as f64 / SAMPLING_STEPS as f64);
        let velocity = no_grad(|| model.velocity(&x, &Tensor::full([1], now).to(device)));
        let image = (&x * now.cos() - velocity * now.sin()).clamp(-1.0, 1.0);
        x = (&x - &image * now.cos()) * (next.sin() / now.sin()) + image * next.cos();
        realize(&[&x]);
    }
    args.write_grid("diffusion.png", &((x + 1.0) / 2.0))
}
