//! Low-rank adapters.

use super::{
    folders::{copy_of, edit},
    variants::reference,
    *,
};
use crate::support::*;
use serde_json::json;
use std::{fs, sync::Arc};

fn logits(model: &dyn Network) -> Tensor {
    model.forward(&expected("llama3", "ids").to(Device::best()))
}

fn names(module: &impl Module) -> Vec<String> {
    module.state_dict().into_keys().collect()
}

#[test]
fn an_adapter_adds_its_scaled_product() {
    let layer = Linear::new(2, 2).bias(false).to(Device::best());
    layer.weight.set(tensor(&[1.0, 0.0, 0.0, 1.0], [2, 2]));
    let (lora, x) = (Lora::attach(&layer, LoraOptions::new(1).alpha(3.0)), tensor(&[1.0, 2.0], [2]));
    assert_eq!(names(&layer), ["lora_A.weight", "lora_B.weight", "lora_scale", "weight"]);
    assert_close(&layer.forward(&x), &[1.0, 2.0], 0.0);
    lora.parameters()[0].set(tensor(&[1.0, 10.0], [1, 2]));
    lora.parameters()[1].set(tensor(&[1.0, -2.0], [2, 1]));
    assert_close(&layer.forward(&x), &[64.0, -124.0], 0.0);
    lora.merge();
    assert_eq!(names(&layer), ["weight"]);
    assert_close(&layer.weight.tensor(), &[4.0, 30.0, -6.0, -59.0], 0.0);
}

fn assert_same_state(actual: &StateDict, expected: &StateDict) {
    assert!(actual.keys().eq(expected.keys()));
    expected.iter().for_each(|(name, value)| assert_same(&actual[name], value, 0.0));
}

#[test]
fn adapters_train_alone_then_save_load_merge_and_come_off() {
    let (model, folder) = (small("llama3"), tempfile::tempdir().unwrap());
    let (base, before, path) = (model.state_dict(), logits(&*model), folder.path().join("lora.safetensors"));
    let lora = Lora::attach(&model, LoraOptions::new(4).alpha(8.0).dropout(0.1).targets(&["v_proj", "1.mlp.up_proj"]));
    assert_eq!(lora.parameters().len(), 6);
    let (targets, mut optimizer) = (vector(&[7i64; 40]), AdamW::new(model.parameters(), 2e-2));
    for _ in 0..30 {
        optimizer.zero_grad();
        cross_entropy(&logits(&*model).flatten(0, 1), &targets).backward();
        optimizer.step();
    }
    model.eval();
    let after = logits(&*model);
    let [old, new] = [&before, &after].map(|logits| cross_entropy(&logits.flatten(0, 1), &targets).item());
    assert!(new < old - 1.0, "the loss went from {old} to {new}");
    let state = model.state_dict();
    base.iter().for_each(|(name, value)| assert_same(&state[name], value, 0.0));

    save(&lora, &path).unwrap();
    assert_eq!(load_tensors(&path).unwrap().len(), 9);
    lora.remove();
    assert_same_state(&model.state_dict(), &base);
    // Weights are exact and logits are not: on CUDA, timing may have changed a matmul's algorithm since.
    assert_same(&logits(&*model), &before, 1e-5);
    let loaded = Lora::load(&model, &path).unwrap();
    assert_same_state(&model.state_dict(), &state);
    assert_same(&logits(&*model), &after, 1e-5);
    loaded.merge();
    assert_eq!(names(&model), base.into_keys().collect::<Vec<_>>());
    assert_same(&logits(&*model), &after, 1e-4);
}

#[test]
fn a_half_precision_layer_gets_an_f32_adapter() {
    let layer = Linear::new(4, 3).to(Device::best()).to_dtype(DType::BF16);
    let lora = Lora::attach(&layer, LoraOptions::new(2));
    let y = layer.forward(&tensor(&[1.0; 4], [4]).to_dtype(DType::BF16));
    y.sum().backward();
    assert_eq!((y.dtype(), lora.parameters()[1].grad().unwrap().dtype()), (DType::BF16, DType::F32));
    assert!(layer.weight.grad().is_none());
}

#[test]
fn a_shared_layer_gets_one_adapter_and_a_tied_weight_is_not_merged() {
    let layer = Arc::new(Linear::new(3, 3));
    let lora = Lora::attach(&Sequential::new().add(layer.clone()).add(layer.clone()), LoraOptions::new(1));
    assert_eq!(names(&lora), ["0.lora_A.weight", "0.lora_B.weight", "0.lora_scale"]);
    lora.merge();

    let mut embedding = Embedding::new(3, 3);
    embedding.weight = layer.weight.clone();
    let lora = Lora::attach(&Sequential::new().add(embedding).add(layer), LoraOptions::new(1));
    assert!(panic_of(|| lora.merge()).contains("the weight of \"1\" is tied"));
}

#[test]
fn adapters_that_do_not_fit_change_nothing() {
    let build = |inputs, outputs| Sequential::new().add(Linear::new(inputs, outputs));
    let (model, folder) = (build(3, 2), tempfile::tempdir().unwrap());
    let (path, options) = (folder.path().join("lora.safetensors"), || LoraOptions::new(1));
    assert!(panic_of(|| Lora::attach(&model, options().targets(&["proj"]))).contains("ends in \"proj\""));
    let refused = |cause: &str| {
        let message = Lora::load(&model, &path).unwrap_err().to_string();
        assert!(message.starts_with(path.to_str().unwrap()) && message.contains(cause), "{message}");
    };
    let others = [(build(4, 2), "for a weight of [2, 3]"), (build(3, 5), "misshapen: 0.lora_B.weight")];
    for (other, cause) in others.into_iter().chain([(build(3, 2).add(Linear::new(2, 2)), "unexpected: 1.lora_A")]) {
        save(&Lora::attach(&other, options()), &path).unwrap();
        refused(cause);
    }
    save(&model, &path).unwrap();
    refused("no adapter");
    assert!(names(&model).len() == 2 && model.parameters()[0].tensor().requires_grad());

    save(&Lora::attach(&model, options()), &path).unwrap();
    refused("has an adapter already");
    assert!(panic_of(|| Lora::attach(&model, options())).contains("has an adapter already"));
}

#[track_caller]
fn assert_adapted(model: &dyn Network, base: &str) {
    let logits = model.forward(&expected(base, "ids").to(Device::best()));
    assert_same(&logits.mean_dim(1), &reference()[&format!("peft_{base}.logits")], 2e-5);
}

#[test]
fn adapters_of_peft_give_its_logits() {
    for (base, file) in [("llama3", "adapter_model.safetensors"), ("llama", ""), ("gpt2", "")] {
        let model = small(base);
        let lora = Lora::load(&model, format!("{FIXTURES}/peft_{base}/{file}")).unwrap();
        assert_adapted(&*model, base);
        lora.merge();
        assert_adapted(&*model, base);
    }
}

#[test]
fn an_adapter_beside_the_weights_is_part_of_the_model_and_has_its_dropout() {
    let folder = copy_of("peft_llama3");
    for file in ["config.json", "model.safetensors"] {
        fs::copy(format!("{FIXTURES}/llama3/{file}"), folder.path().join(file)).unwrap();
    }
    let model = open(false, &folder, on_best()).unwrap();
    assert_adapted(&*model, "llama3");
    // The dropout is one.
    model.train();
    assert_same(&logits(&*model), &expected("llama3", "logits"), 2e-5);
}

#[test]
fn what_peft_would_compute_otherwise_is_refused_by_name() {
    let model = small("llama3");
    let refused = |folder: &tempfile::TempDir, cause: &str| {
        let message = Lora::load(&model, folder).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    };
    let cases = [
        ("peft_type", json!("ADALORA")),
        ("use_dora", json!(true)),
        ("bias", json!("all")),
        ("modules_to_save", json!([1])),
        ("init_lora_weights", json!("pissa_niter_4")),
        ("alora_invocation_tokens", json!([3])),
        ("alpha_pattern", json!({"(": 1})),
        ("r", json!(3)),
    ];
    for (key, value) in cases {
        let folder = copy_of("peft_llama3");
        edit(&folder.path().join("adapter_config.json"), |config| config[key] = value);
        refused(&folder, &format!("adapter_config.json: {key} "));
    }
    let folder = copy_of("peft_llama3");
    let path = folder.path().join("adapter_model.safetensors");
    let mut state = load_tensors(&path).unwrap();
    state.insert("base_model.model.lm_head.base_layer.weight".to_owned(), Tensor::zeros([29, 16]));
    save_tensors(&state, &path).unwrap();
    refused(&folder, "lm_head.base_layer.weight is neither");
    fs::remove_file(folder.path().join("adapter_config.json")).unwrap();
    refused(&folder, "adapter_config.json");
    assert_same(&logits(&*model), &expected("llama3", "logits"), 2e-5);
}

#[test]
fn a_file_with_its_own_scales_keeps_them_beside_a_config_of_peft() {
    let (layer, folder) = (Linear::new(1, 1).bias(false).to(Device::best()), copy_of("peft_llama3"));
    let state = [("lora_A.weight", &[1, 1][..], 2.0), ("lora_B.weight", &[1, 1], 3.0), ("lora_scale", &[], 7.0)];
    let state = state.map(|(name, shape, value)| (name.to_owned(), Tensor::from_vec(vec![value], shape)));
    save_tensors(&state.into(), folder.path().join("own.safetensors")).unwrap();
    layer.weight.set(tensor(&[1.0], [1, 1]));
    Lora::load(&layer, folder.path().join("own.safetensors")).unwrap();
    assert_close(&layer.forward(&tensor(&[1.0], [1])), &[43.0], 0.0);
}

#[test]
fn the_projections_of_multihead_attention_are_adapted_by_name() {
    for kdim in [8, 6] {
        let build = || MultiheadAttention::new(8, 2).kv_heads(1).kdim(kdim).vdim(kdim).to(Device::best());
        let [query, key] = [[3, 8], [5, kdim]].map(|shape| wave(&shape, 1).to(Device::best()));
        let (layer, run) =
            (build(), |layer: &MultiheadAttention| layer.forward_with(&query, &key, &key, AttentionMasks::new()));
        let (before, twin) = (run(&layer), layer.deep_copy(build()).unwrap());
        let plain = Lora::attach(&layer, LoraOptions::new(2));
        assert_eq!(plain.parameters().len(), 2);
        plain.remove();

        let lora = Lora::attach(&layer, LoraOptions::new(2).targets(&["q_proj", "v_proj"]));
        assert_eq!(lora.state_dict()["v_proj.lora_B.weight"].shape(), [4, 2]);
        lora.parameters().iter().for_each(|matrix| matrix.set(wave(matrix.tensor().shape(), 2).to(Device::best())));
        let (after, folder) = (run(&layer), tempfile::tempdir().unwrap());
        assert!((&after - before).abs().max().item() > 0.01);
        assert!(lora.save_pretrained(&folder).unwrap_err().to_string().contains("no name for the layer \"q_proj\""));
        save(&lora, folder.path().join("lora")).unwrap();
        Lora::load(&twin, folder.path().join("lora")).unwrap().merge();
        assert_same(&run(&twin), &after, 1e-5);
    }
}

#[test]
fn a_trained_head_is_saved_with_the_adapters_and_comes_off_with_them() {
    let build = || Sequential::new().add(Linear::new(3, 3)).add(Linear::new(3, 2)).to(Device::best());
    let (model, x, folder) = (build(), tensor(&[1.0, 2.0, 3.0], [3]), tempfile::tempdir().unwrap());
    let (before, twin) = (model.forward(&x), model.deep_copy(build()).unwrap());
    let lora = Lora::attach(&model, LoraOptions::new(1).modules_to_save(&["1"]));
    assert_eq!(names(&lora)[3..], ["modules_to_save.1.bias", "modules_to_save.1.weight"]);
    model.forward(&x).sum().backward();
    Sgd::new(lora.parameters(), 0.5).step();
    save(&lora, folder.path().join("lora")).unwrap();
    let loaded = Lora::load(&twin, folder.path().join("lora")).unwrap();
    assert_same(&twin.forward(&x), &model.forward(&x), 1e-6);
    assert!(twin.parameters().last().unwrap().tensor().requires_grad());
    loaded.remove();
    assert_same(&twin.forward(&x), &before, 1e-6);

    let (tied, options) = (small("llama"), LoraOptions::new(1).modules_to_save(&["embed_tokens"]));
    assert!(panic_of(|| Lora::attach(&tied, options)).contains("model.embed_tokens.weight is tied"));
}

#[test]
fn gpt2s_trained_projections_have_pefts_names_and_layout() {
    let (model, twin, folder) = (small("gpt2"), small("gpt2"), tempfile::tempdir().unwrap());
    let lora = Lora::attach(&model, LoraOptions::new(1).targets(&["c_attn"]).modules_to_save(&["attn.c_proj"]));
    lora.save_pretrained(&folder).unwrap();
    let (name, before) = ("h.0.attn.c_proj.weight", logits(&*twin));
    let saved = load_tensors(folder.path().join("adapter_model.safetensors")).unwrap();
    assert_same(&saved[&format!("base_model.model.transformer.{name}")], &model.state_dict()[name].t(), 0.0);
    Lora::load(&twin, &folder).unwrap();
    assert_same(&logits(&*twin), &before, 1e-5);
}
