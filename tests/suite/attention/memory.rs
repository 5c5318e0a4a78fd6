//! Attention's memory grows in proportion to the length.

use super::*;
use oxyfuse::models::{Llama, LlamaConfig};

const SHORT: usize = 256;

/// The peak is the process's, so each test has its own.
fn assert_linear(run: impl Fn(usize)) {
    alone(FUSED, || {
        let [short, long] = [SHORT, 10 * SHORT].map(|time| {
            run(time);
            Device::best().synchronize().unwrap();
            Device::best().stats().peak_bytes
        });
        assert!(long <= 11 * short, "{short} bytes grew to {long}");
    });
}

fn input(shape: &[usize], dtype: DType) -> Tensor {
    noise(shape, 0).to_dtype(dtype).to(Device::best()).with_grad()
}

fn padding(time: usize) -> Tensor {
    Tensor::arange(0, time, 1).to(Device::best()).lt(vector(&[time as i64, time as i64 * 3 / 4]).reshape([2, 1]))
}

/// Reading the loss first puts the two passes in two plans, between which lies all that the tape holds.
fn train(leaves: &[&Tensor], output: &Tensor) {
    let loss = output.to_dtype(DType::F32).square().mean();
    assert!(loss.item().is_finite());
    loss.backward();
    let gradients: Vec<Tensor> = leaves.iter().map(|leaf| leaf.grad().unwrap()).collect();
    realize(&gradients.iter().collect::<Vec<_>>());
}

fn check(dtype: DType, options: impl Fn(AttentionOptions, usize) -> AttentionOptions) {
    assert_linear(|time| {
        let [q, k, v] = [[2, 16], [1, 16], [1, 24]].map(|[heads, width]| input(&[2, heads, time, width], dtype));
        let options = options(AttentionOptions::new().enable_gqa(true), time);
        train(&[&q, &k, &v], &scaled_dot_product_attention(&q, &k, &v, options));
    });
}

#[test]
fn with_padding() {
    check(DType::BF16, |options, time| options.causal(true).mask(&padding(time).reshape([2, 1, 1, time])));
}

#[test]
fn with_an_added_mask() {
    check(DType::F32, |options, time| options.mask(&padding(time).reshape([2, 1, 1, time]).if_else(0.0, f32::MIN)));
}

#[test]
fn with_dropout() {
    check(DType::F16, |options, _| options.dropout(0.1));
}

#[test]
fn with_an_offset_and_a_window() {
    check(DType::F32, |options, _| options.causal_offset(3).sliding_window(100));
}

#[test]
fn with_a_soft_cap() {
    check(DType::BF16, |options, _| options.causal(true).soft_cap(30.0));
}

#[test]
fn with_packed_sequences() {
    check(DType::F32, |options, time| options.sequence_lengths(&[time / 4, time / 4, time / 2]));
}

#[test]
fn with_a_closure() {
    check(DType::F32, |options, _| {
        options.score_mod(|score, at| {
            let biased = score.gelu() + (-(&at.head + 1.0)).exp2() * (&at.key - &at.query);
            at.query.div_floor(90).eq(at.key.div_floor(90)).if_else(biased, f64::NEG_INFINITY)
        })
    });
}

#[test]
fn in_a_layer_with_key_padding() {
    assert_linear(|time| {
        let layer = MultiheadAttention::new(32, 2).kv_heads(1).batch_first(true).dropout(0.1).to(Device::best());
        let (x, masks) = (input(&[2, time, 32], DType::F32), AttentionMasks::new().causal(true));
        train(&[&x], &layer.forward_with(&x, &x, &x, masks.key_padding_mask(&padding(time).logical_not())));
    });
}

#[test]
fn in_generation_from_unequal_prompts() {
    assert_linear(|time| {
        let config = LlamaConfig::new().vocab(16).width(32).hidden(32).heads(2).kv_heads(1).layers(2).context(4096);
        let prompts = [vec![1; time - 8], vec![2; time / 2]];
        let options = GenerateOptions::new(3);
        assert_eq!(generate(&Llama::new(config).to(Device::best()), &prompts, options).unwrap()[0].len(), 3);
    });
}
