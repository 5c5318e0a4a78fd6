//! What keeps models of other kinds than ours fast, counted in kernels and bytes.

use super::*;
use crate::{backend::cpu::rules::TARGET as CPU, ir::op::Routine};

fn bytes(plan: &Plan) -> usize {
    plan.steps.iter().map(|step| step.bytes).sum()
}

fn calls(plan: &Plan, is_counted: impl Fn(Routine) -> bool) -> usize {
    plan.calls().filter(|call| is_counted(call.routine)).count()
}

/// Of the second step.
fn update_plan(mut optimizer: impl Optimizer, loss_of: impl Fn() -> Tensor) -> Plan {
    let parameters = optimizer.parameters();
    loss_of().backward();
    optimizer.step();
    optimizer.zero_grad();
    loss_of().backward();
    let _ = clip_grad_norm(&parameters, 1.0);
    no_grad(|| optimizer.update());
    let results: Vec<Tensor> =
        parameters.iter().map(Param::tensor).chain(optimizer.state_dict().into_values()).collect();
    gpu_plan(&results.iter().collect::<Vec<_>>())
}

#[test]
fn an_update_of_a_few_rows_writes_no_whole_table() {
    let ids = labels(&[64]);
    type Maker = fn(Vec<Param>) -> Box<dyn Optimizer>;
    let makers: [Maker; 3] = [
        |own| Box::new(Sgd::new(own, 0.1)),
        |own| Box::new(Adagrad::new(own, 0.1)),
        |own| Box::new(SparseAdam::new(own, 0.1)),
    ];
    for make in makers {
        let table = Param::new(input(&[20_000, 64]));
        let plan = update_plan(make(vec![table.clone()]), || embedding(&ids, &table.tensor()).sin().sum());
        let extents = plan.steps.iter().flat_map(|step| match &step.work {
            Work::Kernel(_, items) => items.iter().map(|item| item.extent).collect(),
            Work::Call(_) => Vec::new(),
        });
        assert!(extents.max() <= Some(20_000) && plan.arena_bytes < 1 << 20, "{plan}");
        assert!(plan.outputs.iter().all(|output| output.bytes < 1 << 20 || output.donor.is_some()), "{plan}");
    }
}

#[test]
fn a_step_of_a_loop_has_no_weight_gradient_or_bias_sum_of_its_own() {
    for model in [&Lstm::new(512, 512) as &dyn Forward, &Gru::new(512, 512)] {
        let [short, long] = [40, 80].map(|times| {
            let x = input(&[times, 8, 512]);
            training_plan(&model, false, || model.forward(&x).square().mean())
        });
        let matmuls = [&short, &long].map(|plan| plan.calls().count());
        assert!(matmuls[1] - matmuls[0] <= 2 * 40 + 1, "{matmuls:?}");
        assert!(kernels(&long) - kernels(&short) <= 2 * 40 + 1, "{} and {}\n{short}", kernels(&short), kernels(&long));
    }
}

#[test]
fn a_loop_is_recorded_once_whatever_its_length() {
    let model = Lstm::new(8, 8).num_layers(2).bidirectional(true);
    let [short, long] = [10, 100].map(|times| {
        let x = input(&[times, 2, 8]);
        training_program(&model, false, || model.forward(&x).square().mean()).nodes.len()
    });
    assert_eq!(short, long);
}

fn generated(plan: &Plan) -> usize {
    calls(plan, |routine| matches!(routine, Routine::Generated(_)))
}

#[test]
fn on_a_gpu_experts_copy_no_weights() {
    let (layer, x) = (MixtureOfExperts::new(256, 256, 16, 2), input(&[32, 256]));
    layer.parameters().iter().for_each(|weight| weight.set(input(weight.tensor().shape())));
    let plan = gpu_plan(&[&layer.forward(&x)]);
    assert!(generated(&plan) == 2 && plan.arena_bytes < 256 * 256 * 4, "{plan}");
}

#[test]
fn depthwise_convolutions_are_generated_and_so_are_small_ones_with_their_activations() {
    let (layer, images) =
        (Conv2d::new(96, 96, 5).groups(96), input(&[4, 28, 28, 96]).permute((0, 3, 1, 2)).with_grad());
    let layers = Sequential::new().add(Conv2d::new(96, 96, 3).groups(96)).add(layer);
    assert_eq!(generated(&training_plan(&layers, false, || layers.forward(&images).square().mean())), 5);

    let [images, filters] = [[1, 14, 14, 256], [256, 3, 3, 256]].map(|shape| input(&shape).permute((0, 3, 1, 2)));
    let plan = gpu_plan(&[&conv2d(&images, &filters, None, ConvOptions::new().padding(1)).relu()]);
    assert_eq!((generated(&plan), launches(&plan, &H200).kernels.len()), (1, 1));
}

#[test]
fn a_groups_channels_are_reduced_down_whole_pixels() {
    let images = input(&[16, 32, 32, 128]).to_dtype(DType::BF16).permute((0, 3, 1, 2));
    let plan = gpu_plan(&[&group_norm(&images, 32, None, None, 1e-5)]);
    let long_rows = plan.steps.iter().filter(|step| {
        matches!(&step.work, Work::Kernel(kernel, _) if kernel.reduces_rows() && kernel.domain.columns() > Some(1024))
    });
    assert_eq!(long_rows.count(), 0, "{plan}");
}

#[test]
fn edges_are_added_four_at_a_time() {
    let (x, edges) = (input(&[1 << 17, 128]), labels(&[1 << 20]));
    let plan = gpu_plan(&[&Tensor::zeros_like(&x).index_add(0, &edges, &x.index_select(0, &edges))]);
    let text = launches(&plan, &H200).kernels.pop().unwrap().to_string();
    assert!(text.matches("atomic_add").count() == 1 && text.contains("load.x4"), "{text}");
    assert!(text.lines().any(|line| line.contains("load.x4") && line.contains("streamed")), "{text}");
}

#[test]
fn grouped_heads_are_not_repeated_for_their_gradient() {
    let [q, k, v] = [24, 8, 8].map(|heads| input(&[2, heads, 256, 64]).to_dtype(DType::BF16));
    realize(&[&q, &k, &v]);
    let [q, k, v] = [q, k, v].map(|x| x.with_grad());
    let output = scaled_dot_product_attention(&q, &k, &v, AttentionOptions::new().causal(true).enable_gqa(true));
    output.backward_with(&q.detach());
    let plan = gpu_plan(&[&k.grad().unwrap(), &v.grad().unwrap()]);
    assert!(plan.calls().all(|call| call.inputs[1].shape[1] == 8) && plan.calls().count() == 2, "{plan}");
}

#[test]
fn the_gradient_of_wide_grouped_heads_is_generated_unless_they_are_long() {
    let generates = [(8, 512), (24, 512), (8, 4096)].map(|(key_heads, length)| {
        let [q, k] = [24, key_heads].map(|heads| input(&[1, heads, length, 128]).to_dtype(DType::BF16).with_grad());
        let output = scaled_dot_product_attention(&q, &k, &k, AttentionOptions::new().causal(true).enable_gqa(true));
        output.backward_with(&q.detach());
        calls(&gpu_plan(&[&k.grad().unwrap()]), |routine| matches!(routine, Routine::Flash(_)))
    });
    assert_eq!(generates, [1, 0, 0]);
}

#[test]
fn on_the_cpu_experts_and_depthwise_filters_are_read_where_they_lie() {
    let (layer, x) = (MixtureOfExperts::new(256, 256, 16, 2), input(&[32, 256]));
    layer.parameters().iter().for_each(|weight| weight.set(input(weight.tensor().shape())));
    let plan = plan_for(&program_of(&[&layer.forward(&x)]), &CPU);
    assert_eq!(calls(&plan, |routine| matches!(routine, Routine::GroupedMatmul(_))), 2);
    assert!(plan.arena_bytes < 256 * 256 * 4);

    let (images, filters) = (input(&[4, 56, 56, 96]).permute((0, 3, 1, 2)), input(&[96, 1, 5, 5]));
    let filtered = conv2d(&images, &filters, None, ConvOptions::new().padding(2).groups(96));
    let plan = plan_for(&program_of(&[&filtered]), &CPU);
    assert_eq!((calls(&plan, |routine| matches!(routine, Routine::Convolution(..))), kernels(&plan)), (1, 0));
    assert!(bytes(&plan) < 9 * images.numel());
}

#[test]
fn a_convolution_of_patches_is_a_matmul_both_ways() {
    let (layer, images) = (Conv2d::new(3, 192, 16).stride(16), input(&[8, 3, 224, 224]));
    let plan = training_plan(&layer, false, || autocast(DType::BF16, || layer.forward(&images).square().mean()));
    assert_eq!((calls(&plan, |routine| matches!(routine, Routine::Matmul { .. })), plan.calls().count()), (2, 2));
}

#[test]
fn on_the_cpu_inference_copies_no_filters() {
    let (images, filters) = (input(&[1, 7, 7, 64]).permute((0, 3, 1, 2)), input(&[64, 64, 3, 3]));
    assert_eq!(kernels(&plan_for(&program_of(&[&conv2d(&images, &filters, None, ConvOptions::new())]), &CPU)), 0);
}

/// The steps in its longest chain of waits.
fn depth(plan: &Plan) -> usize {
    let mut depths: Vec<usize> = Vec::new();
    for step in &plan.steps {
        depths.push(1 + step.after.iter().map(|&earlier| depths[earlier]).max().unwrap_or(0));
    }
    depths.into_iter().max().unwrap_or(0)
}

/// Of the sum's gradient by each parameter, under autocast.
fn gradients_plan(model: &impl Module, output_of: impl FnOnce() -> Tensor) -> Plan {
    let parameters = model.parameters();
    parameters.iter().for_each(|weight| weight.set(input(weight.tensor().shape())));
    autocast(DType::BF16, output_of).square().sum().backward();
    let gradients: Vec<Tensor> = parameters.iter().filter_map(Param::grad).collect();
    gpu_plan(&gradients.iter().collect::<Vec<_>>())
}

#[test]
fn a_recurrent_layers_directions_run_side_by_side_and_keep_only_their_gates() {
    let ([times, batch, width], layers) = ([100, 48, 384], 2);
    let (model, x) = (Lstm::new(width, width).num_layers(layers).bidirectional(true), input(&[times, batch, width]));
    let plan = gradients_plan(&model, || model.forward(&x));
    assert!(depth(&plan) < plan.steps.len() / 2 + 20, "{} of {}", depth(&plan), plan.steps.len());
    let waits: usize = plan.steps.iter().map(|step| step.after.len()).sum();
    assert!(waits < plan.steps.len() * 9 / 8, "{waits}");
    // The two terms of each gate would be four of these more.
    let gates = times * batch * 4 * width * DType::BF16.size();
    assert!(plan.arena_bytes < 12 * gates, "{}", plan.arena_bytes as f64 / gates as f64);
}

#[test]
fn halves_that_are_widened_and_rounded_again_are_not_copied() {
    let (x, weight) = (input(&[8, 64, 256]).to_dtype(DType::BF16), input(&[64, 256]).to_dtype(DType::BF16));
    realize(&[&x, &weight]);
    let again = x.to_dtype(DType::F32).flatten(0, 1).to_dtype(DType::BF16);
    assert_eq!(kernels(&gpu_plan(&[&linear(&again, &weight, None)])), 0);
}

#[test]
fn experts_do_not_keep_their_outputs_for_the_gradient() {
    let x = input(&[4096, 1024]);
    let [two, six] = [2, 6].map(|count| {
        let layers = Vec::from_iter((0..count).map(|_| MixtureOfExperts::new(1024, 64, 4, 4)));
        let through = |x: Tensor, layer: &MixtureOfExperts| layer.forward(&x.to_dtype(DType::F32).tanh());
        gradients_plan(&layers, || layers.iter().fold(x.clone(), through)).arena_bytes
    });
    // By layer, in copies of its tokens. With its outputs it would be nearly three.
    let kept = (six - two) as f64 / (4 * 4 * x.numel() * DType::BF16.size()) as f64;
    assert!(kept < 2.6, "{kept}");
}

#[test]
fn dropouts_bits_are_drawn_once_in_any_number_of_layers() {
    let layer = TransformerEncoderLayer::new(64, 4).dim_feedforward(64).batch_first(true);
    let (model, x) = (TransformerEncoder::new(layer, 6), input(&[256, 128, 64]));
    let plan = gradients_plan(&model, || model.forward(&x));
    assert_eq!(calls(&plan, |routine| routine == Routine::KeptBits), 6);
}
