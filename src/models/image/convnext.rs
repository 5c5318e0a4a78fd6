//! The trunk of a ConvNeXt (Liu et al., 2022).

use super::convolution;
use crate::{
    io::Config,
    models::{
        activation::{self, Activation},
        parts::{Init, STD, maybe_checkpoint},
    },
    prelude::*,
};

pub(super) const DEFAULTS: &str = r#"{"num_channels": 3, "patch_size": 4, "num_stages": 4, "depths": [3, 3, 9, 3],
    "hidden_sizes": [96, 192, 384, 768], "hidden_act": "gelu", "layer_norm_eps": 1e-12, "layer_scale_init_value": 1e-6,
    "drop_path_rate": 0}"#;

#[derive(Debug, Module)]
pub(super) struct ConvNext {
    #[module(rename = "embeddings.patch_embeddings")]
    patches: Conv2d,
    #[module(rename = "embeddings.layernorm")]
    patch_norm: LayerNorm,
    #[module(rename = "encoder.stages")]
    stages: Vec<Stage>,
    layernorm: LayerNorm,
    checkpoint: bool,
    pub width: usize,
}

#[derive(Debug, Module)]
struct Stage {
    downsampling_layer: Option<(LayerNorm, Conv2d)>,
    layers: Vec<Block>,
}

#[derive(Debug, Module)]
struct Block {
    dwconv: Conv2d,
    layernorm: LayerNorm,
    pwconv1: Linear,
    pwconv2: Linear,
    layer_scale_parameter: Option<Param>,
    drop_path: Option<StochasticDepth>,
    #[module(skip)]
    activation: Activation,
}

pub(super) fn blocks(file: &Config) -> Result<usize> {
    let (stages, count) = (super::stages(file)?, file.count(&["num_hidden_layers", "num_stages"])?);
    if count != stages.len() {
        return Err(file.error(format_args!("num_stages is {count}, but hidden_sizes has {}", stages.len())));
    }
    Ok(stages.iter().map(|stage| stage.1).sum())
}

impl ConvNext {
    pub fn new(file: &Config, init: Init) -> Result<ConvNext> {
        let (stages, blocks) = (super::stages(file)?, blocks(file)?);
        let (channels, patch) = (file.count(&["num_channels"])?, file.count(&["patch_size"])?);
        file.product("a patch", &[channels, patch, patch])?;
        let (activation, last_rate) =
            (file.need("hidden_act", activation::read)?, file.need("drop_path_rate", Config::probability)?);
        let (is_scaled, norm) =
            (file.need("layer_scale_init_value", Config::number)? > 0.0, |width| LayerNorm::new(width).eps(1e-6));
        let (mut rates, mut width) =
            ((0..blocks).map(|at| last_rate * (at as f64 / (blocks.max(2) - 1) as f64)), stages[0].0);
        let patches = convolution([channels, width], [patch; 2], 1, init).stride(patch);
        let (patch_norm, mut built) = (norm(width), Vec::new());
        for (outputs, depth) in stages {
            let inputs = std::mem::replace(&mut width, outputs);
            let block = |rate: f64| Block {
                dwconv: convolution([width; 2], [7; 2], width, init).padding(3),
                layernorm: norm(width),
                pwconv1: init.linear(width, 4 * width, STD, true),
                pwconv2: init.linear(4 * width, width, STD, true),
                layer_scale_parameter: is_scaled.then(|| Param::new(Tensor::ones([width]))),
                drop_path: (rate > 0.0).then(|| StochasticDepth::new(rate)),
                activation,
            };
            let downsampling_layer =
                (!built.is_empty()).then(|| (norm(inputs), convolution([inputs, width], [2; 2], 1, init).stride(2)));
            built.push(Stage { downsampling_layer, layers: rates.by_ref().take(depth).map(block).collect() });
        }
        let layernorm = LayerNorm::new(width).eps(file.need("layer_norm_eps", Config::not_negative)?);
        Ok(ConvNext { patches, patch_norm, stages: built, layernorm, checkpoint: init.checkpoint, width })
    }

    /// What the patches give, and then each stage.
    #[track_caller]
    pub fn states(&self, images: &Tensor) -> Vec<Tensor> {
        let mut states = vec![over_channels(&self.patches.forward(images), |x| self.patch_norm.forward(x))];
        for stage in &self.stages {
            let x = states[states.len() - 1].clone();
            let x = stage
                .downsampling_layer
                .iter()
                .fold(x, |x, (norm, down)| down.forward(&over_channels(&x, |x| norm.forward(x))));
            states.push(stage.layers.iter().fold(x, |x, block| maybe_checkpoint(self.checkpoint, || block.call(&x))));
        }
        states
    }

    #[track_caller]
    pub fn features(&self, images: &Tensor) -> Tensor {
        self.layernorm.forward(&self.states(images)[self.stages.len()].mean_dim((2, 3)))
    }
}

fn over_channels(x: &Tensor, apply: impl FnOnce(&Tensor) -> Tensor) -> Tensor {
    apply(&x.permute((0, 2, 3, 1))).permute((0, 3, 1, 2))
}

impl Forward for Block {
    fn forward(&self, x: &Tensor) -> Tensor {
        let change = over_channels(&self.dwconv.forward(x), |x| {
            let change = self.pwconv2.forward(&(self.activation)(&self.pwconv1.forward(&self.layernorm.forward(x))));
            self.layer_scale_parameter.iter().fold(change, |change, scale| change * scale.tensor())
        });
        x + self.drop_path.iter().fold(change, |change, drop| drop.forward(&change))
    }
}
