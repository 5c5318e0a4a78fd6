//! No plan needs far more memory than running its ops one by one would, on any target.

use super::*;
use crate::{backend::cpu, graph::Op};

const MIB: usize = 1 << 20;

pub(super) fn targets() -> Vec<(&'static str, Target)> {
    vec![
        ("cpu", cpu::rules::TARGET),
        ("cuda", H200),
        #[cfg(feature = "wgpu")]
        ("wgpu", crate::backend::wgpu::rules::target(super::wgsl::METAL)),
    ]
}

/// The least that an eager run needs beside its inputs: each value is freed after its last use, unless it is held.
pub(super) fn eager_peak(program: &Program) -> usize {
    let count = program.nodes.len();
    let mut last_use: Vec<usize> = program.nodes.iter().map(|node| if node.held { count } else { 0 }).collect();
    for (id, node) in program.nodes.iter().enumerate().rev() {
        let until = if node.op().is_some_and(Op::is_view) { last_use[id] } else { id };
        node.inputs.iter().for_each(|&input| last_use[input] = last_use[input].max(until));
    }
    let (mut freed, mut alive, mut peak) = (vec![0; count + 1], 0, 0);
    for (id, node) in program.nodes.iter().enumerate() {
        let bytes = if node.op().is_some_and(|op| !op.is_view() && !op.is_fill()) { node.bytes() } else { 0 };
        freed[last_use[id].max(id)] += bytes;
        peak = peak.max(alive + bytes);
        alive = alive + bytes - freed[id];
    }
    peak
}

/// What a run of the plan allocates.
pub(super) fn planned_peak(plan: &Plan) -> usize {
    plan.arena_bytes + plan.outputs.iter().filter(|output| output.donor.is_none()).map(|out| out.bytes).sum::<usize>()
}

/// A GPU spends some memory to save launches, and to let small kernels overlap.
fn allowance(target: &Target) -> usize {
    if target.gpu.is_some() { 33 * MIB } else { 2 * MIB }
}

#[track_caller]
fn assert_near_eager(program: &Program) {
    let eager = eager_peak(program);
    let varying = Choices { baseline: Some(Baseline::default().into()), ..Choices::default() };
    let mut too_high = Vec::new();
    for (name, target) in targets() {
        for choices in [&Choices::default()].into_iter().chain(target.gpu.and(Some(&varying))) {
            let plan = compile(program, &target, choices);
            let peak = planned_peak(&plan);
            let line = format!("{name}: {} MiB in {} steps, eager {} MiB", peak / MIB, plan.steps.len(), eager / MIB);
            println!("{line}");
            too_high.extend((peak > eager + eager / 2 + allowance(&target)).then_some(line));
        }
    }
    assert!(too_high.is_empty(), "{too_high:#?}");
}

/// Computed, and cheap to make at any size.
fn zeros(shape: &[usize]) -> Tensor {
    Tensor::from_vec(vec![0.0; shape.iter().product()], shape)
}

fn gradients(model: &impl Module, loss_of: impl Fn() -> Tensor) -> Program {
    model.parameters().iter().for_each(|parameter| parameter.set(zeros(parameter.tensor().shape())));
    loss_of().backward();
    let gradients: Vec<Tensor> = model.parameters().iter().filter_map(Param::grad).collect();
    program_of(&gradients.iter().collect::<Vec<_>>())
}

/// Different products of 8 MiB, each recorded when it is asked for.
fn products(count: usize) -> impl Iterator<Item = Tensor> {
    let x = zeros(&[2048, 16]);
    (0..count).map(move |_| x.matmul(&zeros(&[16, 1024])))
}

fn sum(terms: impl Iterator<Item = Tensor>) -> Tensor {
    terms.reduce(|total, term| total + term).unwrap()
}

#[test]
fn a_recurrent_weights_gradient_is_not_stored_for_each_time_step() {
    let (lstm, gru, x) = (Lstm::new(16, 1024), Gru::new(16, 1024).num_layers(2), zeros(&[50, 4, 16]));
    assert_near_eager(&gradients(&lstm, || lstm.forward(&x).square().mean()));
    assert_near_eager(&gradients(&gru, || autocast(DType::BF16, || gru.forward(&x).square().mean())));
}

#[test]
fn nor_is_a_shared_weights_for_each_use() {
    let (layer, x) = (Linear::new(1024, 1024), zeros(&[8, 1024]));
    assert_near_eager(&gradients(&layer, || (0..60).fold(x.clone(), |x, _| layer.forward(&x).tanh()).sum()));
}

#[test]
fn a_sum_of_many_products_does_not_store_them_all() {
    assert_near_eager(&program_of(&[&sum(products(40))]));
    assert_near_eager(&program_of(&[&sum(products(40).map(|logits| logits.softmax(1))).sum()]));
}

#[test]
fn several_accumulators_share_one_allowance() {
    let mut totals: Vec<Tensor> = products(6).collect();
    for (at, term) in products(120).enumerate() {
        totals[at % 6] = totals[at % 6].maximum(&term);
    }
    assert_near_eager(&program_of(&totals.iter().collect::<Vec<_>>()));
}

#[test]
fn small_parts_of_large_products_are_taken_before_the_next_is_made() {
    let parts: [fn(Tensor) -> Tensor; 5] = [
        |product| product.sum_dim(1),
        |product| product.mean_dim(0),
        |product| product.square().sum(),
        |product| product.slice(0).tanh(),
        |product| product.reshape((32, -1)).max_dim(0),
    ];
    for part in parts {
        let parts: Vec<Tensor> = products(40).map(part).collect();
        let (stacked, total) = (Tensor::stack(&parts, 0), sum(parts.into_iter()));
        assert_near_eager(&program_of(&[&stacked]));
        assert_near_eager(&program_of(&[&total]));
    }
}

#[test]
fn maps_of_one_input_are_not_all_made_at_once() {
    let (x, weight) = (zeros(&[2048, 1024]), zeros(&[1024, 4]));
    assert_near_eager(&program_of(&[&sum((0..40).map(|at| (&x + at).matmul(&weight)))]));
    let wide = products(1).next().unwrap();
    assert_near_eager(&program_of(&[&sum((0..40).map(|at| (&wide + at).matmul(&weight)))]));
}

#[test]
fn pipelines_with_no_library_call_run_one_after_another() {
    let x = zeros(&[2048, 1024]);
    let pipeline = |at: usize| (&x + at).softmax(1).sin().t().softmax(1).sum_dim(0);
    assert_near_eager(&program_of(&[&Tensor::stack(&(0..40).map(pipeline).collect::<Vec<_>>(), 0)]));
}

#[test]
fn products_that_a_second_pass_repeats_are_not_kept_from_the_first() {
    let (queries, chunks) = (zeros(&[2048, 16]), [(); 40].map(|()| zeros(&[16, 1024])));
    let scores = || chunks.iter().map(|keys| queries.matmul(keys));
    let most = scores().map(|scores| scores.max_keepdim(1)).reduce(|a, b| a.maximum(&b)).unwrap();
    assert_near_eager(&program_of(&[&sum(scores().map(|scores| (scores - &most).exp().sum_dim(1)))]));
}

#[test]
fn decomposed_attention_does_not_keep_every_layers_scores() {
    let peak = |layers: usize| {
        let x = zeros(&[1, 4, 2048, 16]).to_dtype(DType::F64).with_grad();
        let attend = |x: Tensor, _| scaled_dot_product_attention(&x, &x, &x, AttentionOptions::new());
        (0..layers).fold(x.clone(), attend).sum().backward();
        planned_peak(&gpu_plan(&[&x.grad().unwrap()]))
    };
    let (scores, [shallow, deep]) = (4 * 2048 * 2048 * size_of::<f64>(), [2, 12].map(peak));
    assert!(shallow > scores && deep < shallow + scores, "{shallow} and {deep} bytes");
}

#[test]
fn a_product_that_a_loop_repeats_is_made_once() {
    let (x, weight) = (zeros(&[8192, 16]), zeros(&[16, 1024]));
    let plan = gpu_plan(&[&sum((0..10).map(|at| (x.matmul(&weight) + at).tanh().sum()))]);
    assert_eq!(plan.steps.len() - kernels(&plan), 1);
}

#[test]
fn small_terms_are_still_summed_many_at_once_on_a_gpu() {
    let x = zeros(&[128, 16]);
    let plan = gpu_plan(&[&sum((0..40).map(|_| x.matmul(&zeros(&[16, 256]))))]);
    assert_eq!(kernels(&plan), 1);
}
