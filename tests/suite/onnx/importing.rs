//! What a loaded model does besides its ops, whose values `corpus` checks.

use super::forge::*;
use crate::support::*;
use oxyfuse::{
    models::{ResNet, ResNetConfig},
    onnx::{self, ExportOptions, Model},
    prelude::*,
};

fn sample(shape: &[usize], seed: u64) -> Tensor {
    noise(shape, seed).to_dtype(DType::F32).to(Device::best())
}

fn open(file: &Message) -> Model {
    file.load().unwrap().to(Device::best())
}

/// `relu(x w + b) / 2`
pub fn layer() -> Message {
    let nodes = "p = MatMul x w; s = Add p b; r = Relu s; y = Mul r half";
    let weights = [floats("w", &[2, 2], &[1., 2., 3., -4.]), floats("b", &[2], &[1., 1.]), floats("half", &[], &[0.5])];
    model(graph("", nodes, "y").all(11, [typed("x", FLOAT, &[-1, 2])]).all(5, weights))
}

/// As PyTorch's exporters spell it, with the heads split by arithmetic on shapes.
pub fn attention() -> Message {
    let nodes = "shape = Shape x; outer = Slice shape zero two; split = Concat outer heads axis=0; \
        r = Reshape x split; q = Transpose r perm=0,2,1,3; kt = Transpose r perm=0,2,3,1; \
        raw = MatMul q kt; scaled = Div raw root; scores = Add scaled mask; weights = Softmax scores axis=-1; \
        mixed = MatMul weights q; back = Transpose mixed perm=0,2,1,3; y = Reshape back shape";
    let sizes = [integers("zero", &[1], &[0]), integers("two", &[1], &[2]), integers("heads", &[2], &[2, -1])];
    model(graph("x mask", nodes, "y").all(5, sizes).all(5, [floats("root", &[], &[4.0])]))
}

/// Doubles `x` by a function while its sum is below 100, and negates the result if that took an even count of steps.
pub fn doubling() -> Message {
    let body = graph("step on v", "w = local.Twice v; sum = ReduceSum w keepdims=0; go = Less sum most", "go w step");
    let repeat = node("grown steps = Loop limit yes x").all(5, [subgraph("body", body)]);
    let branches = [("then_branch", "b = Identity grown"), ("else_branch", "b = Neg grown")];
    let choice = node("y = If odd").all(5, branches.map(|(name, nodes)| subgraph(name, graph("", nodes, "b"))));
    let parity = ["count = Size steps", "rest = Mod count two", "odd = Cast rest to=9"].map(node);
    let numbers = [floats("most", &[], &[100.]), integers("limit", &[], &[20]), integers("two", &[], &[2])];
    let main = graph("x", "yes = Cast two to=9", "y steps").all(1, [repeat]).all(1, parity).all(1, [choice]);
    model(main.all(5, numbers)).all(25, [function("Twice", "a", "b = Add a a", "b")])
}

#[test]
fn all_that_is_unsupported_is_in_one_message() {
    let branch = |name| subgraph(name, graph("", "b = Frobnicate x", "b"));
    let nodes = "a = com.acme.Magic x; c = Relu a slope=2; d = Cast c to=17; e = Pad d d mode=mirror";
    let file = model(graph("x", nodes, "e y").all(1, [node("y = If x").all(5, ["then_branch"].map(branch))]));
    let all = "Frobnicate, Pad with mode mirror, Relu with the attribute slope, com.acme.Magic";
    assert_refused(file.load(), &format!("unsupported: Cast with the dtype float8, {all}"));
    assert_refused(model_at(99, graph("x", "y = Relu x", "y")).load(), "unsupported: opset 99");
}

#[test]
fn inputs_that_do_not_fit_are_errors() {
    let (model, x) = (open(&layer()), sample(&[3, 2], 0));
    assert_eq!(model.inputs()[0].to_string(), "x: f32[n, 2]");
    assert_refused(model.run(&named([])), "the input x: f32[n, 2] is missing");
    assert_refused(model.run(&named([("x", &x), ("z", &x)])), "no input \"z\"");
    assert_refused(model.run(&named([("x", &x.t())])), "is given f32[2, 3]");
    assert_refused(model.run(&named([("x", &x.to_dtype(DType::I32))])), "is given i32[3, 2]");
    let sum = open(&super::forge::model(graph("a b", "y = Add a b", "y")));
    assert_refused(sum.run(&named([("a", &x), ("b", &x.t())])), "node \"y\": Add");
}

#[test]
fn a_model_casts_trains_and_saves() {
    let (model, x) = (open(&layer()), tensor(&[1.0, 1.0], [1, 2]));
    assert_eq!(Vec::from_iter(model.state_dict().into_keys()), ["b", "w"]);
    assert_close(&model.forward(&x), &[2.5, 0.0], 0.0);
    model.forward(&x).sum().backward();
    Sgd::new(model.parameters(), 1.0).step();
    assert_close(&model.forward(&x), &[1.75, 0.0], 0.0);

    let (folder, fresh) = (tempfile::tempdir().unwrap(), open(&layer()));
    save(&model, folder.path().join("tuned.safetensors")).unwrap();
    load(&fresh, folder.path().join("tuned.safetensors")).unwrap();
    let y = fresh.to_dtype(DType::BF16).forward(&x);
    assert_eq!(y.dtype(), DType::BF16);
    assert_close(&y, &[1.75, 0.0], 0.0);
}

#[test]
fn loops_branches_and_functions_follow_the_data() {
    let model = open(&doubling());
    for (first, last, steps) in [(1.0, 64.0, 6), (2.0, -64.0, 5)] {
        let outputs = model.run(&named([("x", &vector(&[first as f32; 2]))])).unwrap();
        assert_close(&outputs["y"], &[-last; 2], 0.0);
        assert_eq!(outputs["steps"].to_data::<i64>(), Vec::from_iter(0..steps));
    }
}

#[test]
fn spelled_out_attention_is_fused_and_a_run_is_one_plan() {
    alone(FUSED, || {
        let (model, device) = (open(&attention()), Device::best());
        let (x, mask) = (sample(&[2, 40, 32], 0), sample(&[2, 1, 1, 40], 1));
        let inputs = named([("x", &x), ("mask", &mask)]);
        let q = x.reshape([2, 40, 2, 16]).transpose(1, 2);
        let expected = (q.matmul(&q.t()) / 4 + &mask).softmax(-1).matmul(&q).transpose(1, 2).flatten(2, 3);
        assert_same(&model.run(&inputs).unwrap()["y"], &expected, 1e-5);

        let before = device.stats();
        let y = model.run(&inputs).unwrap()["y"].clone();
        assert_eq!(device.stats().launches, before.launches);
        let graph = explain(&[&y]).graph();
        assert!(graph.contains("attention") && !graph.contains("matmul"), "{graph}");
    });
}

fn assert_tunes_alike(native: &impl Forward) {
    let (folder, device) = (tempfile::tempdir().unwrap(), Device::best());
    let (x, labels, path) = (sample(&[4, 3, 40, 40], 0), vector(&[0i64, 1, 1, 0]), folder.path().join("a.onnx"));
    native.eval();
    onnx::export(native, &x, &path, ExportOptions::new()).unwrap();
    let imported = Model::load(&path).unwrap().to(device);
    let losses = |model: &dyn Forward| {
        let mut optimizer = Sgd::new(model.parameters(), 1e-4);
        model.train();
        let step = |_| {
            let loss = cross_entropy(&model.forward(&x), &labels);
            optimizer.zero_grad();
            loss.backward();
            optimizer.step();
            loss.item()
        };
        let losses = Vec::from_iter((0..5).map(step));
        model.eval();
        // The last shows the running statistics.
        [losses, vec![cross_entropy(&model.forward(&x), &labels).item()]].concat()
    };
    let expected = losses(native);
    assert!(expected[1] < expected[0]);
    assert_close(&Tensor::from_data(losses(&imported), [6]), &expected, 1e-4);
}

#[test]
fn imported_batch_norms_train_as_the_native_ones() {
    let stage = Sequential::new().add(Conv2d::new(3, 4, 3).stride(4)).add(BatchNorm2d::new(4)).add(Relu);
    assert_tunes_alike(&stage.add(MaxPool2d::new(2)).add(Flatten::new()).add(Linear::new(100, 2)).to(Device::best()));
}

#[test]
#[ignore = "slow unless it is optimised"]
fn an_imported_resnet_has_the_losses_of_the_native_one() {
    assert_tunes_alike(&ResNet::new(ResNetConfig::new(18).classes(2)).to(Device::best()));
}

#[test]
fn every_step_of_a_fused_attention_can_be_an_output_too() {
    let nodes = "kt = Transpose x perm=0,2,1; q = Mul x half; k = Mul half kt; raw = MatMul q k; scores = Add mask raw; \
        weights = Softmax scores axis=-1; blind = IsNaN weights; kept = Where blind zero weights; y = MatMul kept x";
    let numbers = [floats("half", &[], &[0.5]), floats("zero", &[], &[0.0])];
    let model = open(&model(graph("x mask", nodes, "k scores kept y").all(5, numbers)));
    let (x, mask) = (sample(&[2, 20, 8], 0), sample(&[2, 1, 20], 1));
    let outputs = model.run(&named([("x", &x), ("mask", &mask)])).unwrap();
    let scores = x.matmul(&x.t()) / 4 + &mask;
    let expected =
        [("k", x.t() / 2), ("kept", scores.softmax(-1)), ("y", scores.softmax(-1).matmul(&x)), ("scores", scores)];
    expected.iter().for_each(|(name, expected)| assert_same(&outputs[*name], expected, 1e-5));
}

#[test]
fn keys_that_are_transposed_as_a_stack_are_not_copied() {
    let nodes = "k = Transpose x perm=0,2,1,3; stack = Reshape k merged; turned = Transpose stack perm=0,2,1; \
        kt = Reshape turned split; y = MatMul k kt";
    let sizes = [integers("merged", &[3], &[-1, 5, 8]), integers("split", &[4], &[2, 3, 8, 5])];
    let (model, x) = (open(&model(graph("x", nodes, "y turned").all(5, sizes))), sample(&[2, 5, 3, 8], 0));
    realize(&[&x]);
    let (outputs, k) = (model.run(&named([("x", &x)])).unwrap(), x.transpose(1, 2));
    let graph = explain(&[&outputs["y"]]).graph();
    assert!(graph.contains("Transpose at") && !graph.contains("Reshape at"), "{graph}");
    assert_same(&outputs["y"], &k.matmul(&k.t()), 1e-5);
    assert_same(&outputs["turned"], &k.flatten(0, 1).t(), 0.0);
}

#[test]
fn arithmetic_on_shapes_follows_them_from_run_to_run() {
    let nodes = "shape = Shape x; sizes = Cast shape to=1; roots = Sqrt sizes; y = Mul x roots";
    let model = open(&model(graph("x", nodes, "y")));
    for rows in [4, 4, 9, 4] {
        let y = model.forward(&Tensor::ones([rows, 2]).to(Device::best()));
        assert_close(&y.sum_dim(0), &[(rows as f64).powf(1.5), rows as f64 * 2f64.sqrt()], 1e-5);
    }
}

#[test]
fn a_real_signal_needs_no_last_dimension() {
    let file = model(
        graph("x", "y = STFT x hop window", "y")
            .all(5, [integers("hop", &[], &[2]), floats("window", &[2], &[1., 2.])]),
    );
    assert_close(&open(&file).forward(&tensor(&[1., 2., 3., 4.], [1, 4])), &[5., 0., -3., 0., 11., 0., -5., 0.], 1e-6);
}

#[test]
fn an_axis_that_is_repeated_is_reduced_once() {
    let file = model(graph("x", "y = ReduceMean x axes", "y").all(5, [integers("axes", &[70], &[0; 70])]));
    assert_close(&open(&file).forward(&vector(&[2, 4])), &[3.0], 0.0);
}
