//! Saving and loading.

#[cfg(target_os = "linux")]
mod bombs;
pub mod forge;
#[cfg(target_os = "linux")]
mod fuzz;
#[cfg(target_os = "linux")]
mod kills;
#[cfg(target_os = "linux")]
pub mod limited;
mod ordinary;
#[cfg(unix)]
mod replacing;

use crate::support::*;
use oxyfuse::{
    models::{Gpt2, Gpt2Config},
    prelude::*,
};
use std::fs;

#[derive(Module)]
struct Model {
    layer: Linear,
    seen: Buffer,
    half: Buffer,
}

fn model() -> Model {
    let seen = Buffer::new(Tensor::from_data(vec![false; 3], [3]));
    Model { layer: Linear::new(3, 2), seen, half: Buffer::new(Tensor::zeros([]).to_dtype(DType::BF16)) }
        .to(Device::best())
}

fn filled() -> Model {
    let model = model();
    model.layer.weight.set(tensor(&[1.0, 4.0, 2.0, 5.0, 3.0, 6.0], [3, 2]).t());
    model.layer.bias.as_ref().unwrap().set(vector(&[-0.5f32, 0.25]));
    model.seen.set(vector(&[true, false, true]));
    model.half.set(vector(&[bf16::from_f32(1.5)]).slice(0));
    model
}

fn values(model: &Model) -> Vec<f32> {
    model.state_dict().values().flat_map(Tensor::to_vec).collect()
}

const FILLED: [f32; 12] = [1.5, -0.5, 0.25, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 1.0, 0.0, 1.0];

#[test]
fn what_is_saved_loads_and_replaces_the_file_whole() {
    let folder = tempfile::tempdir().unwrap();
    let (path, loaded) = (folder.path().join("modèle 1.safetensors"), model());
    save(&loaded, &path).unwrap();
    save(&filled(), &path).unwrap();
    load(&loaded, &path).unwrap();
    assert_eq!((values(&loaded), fs::read_dir(folder.path()).unwrap().count()), (FILLED.to_vec(), 1));
    assert_eq!(load_tensors(&path).unwrap()["half"].dtype(), DType::BF16);
}

#[test]
fn a_saved_file_always_has_the_same_bytes_and_the_format_that_transformers_asks_for() {
    let folder = tempfile::tempdir().unwrap();
    let (path, model) = (folder.path().join("model.safetensors"), filled());
    for _ in 0..20 {
        save(&model, &path).unwrap();
        assert!(fs::read(&path).unwrap()[8..].starts_with(br#"{"__metadata__":{"format":"pt","oxyfuse_format":"1"}"#));
    }
}

#[test]
fn a_file_of_format_1_loads() {
    let loaded = model();
    load(&loaded, "tests/fixtures/format-1.safetensors").unwrap();
    assert_eq!(values(&loaded), FILLED);
}

/// The fixture is a `Gpt2` whose tensors each count up from zero.
#[test]
fn a_file_of_format_2_loads() {
    let model = Gpt2::new(Gpt2Config::new().layers(1).heads(1).width(2).vocab(3).context(2));
    load(&model, "tests/fixtures/format-2.safetensors").unwrap();
    for value in model.state_dict().values() {
        assert_eq!(value.to_data::<u64>(), (0..value.numel() as u64).collect::<Vec<_>>());
    }
}

#[test]
fn a_saved_gpt2_has_the_published_layout_and_loads_as_its_state_dict() {
    let (folder, source) = (tempfile::tempdir().unwrap(), "tests/fixtures/pretrained/gpt2");
    let (path, model) = (folder.path().join("model.safetensors"), Gpt2::from_pretrained(source).unwrap());
    let model = model.to(Device::best());
    save(&model, &path).unwrap();
    fs::copy(format!("{source}/config.json"), folder.path().join("config.json")).unwrap();
    for state in [load_tensors(&path).unwrap(), Gpt2::from_pretrained(folder.path()).unwrap().state_dict()] {
        model.state_dict().iter().for_each(|(name, value)| assert_same(&state[name], value, 0.0));
    }
    // A file in the layout of the state dict, as `save` wrote in format 1.
    save_tensors(&model.state_dict(), &path).unwrap();
    let before = model.state_dict();
    load(&model, &path).unwrap();
    model.state_dict().iter().for_each(|(name, value)| assert_same(value, &before[name], 0.0));
}

#[test]
fn a_bad_file_is_an_error_that_names_it_and_the_cause() {
    let folder = tempfile::tempdir().unwrap();
    let (path, whole) =
        (folder.path().join("model.safetensors"), fs::read("tests/fixtures/format-1.safetensors").unwrap());
    let fails_with = |cause: &str| {
        let message = load(&model(), &path).unwrap_err().to_string();
        assert!(message.starts_with(path.to_str().unwrap()) && message.contains(cause), "{message}");
    };
    fails_with("os error 2");
    for broken in [&whole[..0], &whole[..20], &whole[..whole.len() - 1], b"this is some text, not a model"] {
        fs::write(&path, broken).unwrap();
        fails_with("not a whole safetensors file");
    }
    let (mut newer, key) = (whole.clone(), b"\"oxyfuse_format\":\"1");
    newer[whole.windows(key.len()).position(|window| window == key).unwrap() + key.len() - 1] = b'9';
    fs::write(&path, newer).unwrap();
    fails_with("version 9, which needs a newer oxyfuse");
    assert!(save(&model(), folder.path().join("absent/model")).unwrap_err().to_string().contains("absent"));
}

#[test]
fn what_could_not_be_loaded_again_is_not_saved() {
    let folder = tempfile::tempdir().unwrap();
    let (path, state) = (folder.path().join("a"), [("__metadata__".to_owned(), Tensor::ones([1]))].into());
    assert!(save_tensors(&state, &path).unwrap_err().to_string().contains("__metadata__") && !path.exists());
}

#[test]
fn safetensors_load_at_any_alignment_and_any_byte_but_zero_is_true() {
    let folder = tempfile::tempdir().unwrap();
    let header = br#"{"a": {"dtype": "BOOL", "shape": [3], "data_offsets": [0, 3]},
        "b": {"dtype": "I16", "shape": [2], "data_offsets": [3, 7]}}"#;
    for padding in ["", " "] {
        let file = forge::safetensors(&[header, padding.as_bytes()].concat(), &[0, 1, 7, 0, 1, 0xfe, 0xff]);
        fs::write(folder.path().join("a"), file).unwrap();
        let state = load_tensors(folder.path().join("a")).unwrap();
        assert_eq!((state["a"].to_data::<u8>(), state["b"].to_data::<i16>()), (vec![0, 1, 1], vec![256, -2]));
    }
}
