//! What is exported must give our results at other sizes when it is imported again.
//!
//! With `ONNX_EXPORTS` the files stay in that folder, for `scripts/onnx_exports.py` to run in onnxruntime.

use super::forge::{assert_refused, named};
use crate::support::*;
use oxyfuse::{
    models::*,
    onnx::{self, ExportOptions, Model},
    prelude::*,
};
use std::{
    fs,
    panic::{AssertUnwindSafe, catch_unwind},
    path::{Path, PathBuf},
};

const TOLERANCE: f64 = 1e-4;

fn sample(shape: &[usize]) -> Tensor {
    noise(shape, 0).to_dtype(DType::F32).to(Device::best())
}

/// The first inputs are the example. Gives the file.
fn round_trip(name: &str, f: impl Fn(&StateDict) -> Tensor, inputs: &[StateDict], options: ExportOptions) -> Vec<u8> {
    let scratch = tempfile::tempdir().unwrap();
    let folder = std::env::var_os("ONNX_EXPORTS").map_or(scratch.path().to_owned(), PathBuf::from).join(name);
    let (path, function) = (folder.join("model.onnx"), |inputs: &StateDict| named([("y", &f(inputs))]));
    fs::create_dir_all(&folder).unwrap();
    onnx::export_fn(function, &inputs[0], &path, options).unwrap();
    let model = Model::load(&path).unwrap().to(Device::best());
    for (at, inputs) in inputs[1..].iter().enumerate() {
        let (actual, expected) = no_grad(|| (model.run(inputs).unwrap(), function(inputs)));
        assert_same(&actual["y"], &expected["y"], TOLERANCE);
        save_tensors(inputs, folder.join(format!("{at}.in.safetensors"))).unwrap();
        save_tensors(&expected, folder.join(format!("{at}.out.safetensors"))).unwrap();
    }
    fs::read(path).unwrap()
}

/// With `x` of these shapes, of which the dimensions that differ vary.
fn round_trip_at(name: &str, f: impl Fn(&Tensor) -> Tensor, shapes: &[&[usize]], options: ExportOptions) -> Vec<u8> {
    let varying = (0..shapes[0].len()).filter(|&dim| shapes.iter().any(|shape| shape[dim] != shapes[0][dim]));
    let options = varying.fold(options, |options, dim| options.varying("x", dim, &format!("size{dim}")));
    let inputs = Vec::from_iter(shapes.iter().map(|shape| named([("x", &sample(shape))])));
    round_trip(name, |inputs| f(&inputs["x"]), &inputs, options)
}

/// How many nodes of the file have this op.
fn count(file: &[u8], op: &str) -> usize {
    let field = [&[4 << 3 | 2, op.len() as u8], op.as_bytes()].concat();
    file.windows(field.len()).filter(|own| *own == field).count()
}

fn refusal(f: impl Fn(&Tensor) -> Tensor, shape: &[usize], options: ExportOptions) -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let (function, path) = (|inputs: &StateDict| named([("y", &f(&inputs["x"]))]), folder.path().join("a.onnx"));
    let outcome = onnx::export_fn(function, &named([("x", &sample(shape))]), path, options);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), usize::from(outcome.is_ok()));
    outcome
}

/// That of the `mnist` example.
fn cnn() -> Sequential {
    let stage = |inputs, outputs| {
        let convolved = Sequential::new().add(Conv2d::new(inputs, outputs, 3).padding(1));
        convolved.add(BatchNorm2d::new(outputs)).add(Relu).add(MaxPool2d::new(2))
    };
    let stages = Sequential::new().add(stage(1, 32)).add(stage(32, 64));
    stages.add(Flatten::new()).add(Linear::new(64 * 7 * 7, 10)).to(Device::best())
}

#[test]
fn a_cnn_keeps_its_names_and_large_ops() {
    let (model, folder) = (cnn(), tempfile::tempdir().unwrap());
    drop(model.forward(&sample(&[4, 1, 28, 28])));
    model.eval();
    let shapes: [&[usize]; 3] = [&[2, 1, 28, 28], &[1, 1, 28, 28], &[13, 1, 28, 28]];
    let file = round_trip_at("mnist", |x| model.forward(x), &shapes, ExportOptions::new());
    let ops = ["Conv", "BatchNormalization", "Relu", "MaxPool", "Gemm", "Add", "Mul"];
    assert_eq!(ops.map(|op| count(&file, op)), [2, 2, 2, 2, 1, 0, 0]);

    let (path, x) = (folder.path().join("cnn.onnx"), sample(shapes[0]));
    onnx::export(&model, &x, &path, ExportOptions::new().varying("input", 0, "batch").external_data(true)).unwrap();
    assert!(path.metadata().unwrap().len() < 8000 && folder.path().join("cnn.onnx.data").exists());
    let loaded = Model::load(&path).unwrap().to(Device::best());
    assert_eq!(format!("{loaded:?}"), "Model(input: f32[batch, 1, 28, 28] -> output: f32[batch, 10])");
    let names = model.state_dict().into_keys().filter(|name| !name.ends_with("num_batches_tracked"));
    assert_eq!(Vec::from_iter(loaded.state_dict().into_keys()), Vec::from_iter(names));
    assert_same(&loaded.forward(&x), &model.forward(&x), TOLERANCE);
}

#[test]
fn recurrent_layers_export_at_any_length() {
    let (lstm, gru) = (Lstm::new(3, 4).bidirectional(true).to(Device::best()), Gru::new(8, 2).to(Device::best()));
    let shapes: [&[usize]; 3] = [&[2, 5, 3], &[1, 1, 3], &[3, 17, 3]];
    round_trip_at("recurrent", |x| gru.forward(&lstm.forward(x)), &shapes, ExportOptions::new());
}

#[test]
fn numbers_that_follow_the_sizes_become_formulas() {
    let shapes: [&[usize]; 4] = [&[3, 8], &[1, 2], &[7, 31], &[2, 100]];
    let cases: [fn(&Tensor) -> Tensor; 5] = [
        |x| x.flatten(0, 1).cumsum(0) / (x.size(1) as f64).sqrt(),
        |x| x.narrow(1, 1, x.size(1) - 1) - x.narrow(1, 0, x.size(1) - 1).flip(1),
        |x| x.narrow(1, 0, x.size(1) / 2).var_dim(0).nan_to_num(0.0, None, None),
        |x| x.t().matmul(x).tril(0) + x.select(1, x.size(1) - 1).mean(),
        |x| Tensor::cat(&[x, &x.roll(1, 1)], 1).sort(1).0.log_softmax(-1),
    ];
    for (at, f) in cases.into_iter().enumerate() {
        round_trip_at(&format!("formula-{at}"), f, &shapes, ExportOptions::new().at_least("size1", 2));
    }
}

#[test]
fn what_no_file_can_hold_is_refused_with_the_reason() {
    let (fixed, varying) = (ExportOptions::new, || ExportOptions::new().varying("x", 0, "n"));
    assert_refused(refusal(|x| x * x.sum().item(), &[4], fixed()), "stand-in");
    assert_refused(refusal(|x| dropout(x, 0.5, true), &[4], fixed()), "random numbers");
    let training = BatchNorm1d::new(3).to(Device::best());
    assert_refused(refusal(|x| training.forward(x), &[2, 3], fixed()), "it sets a buffer from its inputs");
    assert_close(&training.state_dict()["running_mean"], &[0.0; 3], 0.0);
    assert_refused(refusal(|x| x.reshape([2, 2]), &[4], varying()), "n cannot vary: with n = ");
    assert_refused(refusal(|x| x * (x.size(0) as f64).ln(), &[4], varying()), "no simple formula");
    assert_refused(refusal(|x| x.unbind(0).into_iter().reduce(|a, b| a * b).unwrap(), &[4], varying()), "other ops");
    let lone = |x: &Tensor| if x.size(0) == 1 { x.cos() } else { x.sin() };
    assert_refused(refusal(lone, &[4], varying()), "with n = 1 it records other ops");
    refusal(lone, &[4], varying().at_least("n", 2)).unwrap();
    let changing = |x: &Tensor| if x.size(0) > 500 { x.cos() } else { x.sin() };
    assert_refused(refusal(changing, &[4], varying()), "without `at_most`");
    refusal(changing, &[4], varying().at_most("n", 500)).unwrap();
    assert_refused(refusal(Tensor::sin, &[4], fixed().varying("z", 0, "n")), "no input \"z\"");
}

fn export_family(name: &str, folder: &Path) {
    let expected = load_tensors(folder.join("expected.safetensors")).unwrap();
    let call = if expected.contains_key("padded.output") { "padded." } else { "plain." };
    let keys = ["input_ids", "input_features", "attention_mask", "token_type_ids", "decoder_input_ids", "pixel_values"];
    let given = |key: &str| Some((key.to_owned(), expected.get(&format!("{call}{key}"))?.to(Device::best())));
    let example: StateDict = keys.into_iter().filter_map(given).collect();
    let is_text = |key: &str| key.ends_with("_ids") || key == "attention_mask";
    let mut options = ExportOptions::new();
    for key in example.keys() {
        options = options.varying(key, 0, if name.starts_with("clip") && is_text(key) { "texts" } else { "batch" });
        if is_text(key) {
            options = options.varying(key, 1, if key == "decoder_input_ids" { "targets" } else { "length" });
        }
    }
    // These kinds of rotary positions change their frequencies at a length.
    let config: serde_json::Value = serde_json::from_slice(&fs::read(folder.join("config.json")).unwrap()).unwrap();
    let rope = &config["rope_parameters"];
    let turning_point = match rope["rope_type"].as_str() {
        Some("dynamic") => config["max_position_embeddings"].as_u64(),
        Some("longrope") => rope["original_max_position_embeddings"].as_u64(),
        _ => None,
    };
    let options = turning_point.into_iter().fold(options, |options, most| options.at_most("length", most as usize));
    let resized = |batch: usize, shorter: usize| {
        let own = |(key, x): (&String, &Tensor)| {
            let rows = x.repeat([vec![batch], vec![1; x.ndim() - 1]].concat()).narrow(0, 0, batch);
            (key.clone(), if is_text(key) { rows.narrow(1, 0, x.size(1) - shorter) } else { rows })
        };
        example.iter().map(own).collect::<StateDict>()
    };
    let sizes = [example.clone(), resized(19, 2), resized(1, 0)];
    let check = |model: &dyn Module, f: &dyn Fn(&StateDict) -> Tensor| {
        let file = round_trip(name, f, &sizes, options.clone().names_from(model));
        if name.contains("bert") {
            assert!(["LayerNormalization", "Softmax", "Gemm"].iter().all(|op| count(&file, op) > 0));
        }
    };
    let text = |x: &StateDict| {
        let inputs = Inputs::new(x.get("input_ids").unwrap_or_else(|| &x["input_features"]));
        let inputs = x.get("attention_mask").into_iter().fold(inputs, Inputs::mask);
        x.get("token_type_ids").into_iter().fold(inputs, Inputs::token_types)
    };
    let on_best = PretrainedOptions::new().device(Device::best());
    match name.split('-').next().unwrap() {
        "language" => {
            let model = AutoLanguageModel::from_pretrained_with(folder, on_best).unwrap();
            check(&model, &|x| model.forward_with(text(x)));
        }
        "text" => {
            let model = AutoTextModel::from_pretrained_with(folder, on_best).unwrap();
            check(&model, &|x| model.forward_with(text(x)));
        }
        "seq2seq" => {
            let model = AutoSeq2Seq::from_pretrained_with(folder, on_best).unwrap();
            check(&model, &|x| model.forward_with(text(x), &x["decoder_input_ids"]));
        }
        "image" => {
            let model = AutoImageModel::from_pretrained_with(folder, on_best).unwrap();
            check(&model, &|x| model.forward(&x["pixel_values"]));
        }
        _ => {
            let model = Clip::from_pretrained_with(folder, on_best).unwrap();
            check(&model, &|x| model.forward_with(&x["pixel_values"], text(x)));
        }
    }
}

#[test]
#[ignore = "slow, and run by .ci/onnx"]
fn every_family_exports_with_varying_sizes() {
    let root = std::env::var("SUITE_FAMILIES").unwrap_or("tests/fixtures/families".to_owned());
    let mut folders = Vec::from_iter(fs::read_dir(root).unwrap().map(|entry| entry.unwrap().path()));
    assert!(!folders.is_empty());
    folders.retain(|folder| {
        let name = folder.file_name().unwrap().to_str().unwrap();
        catch_unwind(AssertUnwindSafe(|| export_family(name, folder))).inspect_err(|_| println!("in {name}")).is_err()
    });
    assert!(folders.is_empty(), "{folders:?}");
}
