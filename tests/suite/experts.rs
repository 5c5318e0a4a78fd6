//! Grouped matmuls against a matmul for each group, and a mixture of experts against running every expert on every token.

use crate::support::*;
use oxyfuse::prelude::*;

fn leaf(shape: &[usize], seed: u64, dtype: DType) -> Tensor {
    noise(shape, seed).to_dtype(dtype).to(Device::best()).with_grad()
}

/// The output, and then the gradients under an uneven one of its own.
fn with_gradients(output: Tensor, leaves: &[&Tensor]) -> Vec<Tensor> {
    let weights = noise(output.shape(), 9).to_dtype(output.dtype()).to(output.device());
    let weighted = &output * weights;
    let gradients = no_grad(|| grad(&weighted, leaves));
    [output].into_iter().chain(gradients).collect()
}

#[test]
fn each_group_gets_its_own_matrix() {
    let cases: [(usize, &[i64], DType, f64); 4] = [
        (70, &[0, 33, 33, 34, 70], DType::F32, 1e-5),
        (150, &[140, 141, 141], DType::F32, 1e-5),
        (3, &[0, 0, 0, 0, 0, 0], DType::F32, 0.0),
        (40, &[7, 40], DType::BF16, 2e-2),
    ];
    for ((rows, ends, dtype, tolerance), is_transposed) in cases.into_iter().zip([false, true].into_iter().cycle()) {
        let (x, w) = (leaf(&[rows, 9], 0, dtype), leaf(&[ends.len(), 9, 9], 1, dtype));
        let matrices = if is_transposed { w.transpose(1, 2) } else { w.clone() }.narrow(2, 0, 7);
        let starts = [&[0], ends].concat();
        let product = |group: usize| {
            x.narrow(0, starts[group] as usize, (ends[group] - starts[group]) as usize)
                .matmul(&matrices.select(0, group))
        };
        let rest = Tensor::zeros([rows - ends[ends.len() - 1] as usize, 7]).to_dtype(dtype).to(x.device());
        let expected = Tensor::cat(&(0..ends.len()).map(product).chain([rest]).collect::<Vec<_>>(), 0);
        let actual = with_gradients(grouped_matmul(&x, &matrices, &vector(ends)), &[&x, &w]);
        for (actual, expected) in actual.iter().zip(with_gradients(expected, &[&x, &w])) {
            assert_same(actual, &expected, tolerance);
        }
    }
}

#[test]
fn a_grouped_matmul_has_second_derivatives() {
    check_gradients(&[noise(&[6, 2], 0), noise(&[3, 2, 3], 1)], |x| {
        let y = grouped_matmul(&x[0], &x[1], &Tensor::from_data(vec![2i32, 2, 5], [3]).to(x[0].device()));
        let slopes = grad(&y.square(), &[&x[0], &x[1]]);
        slopes[0].sum_dim(0).unsqueeze(1) * &slopes[1]
    });
}

#[test]
fn a_nan_stays_in_its_group() {
    let (x, w) = (tensor(&[f32::NAN, 1.0, 2.0, f32::NAN], [4, 1]), tensor(&[3.0, 4.0], [2, 1, 1]).with_grad());
    let y = grouped_matmul(&x, &w, &vector(&[1i64, 3]));
    y.sum().backward();
    assert_close(&y, &[f64::NAN, 4.0, 8.0, 0.0], 0.0);
    assert_close(&w.grad().unwrap(), &[f64::NAN, 3.0], 0.0);
}

#[test]
fn wrong_offsets_are_errors() {
    let (x, w) = (tensor(&[1.0; 4], [4, 1]), tensor(&[1.0; 2], [2, 1, 1]));
    assert!(panic_of(|| grouped_matmul(&x, &w, &vector(&[2i64, 5]))).contains("from 2 to 5, past 0 to 4"));
    assert!(panic_of(|| grouped_matmul(&x, &w, &vector(&[4i64]))).contains("2 groups need [2] integers"));
    for ends in [vector(&[3i64, 2]), vector(&[2i64, 4]) + 1, vector(&[0i64, 2]) - 1] {
        let error = grouped_matmul(&x, &w, &ends).try_to_data::<f32>().unwrap_err();
        assert!(matches!(error, Error::IndexOutOfRange { .. }), "{error}");
    }
}

#[test]
fn a_mixture_is_the_weighted_sum_of_the_chosen_experts() {
    for (top_k, normalizes) in [(2, true), (1, false)] {
        let layer = MixtureOfExperts::new(6, 5, 4, top_k).norm_topk_prob(normalizes).to(Device::best());
        let (names, parameters): (Vec<String>, Vec<Param>) = layer.named_parameters().into_iter().unzip();
        assert_eq!(names, ["gate.weight", "experts.gate_up_proj", "experts.down_proj"]);
        let x = leaf(&[3, 7, 6], 0, DType::F32);
        let [gate, up, down] = [0, 1, 2].map(|at| {
            parameters[at].set(leaf(parameters[at].tensor().shape(), 1 + at as u64, DType::F32));
            parameters[at].tensor()
        });

        let tokens = x.flatten(0, 1);
        let probabilities = linear(&tokens, &gate, None).softmax(1);
        let is_chosen = probabilities.ge(probabilities.topk(top_k, 1).0.min_keepdim(1));
        let weights = is_chosen.if_else(&probabilities, 0.0);
        let weights = if normalizes { &weights / weights.sum_keepdim(1) } else { weights };
        let halves = tokens.matmul(&up.transpose(1, 2)).chunk(2, 2);
        let outputs = (halves[0].silu() * &halves[1]).matmul(&down.transpose(1, 2));
        let mixed = (outputs * weights.t().unsqueeze(2)).sum_dim(0).reshape(x.shape());
        let imbalance = (is_chosen.to_dtype(DType::F32).mean_dim(0) * probabilities.mean_dim(0)).sum() * 4;

        let (output, own_imbalance) = layer.forward_with(&x);
        let [actual, expected] =
            [output + own_imbalance, mixed + imbalance].map(|y| with_gradients(y, &[&x, &gate, &up, &down]));
        actual.iter().zip(&expected).for_each(|(actual, expected)| assert_same(actual, expected, 2e-5));
    }
}

#[test]
fn new_routes_build_no_plan() {
    alone(FUSED, || {
        let (device, layer) = (Device::best(), MixtureOfExperts::new(8, 8, 4, 2).to(Device::best()));
        let mut optimizer = Sgd::new(layer.parameters(), 0.1);
        let mut step = |seed: u64| {
            let (y, imbalance) = layer.forward_with(&leaf(&[50, 8], seed, DType::F32).detach());
            optimizer.zero_grad();
            (y.square().mean() + imbalance).backward();
            optimizer.step();
            device.synchronize().unwrap();
            device.stats().plans_built
        };
        assert_eq!((0..3).map(&mut step).last(), (3..8).map(&mut step).last());
    });
}
