//! Every family, against the seeded models that `scripts/families_reference.py` writes.
//!
//! `SUITE_FAMILIES` names a folder with other cases than the fixtures. With `SUITE_SAVED`, what is trained here stays in
//! that folder, for the script to check.

use super::*;
use crate::support::*;
use oxyfuse::models::*;
use serde_json::{Value, json};
use std::{
    fs,
    panic::{AssertUnwindSafe, catch_unwind},
    path::{Path, PathBuf},
};

pub const FAMILIES: &str = "tests/fixtures/families";
const TOLERANCE: f64 = 1e-4;

/// The keyword arguments of one call in `transformers`.
struct Call(StateDict);

impl Call {
    fn all(expected: &StateDict) -> Vec<Call> {
        let of = |name| {
            expected.iter().filter_map(move |(key, x)| Some((key.strip_prefix(name)?.to_owned(), x.to(Device::best()))))
        };
        ["padded.", "plain.", "packed."]
            .map(|name| Call(of(name).collect()))
            .into_iter()
            .filter(|call| !call.0.is_empty())
            .collect()
    }

    fn inputs(&self) -> Inputs {
        let inputs = Inputs::new(self.0.get("input_ids").unwrap_or_else(|| &self.0["input_features"]));
        let inputs = self.0.get("attention_mask").into_iter().fold(inputs, Inputs::mask);
        let inputs = self.0.get("token_type_ids").into_iter().fold(inputs, Inputs::token_types);
        self.0.get("position_ids").into_iter().fold(inputs, Inputs::packed_positions)
    }
}

#[derive(Module)]
enum Model {
    Language(#[module(rename = "")] AutoLanguageModel),
    Text(#[module(rename = "")] AutoTextModel),
    Seq2Seq(#[module(rename = "")] AutoSeq2Seq),
    Image(#[module(rename = "")] AutoImageModel),
    Clip(#[module(rename = "")] Clip),
}

impl Model {
    fn open(kind: &str, folder: &Path, options: PretrainedOptions) -> Model {
        Model::try_open(kind, folder, options).unwrap()
    }

    fn try_open(kind: &str, folder: &Path, options: PretrainedOptions) -> Result<Model> {
        match kind {
            "language" => AutoLanguageModel::from_pretrained_with(folder, options).map(Model::Language),
            "text" => AutoTextModel::from_pretrained_with(folder, options).map(Model::Text),
            "seq2seq" => AutoSeq2Seq::from_pretrained_with(folder, options).map(Model::Seq2Seq),
            "image" => AutoImageModel::from_pretrained_with(folder, options).map(Model::Image),
            _ => Clip::from_pretrained_with(folder, options).map(Model::Clip),
        }
    }

    fn run(&self, call: &Call) -> Tensor {
        let output = match self {
            Model::Language(model) => model.forward_with(call.inputs()),
            Model::Text(model) => model.forward_with(call.inputs()),
            Model::Seq2Seq(model) => model.forward_with(call.inputs(), &call.0["decoder_input_ids"]),
            Model::Image(model) => model.forward(&call.0["pixel_values"]),
            Model::Clip(model) => model.forward_with(&call.0["pixel_values"], call.inputs()),
        };
        output * &call.0["valid"]
    }

    fn hidden_states(&self, call: &Call) -> Vec<Tensor> {
        match self {
            Model::Language(model) => model.hidden_states(call.inputs()),
            Model::Text(model) => model.hidden_states(call.inputs()),
            Model::Seq2Seq(model) => model.hidden_states(call.inputs(), &call.0["decoder_input_ids"])[1].clone(),
            Model::Image(model) => model.hidden_states(&call.0["pixel_values"]),
            Model::Clip(model) => model.hidden_states(&call.0["pixel_values"], call.inputs())[0].clone(),
        }
    }

    fn save(&self, folder: &Path, bytes: usize) {
        let saved = match self {
            Model::Language(model) => model.save_pretrained_in_shards(folder, bytes),
            Model::Text(model) => model.save_pretrained_in_shards(folder, bytes),
            Model::Seq2Seq(model) => model.save_pretrained_in_shards(folder, bytes),
            Model::Image(model) => model.save_pretrained_in_shards(folder, bytes),
            Model::Clip(model) => model.save_pretrained_in_shards(folder, bytes),
        };
        saved.unwrap()
    }

    fn loss(&self, calls: &[Call]) -> Tensor {
        let outputs = calls.iter().map(|call| self.run(call));
        outputs.map(|output| (wave(output.shape(), 1).to(Device::best()) * output).mean()).reduce(|a, b| a + b).unwrap()
    }
}

/// Runs `check` on each case of a kind, and names all that fail.
fn each_case(kind: &str, check: impl Fn(&str, &Path, &StateDict)) {
    let root = std::env::var("SUITE_FAMILIES").unwrap_or(FAMILIES.to_owned());
    let mut folders: Vec<PathBuf> = fs::read_dir(root).unwrap().map(|entry| entry.unwrap().path()).collect();
    folders.retain(|folder| folder.file_name().unwrap().to_str().unwrap().starts_with(kind));
    assert!(!folders.is_empty());
    folders.sort();
    folders.retain(|folder| {
        let expected = load_tensors(folder.join("expected.safetensors")).unwrap();
        let kind = folder.file_name().unwrap().to_str().unwrap().split('-').next().unwrap();
        catch_unwind(AssertUnwindSafe(|| check(kind, folder, &expected)))
            .inspect_err(|_| println!("in {folder:?}"))
            .is_err()
    });
    assert!(folders.is_empty(), "{folders:?}");
}

fn agrees_with_transformers(kind: &str, folder: &Path, expected: &StateDict) {
    let has_checkpoints = folder.as_os_str().len().is_multiple_of(2);
    let (model, calls) = (Model::open(kind, folder, on_best().checkpoint(has_checkpoints)), Call::all(expected));
    let sampled = |x: &Tensor| x.flatten(0, -1).slice((..).by(expected["stride"].item() as i64));
    for call in &calls {
        assert_same(&no_grad(|| model.run(call)), &call.0["output"], TOLERANCE);
        if let (Model::Language(model), Some(loss)) = (&model, call.0.get("aux_loss")) {
            assert_same(&no_grad(|| model.forward_with_balancing_loss(call.inputs()).1), loss, TOLERANCE);
        }
    }
    if let Some(plain) = calls.iter().find(|call| !call.0.contains_key("attention_mask")) {
        let states = no_grad(|| model.hidden_states(plain));
        assert_eq!(states.len() as f64, expected["states"].item());
        assert_same(&sampled(&states[states.len() - 2]), &expected["state"], TOLERANCE);
    }
    for (key, beams) in [("greedy", 1), ("beams", 3)].into_iter().filter(|(key, _)| expected.contains_key(*key)) {
        let rows =
            |x: &Tensor| Vec::from_iter(x.unbind(0).iter().map(|row| row.index_mask(&row.ge(0)).to_data::<u32>()));
        let tokens = match (&model, GenerateOptions::new(8).beams(beams)) {
            (Model::Language(model), options) => generate(model, &rows(&expected["plain.input_ids"]), options),
            (Model::Seq2Seq(model), options) => model.generate(calls[0].inputs(), options),
            _ => unreachable!(),
        };
        assert_eq!(tokens.unwrap(), rows(&expected[key]), "{key}");
    }

    // Saved as if they were the weights, the gradients get the names and layouts of a file.
    model.loss(&calls).backward();
    let gradients =
        Vec::from_iter(model.parameters().iter().map(|own| own.grad().unwrap_or(Tensor::zeros_like(&own.tensor()))));
    realize(&Vec::from_iter(&gradients));
    model.parameters().iter().zip(gradients).for_each(|(parameter, gradient)| parameter.set(gradient));
    let saved = tempfile::tempdir().unwrap();
    model.save(saved.path(), usize::MAX);
    let [mut ours, theirs] =
        [saved.path(), folder].map(|folder| load_tensors(folder.join("model.safetensors")).unwrap());
    // T5 may have its tied head twice, and an untied head for words has its bias twice, of which `transformers` uses one.
    ours.retain(|name, _| theirs.contains_key(name) || name != "lm_head.weight");
    for unused in ["cls.predictions.bias", "lm_head.bias"] {
        if ours.keys().any(|name| name.ends_with("decoder.bias")) {
            ours.entry(unused.to_owned()).and_modify(|bias| *bias = Tensor::zeros_like(bias));
        }
    }
    assert_eq!(Vec::from_iter(ours.keys()), Vec::from_iter(theirs.keys()));
    let all = Vec::from_iter(ours.values().map(|x| x.flatten(0, -1).to_dtype(DType::F32)));
    assert_same(&sampled(&Tensor::cat(&all, 0)), &expected["gradients"], TOLERANCE);
}

#[test]
fn decoders_give_the_outputs_tokens_and_gradients_of_transformers() {
    each_case("language", agrees_with_transformers);
}

#[test]
fn heads_on_texts_give_the_outputs_and_gradients_of_transformers() {
    each_case("text", agrees_with_transformers);
}

#[test]
fn encoder_decoders_give_the_outputs_tokens_and_gradients_of_transformers() {
    each_case("seq2seq", agrees_with_transformers);
}

#[test]
fn models_of_images_give_the_outputs_and_gradients_of_transformers() {
    each_case("image", agrees_with_transformers);
    each_case("clip", agrees_with_transformers);
}

/// On the CPU, as nothing in it depends on the device.
#[test]
fn what_is_tuned_and_adapted_opens_again_with_the_same_outputs() {
    let scratch = tempfile::tempdir().unwrap();
    let root = std::env::var_os("SUITE_SAVED").map_or(scratch.path().to_owned(), PathBuf::from);
    each_case("", |kind, folder, expected| {
        let (out, labels) = (root.join(folder.file_name().unwrap()), ["a", "b", "c", "d"]);
        let call = Call(Call::all(expected).remove(0).0.into_iter().map(|(key, x)| (key, x.to(Device::Cpu))).collect());
        let (model, head) = match Model::open(kind, folder, PretrainedOptions::new()) {
            Model::Text(model) if model.head() == Head::None => {
                let model = model.with_head(Head::Tokens, &labels).unwrap();
                let has_score = model.state_dict().contains_key("score.weight");
                (Model::Text(model), Some(if has_score { "score" } else { "classifier" }))
            }
            Model::Image(model) if model.config().labels().is_empty() => {
                (Model::Image(model.with_head(&labels)), Some("classifier"))
            }
            model => (model, None),
        };
        let step = || {
            let before = model.run(&call);
            let mut optimizer = Sgd::new(model.parameters(), 0.02);
            optimizer.zero_grad();
            (&before * wave(before.shape(), 1)).mean().backward();
            optimizer.step();
            let after = no_grad(|| model.run(&call));
            assert!(!after.equal(&before));
            after
        };
        let is_input = |key: &String| !["output", "valid", "aux_loss"].contains(&key.as_str());
        let mut results = StateDict::from_iter(
            call.0.iter().filter(|(key, _)| is_input(key)).map(|(key, x)| (format!("input.{key}"), x.clone())),
        );
        results.extend([("valid".to_owned(), call.0["valid"].clone()), ("tuned".to_owned(), step())]);
        model.save(&out.join("tuned"), 2000);
        let again = Model::open(kind, &out.join("tuned"), PretrainedOptions::new());
        assert_same(&again.run(&call), &results["tuned"], 1e-5);

        let names = ["q_proj", "c_attn", "qkv_proj", "value", "out_lin", "wo", "pwconv1"];
        let has = |name: &&str| model.state_dict().keys().any(|key| key.ends_with(&format!(".{name}.weight")));
        let targets = Vec::from_iter(names.into_iter().filter(has));
        if !targets.is_empty() {
            let lora = Lora::attach(
                &model,
                LoraOptions::new(2).alpha(30.0).targets(&targets).modules_to_save(head.as_slice()),
            );
            results.insert("adapted".to_owned(), step());
            lora.save_pretrained(out.join("adapted")).unwrap();
            Lora::load(&again, out.join("adapted")).unwrap();
            assert_same(&again.run(&call), &results["adapted"], 1e-5);
        }
        save_tensors(&results, out.join("results.safetensors")).unwrap();
    });
}

#[test]
fn no_value_of_any_setting_is_a_panic() {
    let odd = [
        json!(null),
        json!(0),
        json!(-1),
        json!(1),
        json!(1 << 22),
        json!(1e300),
        json!("x"),
        json!([]),
        json!([1, 1, 1]),
        json!({"a": 1}),
        json!(true),
    ];
    each_case("", |kind, folder, _| {
        let scratch = tempfile::tempdir().unwrap();
        fs::copy(folder.join("model.safetensors"), scratch.path().join("model.safetensors")).unwrap();
        let config: Value = serde_json::from_slice(&fs::read(folder.join("config.json")).unwrap()).unwrap();
        let keys =
            |value: &Value| Vec::from_iter(value.as_object().into_iter().flatten().map(|(key, _)| format!("/{key}")));
        let inner = keys(&config)
            .into_iter()
            .flat_map(|outer| keys(&config[&outer[1..]]).into_iter().map(move |key| format!("{outer}{key}")));
        let mut rng = fastrand::Rng::with_seed(folder.as_os_str().len() as u64);
        for pointer in inner.chain(keys(&config)) {
            for value in rng.choose_multiple(&odd, 3) {
                let mut changed = config.clone();
                *changed.pointer_mut(&pointer).unwrap() = value.clone();
                fs::write(scratch.path().join("config.json"), changed.to_string()).unwrap();
                let opened = catch_unwind(|| Model::try_open(kind, scratch.path(), PretrainedOptions::new()).map(drop));
                assert!(matches!(opened, Ok(Ok(()) | Err(Error::File { .. }))), "{pointer} is {value}");
            }
        }
    });
}
