//! Published models, which these tests download. `PUBLISHED_REFERENCE` names other logits than the fixture's.

use crate::{models::*, support::*};
use oxyfuse::{
    hub::Repo,
    models::{PretrainedOptions, ResNet},
    prelude::*,
};

const TOLERANCE: f64 = 2e-3;

fn reference() -> StateDict {
    let fixture = format!("{FIXTURES}/published.safetensors");
    load_tensors(std::env::var("PUBLISHED_REFERENCE").unwrap_or(fixture)).unwrap()
}

/// Where Linux tells how much memory the process has ever had, checks that against the model's size.
pub fn load_within_bounds<M: Module>(name: &str, load: impl FnOnce(&std::path::Path) -> Result<M>) -> M {
    let peak = || -> Option<f64> {
        let status = std::fs::read_to_string("/proc/self/status").ok()?;
        let kibibytes: f64 = status.split_once("VmHWM:")?.1.split_whitespace().next()?.parse().ok()?;
        Some(1024.0 * kibibytes)
    };
    let folder = Repo::new(name).download().unwrap();
    let (before, model) = (peak(), load(&folder).unwrap());
    let bytes: usize = model.parameters().iter().map(|parameter| 4 * parameter.tensor().numel()).sum();
    if let Some(ratio) = before.zip(peak()).map(|(before, after)| (after - before) / bytes as f64) {
        println!("{name}: loading took {ratio:.3} times its {bytes} bytes");
        assert!(ratio < 1.2);
    }
    model.to(Device::best())
}

fn check_logits(name: &str, actual: &[f32], expected: &Tensor) {
    let error = (Tensor::from_vec(actual.to_vec(), expected.shape()) - expected).abs().max().item();
    println!("{name}: {} logits are within {error:.1e}", actual.len());
    assert!(error < TOLERANCE);
}

fn check_language_model(name: &str, is_gpt2: bool) {
    alone(&[], || {
        let model = load_within_bounds(name, |folder| open(is_gpt2, folder, PretrainedOptions::new()));
        let reference = reference();
        let [ids, logits, greedy] = ["ids", "logits", "greedy"].map(|key| &reference[&format!("{name}.{key}")]);
        let all = no_grad(|| model.forward(&ids.to(Device::best()))).to_vec();
        check_logits(name, &all.into_iter().step_by(reference["stride"].item() as usize).collect::<Vec<_>>(), logits);
        let tokens = generate(&*model, &[ids.to_data::<u32>()], GenerateOptions::new(32).stop_tokens(&[])).unwrap();
        assert_eq!(tokens, [greedy.to_data::<u32>()]);
    });
}

fn check_resnet(name: &str) {
    alone(&[], || {
        let model = load_within_bounds(name, |folder| ResNet::from_pretrained(folder));
        let logits = no_grad(|| model.forward(&wave(&[1, 3, 224, 224], 0).to(Device::best())));
        check_logits(name, &logits.to_vec(), &reference()[&format!("{name}.logits")]);
    });
}

#[test]
#[ignore = "downloads 350 MB"]
fn distilgpt2_matches_transformers() {
    check_language_model("distilbert/distilgpt2", true);
}

#[test]
#[ignore = "downloads 550 MB"]
fn gpt2_matches_transformers() {
    check_language_model("openai-community/gpt2", true);
}

#[test]
#[ignore = "downloads 270 MB"]
fn smollm2_matches_transformers() {
    check_language_model("HuggingFaceTB/SmolLM2-135M-Instruct", false);
}

#[test]
#[ignore = "downloads 50 MB"]
fn resnet18_matches_timm() {
    check_resnet("timm/resnet18.a1_in1k");
}

#[test]
#[ignore = "downloads 100 MB"]
fn resnet50_matches_timm() {
    check_resnet("timm/resnet50.a1_in1k");
}
