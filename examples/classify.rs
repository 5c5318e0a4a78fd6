//! Prints the five likeliest classes of an image, by one of timm's ResNets.

#[path = "pretrained/source.rs"]
mod source;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use image::{DynamicImage, ImageDecoder, ImageReader, imageops::FilterType};
use oxyfuse::{
    models::{PretrainedOptions, ResNet},
    prelude::*,
};
use serde_json::{Value, from_value};
use source::{locate, read_json, read_text};
use std::path::{Path, PathBuf};

const SHOWN: usize = 5;
const LARGEST_SIDE: u32 = 4096;

/// Classifies a JPEG or PNG image.
#[derive(Parser)]
struct Args {
    /// A folder in the Hugging Face layout or, with the `hub` feature, a name such as timm/resnet50.a1_in1k
    model: String,
    image: PathBuf,
    /// The classes' names, one a line, or a config.json with `id2label` [default: the model's own, or else numbers]
    #[arg(long)]
    labels: Option<PathBuf>,
    /// cpu, cuda, cuda:1 or wgpu [default: the best there is]
    #[arg(long)]
    device: Option<Device>,
}

/// What the model's training did to an image.
struct Preparation {
    size: [u32; 3],
    /// The share of the image's shorter side that the central crop keeps.
    crop: f64,
    mean: [f32; 3],
    std: [f32; 3],
    filter: FilterType,
}

impl Preparation {
    fn read(config: &Value) -> Result<Preparation> {
        let field = |name: &str| config[name].clone();
        let preparation = Preparation {
            size: from_value(field("input_size")).context("input_size")?,
            crop: from_value(field("crop_pct")).context("crop_pct")?,
            mean: from_value(field("mean")).context("mean")?,
            std: from_value(field("std")).context("std")?,
            filter: if config["interpolation"] == "bilinear" { FilterType::Triangle } else { FilterType::CatmullRom },
        };
        let Preparation { size, crop, .. } = preparation;
        ensure!(size.iter().all(|side| (1..=LARGEST_SIDE).contains(side)), "input_size {size:?} is out of range");
        ensure!(crop > 0.0 && crop <= 1.0, "crop_pct {crop} is not above 0 and at most 1");
        Ok(preparation)
    }

    /// `[1, 3, height, width]`
    fn apply(&self, image: &DynamicImage) -> Tensor {
        let [_, height, width] = self.size;
        let zoom = (image.width() as f64 / width as f64).min(image.height() as f64 / height as f64) * self.crop;
        let [across, down] = [width, height].map(|side| (side as f64 * zoom).round().max(1.0) as u32);
        let centre = image.crop_imm((image.width() - across) / 2, (image.height() - down) / 2, across, down);
        let pixels = centre.resize_exact(width, height, self.filter).into_rgb32f().into_raw();
        let [mean, std] = [self.mean, self.std].map(|channels| Tensor::from_vec(channels.to_vec(), [3]));
        ((Tensor::from_vec(pixels, [1, height as usize, width as usize, 3]) - mean) / std).permute((0, 3, 1, 2))
    }
}

fn read_image(path: &Path) -> Result<DynamicImage> {
    let mut decoder = ImageReader::open(path)?.with_guessed_format()?.into_decoder()?;
    image::Limits::default().reserve(decoder.total_bytes())?;
    let orientation = decoder.orientation()?;
    let mut image = DynamicImage::from_decoder(decoder)?;
    image.apply_orientation(orientation);
    Ok(image)
}

fn read_labels(path: &Path) -> Result<Vec<String>> {
    if path.extension().is_none_or(|extension| extension != "json") {
        return Ok(read_text(path)?.lines().map(str::to_owned).collect());
    }
    let config = read_json(path)?;
    Ok((0..).map_while(|class: usize| config["id2label"][class.to_string()].as_str().map(str::to_owned)).collect())
}

fn main() -> Result<()> {
    let args = Args::parse();
    let device = args.device.unwrap_or_else(Device::best);
    let image = read_image(&args.image).with_context(|| format!("cannot read {}", args.image.display()))?;
    let folder = locate(&args.model, &[])?;
    let model = ResNet::from_pretrained_with(&folder, PretrainedOptions::new().device(device))?;
    let config_path = folder.join("config.json");
    let config = read_json(&config_path)?;
    let preparation = Preparation::read(&config["pretrained_cfg"])
        .with_context(|| format!("{}: pretrained_cfg is unusable", config_path.display()))?;

    let chances = no_grad(|| model.forward(&preparation.apply(&image).to(device))).select(0, 0).softmax(0);
    let classes = chances.numel();
    let labels: Vec<String> = match &args.labels {
        Some(path) => {
            let labels = read_labels(path)?;
            ensure!(labels.len() == classes, "{} names {} classes, not {classes}", path.display(), labels.len());
            labels
        }
        None => from_value(config["label_names"].clone()).unwrap_or_default(),
    };
    let (chances, best) = chances.topk(SHOWN.min(classes), 0);
    for (chance, class) in chances.to_vec().into_iter().zip(best.to_data::<u32>()) {
        let name = labels.get(class as usize).map(|name| format!(": {name}")).unwrap_or_default();
        println!("{:5.1}%  class {class}{name}", 100.0 * chance);
    }
    Ok(())
}
