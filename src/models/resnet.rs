//! Residual networks (He et al., 2015), with a bottleneck's stride in its 3×3 convolution.

use super::{
    Init, PretrainedOptions,
    pretrained::{CONFIG_FILE, Role, Weights},
};
use crate::{io::Config, nn::Hooks, prelude::*};
use std::path::Path;

/// Each depth, whether its blocks are bottlenecks, and how many of them each stage has.
const DEPTHS: [(usize, bool, [usize; 4]); 5] = [
    (18, false, [2, 2, 2, 2]),
    (34, false, [3, 4, 6, 3]),
    (50, true, [3, 4, 6, 3]),
    (101, true, [3, 4, 23, 3]),
    (152, true, [3, 8, 36, 3]),
];
const STEM_CHANNELS: usize = 64;
const BOTTLENECK_EXPANSION: usize = 4;

/// The sizes of a [`ResNet`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct ResNetConfig {
    bottleneck: bool,
    blocks: [usize; 4],
    channels: usize,
    classes: usize,
}

impl ResNetConfig {
    /// The network of this depth, from three channels to 1,000 classes.
    ///
    /// # Panics
    /// Unless the depth is 18, 34, 50, 101 or 152.
    #[track_caller]
    pub fn new(depth: usize) -> ResNetConfig {
        let Some(&(_, bottleneck, blocks)) = DEPTHS.iter().find(|known| known.0 == depth) else {
            panic!("ResNetConfig::new: the depth is {depth}, not one of {:?}", DEPTHS.map(|known| known.0))
        };
        ResNetConfig { bottleneck, blocks, channels: 3, classes: 1000 }
    }

    /// The channels of an image.
    pub fn channels(self, channels: usize) -> ResNetConfig {
        ResNetConfig { channels, ..self }
    }

    /// The number of logits.
    pub fn classes(self, classes: usize) -> ResNetConfig {
        ResNetConfig { classes, ..self }
    }

    /// `model_args` come before the rest of the file, and that before `pretrained_cfg`, as in `timm`.
    fn read(file: &Config) -> Result<ResNetConfig> {
        let names = DEPTHS.map(|known| format!("resnet{}", known.0));
        // A tag, as in `resnet50.a1_in1k`, only says which weights are meant.
        let find = |name: &str| names.iter().position(|known| name.split('.').next() == Some(known));
        let known = file.text("architecture", format_args!("one of the supported {names:?}"), find)?;
        let mut config = ResNetConfig::new(DEPTHS[known.ok_or_else(|| file.missing("architecture"))?].0);
        let arguments = file.section("model_args")?;
        for source in [file.section("pretrained_cfg")?.as_ref(), Some(file), arguments.as_ref()].into_iter().flatten() {
            source.one_of("global_pool", Some("avg"), &["avg"])?;
            let image = source.sizes("input_size")?.filter(|image| image.len() == 3);
            config.channels = source.size("in_chans")?.or(image.map(|image| image[0])).unwrap_or(config.channels);
            config.classes = source.size("num_classes")?.unwrap_or(config.classes);
        }
        for (key, argument) in arguments.iter().flat_map(Config::entries) {
            if !["global_pool", "in_chans", "num_classes"].contains(&key) {
                argument.absent(key)?;
            }
        }
        Ok(config)
    }
}

/// A convolutional network from `[batch, channels, height, width]` images to `[batch, classes]` logits.
///
/// Its parameters have the names and layouts that `timm` and `torchvision` give them.
#[derive(Debug, Module)]
pub struct ResNet {
    conv1: Conv2d,
    bn1: BatchNorm2d,
    layer1: Vec<Block>,
    layer2: Vec<Block>,
    layer3: Vec<Block>,
    layer4: Vec<Block>,
    /// From the [`features`](ResNet::features) to the logits. Replace it to learn other classes.
    pub fc: Linear,
}

#[derive(Debug)]
struct Block {
    /// `conv1` and `bn1`, and so on.
    steps: Vec<(Conv2d, BatchNorm2d)>,
    downsample: Option<Sequential>,
}

impl Module for Block {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        for (number, (convolution, norm)) in (1..).zip(&self.steps) {
            visitor.child(&format!("conv{number}"), convolution);
            visitor.child(&format!("bn{number}"), norm);
        }
        visitor.child("downsample", &self.downsample);
    }
}

impl ResNet {
    /// For training from scratch. Convolutions start normal, with a variance of 2 / (outputs × window).
    pub fn new(config: ResNetConfig) -> ResNet {
        ResNet::build(config, Init::Random)
    }

    /// From a folder of `timm`'s in the Hugging Face layout, in eval mode, in `f32` on the CPU.
    pub fn from_pretrained(folder: impl AsRef<Path>) -> Result<ResNet> {
        ResNet::from_pretrained_with(folder, PretrainedOptions::new())
    }

    /// [`from_pretrained`](ResNet::from_pretrained), in any float dtype and on any device.
    pub fn from_pretrained_with(folder: impl AsRef<Path>, options: PretrainedOptions) -> Result<ResNet> {
        let file = Config::read(&folder.as_ref().join(CONFIG_FILE))?;
        let config = ResNetConfig::read(&file)?;
        // What `transformers` and `DistributedDataParallel` put before each name.
        let bare = |name: &str| name.trim_start_matches("module.").trim_start_matches("timm_model.").to_owned();
        let weights = Weights::open(&file, config.blocks.iter().sum(), |name| Role::Plain(bare(name)))?;
        weights.load(ResNet::build(config, Init::Blank), options)
    }

    fn build(config: ResNetConfig, init: Init) -> ResNet {
        let (conv1, bn1) = normed_convolution(init, config.channels, STEM_CHANNELS, 7, 2);
        let mut channels = STEM_CHANNELS;
        let [layer1, layer2, layer3, layer4] = [0, 1, 2, 3].map(|stage| {
            let inner = STEM_CHANNELS << stage;
            let outputs = if config.bottleneck { BOTTLENECK_EXPANSION * inner } else { inner };
            let block = |number| {
                let stride = if stage > 0 && number == 0 { 2 } else { 1 };
                Block::new(init, [std::mem::replace(&mut channels, outputs), inner, outputs], stride)
            };
            (0..config.blocks[stage]).map(block).collect()
        });
        let fc = match init {
            Init::Random => Linear::new(channels, config.classes),
            Init::Blank => init.linear(channels, config.classes, 0.0, true),
        };
        ResNet { conv1, bn1, layer1, layer2, layer3, layer4, fc }
    }

    /// The mean of each of the last stage's channels: `[batch, 512]` up to a depth of 34, and then `[batch, 2048]`.
    #[track_caller]
    pub fn features(&self, images: &Tensor) -> Tensor {
        let stem = self.bn1.forward(&self.conv1.forward(images)).relu();
        let pooled = max_pool2d(&stem, 3, MaxPoolOptions::new().stride(2).padding(1));
        let stage = |x, blocks: &Vec<Block>| {
            Hooks::of(blocks.hook_key()).apply(blocks.iter().fold(x, |x, block| block.call(&x)))
        };
        [&self.layer1, &self.layer2, &self.layer3, &self.layer4].into_iter().fold(pooled, stage).mean_dim((2, 3))
    }
}

impl Forward for ResNet {
    fn forward(&self, images: &Tensor) -> Tensor {
        self.fc.forward(&self.features(images))
    }
}

impl Block {
    fn new(init: Init, [inputs, inner, outputs]: [usize; 3], stride: usize) -> Block {
        let step = |inputs, outputs, kernel, stride| normed_convolution(init, inputs, outputs, kernel, stride);
        let steps = match inner == outputs {
            true => vec![step(inputs, inner, 3, stride), step(inner, outputs, 3, 1)],
            false => vec![step(inputs, inner, 1, 1), step(inner, inner, 3, stride), step(inner, outputs, 1, 1)],
        };
        let downsample = (stride > 1 || inputs != outputs).then(|| step(inputs, outputs, 1, stride));
        Block { steps, downsample: downsample.map(|(convolution, norm)| Sequential::new().add(convolution).add(norm)) }
    }
}

impl Forward for Block {
    fn forward(&self, input: &Tensor) -> Tensor {
        let mut x = input.clone();
        for (number, (convolution, norm)) in self.steps.iter().enumerate() {
            x = norm.forward(&convolution.forward(&if number > 0 { x.relu() } else { x }));
        }
        (x + self.downsample.as_ref().map_or_else(|| input.clone(), |downsample| downsample.forward(input))).relu()
    }
}

fn normed_convolution(
    init: Init,
    inputs: usize,
    outputs: usize,
    kernel: usize,
    stride: usize,
) -> (Conv2d, BatchNorm2d) {
    let mut convolution = Conv2d::new(inputs, outputs, kernel).stride(stride).padding(kernel / 2).bias(false);
    let fan_out = (outputs * kernel * kernel) as f64;
    convolution.weight = init.normal([outputs, inputs, kernel, kernel], (2.0 / fan_out).sqrt());
    (convolution, BatchNorm2d::new(outputs))
}
