//! Folders that are odd, wrong or large.

use super::*;
use crate::support::*;
use oxyfuse::models::ResNet;
use serde_json::{Value, json};
use std::{fs, path::Path};
use tempfile::TempDir;

/// On a path that is not ASCII.
pub fn copy_of(name: &str) -> TempDir {
    let folder = tempfile::Builder::new().prefix("modèle 模型 ").tempdir().unwrap();
    for entry in fs::read_dir(format!("{FIXTURES}/{name}")).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
    }
    folder
}

pub fn edit(path: &Path, change: impl FnOnce(&mut Value)) {
    let mut json = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    change(&mut json);
    fs::write(path, serde_json::to_string_pretty(&json).unwrap()).unwrap();
}

#[track_caller]
fn assert_refused(name: &str, folder: &TempDir, file: &str, cause: &str) {
    let message = open(name == "gpt2", folder, on_best()).err().expect(cause).to_string();
    assert!(message.starts_with(folder.path().join(file).to_str().unwrap()) && message.contains(cause), "{message}");
}

fn logits_from(name: &str, folder: &TempDir) -> Tensor {
    open(name == "gpt2", folder, on_best()).unwrap().forward(&expected(name, "ids").to(Device::best()))
}

#[test]
fn a_config_with_a_byte_order_mark_and_crlf_reads_like_a_clean_one() {
    let folder = copy_of("llama");
    for path in ["config.json", "model.safetensors.index.json"].map(|file| folder.path().join(file)) {
        fs::write(&path, format!("\u{feff}{}", fs::read_to_string(&path).unwrap().replace('\n', "\r\n"))).unwrap();
    }
    assert_same(&logits_from("llama", &folder), &expected("llama", "logits"), 2e-5);
}

#[test]
fn numbers_that_only_python_writes_are_refused_only_where_they_matter() {
    let (folder, config) = (copy_of("llama"), fs::read_to_string(format!("{FIXTURES}/llama/config.json")).unwrap());
    let end_with = |entries: &str| {
        let text = format!("{}, {entries}}}", config.trim_end().strip_suffix('}').unwrap());
        fs::write(folder.path().join("config.json"), text).unwrap();
    };
    end_with(r#""a": [Infinity, -Infinity, NaN, {"__float__": "NaN"}], "b": 1000000000000000019884624838656"#);
    assert_same(&logits_from("llama", &folder), &expected("llama", "logits"), 2e-5);
    end_with(r#""rms_norm_eps": NaN"#);
    assert_refused("llama", &folder, "config.json", "rms_norm_eps is NaN");
}

#[test]
fn rotary_settings_read_as_transformers_4_wrote_them() {
    let folder = copy_of("llama3");
    edit(&folder.path().join("config.json"), |config| {
        config["rope_scaling"] = config["rope_parameters"].take();
        config["rope_theta"] = config["rope_scaling"]["rope_theta"].take();
    });
    assert_same(&logits_from("llama3", &folder), &expected("llama3", "logits"), 2e-5);
}

#[test]
fn an_unsupported_or_lying_config_is_an_error_that_names_the_value() {
    const WEIGHTS: &str = "model.safetensors";
    let cases = [
        ("gpt2", "model_type", json!("bert"), "config.json", "model_type is \"bert\""),
        ("gpt2", "model_type", json!(null), "config.json", "model_type is missing"),
        ("gpt2", "activation_function", json!("prelu"), "config.json", "activation_function is \"prelu\""),
        ("gpt2", "scale_attn_by_inverse_layer_idx", json!("yes"), "config.json", "layer_idx is \"yes\""),
        ("gpt2", "sliding_window", json!(8), "config.json", "sliding_window is 8"),
        ("gpt2", "layer_norm_epsilon", json!({"__float__": "NaN"}), "config.json", "layer_norm_epsilon is {"),
        ("gpt2", "eos_token_id", json!([2, "3"]), "config.json", "eos_token_id is [2,"),
        ("gpt2", "transformers_weights", json!("../other"), "config.json", "must be a file in the folder"),
        ("gpt2", "tie_word_embeddings", json!(false), WEIGHTS, "lm_head.weight is missing"),
        ("gpt2", "n_head", json!(3), "config.json", "3 heads do not divide a width of 16"),
        ("gpt2", "n_head", json!(0), "config.json", "n_head is 0"),
        ("gpt2", "n_embd", json!("16"), "config.json", "n_embd is \"16\""),
        ("gpt2", "resid_pdrop", json!(2), "config.json", "resid_pdrop is 2"),
        ("gpt2", "vocab_size", json!(1u64 << 60), "config.json", "vocab_size is 1152921504606846976"),
        ("gpt2", "n_embd", json!(1 << 22), WEIGHTS, "is [48] but must be [12582912]"),
        ("gpt2", "n_layer", json!(1_000_000), WEIGHTS, "too few for 1000000 layers"),
        ("gpt2", "n_layer", json!(3), WEIGHTS, "h.2.attn.c_attn.bias is missing"),
        ("gpt2", "n_layer", json!(1), WEIGHTS, "no place for transformer.h.1."),
        ("llama3", "hidden_act", json!("xielu"), "config.json", "hidden_act is \"xielu\""),
        ("llama3", "partial_rotary_factor", json!(0.5), "config.json", "partial_rotary_factor is 0.5"),
        ("llama3", "layer_types", json!(["full_attention", "sliding_attention"]), "config.json", "layer_types is ["),
        ("llama3", "per_layer_config", json!({"0": {"head_dim": 4}}), "config.json", "per_layer_config is {"),
        ("llama3", "rope_scaling", json!({"type": "longrope", "short_factor": [1]}), "config.json", "has 1 numbers"),
        ("llama3", "rope_scaling", json!({"type": "su"}), "config.json", "rope_scaling.type is \"su\""),
        ("llama3", "rope_parameters", json!({"rope_type": "linear"}), "config.json", "parameters.factor is missing"),
        (
            "llama3",
            "quantization_config",
            json!({"bits": 4}),
            "config.json",
            "quantization_config.quant_method is missing",
        ),
        ("llama3", "head_dim", json!(1 << 22), "config.json", "more than a layer can be"),
        ("llama3", "mlp_bias", json!(false), WEIGHTS, "no place for model.layers.0.mlp.down_proj.bias"),
        ("llama", "tie_word_embeddings", json!(false), "model.safetensors.index.json", "lm_head.weight is missing"),
    ];
    for (name, key, value, file, cause) in cases {
        let folder = copy_of(name);
        edit(&folder.path().join("config.json"), |config| config[key] = value);
        assert_refused(name, &folder, file, cause);
    }
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("config.json"), r#"{"architecture": "resnet50d"}"#).unwrap();
    assert!(ResNet::from_pretrained(&folder).unwrap_err().to_string().contains("architecture is \"resnet50d\""));
}

#[test]
fn a_missing_or_broken_file_is_an_error_that_names_it() {
    let folder = copy_of("gpt2");
    let [config, weights] = ["config.json", "model.safetensors"].map(|file| folder.path().join(file));
    let whole = fs::read(&weights).unwrap();
    fs::write(&weights, &whole[..whole.len() - 1]).unwrap();
    assert_refused("gpt2", &folder, "model.safetensors", "not a whole safetensors file");
    let mut integers = whole.clone();
    integers[whole.windows(5).position(|window| window == b"\"F32\"").unwrap() + 1] = b'I';
    fs::write(&weights, integers).unwrap();
    assert_refused("gpt2", &folder, "model.safetensors", "is i32, and weights that are quantised so");
    fs::remove_file(&weights).unwrap();
    assert_refused("gpt2", &folder, "model.safetensors", "os error 2");
    for text in ["", "[1]", "{\"n_layer\": "] {
        fs::write(&config, text).unwrap();
        assert_refused("gpt2", &folder, "config.json", "not a JSON object");
    }

    let (folder, index) = (copy_of("llama"), "model.safetensors.index.json");
    for (shard, file, cause) in [("absent", "absent", "os error 2"), ("../other", index, "the name of a file")] {
        edit(&folder.path().join(index), |index| index["weight_map"]["model.norm.weight"] = json!(shard));
        assert_refused("llama", &folder, file, cause);
    }
}

#[test]
fn loading_computes_no_initial_values() {
    alone(&[], || {
        let model = Llama::from_pretrained(format!("{FIXTURES}/llama")).unwrap();
        let (parameters, stats) = (model.parameters(), Device::Cpu.stats());
        // One cast from bf16 each, and nothing is left to compute.
        assert_eq!(stats.launches as usize, parameters.len());
        parameters.iter().for_each(|parameter| drop(parameter.tensor().to_vec()));
        assert_eq!(Device::Cpu.stats().launches, stats.launches);
    });
}
