//! Quantised weights: our own, and the files that `scripts/quantized_reference.py` writes.

use super::*;
use crate::support::*;
use oxyfuse::models::AutoLanguageModel;
use serde_json::{Value, json};
use std::{fs, path::Path};

const QUANTIZED: &str = "tests/fixtures/quantized";
const GGUF: [&str; 6] = ["llama.gguf", "mistral.gguf", "qwen2.gguf", "qwen3.gguf", "gemma2.gguf", "gemma3.gguf"];
const FOLDERS: [&str; 3] = ["gptq-4", "gptq-3", "awq"];

fn reference(name: &str) -> Tensor {
    load_tensors(format!("{QUANTIZED}/expected.safetensors")).unwrap()[name].to(Device::best())
}

fn fixture(name: &str) -> AutoLanguageModel {
    AutoLanguageModel::from_pretrained_with(format!("{QUANTIZED}/{name}"), on_best()).unwrap()
}

fn floats(shape: &[usize], seed: u64) -> Tensor {
    noise(shape, seed).to_dtype(DType::F32).to(Device::best())
}

/// The same values, of which nothing knows that they were quantised.
fn unpacked(weight: &Tensor) -> Tensor {
    tensor(&weight.to_vec(), weight.shape()).to_dtype(weight.dtype())
}

fn is_quantized(model: &impl Module, name: &str) -> bool {
    model.state_dict().contains_key(&format!("{name}_format"))
}

#[track_caller]
fn assert_says<T>(result: Result<T>, words: &str) {
    let Err(error) = result else { panic!("there was no error, where one says {words:?}") };
    assert!(error.to_string().contains(words), "{error}");
}

#[test]
fn gguf_blocks_have_the_values_that_its_own_package_gives() {
    let mut blocks = load_tensors(format!("{QUANTIZED}/blocks.gguf")).unwrap();
    assert_says(blocks.remove("IQ4_NL").unwrap().try_to_data::<f32>(), "is IQ4_NL, which is not read");
    assert_eq!(blocks.len(), 10);
    for (name, weight) in blocks {
        let expected = reference(&name).to(Device::Cpu);
        for rows in [1, 20] {
            let (x, size) = (noise(&[rows, 512], 1), expected.abs().max().item());
            let product = linear(&x.to_dtype(DType::F32), &weight, None) / size;
            assert_same(&product, &(linear(&x, &expected.to_dtype(DType::F64), None) / size), 2e-5);
        }
        assert_same(&weight, &expected, 0.0);
    }
}

#[test]
fn quantized_files_give_the_logits_of_their_models_and_are_saved_as_they_are() {
    let (ids, folder) = (reference("ids"), tempfile::tempdir().unwrap());
    for name in GGUF.into_iter().chain(FOLDERS) {
        let (model, saved) = (fixture(name), folder.path().join(name));
        assert!(is_quantized(&model, "model.layers.0.mlp.up_proj.weight"), "{name}");
        println!("{name}");
        assert_same(&model.forward(&ids), &reference(name), 1e-4);
        model.save_pretrained_in_shards(&saved, 5000).unwrap();
        let again = AutoLanguageModel::from_pretrained_with(&saved, on_best()).unwrap();
        assert!(again.state_dict().keys().eq(model.state_dict().keys()));
        assert_same(&again.forward(&ids), &model.forward(&ids), 0.0);
        assert_eq!([model.stop_tokens(), again.stop_tokens()], [[2]; 2]);
    }
}

#[test]
fn a_quantized_model_generates_what_its_unpacked_weights_do() {
    let (model, plain) = (fixture("llama.gguf"), fixture("llama.gguf"));
    plain.set_requires_grad(true);
    assert!(!is_quantized(&plain, "model.embed_tokens.weight"));
    let [ours, theirs] = [model, plain].map(|model| generate(&model, &[&[3, 4, 5][..], &[7]], GenerateOptions::new(8)));
    assert_eq!(ours.unwrap(), theirs.unwrap());
}

#[test]
fn rounding_errs_by_half_a_level_and_products_are_those_of_the_rounded_weight() {
    for (bits, group, [outputs, inputs]) in
        [(8, 32, [5, 3]), (4, 64, [70, 200]), (3, 128, [33, 129]), (6, 32, [16, 64])]
    {
        let layer = Linear::new(inputs, outputs).to(Device::best());
        layer.weight.set(floats(&[outputs, inputs], 0));
        quantize(&layer, Quantization::bits(bits).group_size(group)).unwrap();
        let (weight, bias) = (unpacked(&layer.weight.tensor()), layer.bias.as_ref().unwrap().tensor().detach());
        let error = (&weight - floats(&[outputs, inputs], 0)).abs().max().item();
        assert!(error > 0.0 && error <= 1.002 / f64::from((1 << bits) - 1), "{bits} bits err by {error}");
        for rows in [1, 7, 37] {
            let [ours, theirs] = [&layer.weight.tensor(), &weight].map(|weight| {
                let x = floats(&[rows, inputs], 1).with_grad();
                let y = linear(&x, weight, Some(&bias));
                y.backward_with(&floats(y.shape(), 2));
                Tensor::cat(&[&y, &x.grad().unwrap()], 1)
            });
            assert_same(&ours, &theirs, 2e-5);
        }
    }
}

#[test]
fn rounded_activations_err_by_half_a_level_and_keep_nan() {
    let (layer, x) = (Linear::new(200, 30).to(Device::best()), floats(&[2, 200], 0));
    quantize(&layer, Quantization::bits(8)).unwrap();
    let (exact, bound) = (layer.forward(&x), layer.weight.tensor().abs().sum_dim(1).max().item() / 254.0);
    round_activations(&layer, true);
    assert_same(&layer.forward(&x), &exact, bound);
    assert!(layer.forward(&x.slice_assign((.., 70), f32::NAN)).to_vec().iter().all(|y| y.is_nan()));
    round_activations(&layer, false);
    assert_same(&layer.forward(&x), &exact, 0.0);
}

#[test]
fn quantized_layers_work_under_halves_vmap_checkpoints_and_second_derivatives() {
    let (layer, x) = (Linear::new(96, 20).to(Device::best()), floats(&[3, 2, 96], 0).with_grad());
    let plain = Linear::new(96, 20).to(Device::best());
    quantize(&layer, Quantization::bits(4)).unwrap();
    plain.weight.set(unpacked(&layer.weight.tensor()));
    plain.bias.as_ref().unwrap().set(layer.bias.as_ref().unwrap().tensor());
    let agree = |tolerance, f: &dyn Fn(&Linear) -> Tensor| {
        assert_eq!(f(&layer).dtype(), f(&plain).dtype());
        assert_same(&f(&layer), &f(&plain), tolerance);
    };
    agree(2e-2, &|layer| autocast(DType::BF16, || layer.forward(&x)));
    agree(2e-2, &|layer| grad(&autocast(DType::F16, || layer.forward(&x)).square().sum(), &[&x]).remove(0));
    agree(1e-5, &|layer| vmap(|x| vec![layer.forward(&x[0])], &[&x]).remove(0));
    agree(1e-5, &|layer| grad(&checkpoint(|| layer.forward(&x).tanh()).square().sum(), &[&x]).remove(0));
    agree(1e-5, &|layer| hessian(|x| layer.forward(x).tanh().sum(), &x.slice((0, 0))));
    let (layer, plain, x) = (layer.to_dtype(DType::F16), plain.to_dtype(DType::F16), x.to_dtype(DType::F16));
    assert!(is_quantized(&layer, "weight"));
    assert_same(&layer.forward(&x), &plain.forward(&x), 3e-3);
}

#[test]
fn a_quantized_state_loads_into_a_fresh_model_and_a_corrupt_one_changes_nothing() {
    let fresh = || Sequential::new().add(Linear::new(70, 9)).add(Relu).add(Linear::new(9, 2)).to(Device::best());
    let (model, x, folder) = (fresh(), floats(&[2, 70], 0), tempfile::tempdir().unwrap());
    quantize(&model.submodule("0"), Quantization::bits(5)).unwrap();
    assert!(is_quantized(&model, "0.weight") && !is_quantized(&model, "2.weight"));
    assert!(model.summary().to_string().contains("q5[9, 70]") && model.summary().trainable() == 9 + 18 + 2);
    let (path, loaded, renamed) = (folder.path().join("model.safetensors"), fresh(), (Relu, fresh()));
    save(&model, &path).unwrap();
    load(&loaded, &path).unwrap();
    load_with(&renamed, &path, LoadOptions::new().rename("", "1.").strict(false)).unwrap();
    for copy in [&loaded, &renamed.1, &model.deep_copy(fresh()).unwrap()] {
        assert!(is_quantized(copy, "0.weight"));
        assert_same(&copy.forward(&x), &model.forward(&x), 0.0);
    }

    let words = &model.state_dict()["0.weight"];
    for (key, value, cause) in [
        ("0.weight_format", vector(&[9i64, 70, 9, 64, 0, 2]), "unknown format"),
        ("0.weight_format", vector(&[9i64, 70, 4, 64, 0, 2]), "its format needs"),
        ("0.weight_order", vector(&[0i64; 70]), "each column once"),
        ("0.weight", Tensor::from_data(vec![u32::MAX; words.numel()], words.shape()), "not finite"),
    ] {
        let mut state = model.state_dict();
        state.insert(key.to_owned(), value);
        assert_says(loaded.load_state_dict(&state), cause);
    }
    assert_same(&loaded.forward(&x), &model.forward(&x), 0.0);
    loaded.load_state_dict(&fresh().state_dict()).unwrap();
    assert!(!is_quantized(&loaded, "0.weight"));
}

#[test]
fn a_weight_that_cannot_be_rounded_leaves_the_model_as_it_was() {
    for bad in [f32::NAN, f32::INFINITY, -1e6] {
        let model = (Linear::new(2, 1), Linear::new(2, 1)).to(Device::best());
        model.1.weight.set(tensor(&[1.0, bad], [1, 2]));
        assert_says(quantize(&model, Quantization::bits(4)), "1.weight cannot be quantised");
        assert!(!is_quantized(&model, "0.weight"));
    }
}

#[test]
fn quantizing_at_load_is_quantizing_afterwards() {
    let (ids, four, folder) = (reference("ids"), Quantization::bits(4), tempfile::tempdir().unwrap());
    for name in LANGUAGE_MODELS {
        let open = |options| AutoLanguageModel::from_pretrained_with(format!("{FIXTURES}/{name}"), options).unwrap();
        let (early, late, saved) = (open(on_best().quantize(four)), open(on_best()), folder.path().join(name));
        quantize(&late, four).unwrap();
        assert!(
            early.summary().to_string().contains("q4[") && early.summary().to_string() == late.summary().to_string()
        );
        early.save_pretrained(&saved).unwrap();
        for model in [early, AutoLanguageModel::from_pretrained_with(saved, on_best()).unwrap()] {
            assert_same(&model.forward(&ids), &late.forward(&ids), 0.0);
        }
    }
}

#[test]
fn adapters_train_over_quantized_weights_as_over_their_floats() {
    let (ids, models) = (reference("ids"), [fixture("gptq-4"), fixture("gptq-4")]);
    models[1].set_requires_grad(true);
    let loras =
        models.each_ref().map(|model| Lora::attach(model, LoraOptions::new(2).targets(&["q_proj", "down_proj"])));
    loras[1].load_state_dict(&loras[0].state_dict()).unwrap();
    let [ours, theirs] = [0, 1].map(|at| {
        let mut optimizer = Sgd::new(loras[at].parameters(), 0.01);
        let step = |_| {
            let loss = cross_entropy(&models[at].forward(&ids).flatten(0, 1), &ids.flatten(0, 1));
            optimizer.zero_grad();
            loss.backward();
            optimizer.step();
            loss.item()
        };
        Vec::from_iter((0..4).map(step))
    });
    assert!(ours[3] < ours[0] && is_quantized(&models[0], "model.layers.0.self_attn.q_proj.weight"));
    assert_close(&vector(&Vec::from_iter(ours.iter().map(|&loss| loss as f32))), &theirs, 1e-4);
    let ([lora, _], before) = (loras, models[0].forward(&ids));
    lora.merge();
    assert_same(&models[0].forward(&ids), &before, 1e-4);
}

#[test]
fn a_token_past_a_quantized_embedding_is_an_error_even_within_its_padding() {
    let ids = reference("ids") + 1;
    assert_says(fixture("llama.gguf").forward(&ids).try_to_data::<f32>(), "index 23 is out of range");
}

#[test]
fn a_gguf_file_that_asks_for_more_is_refused_by_name() {
    let (bytes, folder) = (fs::read(format!("{QUANTIZED}/qwen3.gguf")).unwrap(), tempfile::tempdir().unwrap());
    let open = |bytes: &[u8]| {
        fs::write(folder.path().join("a.gguf"), bytes).unwrap();
        AutoLanguageModel::from_pretrained(folder.path().join("a.gguf"))
    };
    let changed = |old: &[u8], new: &[u8]| {
        let at = bytes.windows(old.len()).position(|own| own == old).unwrap();
        [&bytes[..at], new, &bytes[at + new.len()..]].concat()
    };
    assert_says(open(&changed(b"qwen3", b"mamba")), "its architecture is \"mamba\"");
    assert_says(open(&changed(b"rope.freq_base", b"rope.freq_bend")), "qwen3.rope.freq_bend is");
    assert_says(open(&changed(b"ffn_up", b"ffn_in")), "blk.0.ffn_in.weight");
    assert_says(open(&changed(b"GGUF\x03\0\0\0", b"GGUF\0\0\0\x03")), "big-endian");
    assert_says(open(&bytes[..bytes.len() - 100]), "cut short");
    let entry = [&b"token_embd.weight\x02\0\0\0"[..], &32u64.to_le_bytes(), &23u64.to_le_bytes()].concat();
    assert_says(open(&changed(&entry, &[&entry[..], &[20]].concat())), "token_embd.weight is IQ4_NL");
    // Nor do the files beside it count.
    fs::write(folder.path().join("generation_config.json"), r#"{"eos_token_id": 7}"#).unwrap();
    assert_eq!(open(&bytes).unwrap().stop_tokens(), [2]);
}

#[test]
fn a_scheme_that_is_not_read_is_refused_by_name() {
    for (name, key, value) in [
        ("gptq-4", "quant_method", json!("bitsandbytes")),
        ("gptq-4", "checkpoint_format", json!("marlin")),
        ("gptq-4", "bits", json!(5)),
        ("awq", "version", json!("gemv")),
        ("awq", "zero_point", json!(false)),
    ] {
        let (source, folder) = (Path::new(QUANTIZED).join(name), tempfile::tempdir().unwrap());
        let mut config: Value = serde_json::from_slice(&fs::read(source.join("config.json")).unwrap()).unwrap();
        config["quantization_config"][key] = value;
        fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        assert_says(AutoLanguageModel::from_pretrained(folder.path()), &format!("quantization_config.{key} is"));
    }
}
