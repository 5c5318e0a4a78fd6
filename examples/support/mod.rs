//! What the examples that generate pictures share: their arguments, their training set, and writing a PNG.

use anyhow::{Context, Result, ensure};
use oxyfuse::prelude::*;
use std::{fs::File, io::BufWriter, num::NonZero, path::PathBuf};

pub const SIDE: usize = 28;
pub const PIXELS: usize = SIDE * SIDE;
/// A picture shows this many samples each way.
pub const GRID: usize = 8;
const BATCH: usize = 128;

/// Learns to draw, and writes a picture of its samples.
#[derive(clap::Parser)]
pub struct Args {
    /// A folder with the IDX files of MNIST or Fashion-MNIST [default: rings that it draws itself]
    #[arg(long)]
    data: Option<PathBuf>,
    #[arg(long, default_value = "20")]
    pub epochs: NonZero<usize>,
    /// cpu, cuda, cuda:1 or wgpu [default: the best there is]
    #[arg(long)]
    pub device: Option<Device>,
    /// The folder for the picture
    #[arg(long, default_value = "out")]
    out: PathBuf,
}

impl Args {
    /// Shuffled images of `[1, SIDE, SIDE]` from zero to one, each with a label.
    pub fn images(&self, device: Device) -> Result<DataLoader> {
        device.check()?;
        std::fs::create_dir_all(&self.out).with_context(|| format!("cannot create {}", self.out.display()))?;
        let Some(folder) = &self.data else { return Ok(batches(rings(8192), device)) };
        let images = Mnist::train(folder)?;
        let fits = images.len() >= BATCH && images.get(0).0.numel() == PIXELS;
        ensure!(fits, "{} must hold at least {BATCH} images of {SIDE} × {SIDE}", folder.display());
        Ok(batches(images, device))
    }

    /// Writes `GRID²` images from zero to one as a PNG.
    pub fn write_grid(&self, name: &str, images: &Tensor) -> Result<()> {
        let rows = images.reshape([GRID, GRID, SIDE, SIDE]).transpose(1, 2);
        let (pixels, path) = ((rows.clamp(0.0, 1.0) * 255.0).round().to_data::<u8>(), self.out.join(name));
        let write = || -> Result<()> {
            let side = (GRID * SIDE) as u32;
            let mut picture = png::Encoder::new(BufWriter::new(File::create(&path)?), side, side).write_header()?;
            picture.write_image_data(&pixels)?;
            Ok(picture.finish()?)
        };
        write().with_context(|| format!("cannot write {}", path.display()))?;
        println!("wrote {}", path.display());
        Ok(())
    }
}

fn batches(images: impl Dataset<Item = (Tensor, Tensor)> + 'static, device: Device) -> DataLoader {
    DataLoader::new(images, BATCH).shuffle(true).drop_last(true).device(device)
}

/// Rings of random sizes in random places, labelled with their radii.
fn rings(count: usize) -> TensorDataset {
    let [x, y] = [(); 2].map(|()| Tensor::uniform([count, 1, 1, 1], -0.2, 0.2));
    let (radius, line) = (Tensor::uniform([count, 1, 1, 1], 0.3, 0.7), Tensor::linspace(-1.0, 1.0, SIDE));
    let distance = ((&line - x).square() + (line.unsqueeze(1) - y).square()).sqrt();
    TensorDataset::new((2.0 - 12.0 * (distance - &radius).abs()).clamp(0.0, 1.0), radius)
}
