//! Images: folders of them, CIFAR, and torchvision's transforms. It needs the feature `vision`.
//!
//! A dataset decodes and resizes on the loader's threads, and gives bytes. The transforms take `[.., channels, height, width]`,
//! as bytes or as floats from zero to one, and give floats. They are tensor ops, so they run on the batch's device, and the
//! random ones draw anew for each image.
//!
//! ```no_run
//! use oxyfuse::{prelude::*, vision::*};
//!
//! let images = ImageFolder::open("flowers")?.random_resized_crop(224);
//! let loader = DataLoader::new(images, 64)
//!     .shuffle(true)
//!     .device(Device::best())
//!     .augment(|(x, y)| (RandAugment::new().apply(&random_horizontal_flip(&x)), y))
//!     .map(|(x, y)| (standardize(&x, IMAGENET_MEAN, IMAGENET_STD), y));
//! # Ok::<(), Error>(())
//! ```

mod augment;
mod cifar;
mod colour;
mod decode;
mod folder;
mod geometry;
mod mix;

pub use augment::{ColorJitter, RandAugment};
pub use cifar::Cifar;
pub use colour::{
    adjust_brightness, adjust_contrast, adjust_hue, adjust_saturation, adjust_sharpness, autocontrast, equalize,
    grayscale, posterize, solarize, standardize,
};
pub use decode::read_image;
pub use folder::ImageFolder;
pub use geometry::{center_crop, random_crop, random_erasing, random_horizontal_flip, resize, resize_shorter_side};
pub use mix::{cutmix, mixup};

use crate::{
    DType, Tensor,
    origin::{enter, require},
};

/// The mean of each of ImageNet's channels, which most published classifiers take off.
pub const IMAGENET_MEAN: [f64; 3] = [0.485, 0.456, 0.406];
/// Their standard deviations.
pub const IMAGENET_STD: [f64; 3] = [0.229, 0.224, 0.225];

/// Bytes as `f32` from zero to one. Floats stay as they are.
#[track_caller]
pub fn to_float(images: &Tensor) -> Tensor {
    let _op = enter("to_float");
    require!(images.ndim() >= 3, "{:?} is not [.., channels, height, width]", images.shape());
    require!(
        images.dtype() == DType::U8 || images.dtype().is_float(),
        "images are u8 or floats, not {}",
        images.dtype()
    );
    if images.dtype() == DType::U8 { images.to_dtype(DType::F32) / 255.0 } else { images.clone() }
}

/// A number between these for each image, which broadcasts to it.
#[track_caller]
fn draw(images: &Tensor, least: f64, most: f64) -> Tensor {
    let shape = [&images.shape()[..images.ndim() - 3], &[1; 3]].concat();
    Tensor::rand_like(&Tensor::zeros(shape).to(images.device())) * (most - least) + least
}

/// The row and the column of each pixel, as `[height, 1]` and `[width]`.
#[track_caller]
fn pixels(images: &Tensor) -> [Tensor; 2] {
    let [rows, columns] = [-2, -1].map(|dim| Tensor::positions(images.size(dim), images.device()));
    [rows.unsqueeze(1), columns]
}
