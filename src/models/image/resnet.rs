//! `timm`'s and `torchvision`'s residual networks, with a bottleneck's stride in its 3×3 convolution.

use super::residual::{BOTTLENECK_EXPANSION, Design, Residual};
use crate::{
    io::Config,
    models::{
        ModelConfig, PretrainedOptions,
        parts::Init,
        pretrained::{Role, Weights, loadable},
    },
    prelude::*,
};

/// Each depth, whether its blocks are bottlenecks, and how many of them each stage has.
const DEPTHS: [(usize, bool, [usize; 4]); 5] = [
    (18, false, [2, 2, 2, 2]),
    (34, false, [3, 4, 6, 3]),
    (50, true, [3, 4, 6, 3]),
    (101, true, [3, 4, 23, 3]),
    (152, true, [3, 8, 36, 3]),
];
const STEM_CHANNELS: usize = 64;

/// The sizes of a [`ResNet`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct ResNetConfig {
    bottleneck: bool,
    blocks: [usize; 4],
    channels: usize,
    pub(super) classes: usize,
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
    pub(super) fn read(file: &Config) -> Result<ResNetConfig> {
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

    pub(super) fn design(&self) -> Design {
        let first = if self.bottleneck { BOTTLENECK_EXPANSION * STEM_CHANNELS } else { STEM_CHANNELS };
        Design {
            is_timm: true,
            channels: [self.channels, STEM_CHANNELS],
            stages: self.blocks.iter().enumerate().map(|(stage, &blocks)| (first << stage, blocks)).collect(),
            is_bottleneck: self.bottleneck,
            activation: |x| x.relu(),
            first_stage_strides: false,
            strides_early: false,
        }
    }
}

/// Without what `transformers` and `DistributedDataParallel` put before each name.
pub(super) fn role(stored: &str) -> Role {
    Role::Plain(stored.trim_start_matches("module.").trim_start_matches("timm_model.").to_owned())
}

/// Tells `timm` of the config's labels, in each place where it looks.
pub(super) fn set_classes(config: &mut ModelConfig) {
    config.set("num_classes", config.labels().len());
    config.set("label_names", config.labels().to_vec());
    config.remove("label_descriptions");
    config.json.get_mut("model_args").and_then(|arguments| arguments.as_object_mut()?.remove("num_classes"));
}

/// A convolutional network from `[batch, channels, height, width]` images to `[batch, classes]` logits.
///
/// Its parameters have the names and layouts that `timm` and `torchvision` give them. To save a folder of `timm`'s
/// again, open it as an [`AutoImageModel`](super::AutoImageModel).
#[derive(Debug)]
pub struct ResNet {
    trunk: Residual,
    /// From the [`features`](ResNet::features) to the logits. Replace it to learn other classes.
    pub fc: Linear,
}

impl Module for ResNet {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        self.trunk.visit(visitor);
        visitor.child("fc", &self.fc);
    }
}

loadable!(ResNet);

impl ResNet {
    /// For training from scratch. Convolutions start normal, with a variance of 2 / (outputs × window).
    pub fn new(config: ResNetConfig) -> ResNet {
        let trunk = Residual::new(&config.design(), Init::RANDOM);
        ResNet { fc: Linear::new(trunk.width, config.classes), trunk }
    }

    fn open(file: &Config, options: PretrainedOptions) -> Result<ResNet> {
        let config = ResNetConfig::read(file)?;
        let (weights, trunk) =
            (Weights::open(file, config.design().blocks(), role)?, Residual::new(&config.design(), options.blank()));
        weights.load(ResNet { fc: options.blank().linear(trunk.width, config.classes, 0.0, true), trunk }, options)
    }

    /// The mean of each of the last stage's channels: `[batch, 512]` up to a depth of 34, and then `[batch, 2048]`.
    #[track_caller]
    pub fn features(&self, images: &Tensor) -> Tensor {
        self.trunk.features(images)
    }
}

impl Forward for ResNet {
    fn forward(&self, images: &Tensor) -> Tensor {
        self.fc.forward(&self.features(images))
    }
}
