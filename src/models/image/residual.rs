//! The trunk of a residual network (He et al., 2015), under the names of either `timm` or `transformers`.

use super::convolution;
use crate::{
    io::Config,
    models::{
        activation::{self, Activation},
        parts::{Init, Named, maybe_checkpoint, module_of, named},
    },
    nn::Hooks,
    prelude::*,
};

pub(super) const BOTTLENECK_EXPANSION: usize = 4;

pub(super) const DEFAULTS: &str = r#"{"num_channels": 3, "embedding_size": 64, "hidden_sizes": [256, 512, 1024, 2048],
    "depths": [3, 4, 6, 3], "hidden_act": "relu"}"#;

#[derive(Debug)]
pub(super) struct Design {
    pub is_timm: bool,
    /// The image's and the stem's.
    pub channels: [usize; 2],
    /// The channels and the blocks of each.
    pub stages: Vec<(usize, usize)>,
    pub is_bottleneck: bool,
    pub activation: Activation,
    pub first_stage_strides: bool,
    /// Whether a bottleneck's stride is in its first convolution, and not in the 3×3 one.
    pub strides_early: bool,
}

impl Design {
    /// From a file of `transformers`, with its defaults.
    pub fn read(file: &Config) -> Result<Design> {
        let design = Design {
            is_timm: false,
            channels: [file.count(&["num_channels"])?, file.count(&["embedding_size"])?],
            stages: super::stages(file)?,
            is_bottleneck: file.one_of("layer_type", Some("bottleneck"), &["basic", "bottleneck"])? == "bottleneck",
            activation: file.need("hidden_act", activation::read)?,
            first_stage_strides: file.flag("downsample_in_first_stage")? == Some(true),
            strides_early: file.flag("downsample_in_bottleneck")? == Some(true),
        };
        match design.is_bottleneck && design.stages.iter().any(|stage| stage.0 < BOTTLENECK_EXPANSION) {
            true => Err(file.error("hidden_sizes has a stage that is too narrow for a bottleneck")),
            false => Ok(design),
        }
    }

    pub fn blocks(&self) -> usize {
        self.stages.iter().map(|stage| stage.1).sum()
    }
}

#[derive(Debug)]
pub(super) struct Residual {
    stem: Step,
    stages: Vec<Named<Vec<Block>>>,
    activation: Activation,
    checkpoint: bool,
    pub width: usize,
}

module_of!(Residual: stem, [stages]);

#[derive(Debug)]
struct Block {
    steps: Vec<Step>,
    shortcut: Option<Named<Step>>,
    /// Of the sum. Between the steps there is a ReLU, whatever this is.
    activation: Activation,
}

module_of!(Block: [steps], shortcut);

#[derive(Debug)]
struct Step(Named<Conv2d>, Named<BatchNorm2d>);

module_of!(Step: 0, 1);

impl Step {
    fn new([first, second]: [String; 2], channels: [usize; 2], kernel: usize, stride: usize, init: Init) -> Step {
        let layer = convolution(channels, [kernel; 2], 1, init).stride(stride).padding(kernel / 2).bias(false);
        Step(named(first, layer), named(second, BatchNorm2d::new(channels[1])))
    }
}

impl Forward for Step {
    fn forward(&self, x: &Tensor) -> Tensor {
        self.1.forward(&self.0.forward(x))
    }
}

/// The convolution's and the norm's.
fn names(design: &Design, number: usize, within: &str) -> [String; 2] {
    match design.is_timm {
        true => ["conv", "bn"].map(|name| format!("{name}{number}")),
        false => ["convolution", "normalization"].map(|name| format!("{within}{name}")),
    }
}

impl Residual {
    pub fn new(design: &Design, init: Init) -> Residual {
        let (stem, mut width) =
            (Step::new(names(design, 1, "embedder.embedder."), design.channels, 7, 2, init), design.channels[1]);
        let stage = |(stage, &(outputs, blocks)): (usize, &(usize, usize))| {
            let block = |number| {
                let stride = if number == 0 && (stage > 0 || design.first_stage_strides) { 2 } else { 1 };
                Block::new(design, [std::mem::replace(&mut width, outputs), outputs], stride, init)
            };
            let name =
                if design.is_timm { format!("layer{}", stage + 1) } else { format!("encoder.stages.{stage}.layers") };
            named(name, (0..blocks).map(block).collect())
        };
        let stages = design.stages.iter().enumerate().map(stage).collect();
        Residual { stem, stages, activation: design.activation, checkpoint: init.checkpoint, width }
    }

    /// What the stem gives, and then each stage.
    #[track_caller]
    pub fn states(&self, images: &Tensor) -> Vec<Tensor> {
        let stem = (self.activation)(&self.stem.forward(images));
        let mut states = vec![max_pool2d(&stem, 3, MaxPoolOptions::new().stride(2).padding(1))];
        drop(stem);
        for blocks in &self.stages {
            let x = states[states.len() - 1].clone();
            let x = blocks.iter().fold(x, |x, block| maybe_checkpoint(self.checkpoint, || block.call(&x)));
            states.push(Hooks::of(blocks.hook_key()).apply(x));
        }
        states
    }

    #[track_caller]
    pub fn features(&self, images: &Tensor) -> Tensor {
        self.states(images)[self.stages.len()].mean_dim((2, 3))
    }
}

impl Block {
    fn new(design: &Design, [inputs, outputs]: [usize; 2], stride: usize, init: Init) -> Block {
        let (inner, [early, late]) =
            (outputs / BOTTLENECK_EXPANSION, if design.strides_early { [stride, 1] } else { [1, stride] });
        let steps = match design.is_bottleneck {
            true => vec![([inputs, inner], 1, early), ([inner, inner], 3, late), ([inner, outputs], 1, 1)],
            false => vec![([inputs, outputs], 3, stride), ([outputs, outputs], 3, 1)],
        };
        let step = |(at, (channels, kernel, stride))| {
            Step::new(names(design, at + 1, &format!("layer.{at}.")), channels, kernel, stride, init)
        };
        let steps = steps.into_iter().enumerate().map(step).collect();
        let (name, own) = if design.is_timm {
            ("downsample", ["0", "1"].map(str::to_owned))
        } else {
            ("shortcut", names(design, 0, ""))
        };
        let shortcut =
            (stride > 1 || inputs != outputs).then(|| named(name, Step::new(own, [inputs, outputs], 1, stride, init)));
        Block { steps, shortcut, activation: design.activation }
    }
}

impl Forward for Block {
    fn forward(&self, input: &Tensor) -> Tensor {
        let x = self.steps[1..].iter().fold(self.steps[0].forward(input), |x, step| step.forward(&x.relu()));
        (self.activation)(&(x + self.shortcut.as_ref().map_or_else(|| input.clone(), |shortcut| shortcut.call(input))))
    }
}
