//! What each option means, what it refuses, and what it costs in plans.

use super::*;
use std::sync::{Arc, Mutex};

fn options() -> AttentionOptions {
    AttentionOptions::new()
}

fn input(shape: &[usize], seed: u64) -> Tensor {
    noise(shape, seed).to_dtype(DType::F32).to(Device::best())
}

#[track_caller]
fn attend(x: &Tensor, options: AttentionOptions) -> Tensor {
    scaled_dot_product_attention(x, x, x, options)
}

/// A row of ones and zeros for each query: the keys that it sees.
fn seen(queries: usize, keys: usize, options: AttentionOptions) -> Vec<String> {
    let [q, k] = [queries, keys].map(|time| Tensor::zeros([time, 1]).to(Device::best()));
    let weights = scaled_dot_product_attention(&q, &k, &Tensor::eye(keys).to(Device::best()), options).to_vec();
    weights.chunks(keys).map(|row| row.iter().map(|&weight| if weight > 0.0 { '1' } else { '0' }).collect()).collect()
}

#[test]
fn a_window_has_the_keys_that_are_fewer_than_its_size_away() {
    assert_eq!(seen(4, 4, options().causal(true).sliding_window(2)), ["1000", "1100", "0110", "0011"]);
    assert_eq!(seen(4, 4, options().sliding_window(2)), ["1100", "1110", "0111", "0011"]);
    assert_eq!(seen(2, 5, options().causal_offset(3).sliding_window(3)), ["01110", "00111"]);
    assert_eq!(seen(3, 3, options().causal_offset(3).sliding_window(3)), ["011", "001", "000"]);
    assert_eq!(seen(2, 2, options().sliding_window(usize::MAX)), ["11", "11"]);
    assert_eq!(seen(1, 3, options().causal_offset(usize::MAX).sliding_window(usize::MAX)), ["011"]);
}

#[test]
fn a_query_sees_only_its_own_sequence() {
    assert_eq!(seen(4, 4, options().sequence_lengths(&[1, 0, 3])), ["1000", "0111", "0111", "0111"]);
    assert_eq!(seen(2, 5, options().causal_offset(2).sequence_lengths(&[1, 2, 2])), ["01100", "00010"]);
    let ids = vector(&[1i64 << 32, 0, 1 << 32]);
    assert_eq!(seen(3, 3, options().sequence_ids(&ids)), ["101", "010", "101"]);
}

#[test]
fn masks_and_sequences_follow_any_number_of_leading_dimensions() {
    let (x, ids) = (input(&[2, 3, 2, 5, 4], 0), vector(&[0, 0, 1, 1, 1, 0, 1, 1, 1, 2]).reshape([2, 5]));
    for shape in [&[5][..], &[2, 1, 1, 1, 5], &[3, 1, 5, 5], &[1, 1, 2, 5, 1], &[]] {
        let mask = input(shape, 1);
        let is_same = ids.reshape([2, 1, 1, 5, 1]).eq(ids.reshape([2, 1, 1, 1, 5]));
        let wanted = is_same.if_else(x.matmul(&x.t()) * 0.5 + &mask, f64::NEG_INFINITY).softmax(-1).matmul(&x);
        assert_same(&attend(&x, options().mask(&mask).sequence_ids(&ids)), &wanted, 1e-5);
    }
    let rows = x.slice((.., 0, 0));
    let alone = attend(&rows.select(0, 1), options().sequence_lengths(&[1, 3, 1]));
    assert_same(&attend(&rows, options().sequence_ids(&ids)).select(0, 1), &alone, 1e-5);
}

#[test]
fn empty_tensors_take_every_option() {
    let all = options().causal_offset(0).sliding_window(2).soft_cap(3.0).dropout(0.5).score_mod(|x, at| x + &at.key);
    for [batch, queries, keys, features] in [[0, 3, 3, 4], [2, 0, 3, 4], [2, 3, 0, 4], [2, 3, 3, 0]] {
        let [q, k] =
            [[4, queries], [2, keys]].map(|[heads, time]| input(&[batch, heads, time, features], 0).with_grad());
        let output = scaled_dot_product_attention(&q, &k, &k, all.clone().enable_gqa(true));
        output.sum().backward();
        assert_same(&output, &Tensor::zeros_like(&q), 0.0);
        assert_same(&q.grad().unwrap(), &Tensor::zeros_like(&q), 0.0);
    }
}

#[test]
fn a_seed_drops_the_weights_that_dropout_would_on_the_cpu() {
    alone(&[], || {
        for (dtype, [queries, keys]) in [(DType::F32, [37, 67]), (DType::BF16, [130, 128]), (DType::F16, [1, 203])] {
            let zeros = |heads, time| Tensor::zeros([2, heads, time, 16]).to_dtype(dtype).to(Device::best());
            let v = Tensor::eye(keys).to_dtype(dtype).to(Device::best()).expand([2, 2, keys, keys]);
            manual_seed(7);
            let options = options().enable_gqa(true).dropout(0.3);
            let found = scaled_dot_product_attention(&zeros(4, queries), &zeros(2, keys), &v, options);
            let next = Tensor::rand([4]).to_vec();
            manual_seed(7);
            let wanted = dropout(&Tensor::ones([2, 4, queries, keys]), 0.3, true);
            assert_eq!(found.gt(0).to_vec(), wanted.gt(0).to_vec());
            assert_eq!(next, Tensor::rand([4]).to_vec());
        }
    });
}

#[test]
fn a_gradient_that_can_be_differentiated_has_the_same_random_draws() {
    let x = input(&[2, 2, 9, 4], 0).with_grad();
    let noisy = options().dropout(0.4).score_mod(|score, _| score * Tensor::rand_like(score));
    let loss = attend(&x, noisy).square().sum();
    let composed = grad(&loss, &[&x]).remove(0);
    loss.backward();
    assert_same(&composed, &x.grad().unwrap(), 1e-4);
}

#[test]
fn a_checkpoint_redoes_every_option() {
    let all = options().causal(true).sliding_window(5).soft_cap(2.0).sequence_lengths(&[2, 7]);
    let all = all.score_mod(|score, at| score.sin() + (&at.key - &at.query) * 0.1);
    let [plain, redone] = [false, true].map(|checkpoints| {
        let x = input(&[2, 2, 9, 4], 0).with_grad();
        let body = || attend(&x.tanh(), all.clone()).tanh();
        if checkpoints { checkpoint(body) } else { body() }.square().sum().backward();
        x.grad().unwrap()
    });
    assert_same(&redone, &plain, 1e-5);
}

#[test]
fn a_closure_tells_its_plan_from_another_closures() {
    let x = input(&[1, 2, 6, 4], 0);
    let changes: [fn(&Tensor) -> Tensor; 4] = [Tensor::sin, Tensor::cos, |x| x * 2.0, |x| x * 3.0];
    for change in changes {
        let wanted = change(&(x.matmul(&x.t()) * 0.5)).softmax(-1).matmul(&x);
        assert_same(&attend(&x, options().score_mod(move |score, _| change(score))), &wanted, 1e-5);
    }
}

#[test]
fn a_closure_has_positions_past_32_bits() {
    let far = options()
        .causal_offset(1 << 32)
        .score_mod(|score, at| (&at.query - &at.key).eq(1i64 << 32).if_else(score, f64::NEG_INFINITY));
    assert_eq!(seen(2, 3, far), ["100", "010"]);
}

#[test]
fn a_closure_keeps_a_derivative_of_its_own() {
    let change = |score: &Tensor| score.detach() + score.round().with_derivative(&[score], |g, _, _| vec![g * 2.0]);
    let [x, y] = [(); 2].map(|()| input(&[1, 2, 6, 4], 0).with_grad());
    detect_anomaly(|| attend(&x, options().score_mod(move |score, _| change(score))).square().sum().backward());
    change(&(y.matmul(&y.t()) * 0.5)).softmax(-1).matmul(&y).square().sum().backward();
    assert_same(&x.grad().unwrap(), &y.grad().unwrap(), 1e-5);
}

#[test]
fn a_parameter_in_a_closure_gets_its_gradient() {
    let (x, slopes) = (input(&[1, 2, 6, 4], 0), Param::new(input(&[2, 1, 1], 1)));
    let (own, positions) = (slopes.tensor().detach().with_grad(), Tensor::arange(0, 6, 1).to(Device::best()));
    (x.matmul(&x.t()) * 0.5 + &own * positions).softmax(-1).matmul(&x).square().sum().backward();
    let captured = slopes.clone();
    attend(&x, options().score_mod(move |score, at| score + captured.tensor() * &at.key)).square().sum().backward();
    assert_same(&slopes.grad().unwrap(), &own.grad().unwrap(), 1e-5);
}

#[test]
fn the_scores_that_a_closure_is_given_cannot_be_read() {
    let (x, leaked) = (input(&[1, 2, 6, 4], 0), Arc::new(Mutex::new(None)));
    let place = leaked.clone();
    let leaking = options().score_mod(move |score, _| {
        let error = score.sum().try_to_data::<f32>().unwrap_err();
        assert!(matches!(error, Error::StandIn { .. }), "{error}");
        place.lock().unwrap().insert(score * 1.0).clone()
    });
    assert_same(&attend(&x, leaking), &attend(&x, options()), 1e-5);
    let error = leaked.lock().unwrap().take().unwrap().try_to_data::<f32>().unwrap_err().to_string();
    assert!(error.contains("stand-in") && error.contains(file!()), "{error}");
}

#[test]
fn a_bad_option_panics_with_its_cause() {
    let (x, short) = (input(&[2, 2, 6, 4], 0), input(&[2, 2, 3, 4], 0));
    let endless = |score: &Tensor| (0..2000).fold(score.clone(), |score, _| score.sin());
    for (options, cause) in [
        (options().sliding_window(0), "a sliding window of 0"),
        (options().soft_cap(0.0), "positive and finite, not 0.0"),
        (options().soft_cap(f64::NAN), "positive and finite, not NaN"),
        (options().soft_cap(1e300), "positive and finite, not 1e300"),
        (options().dropout(1.5), "1.5 is not between 0 and 1"),
        (options().sequence_lengths(&[2, 3]), "add up to 5, not to the 6 keys"),
        (options().sequence_lengths(&[usize::MAX, 7]), "not to the 6 keys"),
        (options().causal_offset(1).sequence_lengths(&[6]), "6 queries from position 1 pass the 6 keys"),
        (options().sequence_ids(&input(&[6], 0)), "must be integers, not f32"),
        (options().sequence_ids(&vector(&[0; 18]).reshape([3, 6])), "are [3, 6], not [2, 6] or [6]"),
        (options().score_mod(|score, _| score.softmax(-1)), "each score on its own, but the scores pass through a max"),
        (options().score_mod(|score, _| score.t()), "pass through a permute"),
        (options().score_mod(|_, at| at.key.le(&at.query)), "gave bools, not scores"),
        (options().score_mod(|score, _| score.unsqueeze(0)), "gave [1, 2, 2, 6, 6], which does not broadcast"),
        (options().score_mod(move |score, _| endless(score)), "over 1024 ops"),
    ] {
        let message = panic_of(|| attend(&x, options));
        assert!(message.starts_with("scaled_dot_product_attention: ") && message.contains(cause), "{message}");
    }
    for options in [options().sliding_window(2), options().sequence_lengths(&[6])] {
        let message = panic_of(|| scaled_dot_product_attention(&short, &x, &x, options));
        assert!(message.contains("is ambiguous for 3 queries and 6 keys"), "{message}");
    }
}

#[test]
fn new_numbers_and_lengths_build_no_plan() {
    alone(FUSED, || {
        let x = input(&[2, 2, 40, 8], 0);
        realize(&[&x]);
        let step = |at: usize| {
            let numbers =
                options().sliding_window(at).soft_cap(at as f64).scale(0.1 * at as f64).dropout(0.01 * at as f64);
            let numbers =
                numbers.score_mod(move |score, place| score + (&place.key - &place.query) * (0.1 * at as f64));
            let lengths = [vec![1; at], vec![40 - at]].concat();
            for options in [numbers.causal_offset(at), options().causal(true).sequence_lengths(&lengths)] {
                let x = x.with_grad();
                attend(&x, options).square().sum().backward();
                x.grad().unwrap().to_vec();
            }
            Device::best().stats().plans_built
        };
        let built: Vec<_> = (1..8).map(step).collect();
        assert_eq!(built[0], built[6], "{built:?}");
    });
}
