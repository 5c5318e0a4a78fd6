//! Networks of convolutions.

use super::{Setup, adamw};
use crate::step::{Step, labels};
use oxyfuse::{
    models::{ResNet, ResNetConfig},
    prelude::*,
};

fn normed([inputs, outputs]: [usize; 2], kernel: usize, stride: usize, groups: usize) -> Sequential {
    let convolution = Conv2d::new(inputs, outputs, kernel).stride(stride).padding(kernel / 2).groups(groups);
    Sequential::new().add(convolution.bias(false)).add(BatchNorm2d::new(outputs))
}

/// Widens, filters each channel, weighs the channels by their means, and narrows.
#[derive(Module)]
struct Inverted {
    filter: Sequential,
    excite: Sequential,
    narrow: Sequential,
}

impl Inverted {
    fn new([inputs, outputs]: [usize; 2], growth: usize, kernel: usize, stride: usize) -> Inverted {
        let (wide, squeezed, mut filter) = (inputs * growth, inputs / 4, Sequential::new());
        if growth > 1 {
            filter = filter.add(normed([inputs, wide], 1, 1, 1)).add(Silu);
        }
        let squeeze = Sequential::new().add(AdaptiveAvgPool2d::new(1)).add(Conv2d::new(wide, squeezed, 1)).add(Silu);
        Inverted {
            filter: filter.add(normed([wide, wide], kernel, stride, wide)).add(Silu),
            excite: squeeze.add(Conv2d::new(squeezed, wide, 1)).add(Sigmoid),
            narrow: normed([wide, outputs], 1, 1, 1),
        }
    }
}

impl Forward for Inverted {
    fn forward(&self, x: &Tensor) -> Tensor {
        let filtered = self.filter.forward(x);
        let y = self.narrow.forward(&(self.excite.forward(&filtered) * filtered));
        if y.shape() == x.shape() { y + x } else { y }
    }
}

pub fn efficientnet(setup: Setup) -> Step {
    // Outputs, growth, kernel, stride and repeats.
    let stages = [
        [16, 1, 3, 1, 1],
        [24, 6, 3, 2, 2],
        [40, 6, 5, 2, 2],
        [80, 6, 3, 2, 3],
        [112, 6, 5, 1, 3],
        [192, 6, 5, 2, 4],
        [320, 6, 3, 1, 1],
    ];
    let (mut model, mut inputs) = (Sequential::new().add(normed([3, 32], 3, 2, 1)).add(Silu), 32);
    for [outputs, growth, kernel, stride, repeats] in stages {
        for repeat in 0..repeats {
            model = model.add(Inverted::new([inputs, outputs], growth, kernel, if repeat == 0 { stride } else { 1 }));
            inputs = outputs;
        }
    }
    let features = model.add(normed([inputs, 1280], 1, 1, 1)).add(Silu).add(AdaptiveAvgPool2d::new(1));
    let model = features.add(Flatten::new()).add(Linear::new(1280, 1000)).to(setup.device);
    let [batch, side] = setup.sizes([128, 224], [8, 128]);
    let (x, y) = (setup.images(batch, side), labels([batch], 1000, setup.device));
    setup.training(Sgd::new(model.parameters(), 0.01).momentum(0.9), move || cross_entropy(&model.forward(&x), &y))
}

fn activated(inputs: usize, outputs: usize) -> Sequential {
    Sequential::new().add(GroupNorm::new(32, inputs)).add(Silu).add(Conv2d::new(inputs, outputs, 3).padding(1))
}

#[derive(Module)]
struct Residual {
    first: Sequential,
    time: Linear,
    second: Sequential,
    skip: Option<Conv2d>,
    attention: Option<Attention>,
}

#[derive(Module)]
struct Attention {
    norm: GroupNorm,
    heads: MultiheadAttention,
}

impl Residual {
    fn new([inputs, outputs]: [usize; 2], time: usize, attends: bool) -> Residual {
        let heads = || MultiheadAttention::new(outputs, outputs / 64).batch_first(true);
        Residual {
            first: activated(inputs, outputs),
            time: Linear::new(time, outputs),
            second: activated(outputs, outputs),
            skip: (inputs != outputs).then(|| Conv2d::new(inputs, outputs, 1)),
            attention: attends.then(|| Attention { norm: GroupNorm::new(32, outputs), heads: heads() }),
        }
    }

    fn forward(&self, x: &Tensor, time: &Tensor) -> Tensor {
        let h = self.first.forward(x) + self.time.forward(time).unsqueeze(2).unsqueeze(3);
        let x = self.second.forward(&h) + self.skip.as_ref().map_or(x.clone(), |skip| skip.forward(x));
        self.attention.iter().fold(x, |x, Attention { norm, heads }| {
            let pixels = norm.forward(&x).flatten(2, 3).transpose(1, 2);
            &x + heads.forward(&pixels).transpose(1, 2).reshape(x.shape())
        })
    }
}

/// Three levels of two blocks each way, with attention in the second.
#[derive(Module)]
struct Unet {
    time: Sequential,
    stem: Conv2d,
    down: Vec<Residual>,
    shrink: Vec<Conv2d>,
    middle: Vec<Residual>,
    up: Vec<Residual>,
    grow: Vec<Sequential>,
    head: Sequential,
}

impl Unet {
    fn new(base: usize) -> Unet {
        let (wide, time) = (2 * base, 4 * base);
        let blocks = |sizes: [[usize; 2]; 6]| (0..6).map(|at| Residual::new(sizes[at], time, at / 2 == 1)).collect();
        let grow =
            || Sequential::new().add(Upsample::new().scale_factor(2.0)).add(Conv2d::new(wide, wide, 3).padding(1));
        let joined = [2 * wide, wide];
        Unet {
            time: Sequential::new().add(Linear::new(base, time)).add(Silu).add(Linear::new(time, time)).add(Silu),
            stem: Conv2d::new(3, base, 3).padding(1),
            down: blocks([[base; 2], [base; 2], [base, wide], [wide; 2], [wide; 2], [wide; 2]]),
            shrink: [base, wide].map(|width| Conv2d::new(width, width, 3).stride(2).padding(1)).into(),
            middle: [true, false].map(|attends| Residual::new([wide; 2], time, attends)).into(),
            up: blocks([joined, joined, joined, joined, [wide + base, base], [wide, base]]),
            grow: vec![grow(), grow()],
            head: activated(base, 3),
        }
    }

    fn forward(&self, x: &Tensor, time: &Tensor) -> Tensor {
        let (time, mut x, mut skips) = (self.time.forward(time), self.stem.forward(x), Vec::new());
        for (at, block) in self.down.iter().enumerate() {
            if at == 2 || at == 4 {
                x = self.shrink[at / 2 - 1].forward(&x);
            }
            x = block.forward(&x, &time);
            skips.push(x.clone());
        }
        x = self.middle.iter().fold(x, |x, block| block.forward(&x, &time));
        for (at, (block, skip)) in self.up.iter().zip(skips.into_iter().rev()).enumerate() {
            if at == 2 || at == 4 {
                x = self.grow[at / 2 - 1].forward(&x);
            }
            x = block.forward(&Tensor::cat(&[x, skip], 1), &time);
        }
        self.head.forward(&x)
    }
}

pub fn unet(setup: Setup) -> Step {
    let [base, batch] = setup.sizes([128, 128], [32, 8]);
    let (model, noise, time) = (Unet::new(base).to(setup.device), setup.images(batch, 32), setup.noise([batch, base]));
    let images = setup.images(batch, 32);
    setup.training(adamw(&model), move || mse_loss(&model.forward(&(&images + &noise), &time), &noise))
}

pub fn resnet_latency(setup: Setup) -> Step {
    let model = ResNet::new(ResNetConfig::new(50)).to(setup.device);
    model.eval();
    let pixels = Tensor::randn([1, 224, 224, 3]);
    Box::new(move || {
        let image = pixels.to(setup.device).permute((0, 3, 1, 2));
        std::hint::black_box(no_grad(|| autocast(setup.dtype, || model.forward(&image))).to_vec());
        None
    })
}
