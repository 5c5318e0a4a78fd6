//! Models of images.

mod clip;
mod convnext;
mod model;
mod processor;
mod resample;
mod residual;
mod resnet;
mod vit;

pub use clip::Clip;
pub use model::AutoImageModel;
pub use processor::ImageProcessor;
pub use resnet::{ResNet, ResNetConfig};

use super::parts::Init;
use crate::{io::Config, prelude::*};

/// It starts normal, with a variance of 2 / (outputs × window).
fn convolution([inputs, outputs]: [usize; 2], kernel: [usize; 2], groups: usize, init: Init) -> Conv2d {
    let mut layer = Conv2d::new(inputs, outputs, kernel).groups(groups);
    let std = (2.0 / (outputs * kernel[0] * kernel[1]) as f64).sqrt();
    layer.weight = init.normal([outputs, inputs / groups, kernel[0], kernel[1]], std);
    layer
}

/// The channels and the blocks of each stage.
fn stages(file: &Config) -> Result<Vec<(usize, usize)>> {
    let (widths, depths) = (file.need("hidden_sizes", Config::sizes)?, file.need("depths", Config::sizes)?);
    if widths.is_empty() || widths.len() != depths.len() {
        return Err(file.error(format_args!("hidden_sizes has {} stages, and depths {}", widths.len(), depths.len())));
    }
    Ok(widths.into_iter().zip(depths).collect())
}
