//! Fine-tunes a pretrained ResNet on a folder of images, and draws where it looks with Grad-CAM (Selvaraju and others, 2017).

#[path = "pretrained/source.rs"]
#[expect(dead_code, reason = "this reads no file of the model itself")]
mod source;

use anyhow::{Context, Result};
use clap::Parser;
use oxyfuse::{models::ResNet, prelude::*, vision::*};
use std::{num::NonZero, path::PathBuf, time::Instant};

const BATCH: usize = 64;
const SHOWN: usize = 8;

/// Learns the classes of a folder of images.
#[derive(Parser)]
struct Args {
    /// A folder with a folder of images for each class
    data: PathBuf,
    /// Another such folder to validate on [default: a tenth of the first]
    #[arg(long)]
    validation: Option<PathBuf>,
    /// A folder with one of timm's ResNets or, with the `hub` feature, its name
    #[arg(long, default_value = "timm/resnet18.a1_in1k")]
    model: String,
    /// The side that images are scaled to
    #[arg(long, default_value = "224")]
    size: NonZero<usize>,
    #[arg(long, default_value = "5")]
    epochs: NonZero<usize>,
    /// The threads that decode images
    #[arg(long, default_value = "4")]
    workers: usize,
    /// Only print how fast the images reach the device
    #[arg(long)]
    time_loader: bool,
    /// cpu, cuda, cuda:1 or wgpu [default: the best there is]
    #[arg(long)]
    device: Option<Device>,
    /// The folder for transfer.safetensors and grad-cam.png
    #[arg(long, default_value = "out")]
    out: PathBuf,
}

fn prepared(images: &Tensor) -> Tensor {
    standardize(images, IMAGENET_MEAN, IMAGENET_STD)
}

/// How much each pixel speaks for its image's likeliest class, from zero to one.
fn grad_cam(model: &ResNet, images: &Tensor) -> Tensor {
    let (logits, maps) = model.capture(&["layer4"], || model.forward(&prepared(images)));
    let weights = grad(&logits.max_dim(1), &[&maps[0]]).remove(0).mean_keepdim((2, 3));
    let heat = resize(&(&maps[0] * weights).sum_keepdim(1).relu().detach(), &images.shape()[2..]);
    &heat / heat.max_keepdim((2, 3)).clamp_min(1e-12)
}

fn main() -> Result<()> {
    let args = Args::parse();
    let (device, size, epochs) = (args.device.unwrap_or_else(Device::best), args.size.get(), args.epochs.get());
    device.check()?;
    manual_seed(0);
    let folder = ImageFolder::open(&args.data)?;
    let batches = |images| DataLoader::new(images, BATCH).num_workers(args.workers).device(device);
    let training = batches(folder.clone().random_resized_crop_within(size, [0.6, 1.0]))
        .shuffle(true)
        .augment(|(x, y)| (random_horizontal_flip(&x), y))
        .map(|(x, y)| (prepared(&x), y));
    if args.time_loader {
        return (0..3).try_for_each(|_| {
            let (start, mut epoch) = (Instant::now(), training.iter());
            while epoch.try_next()?.is_some() {}
            device.synchronize()?;
            println!("{:.0} images a second", folder.len() as f64 / start.elapsed().as_secs_f64());
            Ok(())
        });
    }
    let held = args.validation.map(|path| ImageFolder::open(path)?.with_classes(folder.classes())).transpose()?;
    let validation = held.clone().map(|held| batches(held.center_crop(size, 1.0)).map(|(x, y)| (prepared(&x), y)));

    let mut model = ResNet::from_pretrained(source::locate(&args.model)?)?;
    model.fc = Linear::new(model.fc.weight.tensor().size(1), folder.classes().len());
    let (model, weights) = (model.to(device), args.out.join("transfer.safetensors"));
    let mut optimizer = AdamW::new(model.parameters(), 0.0).weight_decay(0.05);
    let trainer = Trainer::new(&model, &mut optimizer, cross_entropy)
        .epochs(epochs)
        .schedule(OneCycleLr::new(2e-3, epochs * training.len()))
        .autocast(device.fastest_dtype()?)
        .metric(Metric::accuracy())
        .metric(Metric::f1(Average::Macro))
        .maximize("accuracy")
        .save_best(&weights);
    let history = match &validation {
        Some(loader) => trainer.validation(loader).fit(&training)?,
        None => trainer.validation_split(0.1).fit(&training)?,
    };
    println!("best: {}", history.best().context("no epoch has a score")?);
    load(&model, &weights)?;

    let shown = held.unwrap_or(folder).center_crop(size, 1.0);
    let indices = Vec::from_iter((0..SHOWN).map(|at| at * shown.len() / SHOWN));
    let images = to_float(&shown.try_batch(&indices, Pass::Evaluation)?.0.to(device));
    let (heat, path) = (grad_cam(&model, &images), args.out.join("grad-cam.png"));
    let marked = (&images + Tensor::cat(&[&heat, &(&heat * 0.0), &(1.0 - &heat)], 1)) * 0.5;
    let pixels = (Tensor::cat(&[images, marked], 2).permute((2, 0, 3, 1)) * 255.0).round().to_data::<u8>();
    image::save_buffer(&path, &pixels, (SHOWN * size) as u32, 2 * size as u32, image::ColorType::Rgb8)
        .with_context(|| format!("cannot write {}", path.display()))?;
    println!("wrote {} and {}", weights.display(), path.display());
    Ok(())
}
