//! Prints the five likeliest classes of an image, by any published classifier.

#[path = "pretrained/source.rs"]
mod source;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use image::{DynamicImage, ImageDecoder, ImageReader};
use oxyfuse::{
    models::{AutoImageModel, ImageProcessor, PretrainedOptions},
    prelude::*,
};
use source::{locate, read_json, read_text};
use std::path::{Path, PathBuf};

const SHOWN: usize = 5;

/// Classifies a JPEG or PNG image.
#[derive(Parser)]
struct Args {
    /// A folder in the Hugging Face layout or, with the `hub` feature, a name such as google/vit-base-patch16-224
    model: String,
    image: PathBuf,
    /// The classes' names, one a line, or a config.json with `id2label` [default: the model's own, or else numbers]
    #[arg(long)]
    labels: Option<PathBuf>,
    /// cpu, cuda, cuda:1 or wgpu [default: the best there is]
    #[arg(long)]
    device: Option<Device>,
}

/// `[3, height, width]` bytes, upright.
fn read_image(path: &Path) -> Result<Tensor> {
    let mut decoder = ImageReader::open(path)?.with_guessed_format()?.into_decoder()?;
    image::Limits::default().reserve(decoder.total_bytes())?;
    let orientation = decoder.orientation()?;
    let mut image = DynamicImage::from_decoder(decoder)?;
    image.apply_orientation(orientation);
    let shape = [image.height() as usize, image.width() as usize, 3];
    Ok(Tensor::from_data(image.into_rgb8().into_raw(), shape).permute((2, 0, 1)))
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
    let folder = locate(&args.model)?;
    let model = AutoImageModel::from_pretrained_with(&folder, PretrainedOptions::new().device(device))?;
    let classes = model.config().labels().len();
    ensure!(classes > 0, "{} has no classifier", args.model);
    let pixels = ImageProcessor::from_pretrained(&folder)?.apply(&image).unsqueeze(0);

    let chances = no_grad(|| model.forward(&pixels.to(device))).select(0, 0).softmax(0);
    let labels: Vec<String> = match &args.labels {
        Some(path) => {
            let labels = read_labels(path)?;
            ensure!(labels.len() == classes, "{} names {} classes, not {classes}", path.display(), labels.len());
            labels
        }
        None => model.config().labels().to_vec(),
    };
    let (chances, best) = chances.topk(SHOWN.min(classes), 0);
    for (chance, class) in chances.to_vec().into_iter().zip(best.to_data::<u32>()) {
        let name = Some(&labels[class as usize]).filter(|name| **name != format!("LABEL_{class}"));
        let name = name.map(|name| format!(": {name}")).unwrap_or_default();
        println!("{:5.1}%  class {class}{name}", 100.0 * chance);
    }
    Ok(())
}
