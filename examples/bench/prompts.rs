//! A language model after long prompts: a Llama of 1B unless another is asked for. The CPU gets a far smaller one.

use crate::{
    pretraining::{VOCAB, llama_config},
    step::{Case, SETTLING_RUNS, Step, drawn_on, labels, settle},
};
use clap::Args;
use oxyfuse::{
    models::{AutoLanguageModel, Llama, PretrainedOptions},
    prelude::*,
};
use serde_json::json;
use std::path::PathBuf;

/// In each window of timing. They are counted, since each lengthens the text.
const DECODED_TOKENS: usize = 16;
/// Enough for settling, the warm-up and all the windows.
const ALL_DECODED_TOKENS: usize = SETTLING_RUNS + 8 * DECODED_TOKENS;

#[derive(Args, Clone)]
pub struct Served {
    /// For `fine-tune`, `infer`, `first-token` and `next-token`: a model's folder, or its GGUF or ONNX file
    #[arg(long)]
    pub pretrained: Option<PathBuf>,
    /// Or a Llama of 8B
    #[arg(long, conflicts_with = "pretrained")]
    pub large: bool,
    /// Quantise the model
    #[arg(long, value_parser = clap::value_parser!(u8).range(2..=8))]
    bits: Option<u8>,
    /// Let quantised layers round their inputs to 8 bits
    #[arg(long)]
    round_activations: bool,
}

impl Served {
    /// With the size of its vocabulary.
    pub fn model(&self, device: Device, dtype: DType, context: usize) -> (Box<dyn LanguageModel>, usize) {
        let config = llama_config(device, self.large).context(context);
        let (model, vocab): (Box<dyn LanguageModel>, _) = match &self.pretrained {
            Some(path) => {
                let model =
                    AutoLanguageModel::from_pretrained_with(path, PretrainedOptions::new().device(device).dtype(dtype));
                let model = model.unwrap_or_else(|error| panic!("{error}"));
                let vocab = model.config().json()["vocab_size"].as_u64().expect("the config has a vocab_size");
                (Box::new(model), vocab as usize)
            }
            None => (Box::new(drawn_on(Llama::new(config), device, dtype)), VOCAB),
        };
        if let Some(bits) = self.bits {
            quantize(&model, Quantization::bits(bits)).unwrap_or_else(|error| panic!("{error}"));
        }
        round_activations(&model, self.round_activations);
        model.eval();
        (model, vocab)
    }
}

/// One batch, with a prompt of each length.
pub fn first_token(served: Served, device: Device, dtype: DType, lengths: &[usize]) -> Case {
    let own = lengths.to_vec();
    let build = move || -> Step {
        let (model, vocab) = served.model(device, dtype, own.iter().max().unwrap_or(&0) + 1);
        let prompt = |&length: &usize| (0..length).map(|at| ((at * at + length) % vocab) as u32).collect();
        let prompts: Vec<Vec<u32>> = own.iter().map(prompt).collect();
        Box::new(move || {
            generate(&*model, &prompts, GenerateOptions::new(1)).unwrap_or_else(|error| panic!("{error}"));
            None
        })
    };
    Case { fields: json!({ "length": lengths }), ..Case::new(build) }
}

/// The last greedy tokens of some texts that end at about this length.
pub fn next_token(served: Served, device: Device, dtype: DType, [texts, length]: [usize; 2]) -> Case {
    let build = move || {
        let ((model, vocab), mut cache) = (served.model(device, dtype, length + ALL_DECODED_TOKENS), KvCache::new());
        let mut ids = labels([texts, length.saturating_sub(ALL_DECODED_TOKENS).max(1)], vocab, device);
        let mut step: Step = Box::new(move || {
            ids = no_grad(|| model.next_logits(&ids, &mut cache)).argmax_dim(1).reshape((texts, 1));
            realize(&[&ids]);
            None
        });
        settle(&mut step, device);
        step
    };
    Case { fields: json!({ "length": length }), steps: Some(DECODED_TOKENS), ..Case::new(build) }
}
