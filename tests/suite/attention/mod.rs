//! Attention. The tests here are in halves, which are cuDNN's on CUDA, on memory that other work has left dirty.

mod memory;
mod options;
mod programs;

use crate::support::*;
use oxyfuse::prelude::*;

/// The gradients of q, k and v, then the output.
fn attend(inputs: &[Tensor; 4], device: Device, dtype: DType, options: &AttentionOptions) -> Vec<Tensor> {
    let [q, k, v, g] = inputs.each_ref().map(|input| input.to_dtype(dtype).to(device).with_grad());
    let output = scaled_dot_product_attention(&q, &k, &v, options.clone());
    output.backward_with(&g.detach());
    let results: Vec<Tensor> = [q, k, v].iter().map(|leaf| leaf.grad().unwrap()).chain([output.detach()]).collect();
    realize(&results.iter().collect::<Vec<_>>());
    results.iter().map(|result| result.to(Device::Cpu).to_dtype(DType::F64)).collect()
}

fn inputs([heads, queries, keys, features]: [usize; 4], dtype: DType) -> [Tensor; 4] {
    [(queries, 1), (keys, 2), (keys, 3), (queries, 4)]
        .map(|(time, seed)| noise(&[2, heads, time, features], seed).to_dtype(dtype))
}

/// Each run follows one on NaNs, whose blocks it takes over, sums and all. The last ones are replays.
#[track_caller]
fn check_after_nans(inputs: &[Tensor; 4], options: impl Fn(Device) -> AttentionOptions) -> Vec<Tensor> {
    let (device, dtype) = (Device::best(), inputs[0].dtype());
    let decomposed = attend(inputs, Device::Cpu, DType::F64, &options(Device::Cpu));
    let (nans, options) = (inputs.each_ref().map(|input| input * f64::NAN), options(device));
    let (tolerance, mut found) = (if dtype == DType::F16 { 3e-3 } else { 2e-2 }, Vec::new());
    for _ in 0..3 {
        drop(attend(&nans, device, dtype, &options));
        found = attend(inputs, device, dtype, &options);
        for (at, (found, wanted)) in found.iter().zip(&decomposed).enumerate() {
            let error = (found - wanted).abs().max().item() / wanted.abs().max().item();
            assert!(error <= tolerance, "result {at} for {:?} is off by {error}", inputs[1].shape());
        }
    }
    found
}

#[test]
fn gradients_owe_nothing_to_what_recycled_memory_held() {
    alone(FUSED, || {
        for (sizes, dtype, causal) in [
            ([2, 256, 256, 64], DType::BF16, true),
            ([1, 67, 128, 128], DType::F16, false),
            ([2, 101, 101, 32], DType::BF16, true),
        ] {
            check_after_nans(&inputs(sizes, dtype), |_| AttentionOptions::new().causal(causal));
        }
    });
}

#[test]
fn grouped_heads_get_the_sum_of_their_gradients() {
    alone(FUSED, || {
        let ([q, _, _, g], [_, k, v, _]) =
            (inputs([6, 128, 128, 64], DType::BF16), inputs([2, 128, 128, 64], DType::BF16));
        check_after_nans(&[q, k, v, g], |_| AttentionOptions::new().causal(true).enable_gqa(true));
        assert_eq!(Device::best().stats().calls_refused, 0);
    });
}

#[test]
fn a_query_that_sees_no_key_gives_zeros_and_takes_no_gradient() {
    alone(FUSED, || {
        let sees = Tensor::arange(0, 128, 1).ne(5).reshape([128, 1]);
        let options = |device| AttentionOptions::new().causal(true).mask(&sees.to(device));
        let results = check_after_nans(&inputs([1, 128, 128, 32], DType::BF16), options);
        [0, 3].into_iter().for_each(|at| assert_close(&results[at].select(2, 5), &[0.0; 64], 0.0));
    });
}

#[test]
#[ignore = "needs cuDNN 9.14 or later"]
fn cudnn_runs_both_passes() {
    let inputs = inputs([2, 256, 256, 64], DType::BF16);
    let ran =
        profile(|| attend(&inputs, Device::Cuda(0), DType::BF16, &AttentionOptions::new().causal(true))).to_string();
    assert!(ran.contains("attention bf16") && ran.contains("attention gradient bf16"), "{ran}");
}
