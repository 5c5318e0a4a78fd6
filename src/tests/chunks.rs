//! Products that are made some rows at a time.

use super::*;
use crate::{
    ir::op::Routine,
    runtime::{Mode, with_mode},
    tensor::random::with_seed,
};

const ROWS: usize = 1100;
const CLASSES: usize = 70;

fn products(plan: &Plan) -> usize {
    plan.calls().filter(|call| matches!(call.routine, Routine::Matmul { .. })).count()
}

fn head_plan(classes: usize, holds_logits: bool) -> Plan {
    let (x, weight) = (input(&[32768, 64]).with_grad(), input(&[classes, 64]).with_grad());
    let logits = autocast(DType::BF16, || linear(&x, &weight, None));
    let loss = cross_entropy(&logits, &labels(&[32768]));
    let _held = holds_logits.then_some(logits);
    loss.backward();
    gpu_plan(&[&loss, &x.grad().unwrap(), &weight.grad().unwrap()])
}

#[test]
fn a_head_keeps_one_chunk_of_logits_and_redoes_no_product() {
    for (classes, chunks) in [(128_256, 8), (50_257, 4)] {
        let plan = head_plan(classes, false);
        assert_eq!(products(&plan), 3 * chunks);
        let chunk_bytes = 32768 / chunks * classes * 2;
        // An odd vocabulary's gradient is padded in a second buffer.
        let buffers = if classes % 8 == 0 { 1 } else { 2 };
        assert!(plan.arena_bytes < buffers * chunk_bytes + chunk_bytes / 8, "{}", plan.arena_bytes);
        let in_place = plan.calls().filter(|call| {
            call.addend()
                .is_some_and(|sum| plan.allocations[sum.buffer] == plan.allocations[call.outputs[0].slice.buffer])
        });
        assert_eq!(in_place.count(), chunks - 1);
    }
    assert_eq!(products(&head_plan(128_256, true)), 3);
}

#[test]
fn a_head_stays_whole_if_summing_its_gradient_in_f32_would_take_more_than_chunks_save() {
    for (dtype, chunks) in [(DType::F32, 2), (DType::BF16, 1)] {
        let [x, weight] = [[1024, 512], [2048, 512]].map(|shape| input(&shape).to_dtype(dtype));
        realize(&[&x, &weight]);
        let (x, weight) = (x.with_grad(), weight.with_grad());
        cross_entropy(&autocast(DType::BF16, || linear(&x, &weight, None)), &labels(&[1024])).backward();
        let program = program_of(&[&x.grad().unwrap(), &weight.grad().unwrap()]);
        assert_eq!(products(&plan_for(&program, &Target { chunk_bytes: 2 << 20, ..H200 })), 3 * chunks);
    }
}

#[test]
fn chunks_give_the_results_of_the_whole() {
    type Loss = fn(Tensor, &Tensor) -> Tensor;
    let cases: [(&str, bool, Loss); 11] = [
        ("plain", true, |logits, y| cross_entropy(&logits.flatten(0, 1), y)),
        ("ignoring", true, |logits, y| cross_entropy(&logits.flatten(0, 1), &y.masked_fill(&y.lt(30), -100))),
        ("scaled", true, |logits, y| cross_entropy(&logits.flatten(0, 1), y) / 4),
        ("capped", true, |logits, y| cross_entropy(&((logits / 2.0).tanh() * 2.0).flatten(0, 1), y)),
        ("smoothed", true, |logits, y| CrossEntropyLoss::new().label_smoothing(0.1).forward(&logits.flatten(0, 1), y)),
        ("weighted", true, |logits, y| {
            let weight = Tensor::arange(1, CLASSES + 1, 1);
            CrossEntropyLoss::new().weight(&weight).forward(&logits.flatten(0, 1), y)
        }),
        ("spelled", true, |logits, y| -logits.log_softmax(-1).gather(2, &y.reshape((4, -1, 1))).mean()),
        ("z-loss", true, |logits, y| {
            cross_entropy(&logits.flatten(0, 1), y) + 0.1 * logits.logsumexp_dim(-1).square().mean()
        }),
        ("squares", true, |logits, _| logits.square().mean()),
        ("needs its own value", false, |logits, y| cross_entropy(&logits.flatten(0, 1), y).square()),
        ("across rows", false, |logits, _| logits.softmax(1).square().sum()),
    ];
    for ((name, is_cut, loss_of), dtype) in cases.into_iter().flat_map(|case| [(case, DType::F32), (case, DType::BF16)])
    {
        let run = || {
            let (x, head) = (Tensor::randn([4, ROWS / 4, 8]).with_grad(), Linear::new(8, CLASSES));
            let y = (Tensor::rand([ROWS]) * CLASSES).to_dtype(DType::I64);
            realize(&[&x, &y, &head.weight.tensor()]);
            let loss = autocast(dtype, || loss_of(head.forward(&x), &y));
            loss.backward();
            let gradients = head.parameters().into_iter().map(|parameter| parameter.grad().unwrap());
            let all: Vec<Tensor> = gradients.chain([x.grad().unwrap(), loss.detach()]).collect();
            let count = products(&explain(&all.iter().collect::<Vec<_>>()).plans[0].1);
            realize(&all.iter().collect::<Vec<_>>());
            (count, all)
        };
        let (whole, cut) = (
            with_seed(1, run),
            with_mode(Mode::Altered(|target, _| target.chunk_bytes = 1 << 10), || with_seed(1, run)),
        );
        assert_eq!((whole.0, cut.0), (3, if is_cut { 9 } else { 3 }), "{name} in {dtype}");
        for (whole, cut) in whole.1.iter().zip(&cut.1) {
            let error = ((whole - cut).abs().max() / whole.abs().max().maximum(1e-3)).item();
            assert!(error < 1e-5, "{name} in {dtype}: {error}");
        }
    }
}
