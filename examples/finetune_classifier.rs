//! Fine-tunes a published model to label the texts of a CSV file, and saves it in the Hugging Face layout.

#[path = "pretrained/source.rs"]
mod source;
#[path = "pretrained/text.rs"]
mod text;

use anyhow::{Result, ensure};
use clap::Parser;
use oxyfuse::{
    models::{AutoTextModel, Head, Inputs, PretrainedOptions},
    prelude::*,
};
use std::{num::NonZero, path::PathBuf};

/// Trains all of a model under a new head. A tenth of the rows is held out.
#[derive(Parser)]
struct Args {
    /// A folder in the Hugging Face layout or, with the `hub` feature, a name such as distilbert/distilbert-base-uncased
    model: String,
    /// A table with a header
    file: PathBuf,
    /// The column of the texts
    #[arg(long, default_value = "text")]
    text: String,
    /// The column of their classes
    #[arg(long, default_value = "label")]
    label: String,
    #[arg(long, default_value = "3")]
    epochs: NonZero<usize>,
    #[arg(long, default_value = "16")]
    batch: NonZero<usize>,
    /// The most tokens of a text
    #[arg(long, default_value_t = 256, value_parser = clap::value_parser!(u16).range(8..))]
    context: u16,
    /// The highest learning rate
    #[arg(long, default_value_t = 5e-5)]
    lr: f64,
    /// The folder for the model
    #[arg(long, default_value = "out/classifier")]
    out: PathBuf,
    /// cpu, cuda, cuda:1 or wgpu [default: the best there is]
    #[arg(long)]
    device: Option<Device>,
}

fn main() -> Result<()> {
    let args = Args::parse();
    ensure!(args.lr > 0.0 && args.lr.is_finite(), "--lr must be positive");
    let (table, device) = (Table::open(&args.file)?, args.device.unwrap_or_else(Device::best));
    let (texts, (classes, labels)) = (table.texts(&args.text)?, table.classes(&args.label)?);
    ensure!(labels.len() > 1 && texts.len() >= 10, "{} needs at least ten rows and two classes", args.file.display());
    // A label that is misspelt is a class of its own, and shows here by its few rows.
    for (class, label) in (0i64..).zip(&labels) {
        println!("{} rows of {label:?}", classes.eq(class).sum().item());
    }
    std::fs::create_dir_all(&args.out)?;

    manual_seed(0);
    let folder = source::locate(&args.model)?;
    let model = AutoTextModel::from_pretrained_with(&folder, PretrainedOptions::new().device(device))?;
    let model = model.with_head(Head::Sequence, &labels)?;
    let tokenizer = text::open_tokenizer(&folder, Some(model.context().min(args.context.into())))?;
    let sample = |(ids, class): (Vec<u32>, i64)| {
        let ids = Tensor::from_data(ids.iter().map(|&id| i64::from(id)).collect(), [ids.len()]);
        (Tensor::full([ids.numel()], 1), ids, Tensor::scalar(class))
    };
    let mut samples = Vec::from_iter(text::encode(&tokenizer, &texts)?.into_iter().zip(classes.to_data()).map(sample));
    fastrand::Rng::with_seed(0).shuffle(&mut samples);
    let held_out = samples.split_off(samples.len() - samples.len() / 10);
    let [training, validation] = [samples, held_out].map(|samples| {
        let lengths = Vec::from_iter(samples.iter().map(|sample| sample.0.numel()));
        // Fewer lengths take fewer plans, but the padding must fit the model's positions.
        let multiple = if lengths.iter().all(|length| length.next_multiple_of(8) <= model.context()) { 8 } else { 1 };
        let padded = Padded::new(Samples(samples), &[0, model.padding_token(), 0]).multiple_of(multiple);
        DataLoader::new(padded, args.batch.get()).by_length(&lengths).device(device)
    });

    let (training, mut optimizer) = (training.shuffle(true), AdamW::new(model.parameters(), 0.0));
    let step = |(mask, ids, classes): &(Tensor, Tensor, Tensor)| {
        let logits = model.forward_with(Inputs::new(ids).mask(mask));
        Step::new(cross_entropy(&logits, classes)).outputs(&logits, classes)
    };
    let history = Trainer::with_step(&model, &mut optimizer, step)
        .epochs(args.epochs.get())
        .schedule(OneCycleLr::new(args.lr, args.epochs.get() * training.len()))
        .clip_grad_norm(1.0)
        .autocast(device.fastest_dtype()?)
        .metric(Metric::accuracy())
        .metric(Metric::f1(Average::Macro))
        .validation(&validation)
        .fit(&training)?;
    model.save_pretrained(&args.out)?;
    history.epochs.last().into_iter().for_each(|last| println!("{last}"));
    println!("wrote {}", args.out.display());
    Ok(())
}
