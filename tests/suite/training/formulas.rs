//! What PyTorch does not have, against its formula in `f64`.

use crate::support::*;
use oxyfuse::prelude::*;

/// Noise in `f32` on the device, and its rows.
fn rows(shape: [usize; 2], seed: u64) -> (Tensor, Vec<Vec<f64>>) {
    let x = noise(&shape, seed).to_dtype(DType::F32);
    (x.to(Device::best()), x.to_data().chunks(shape[1]).map(<[f64]>::to_vec).collect())
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn softmax(logits: &[f64], at: usize) -> f64 {
    logits[at].exp() / logits.iter().map(|logit| logit.exp()).sum::<f64>()
}

#[test]
fn clipped_activations_have_no_slope_at_their_ends() {
    let check = |f: fn(&Tensor) -> Tensor, values: [f64; 5], slopes: [f64; 5]| {
        let x = vector(&[-1f32, 0.0, 0.25, 1.0, 2.0]).with_grad();
        assert_close(&f(&x), &values, 1e-6);
        assert_close(&grad(&f(&x), &[&x])[0], &slopes, 1e-6);
    };
    check(Tensor::crelu, [0.0, 0.0, 0.25, 1.0, 1.0], [0.0, 0.0, 1.0, 0.0, 0.0]);
    check(Tensor::screlu, [0.0, 0.0, 0.0625, 1.0, 1.0], [0.0, 0.0, 0.5, 0.0, 0.0]);
    check(Tensor::sqr_relu, [0.0, 0.0, 0.0625, 1.0, 4.0], [0.0, 0.0, 0.5, 2.0, 4.0]);
    let root = 2f64.sqrt();
    check(|x| x.abs_pow(0.5), [1.0, 0.0, 0.5, 1.0, root], [-0.5, 0.0, 1.0, 0.5, 0.5 / root]);
    check(|x| x.power_error(1.0, 3.0), [8.0, 1.0, 0.421875, 0.0, 1.0], [-12.0, -3.0, -1.6875, 0.0, 3.0]);
}

#[test]
fn halves_multiply_and_buckets_select() {
    let x = tensor(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0], [2, 4]).with_grad();
    assert_close(&x.pairwise_mul(), &[3.0, 8.0, 35.0, 48.0], 0.0);
    let chosen = x.select_bucket(&vector(&[1u8, 0]), 2);
    assert_same(&chosen, &tensor(&[3.0, 4.0, 5.0, 6.0], [2, 2]), 0.0);
    assert_close(&grad(&chosen, &[&x])[0], &[0.0, 0.0, 1.0, 1.0, 1.0, 1.0, 0.0, 0.0], 0.0);
    let outside = vector(&[2, 0]);
    assert!(panic_of(|| x.select_bucket(&outside, 2)).contains("index 2 is out of range"));
}

#[test]
fn a_sparse_linear_is_a_dense_one_on_the_summed_one_hots() {
    let indices = [[0, 3, 3, -1, 1, -1], [-1; 6], [4, 2, -1, 0, 0, 0]];
    let (layer, (values, factors)) = (SparseLinear::new(5, 3).to(Device::best()), rows([3, 6], 1));
    let (weight, bias, upstream) = (layer.weight.tensor(), layer.bias.as_ref().unwrap().tensor(), rows([3, 3], 2).0);
    let slots = vector(&indices.concat()).reshape([3, 6]);
    for (sparse, is_valued) in [(layer.forward(&slots), false), (layer.forward_with(&slots, &values), true)] {
        let mut dense = [0f32; 15];
        for (row, slot) in (0..18).map(|at| (at / 6, at % 6)).filter(|&(row, slot)| indices[row][slot] >= 0) {
            dense[5 * row + indices[row][slot] as usize] += if is_valued { factors[row][slot] as f32 } else { 1.0 };
        }
        let dense = tensor(&dense, [3, 5]).matmul(&weight) + &bias;
        assert_same(&sparse, &dense, 1e-6);
        let [own, expected] = [sparse, dense].map(|y| grad(&(y * &upstream), &[&weight, &bias]));
        own.iter().zip(&expected).for_each(|(own, expected)| assert_same(own, expected, 1e-6));
    }
    let computed = layer.forward(&(slots - 1)).try_to_data::<f32>();
    assert!(matches!(computed, Err(Error::IndexOutOfRange { index: -2, .. })));
}

#[test]
fn focal_and_dice_losses() {
    let ((logits, numbers), targets) = (rows([4, 3], 1), [2, 0, 1, 1]);
    let p: Vec<f64> = numbers.iter().zip(targets).map(|(row, target)| softmax(row, target)).collect();
    let (labels, each) = (vector(&targets.map(|target| target as i64)), FocalLoss::new().reduction(Reduction::None));
    let focal: Vec<f64> = p.iter().map(|p| -(1.0 - p).powf(1.5) * p.ln()).collect();
    assert_close(&each.gamma(1.5).forward(&logits, &labels), &focal, 1e-6);
    assert_same(&FocalLoss::new().gamma(0.0).forward(&logits, &labels), &cross_entropy(&logits, &labels), 1e-6);
    let certain = tensor(&[200.0, 0.0], [1, 2]).with_grad();
    assert_close(&grad(&FocalLoss::new().gamma(0.5).forward(&certain, &vector(&[0])), &[&certain])[0], &[0.0; 2], 1e-6);
    let slope = |logits: Tensor| grad(&focal_loss(&logits, &vector(&[0])), &[&logits]).remove(0);
    let unmasked = pad(&slope(tensor(&[1.0, 2.0], [1, 2]).with_grad()), [0, 1], PadMode::Constant(0.0));
    assert_same(&slope(tensor(&[1.0, 2.0, f32::NEG_INFINITY], [1, 3]).with_grad()), &unmasked, 1e-6);
    check_gradients(&[noise(&[4, 3], 1)], |x| focal_loss(&x[0], &labels.to(x[0].device())));

    let (x, t) = (tensor(&[0.9, 0.2, 0.0, 0.0], [2, 1, 2]), tensor(&[1.0, 1.0, 0.0, 0.0], [2, 1, 2]));
    assert_close(&dice_loss(&x, &t), &[(1.0 - 3.2 / 4.1) / 2.0], 1e-6);
    assert_close(&PowerErrorLoss::new().p(2.5).forward(&x, &t), &[(0.1f64.powf(2.5) + 0.8f64.powf(2.5)) / 4.0], 1e-6);
}

#[test]
fn contrastive_and_info_nce_losses() {
    let ((a, left), (b, right), alike) = (rows([4, 3], 1), rows([4, 3], 2), [true, false, false, true]);
    let losses = (0..4).map(|at| {
        let distance =
            (dot(&left[at], &left[at]) - 2.0 * dot(&left[at], &right[at]) + dot(&right[at], &right[at])).sqrt();
        0.5 * if alike[at] { distance } else { (2.0 - distance).max(0.0) }.powi(2)
    });
    let each = ContrastiveLoss::new().margin(2.0).reduction(Reduction::None);
    assert_close(&each.forward(&a, &b, &vector(&alike)), &losses.collect::<Vec<_>>(), 1e-6);
    let same = a.with_grad();
    assert_close(&grad(&contrastive_loss(&same, &a, &vector(&alike)), &[&same])[0], &[0.0; 12], 0.0);

    let picking = |queries: &[Vec<f64>], keys: &[Vec<f64>]| {
        let logits =
            |q: &[f64]| keys.iter().map(|k| dot(q, k) / (dot(q, q) * dot(k, k)).sqrt() / 0.07).collect::<Vec<_>>();
        (0..4).map(|at| -softmax(&logits(&queries[at]), at).ln()).sum::<f64>() / 4.0
    };
    let (forth, back) = (picking(&left, &right), picking(&right, &left));
    assert_close(&info_nce_loss(&a, &b), &[forth], 1e-5);
    assert_close(&InfoNceLoss::new().symmetric(true).forward(&a, &b), &[(forth + back) / 2.0], 1e-5);
}

#[test]
fn positions_are_waves_and_rotations() {
    let angle = |time: usize, pair: usize, features: f64| (time + 7) as f64 / 1e4f64.powf(2.0 * pair as f64 / features);
    let (x, numbers) = rows([3, 5], 1);
    let waves = (0..15).map(|at| {
        let (time, feature) = (at / 5, at % 5);
        let (sin, cos) = angle(time, feature / 2, 5.0).sin_cos();
        numbers[time][feature] + [sin, cos][feature % 2]
    });
    assert_close(&SinusoidalPositions::new(5).forward_at(&x.unsqueeze(0), 7), &waves.collect::<Vec<_>>(), 1e-5);

    for interleaved in [false, true] {
        let (x, mut numbers) = rows([3, 6], 2);
        for (time, pair) in (0..9).map(|at| (at / 3, at % 3)) {
            let (i, j) = if interleaved { (2 * pair, 2 * pair + 1) } else { (pair, pair + 3) };
            let ((sin, cos), row) = (angle(time, pair, 6.0).sin_cos(), &mut numbers[time]);
            (row[i], row[j]) = (row[i] * cos - row[j] * sin, row[i] * sin + row[j] * cos);
        }
        assert_close(&RotaryPositions::new(6).interleaved(interleaved).forward_at(&x, 7), &numbers.concat(), 1e-5);
    }
}

#[test]
fn fewer_kv_heads_are_full_attention_with_repeated_projections() {
    let [grouped, full] = [2, 4].map(|heads| MultiheadAttention::new(8, 4).kv_heads(heads).to(Device::best()));
    let mut state = grouped.state_dict();
    for name in ["in_proj_weight", "in_proj_bias"] {
        let shared = state[name].narrow(0, 8, 8).reshape((4, 2, -1)).repeat_interleave(2, 0).flatten(0, 1);
        let whole = Tensor::cat(&[state[name].narrow(0, 0, 8).reshape((8, -1)), shared], 0);
        state.insert(name.to_owned(), whole.squeeze_all());
    }
    full.load_state_dict(&state).unwrap();
    let x = rows([10, 8], 1).0.reshape([5, 2, 8]);
    assert_same(&grouped.forward(&x), &full.forward(&x), 1e-6);
}

#[test]
fn attention_dropout_zeroes_weights_and_keeps_their_mean() {
    let [zeros, identity] = [Tensor::zeros([64, 64]), Tensor::eye(64)].map(|x| x.to(Device::best()));
    let weights = scaled_dot_product_attention(&zeros, &zeros, &identity, AttentionOptions::new().dropout(0.5));
    assert!(weights.to_vec().iter().all(|&weight| weight == 0.0 || (weight - 2.0 / 64.0).abs() < 1e-7));
    assert_close(&weights.sum_dim(1).mean(), &[1.0], 0.1);
}

#[test]
fn initialisers_have_their_spread() {
    let parameter = Param::new(Tensor::zeros([200, 50, 2]).to(Device::best()));
    let check = |init: &dyn Fn(&Param), mean: f64, std: f64, is_uniform: bool| {
        init(&parameter);
        let standard = (parameter.tensor().detach() - mean) / std;
        assert_close(&Tensor::stack(&[standard.mean(), standard.std()], 0), &[0.0, 1.0], 0.04);
        assert_eq!(standard.abs().max().item() < 1.733, is_uniform);
    };
    check(&|own| init::uniform(own, 1.0, 3.0), 2.0, 3f64.sqrt().recip(), true);
    check(&|own| init::normal(own, -1.0, 0.5), -1.0, 0.5, false);
    check(&init::xavier_uniform, 0.0, 0.004f64.sqrt(), true);
    check(&|own| init::Xavier::new().gain(3.0).normal(own), 0.0, 3.0 * 0.004f64.sqrt(), false);
    check(&init::kaiming_normal, 0.0, 0.02f64.sqrt(), false);
    check(&|own| init::Kaiming::new().fan_out(true).negative_slope(1.0).uniform(own), 0.0, 0.05, true);
    init::constant(&parameter, 0.5);
    assert!(parameter.tensor().requires_grad() && parameter.tensor().to_vec().iter().all(|&x| x == 0.5));
}

#[test]
fn metrics_count_ties_ignored_targets_and_nan_as_documented() {
    let logits = tensor(&[3.0, 2.0, 1.0, 5.0, 5.0, 0.0, 0.0, 1.0, 2.0, f32::NAN, 0.0, 0.0, 1.0, 2.0, 3.0], [5, 3]);
    let targets = vector(&[0, 1, 0, 0, -100]);
    let scores =
        [accuracy(&logits, &targets), top_k_accuracy(&logits, &targets, 2), top_k_accuracy(&logits, &targets, 3)];
    assert_close(&Tensor::stack(&scores, 0), &[0.25, 0.5, 0.75], 0.0);
    assert_close(&accuracy(&logits.slice(..3), &logits.slice(..3).softmax(1)), &[1.0], 0.0);
    assert_close(&accuracy(&tensor(&[2.0, -1.0], [2, 1]), &tensor(&[1.0, 1.0], [2, 1])), &[0.5], 0.0);
}
