//! Models that are configured or stored in other ways, against what `scripts/variants_reference.py` writes.

use super::{folders::copy_of, *};
use crate::support::*;
use oxyfuse::models::{ResNet, ResNetConfig};
use serde_json::{Map, Value, json};
use std::{fs, path::Path};
use tempfile::TempDir;

const PROMPT: [u32; 5] = [3, 14, 15, 9, 26];

fn read_json(path: impl AsRef<Path>) -> Map<String, Value> {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

pub fn reference() -> StateDict {
    load_tensors(format!("{FIXTURES}/variants.safetensors")).unwrap()
}

/// The script's `write_folder`.
fn folder_of(variant: &Value) -> TempDir {
    let (base, folder) = (Path::new(FIXTURES).join(variant["base"].as_str().unwrap()), tempfile::tempdir().unwrap());
    let mut config = read_json(base.join("config.json"));
    config.extend(variant["config"].as_object().cloned().unwrap_or_default());
    fs::write(folder.path().join("config.json"), json!(config).to_string()).unwrap();
    if let Some(generation) = variant.get("generation") {
        fs::write(folder.path().join("generation_config.json"), generation.to_string()).unwrap();
    }
    let files = fs::read_dir(base).unwrap().map(|entry| entry.unwrap().path());
    let shards = files.filter(|path| path.extension().unwrap() == "safetensors");
    let mut state: StateDict = shards.flat_map(|path| load_tensors(path).unwrap()).collect();
    for (name, source) in variant["copy"].as_object().into_iter().flatten() {
        state.insert(name.clone(), &state[source[0].as_str().unwrap()] * source[1].as_f64().unwrap());
    }
    state.retain(|name, _| !variant["drop"].as_array().is_some_and(|names| names.contains(&json!(name))));
    let bare = |name: &str| name.strip_prefix(variant["strip"].as_str().unwrap_or("")).unwrap_or(name).to_owned();
    let state = state.into_iter().map(|(name, value)| (bare(&name), value)).collect();
    save_tensors(&state, folder.path().join(variant["file"].as_str().unwrap_or("model.safetensors"))).unwrap();
    folder
}

fn check_variants(prefix: &str) {
    let (mut variants, reference) = (read_json(format!("{FIXTURES}/variants.json")), reference());
    variants.retain(|name, _| name.starts_with(prefix));
    assert!(!variants.is_empty());
    for (name, variant) in variants {
        println!("{name}");
        let (base, result) = (variant["base"].as_str().unwrap(), |key| &reference[&format!("{name}.{key}")]);
        let model = open(base == "gpt2", folder_of(&variant), on_best()).unwrap();
        let tokens = generate(&*model, &[PROMPT], GenerateOptions::new(12)).unwrap();
        assert_eq!(tokens, [result("greedy").to_data::<u32>()]);
        let is_training = variant["training"] == true;
        if is_training {
            model.train();
        }
        let logits = model.forward(&expected(base, "ids").to(Device::best()));
        assert_same(&logits.mean_dim(1), result("logits"), 2e-5);
        if is_training {
            logits.square().mean().backward();
            assert_same(&model.parameters()[0].grad().unwrap().sum_dim(1), result("gradient"), 2e-5);
        }
    }
}

#[test]
fn each_setting_and_layout_of_a_llama_gives_the_results_of_transformers() {
    check_variants("llama");
}

#[test]
fn each_setting_and_layout_of_a_gpt2_gives_the_results_of_transformers() {
    check_variants("gpt2");
}

#[test]
fn each_rotary_scaling_gives_the_results_of_transformers() {
    check_variants("rope");
}

#[test]
fn each_activation_gives_the_results_of_transformers() {
    check_variants("activation");
}

#[test]
fn the_models_stop_tokens_hold_unless_the_caller_names_others() {
    check_variants("stops");
    let variant = &read_json(format!("{FIXTURES}/variants.json"))["stops_of_the_generation_config"];
    let (model, options) = (open(false, folder_of(variant), on_best()).unwrap(), GenerateOptions::new(12));
    let run = |options| generate(&*model, &[PROMPT], options).unwrap().remove(0);
    let whole = expected("llama", "greedy").to_data::<u32>();
    assert_eq!(run(options.clone().stop_tokens(&[])), whole);
    assert_eq!(run(options.clone().stop_tokens(&whole[..1])), whole[..1]);
    assert_eq!(run(options.clone().beams(3)), run(options.beams(3).stop_tokens(&model.stop_tokens()[1..])));
}

#[test]
fn a_model_that_is_not_causal_ignores_padding() {
    let variant = &read_json(format!("{FIXTURES}/variants.json"))["llama_not_causal"];
    let (model, prompts) = (open(false, folder_of(variant), on_best()).unwrap(), [&PROMPT[..], &[20, 4, 11]]);
    let alone = prompts.map(|prompt| generate(&*model, &[prompt], GenerateOptions::new(8)).unwrap().remove(0));
    assert_eq!(generate(&*model, &prompts, GenerateOptions::new(8)).unwrap(), alone);
}

#[test]
fn pytorchs_files_load_whole_and_in_shards() {
    for unused in ["pytorch_model.bin.index.json", "pytorch_model.bin"] {
        let folder = copy_of("llama_bin");
        fs::remove_file(folder.path().join(unused)).unwrap();
        let model = open(false, &folder, on_best()).unwrap();
        assert_same(&model.forward(&expected("llama", "ids").to(Device::best())), &expected("llama", "logits"), 2e-5);
        assert!(!model.state_dict().contains_key("lm_head.weight"));
    }
}

#[test]
fn a_resnet_takes_its_sizes_from_wherever_timm_does() {
    let (model, folder) = (ResNet::new(ResNetConfig::new(18).channels(1).classes(3)), tempfile::tempdir().unwrap());
    let stored = model.state_dict().into_iter().filter(|(name, _)| !name.ends_with("num_batches_tracked"));
    let stored = stored.map(|(name, value)| (format!("timm_model.{name}"), value));
    save_tensors(&stored.collect(), folder.path().join("model.safetensors")).unwrap();
    let load = |settings: &str| {
        let config = format!(r#"{{"architecture": "resnet18.a1_in1k", {settings}}}"#);
        fs::write(folder.path().join("config.json"), config).unwrap();
        ResNet::from_pretrained(&folder)
    };
    for settings in [
        r#""pretrained_cfg": {"num_classes": 3, "input_size": [1, 8, 8]}"#,
        r#""num_classes": 3, "model_args": {"in_chans": 1}, "pretrained_cfg": {"num_classes": 9, "input_size": [3, 8, 8]}"#,
    ] {
        let (loaded, saved) = (load(settings).unwrap().state_dict(), model.state_dict());
        ["conv1.weight", "fc.weight", "bn1.num_batches_tracked"]
            .iter()
            .for_each(|&name| assert_same(&loaded[name], &saved[name], 0.0));
    }
    for (key, value) in [("output_stride", "8"), ("drop_rate", "0.5"), ("global_pool", "\"max\"")] {
        let message = load(&format!(r#""model_args": {{"{key}": {value}}}"#)).unwrap_err().to_string();
        assert!(message.contains(&format!("model_args.{key} is {value}")), "{message}");
    }
}
