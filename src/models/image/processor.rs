//! What a model's training did to an image, from `preprocessor_config.json` or `timm`'s `pretrained_cfg`.

use super::resample::Filter;
use crate::{
    io::{Config, Json},
    models::pretrained::{PREPROCESSOR_FILE, read_config},
    origin::{enter, require},
    prelude::*,
};
use std::path::Path;

const LARGEST_SIDE: usize = 1 << 13;
/// From this size on, ConvNeXt's images are stretched and not cropped.
const UNCROPPED_FROM: usize = 384;

const VIT: &str = r#"{"size": 224, "resample": 2, "image_mean": 0.5, "image_std": 0.5}"#;
const CONVNEXT: &str = r#"{"size": 384, "resample": 3, "image_mean": 0.5, "image_std": 0.5, "crop_pct": 0.875}"#;
const CLIP: &str = r#"{"size": 224, "resample": 3, "do_center_crop": true, "crop_size": 224,
    "image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}"#;

/// Resizes, crops and normalises an image as its model expects, with the very pixels of `transformers` 5 or `timm`.
///
/// [`AutoImageModel`](super::AutoImageModel) has an example.
#[derive(Clone, Debug)]
pub struct ImageProcessor {
    size: Option<Size>,
    filter: Filter,
    /// From the centre.
    crop: Option<[usize; 2]>,
    /// For each channel or for all, in the units of bytes.
    mean: Vec<f64>,
    std: Vec<f64>,
}

#[derive(Clone, Copy, Debug)]
enum Size {
    Exactly([usize; 2]),
    ShorterSide(usize),
}

impl ImageProcessor {
    /// From the model's folder.
    pub fn from_pretrained(folder: impl AsRef<Path>) -> Result<ImageProcessor> {
        let model = read_config(folder.as_ref())?;
        let (processor, file) = match model.section("pretrained_cfg")? {
            Some(file) => (ImageProcessor::of_timm(&file)?, file),
            None => {
                let file = Config::read(&folder.as_ref().join(PREPROCESSOR_FILE))?;
                (ImageProcessor::of_transformers(&file, &model)?, file)
            }
        };
        let sides = processor.size.map(|size| match size {
            Size::Exactly(sides) => sides,
            Size::ShorterSide(side) => [side; 2],
        });
        if !sides.iter().chain(&processor.crop).flatten().all(|side| (1..=LARGEST_SIDE).contains(side)) {
            return Err(file.error(format_args!("an image's sides must be from 1 to {LARGEST_SIDE}")));
        }
        Ok(processor)
    }

    fn of_timm(file: &Config) -> Result<ImageProcessor> {
        let size = match file.need("input_size", Config::sizes)?[..] {
            [_, height, width] if height == width => height,
            _ => return Err(file.error("pretrained_cfg.input_size must be the channels and two equal sides")),
        };
        let whole = (size as f64 / file.positive("crop_pct")?.unwrap_or(0.875)) as usize;
        let is_stretched = file.one_of("crop_mode", Some("center"), &["center", "squash"])? == "squash";
        let is_cubic = file.one_of("interpolation", Some("bicubic"), &["bilinear", "bicubic"])? == "bicubic";
        let in_bytes = |numbers: Vec<f64>| numbers.into_iter().map(|number| number * 255.0).collect();
        Ok(ImageProcessor {
            size: Some(if is_stretched { Size::Exactly([whole; 2]) } else { Size::ShorterSide(whole) }),
            filter: Filter { is_cubic, is_pillows: true },
            crop: Some([size; 2]),
            mean: in_bytes(file.need("mean", Config::numbers)?),
            std: in_bytes(file.need("std", Config::positives)?),
        })
    }

    fn of_transformers(file: &Config, model: &Config) -> Result<ImageProcessor> {
        let classes = ["ViT", "Bit", "CLIP", "ConvNext"];
        let known = |name: &str| {
            let is_named = |class: &&str| {
                name.strip_prefix(class)
                    .is_some_and(|rest| rest.starts_with("ImageProcessor") || rest == "FeatureExtractor")
            };
            classes.into_iter().find(is_named)
        };
        let named = |key| file.text(key, format_args!("that of one of {classes:?}"), known);
        let class = match named("image_processor_type")? {
            Some(class) => class,
            None => named("feature_extractor_type")?.unwrap_or(match model.to_value()["model_type"].as_str() {
                Some("vit") => "ViT",
                Some("convnext" | "resnet") => "ConvNext",
                _ => "CLIP",
            }),
        };
        let file = file.with_defaults(if class == "ViT" {
            VIT
        } else if class == "ConvNext" {
            CONVNEXT
        } else {
            CLIP
        });
        ["do_pad", "use_square_size"].iter().try_for_each(|key| file.absent(key))?;
        let is_on = |key| file.flag(key).map(|flag| flag != Some(false));
        let filter = |code: &Json| {
            matches!(code, Json::Int(2 | 3)).then(|| Filter { is_cubic: *code == Json::Int(3), is_pillows: false })
        };
        let mut size = is_on("do_resize")?.then(|| read_size(&file, "size", class == "ViT")).transpose()?;
        let mut crop = match file
            .flag("do_center_crop")?
            .filter(|&crops| crops)
            .map(|_| read_size(&file, "crop_size", true))
            .transpose()?
        {
            Some(Size::ShorterSide(_)) => return Err(file.error("crop_size must have a height and a width")),
            Some(Size::Exactly(sides)) => Some(sides),
            None => None,
        };
        if let (Some(Size::ShorterSide(side)), "ConvNext") = (size, class) {
            file.absent("do_center_crop")?;
            let whole = (side as f64 / file.need("crop_pct", Config::positive)?) as usize;
            (size, crop) = (
                Some(if side < UNCROPPED_FROM { Size::ShorterSide(whole) } else { Size::Exactly([side; 2]) }),
                Some([side; 2]),
            );
        }
        let unit = if is_on("do_rescale")? { file.positive("rescale_factor")?.map_or(255.0, f64::recip) } else { 1.0 };
        let (mean, std) = match is_on("do_normalize")? {
            true => (file.need("image_mean", Config::numbers)?, file.need("image_std", Config::positives)?),
            false => (vec![0.0], vec![1.0]),
        };
        let [mean, std] = [mean, std].map(|numbers| numbers.into_iter().map(|number| number * unit).collect());
        let filter = file.need("resample", |file, key| file.get(key, "2 for bilinear or 3 for bicubic", filter))?;
        Ok(ImageProcessor { size, filter, crop, mean, std })
    }

    /// From `[channels, height, width]` bytes to `f32`, on the CPU.
    #[track_caller]
    pub fn apply(&self, image: &Tensor) -> Tensor {
        let (_op, shape) = (enter("ImageProcessor::apply"), image.shape());
        require!(
            image.dtype() == DType::U8 && shape.len() == 3 && image.numel() > 0,
            "the image is {} {shape:?}, not u8 [channels, height, width]",
            image.dtype()
        );
        let (channels, from) = (shape[0], [shape[1], shape[2]]);
        require!(
            [&self.mean, &self.std].iter().all(|each| [1, channels].contains(&each.len())),
            "the image has {channels} channels, and the model's have {}",
            self.mean.len()
        );
        let to = match self.size {
            Some(Size::Exactly(sides)) => sides,
            Some(Size::ShorterSide(side)) => from.map(|own| own * side / from[0].min(from[1])),
            None => from,
        };
        // Only what the crop keeps is computed, as a long thin image may grow without bound.
        let crop = self.crop.unwrap_or(to);
        let [rows, columns] = [0, 1].map(|axis| {
            let margin = to[axis].saturating_sub(crop[axis]) as f64 / 2.0;
            let start = if self.filter.is_pillows { margin.round_ties_even() } else { margin } as usize;
            start..start + crop[axis].min(to[axis])
        });
        let kept = [rows.len(), columns.len()];
        let across = self.filter.resize(&image.to_data::<u8>(), [from[1], 1], to[1], columns);
        let pixels = Tensor::from_data(
            self.filter.resize(&across, [from[0], kept[1]], to[0], rows),
            [channels, kept[0], kept[1]],
        );
        let borders = [1, 0].map(|axis| crop[axis] - kept[axis]).map(|black| [black / 2, black.div_ceil(2)]).concat();
        let [mean, std] =
            [&self.mean, &self.std].map(|each| Tensor::from_slice(each, [each.len(), 1, 1]).to_dtype(DType::F32));
        (pad(&pixels.to_dtype(DType::F32), borders, PadMode::Constant(0.0)) - mean) / std
    }
}

/// A lone number is a square's side, or else the shorter side.
fn read_size(file: &Config, key: &str, is_square: bool) -> Result<Size> {
    let Ok(Some(sides)) = file.section(key) else {
        return match file.need(key, Config::sizes)?[..] {
            [side] => Ok(if is_square { Size::Exactly([side; 2]) } else { Size::ShorterSide(side) }),
            [height, width] => Ok(Size::Exactly([height, width])),
            _ => Err(file.error(format_args!("{key} must be one size or two"))),
        };
    };
    ["longest_edge", "max_height", "max_width"].iter().try_for_each(|key| sides.absent(key))?;
    match sides.size("shortest_edge")? {
        Some(side) => Ok(Size::ShorterSide(side)),
        None => Ok(Size::Exactly([sides.count(&["height"])?, sides.count(&["width"])?])),
    }
}
