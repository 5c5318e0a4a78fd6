//! A fine-tuning step of a model in the Hugging Face layout. `scripts/torch_tuning.py` writes the models, and has the same.

use crate::step::{Step, labels};
use anyhow::Result;
use oxyfuse::{models::*, prelude::*};
use std::path::Path;

/// Lengths fall evenly from the whole to a half.
fn padded(ids: &Tensor) -> Inputs {
    let (batch, length) = (ids.size(0), ids.size(1));
    let mask = (0..batch * length).map(|at| at % length < length - at / length * length / (2 * batch));
    Inputs::new(ids).mask(&Tensor::from_data(mask.collect(), ids.shape()).to(ids.device()))
}

fn tuned<M: Module + 'static>(model: M, dtype: DType, loss_of: impl Fn(&M) -> Tensor + 'static) -> Step {
    let mut optimizer = AdamW::new(model.parameters(), 1e-4);
    model.train();
    Box::new(move || {
        optimizer.zero_grad();
        let loss = autocast(dtype, || loss_of(&model));
        loss.backward();
        optimizer.step();
        Some(loss)
    })
}

pub fn step(folder: &Path, device: Device, dtype: DType) -> Result<Step> {
    let config: serde_json::Value = serde_json::from_slice(&std::fs::read(folder.join("config.json"))?)?;
    let options = PretrainedOptions::new().device(device);
    let tokens =
        |batch, length| labels(if device == Device::Cpu { [2, length / 8] } else { [batch, length] }, 1000, device);
    let loss = |logits: Tensor, next: &Tensor| cross_entropy(&logits.flatten(0, 1), &next.flatten(0, 1));
    Ok(match config["model_type"].as_str() {
        Some(family @ ("t5" | "whisper")) => {
            let next = tokens(if family == "t5" { 16 } else { 8 }, 128);
            let source = match family {
                "t5" => padded(&tokens(16, 512)),
                _ => Inputs::new(&Tensor::randn([next.size(0), 80, 3000]).to(device)),
            };
            tuned(AutoSeq2Seq::from_pretrained_with(folder, options)?, dtype, move |model| {
                loss(model.forward_with(source.clone(), &model.shift_right(&next)), &next)
            })
        }
        _ if config["architectures"][0].as_str().is_some_and(|class| class.ends_with("ForSequenceClassification")) => {
            let texts = padded(&tokens(32, 256));
            let classes = labels([texts.ids().size(0)], 2, device);
            tuned(AutoTextModel::from_pretrained_with(folder, options)?, dtype, move |model| {
                cross_entropy(&model.forward_with(texts.clone()), &classes)
            })
        }
        _ => {
            let ids = tokens(8, 1024);
            let next = ids.roll(-1, 1).slice_assign((.., -1), -100);
            tuned(AutoLanguageModel::from_pretrained_with(folder, options)?, dtype, move |model| {
                loss(model.forward(&ids), &next)
            })
        }
    })
}
