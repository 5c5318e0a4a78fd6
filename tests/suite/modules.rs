//! The derive, and what follows from it.

use crate::support::*;
use oxyfuse::prelude::*;

#[derive(Module)]
struct Pair<A, B>(A, #[module(skip)] B);

#[derive(Module)]
enum Head {
    Plain,
    Scaled { factor: Param, power: f64 },
}

#[derive(Module)]
struct Everything {
    r#type: Option<Linear>,
    layers: Vec<Box<dyn Forward>>,
    pair: Pair<LayerNorm, Tensor>,
    heads: [Head; 2],
    count: Buffer,
    cache: Buffer,
    mode: Mode,
    sizes: Vec<(usize, usize)>,
    name: &'static str,
}

fn everything() -> Everything {
    Everything {
        r#type: Some(Linear::new(2, 3).bias(false)),
        layers: vec![Box::new(Relu), Box::new(Linear::new(3, 1))],
        pair: Pair(LayerNorm::new(2), Tensor::ones([1])),
        heads: [Head::Plain, Head::Scaled { factor: Param::new(Tensor::ones([])), power: 2.0 }],
        count: Buffer::new(Tensor::scalar(3)),
        cache: Buffer::new(Tensor::ones([2])).persistent(false),
        mode: Mode::new(),
        sizes: vec![(1, 2)],
        name: "all",
    }
}

#[derive(Module)]
struct Tied {
    embedding: Embedding,
    head: Linear,
}

fn tied() -> Tied {
    let (mut embedding, mut head) = (Embedding::new(2, 2), Linear::new(2, 2).bias(false));
    embedding.weight = Param::new(Tensor::from_vec(vec![1.0, 2.0, 3.0, 4.0], [2, 2]));
    head.weight = embedding.weight.clone();
    Tied { embedding, head }
}

#[test]
fn the_derive_names_state_by_its_path_and_passes_over_the_rest() {
    let model = everything();
    let names: Vec<String> = model.named_parameters().into_iter().map(|(name, _)| name).collect();
    assert_eq!(
        names,
        ["type.weight", "layers.1.weight", "layers.1.bias", "pair.0.weight", "pair.0.bias", "heads.1.factor"]
    );
    assert_eq!((model.state_dict().len(), model.state_dict()["count"].item()), (7, 3.0));
    assert!(matches!(model.heads[1], Head::Scaled { power: 2.0, .. }));
    assert_eq!((model.sizes.len(), model.name, model.pair.1.numel()), (1, "all", 1));
}

#[test]
fn moves_and_casts_reach_buffers_and_leave_integers_alone() {
    let model = everything().to(Device::best()).to_dtype(DType::BF16);
    let kind = |x: Tensor| (x.dtype(), x.device());
    assert!(model.parameters().iter().all(|parameter| kind(parameter.tensor()) == (DType::BF16, Device::best())));
    assert_eq!(
        [&model.cache, &model.count].map(|buffer| kind(buffer.tensor())),
        [DType::BF16, DType::I64].map(|dtype| (dtype, Device::best()))
    );
}

#[test]
fn eval_turns_dropout_off() {
    let (model, x) = (Sequential::new().add(Dropout::new(0.5)), tensor(&[1.0; 256], [256]));
    assert_eq!((model.forward(&x).min().item(), model.forward(&x).max().item()), (0.0, 2.0));
    model.eval();
    assert_eq!(model.forward(&x).to_vec(), [1.0; 256]);
}

#[test]
fn tied_weights_stay_one_through_a_move_that_an_earlier_optimizer_follows() {
    let model = tied();
    let mut optimizer = Sgd::new(model.parameters(), 0.1);
    let model = model.to(Device::best());
    model.head.forward(&model.embedding.forward(&vector(&[0i64]))).sum().backward();
    optimizer.step();
    assert_eq!(model.parameters().len(), 1);
    assert_close(&model.head.weight.tensor(), &[0.5, 1.2, 2.9, 3.8], 1e-6);
}

#[test]
fn a_tied_weight_loads_from_either_name() {
    for name in ["embedding.weight", "head.weight"] {
        let model = tied().to(Device::best());
        model.load_state_dict(&StateDict::from([(name.to_owned(), Tensor::full([2, 2], 7))])).unwrap();
        let weight = model.embedding.weight.tensor();
        assert_eq!((weight.dtype(), weight.device(), weight.to_vec()), (DType::F32, Device::best(), vec![7.0; 4]));
    }
}

#[test]
fn a_state_dict_that_does_not_fit_changes_nothing() {
    let model = vec![LayerNorm::new(2), LayerNorm::new(2).bias(false)];
    let state =
        [("0.weight", 2), ("1.weight", 3), ("other", 1)].map(|(name, size)| (name.to_owned(), Tensor::zeros([size])));
    let message = model.load_state_dict(&state.into()).unwrap_err().to_string();
    assert_eq!(
        message,
        "the state dict does not fit; missing: 0.bias; unexpected: other; misshapen: 1.weight is [3] but must be [2]"
    );
    assert_eq!(model[0].weight.tensor().to_vec(), [1.0; 2]);
}

#[test]
fn a_frozen_parameter_is_listed_but_not_trained() {
    let layer = LayerNorm::new(2).to(Device::best());
    layer.weight.set_requires_grad(false);
    let mut optimizer = AdamW::new(layer.parameters(), 0.5);
    layer.forward(&vector(&[1f32, 3.0])).sum().backward();
    optimizer.step();
    assert_close(
        &Tensor::cat(&layer.parameters().iter().map(Param::tensor).collect::<Vec<_>>(), 0),
        &[1.0, 1.0, -0.5, -0.5],
        1e-6,
    );
}

#[test]
fn set_refuses_another_shape() {
    let parameter = Param::new(Tensor::ones([2]));
    assert_eq!(
        panic_of(|| parameter.set(Tensor::ones([3]))),
        "set: the value is f32[3] on cpu, but it must be f32[2] on cpu"
    );
}
