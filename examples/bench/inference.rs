//! A run of a text or image model, from its folder or from its ONNX file. `scripts/onnx_speed.py` writes both.

use crate::step::{Step, labels};
use anyhow::Result;
use oxyfuse::{models::*, prelude::*};
use std::path::Path;

const TOKENS: usize = 128;
const SIDE: usize = 224;

fn read(output: impl Fn() -> Tensor + 'static) -> Step {
    Box::new(move || {
        no_grad(&output).to_data::<f32>();
        None
    })
}

pub fn step(path: &Path, device: Device, batch: usize) -> Result<Step> {
    let (ids, mask) = (labels([batch, TOKENS], 1000, device), Tensor::full([batch, TOKENS], 1i64).to(device));
    let images = Tensor::randn([batch, 3, SIDE, SIDE]).to(device);
    #[cfg(feature = "onnx")]
    if path.is_file() {
        let model = oxyfuse::onnx::Model::load(path)?.to(device);
        let mut inputs = StateDict::from(
            [("input_ids", ids), ("attention_mask", mask), ("pixel_values", images)].map(|(name, x)| (name.into(), x)),
        );
        inputs.retain(|name, _| model.inputs().iter().any(|port| port.name == *name));
        model.run(&inputs)?;
        return Ok(read(move || model.run(&inputs).expect("it ran before")[&model.outputs()[0].name].clone()));
    }
    let config: serde_json::Value = serde_json::from_slice(&std::fs::read(path.join("config.json"))?)?;
    let options = PretrainedOptions::new().device(device);
    Ok(if config["vocab_size"].is_null() {
        let model = AutoImageModel::from_pretrained_with(path, options)?;
        read(move || model.forward(&images))
    } else {
        let model = AutoTextModel::from_pretrained_with(path, options)?;
        read(move || model.forward_with(Inputs::new(&ids).mask(&mask)))
    })
}
