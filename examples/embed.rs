//! Prints a vector for each text, by a model of sentence-transformers.

#[path = "pretrained/source.rs"]
mod source;
#[path = "pretrained/text.rs"]
mod text;

use anyhow::Result;
use clap::Parser;
use oxyfuse::{
    models::{PretrainedOptions, SentenceEncoder},
    prelude::*,
};
use std::{io::Write, time::Instant};

/// Prints a JSON array on a line for each text. A text that is longer than the model was made for is cut.
#[derive(Parser)]
struct Args {
    /// A folder in the Hugging Face layout or, with the `hub` feature, a name such as sentence-transformers/all-MiniLM-L6-v2
    model: String,
    #[arg(required = true)]
    texts: Vec<String>,
    /// cpu, cuda, cuda:1 or wgpu [default: the best there is]
    #[arg(long)]
    device: Option<Device>,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let (folder, device) = (source::locate(&args.model)?, args.device.unwrap_or_else(Device::best));
    let model = SentenceEncoder::from_pretrained_with(&folder, PretrainedOptions::new().device(device))?;
    let (tokenizer, settings) =
        (text::open_tokenizer(&folder, Some(model.context()))?, folder.join("sentence_bert_config.json"));
    let lowers = settings.exists() && source::read_json(&settings)?["do_lower_case"] == true;
    let texts = Vec::from_iter(args.texts.iter().map(|text| if lowers { text.to_lowercase() } else { text.clone() }));

    let start = Instant::now();
    let vectors = model.embed(&text::encode(&tokenizer, &Vec::from_iter(texts.iter().map(String::as_str)))?)?;
    let (numbers, seconds) = (vectors.to_vec(), start.elapsed().as_secs_f64());
    for vector in numbers.chunks(vectors.size(1)) {
        writeln!(std::io::stdout(), "{}", serde_json::to_string(vector)?)?;
    }
    eprintln!("{} texts in {seconds:.3} s on {device}", texts.len());
    Ok(())
}
