//! Classifies MNIST or Fashion-MNIST with the ready-made training loop.

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};
use oxyfuse::prelude::*;
use std::{num::NonZero, path::PathBuf};

const WHERE_TO_GET_IT: &str = "say where the data is with --data DIR.
That folder needs train-images-idx3-ubyte, train-labels-idx1-ubyte, t10k-images-idx3-ubyte and t10k-labels-idx1-ubyte,
gzipped or not. For Fashion-MNIST, download them from https://github.com/zalandoresearch/fashion-mnist, or on Debian
and Ubuntu run `apt install dataset-fashion-mnist` and pass --data /usr/share/datasets/fashion-mnist";

/// Classifies MNIST or Fashion-MNIST.
#[derive(Parser)]
struct Args {
    /// The folder with the four IDX files
    #[arg(long)]
    data: Option<PathBuf>,
    #[arg(long, value_enum, default_value = "mlp")]
    model: Model,
    #[arg(long, default_value = "3")]
    epochs: NonZero<usize>,
    /// cpu, cuda, cuda:1 or wgpu [default: the best there is]
    #[arg(long)]
    device: Option<Device>,
    /// The folder for mnist.safetensors, mnist.csv and mnist.svg
    #[arg(long, default_value = "out")]
    out: PathBuf,
}

#[derive(Clone, Copy, ValueEnum)]
enum Model {
    /// Two hidden layers of 512
    Mlp,
    /// Two stages of convolution, batch norm and pooling
    Cnn,
}

fn mlp() -> Sequential {
    let hidden = |inputs| Sequential::new().add(Linear::new(inputs, 512)).add(Relu);
    Sequential::new().add(Flatten::new()).add(hidden(784)).add(hidden(512)).add(Linear::new(512, 10))
}

fn cnn() -> Sequential {
    let stage = |inputs, outputs| {
        let convolved = Sequential::new().add(Conv2d::new(inputs, outputs, 3).padding(1));
        convolved.add(BatchNorm2d::new(outputs)).add(Relu).add(MaxPool2d::new(2))
    };
    Sequential::new().add(stage(1, 32)).add(stage(32, 64)).add(Flatten::new()).add(Linear::new(64 * 7 * 7, 10))
}

fn main() -> Result<()> {
    let args = Args::parse();
    let (data, epochs) = (args.data.context(WHERE_TO_GET_IT)?, args.epochs.get());
    let device = args.device.unwrap_or_else(Device::best);
    device.check()?;
    manual_seed(0);
    let training = DataLoader::new(Mnist::train(&data)?, 128).shuffle(true);
    let test = DataLoader::new(Mnist::test(&data)?, 128);
    anyhow::ensure!(!training.is_empty() && !test.is_empty(), "a set in {} has no images", data.display());

    let model = match args.model {
        Model::Mlp => mlp().to(device),
        Model::Cnn => cnn().to(device),
    };
    println!("{}", model.summary());
    let mut optimizer = AdamW::new(model.parameters(), 1e-3);
    let mut trainer = Trainer::new(&model, &mut optimizer, cross_entropy)
        .epochs(epochs)
        .schedule(CosineAnnealingLr::new(1e-3, epochs * training.len()))
        .metric(Metric::accuracy())
        .csv_log(args.out.join("mnist.csv"))
        .loss_plot(args.out.join("mnist.svg"));
    trainer.fit(&training)?;

    save(&model, args.out.join("mnist.safetensors"))?;
    println!("wrote mnist.safetensors, mnist.csv and mnist.svg in {}", args.out.display());
    println!("test accuracy {:.4}", trainer.evaluate(&test)?.metrics["accuracy"]);
    Ok(())
}
