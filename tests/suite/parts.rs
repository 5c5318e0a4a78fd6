//! Reaching a model's parts: by path, by hook, by copy and by name in a file.

use crate::support::*;
use oxyfuse::prelude::*;
use std::collections::HashMap;

#[derive(Module)]
struct Doubling;

impl Forward for Doubling {
    fn forward(&self, x: &Tensor) -> Tensor {
        x * 2.0
    }
}

#[derive(Module)]
struct Net {
    #[module(rename = "features.stem")]
    stem: Sequential,
    own: Doubling,
    pair: (Dropout, Option<LayerNorm>),
    heads: HashMap<&'static str, Linear>,
}

impl Forward for Net {
    fn forward(&self, x: &Tensor) -> Tensor {
        self.heads["b"].forward(&self.own.forward(&self.stem.forward(x)))
    }
}

fn net() -> Net {
    let stem = Sequential::new().add(Linear::new(2, 3)).add(Relu).add(Doubling).add(Relu);
    Net {
        stem,
        own: Doubling,
        pair: (Dropout::new(0.5), None),
        heads: ["b", "a"].map(|name| (name, Linear::new(3, 1).bias(false))).into(),
    }
}

#[test]
fn each_part_has_a_path_and_shares_its_state() {
    let model = net();
    let parts = Vec::from_iter(model.named_modules().iter().map(|(path, part)| format!("{path} {}", part.kind())));
    let stem = [
        "features.stem Sequential",
        "features.stem.0 Linear",
        "features.stem.1 Relu",
        "features.stem.2 Doubling",
        "features.stem.3 Relu",
    ];
    assert_eq!(
        parts,
        [
            &[" Net"][..],
            &stem,
            &["own Doubling", "pair tuple", "pair.0 Dropout", "heads HashMap", "heads.a Linear", "heads.b Linear"]
        ]
        .concat()
    );
    model.submodule("features.stem").set_requires_grad(false);
    assert_eq!(
        Vec::from_iter(model.parameters().iter().map(|weight| weight.tensor().requires_grad())),
        [false, false, true, true]
    );
    assert_eq!(Vec::from_iter(model.submodule("features.stem.0").state_dict().into_keys()), ["bias", "weight"]);
    assert_eq!((model.stem.len(), model.stem[2].forward(&Tensor::scalar(2.0)).item()), (4, 4.0));
    assert!(panic_of(|| model.submodule("heads.c")).contains(r#"Beside it are ["heads.a", "heads.b"]"#));
}

#[test]
fn hooks_capture_and_replace_outputs_and_one_that_never_runs_says_so() {
    let (model, x) = (net().to(Device::best()), tensor(&[1.0, -2.0], [1, 2]));
    model.set_requires_grad(false);
    let (y, outputs) = model.capture(&["features.stem.1", "features.stem.2", "features.stem"], || model.forward(&x));
    assert_same(&outputs[0], &model.stem[0].forward(&x).relu(), 0.0);
    assert_same(&outputs[1], &(&outputs[0] * 2.0), 0.0);
    assert_same(&grad(&y, &[&outputs[2]])[0], &(model.heads["b"].weight.tensor() * 2.0), 1e-6);
    // Once for each call, however it is called.
    let shifted = model.with_forward_hook(
        "heads.b",
        |y| y + 1.0,
        || model.forward(&x) + model.heads["b"].call(&(&outputs[0] * 0.0)),
    );
    assert_same(&shifted, &(&y + 2.0), 1e-6);
    assert_same(&model.forward(&x), &y, 1e-6);
    assert!(panic_of(|| model.capture(&["own"], || model.forward(&x))).contains("applied with `call`"));
    assert_eq!(model.capture(&["own"], || model.own.call(&x)).1[0].to_vec(), [2.0, -4.0]);
}

#[test]
fn a_layer_runs_its_hooks_by_whichever_method_it_is_called() {
    fn check<M: Module>(layer: M, call: impl Fn(&M) -> Tensor) {
        let layer = layer.to(Device::best());
        layer.eval();
        assert_same(&layer.with_forward_hook("", |y| y + 1.0, || call(&layer)), &(call(&layer) + 1.0), 1e-5);
    }
    let (x, lengths) = (Tensor::randn([2, 2, 4]).to(Device::best()), vector(&[2i64, 1]));
    check(Transformer::new(4, 2), |layer| layer.forward(&x, &x));
    check(Lstm::new(4, 3), |layer| layer.forward_with(&x, None).0);
    check(Lstm::new(4, 3), |layer| layer.forward_padded(&x, &lengths, None).0);
    check(Gru::new(4, 3), |layer| layer.forward(&x));
    check(Rnn::new(4, 3), |layer| layer.forward_padded(&x, &lengths, None).0);
    check(LstmCell::new(4, 3), |layer| layer.forward_with(&x.select(0, 0), None).0);
    check(MixtureOfExperts::new(4, 8, 2, 1), |layer| layer.forward_with(&x).0);
    check(SinusoidalPositions::new(4), |layer| layer.forward_at(&x, 1));
    check(RotaryPositions::new(4), |layer| layer.forward_at(&x, 1));
}

#[test]
fn a_deep_copy_shares_nothing() {
    let model = net().to(Device::best());
    let lora = Lora::attach(&model, LoraOptions::new(1).targets(&["heads.a"]));
    model.pair.0.eval();
    let copy = model.deep_copy(net()).unwrap();
    let describe = |net: &Net| {
        Vec::from_iter(net.parameters().iter().map(Param::tensor).map(|x| (x.to_vec(), x.device(), x.requires_grad())))
    };
    let before = describe(&copy);
    assert_eq!(before, describe(&model));
    model.parameters().iter().chain(&lora.parameters()).for_each(|weight| init::constant(weight, 7.0));
    model.train();
    assert_eq!((describe(&copy), copy.pair.0.forward(&Tensor::ones([64])).sum().item()), (before, 64.0));
    assert!(model.deep_copy(Linear::new(2, 3)).is_err());
}

#[test]
fn ignored_keys_keep_their_values_and_the_rest_stay_strict() {
    let (model, mut state) =
        (net(), StateDict::from_iter(net().state_dict().into_iter().map(|(key, x)| (key.to_uppercase(), x))));
    state.insert("HEADS.A.WEIGHT".to_owned(), Tensor::zeros([9]));
    let (kept, options) = (model.heads["a"].weight.tensor(), LoadOptions::new().rename_with(str::to_lowercase));
    assert!(model.load_state_dict_with(&state, options.clone().ignore("head")).is_err());
    assert_eq!(model.load_state_dict_with(&state, options.clone().ignore("heads.a")).unwrap().loaded.len(), 3);
    assert!(
        model.heads["a"].weight.tensor().equal(&kept)
            && model.heads["b"].weight.tensor().equal(&state["HEADS.B.WEIGHT"])
    );
    state.remove("HEADS.B.WEIGHT");
    assert!(
        model
            .load_state_dict_with(&state, options.ignore("heads.a"))
            .unwrap_err()
            .to_string()
            .contains("missing: heads.b.weight")
    );
}
