//! The first and second derivatives of every differentiable op, against finite differences.

use crate::support::*;
use oxyfuse::prelude::*;

/// Checks the derivatives of `f`, and those of a function of its gradients.
#[track_caller]
fn check(shapes: &[&[usize]], f: impl Fn(&[Tensor]) -> Tensor) {
    let inputs: Vec<Tensor> = shapes.iter().zip(1..).map(|(shape, seed)| noise(shape, seed)).collect();
    check_at(&inputs, f);
}

#[track_caller]
fn check_at(inputs: &[Tensor], f: impl Fn(&[Tensor]) -> Tensor) {
    check_gradients(inputs, &f);
    check_gradients(inputs, |x| joined(grad(&f(x).sin(), &x.iter().collect::<Vec<_>>())));
}

/// One vector, so that several ops share a check and its kernels.
fn joined(results: impl IntoIterator<Item = Tensor>) -> Tensor {
    Tensor::cat(&results.into_iter().map(|result| result.reshape(-1)).collect::<Vec<_>>(), 0)
}

fn indices(data: &[i64], shape: &[usize], like: &Tensor) -> Tensor {
    Tensor::from_data(data.to_vec(), shape).to(like.device())
}

#[test]
fn unary_ops() {
    macro_rules! each {
        ($x:expr => $($op:ident),+) => { joined([$($x.$op()),+]) };
    }
    check(&[&[5]], |x| each!(x[0] => exp, exp2, expm1, sin, cos, tan, asin, acos, atan, sinh, cosh, tanh, erf));
    check(&[&[5]], |x| each!(&x[0] * 3.0 => neg, abs, square, sign, floor, ceil, trunc, round));
    check(&[&[5]], |x| each!(&x[0] + 1.5 => log, log2, log10, log1p, sqrt, rsqrt, reciprocal));
    check(&[&[9]], |x| each!(&x[0] * 5.0 => relu, gelu, gelu_tanh, silu, sigmoid, logsigmoid, softplus, mish));
    check(&[&[9]], |x| each!(&x[0] * 5.0 => hardsigmoid, hardswish));
}

#[test]
fn activations_with_arguments() {
    check(&[&[2, 4]], |x| {
        let x = &x[0];
        let clean = x.nan_to_num(0.0, None, None);
        joined([x.leaky_relu(0.2), x.elu(1.3), x.softplus_with(3.0, 2.0), x.hardtanh(-0.5, 0.6), x.glu(1), clean])
    });
}

#[test]
fn binary_ops_that_broadcast() {
    check(&[&[2, 1, 3], &[4, 1]], |x| (&x[0] + &x[1]) * &x[0] - &x[1] / (&x[0] + 2.0));
    check(&[&[3], &[2, 3]], |x| (&x[0] + 2.0).pow(&x[1]) + x[1].pow(3) + (&x[1] + 2.0).pow(1.7));
    check(&[&[6], &[6]], |x| x[0].maximum(&x[1]) * x[0].minimum(0.1) + x[1].clamp(-0.4, &x[0] + 0.8));
    check(&[&[6], &[]], |x| x[0].gt(0).if_else(&x[0] * &x[1], &x[1]) + x[0].remainder(&x[1] * 0.1 + 0.4));
    check(&[&[2, 3], &[3]], |x| {
        let (a, b) = (&x[0], &x[1]);
        joined([a.atan2(b), a.logaddexp(b), a.lerp(b, a * b), (a + 2.0).log_base(b + 3.0), a.add_scaled(b, 0.3)])
    });
    check(&[&[2, 3], &[3]], |x| {
        let (a, b) = (&x[0], &x[1]);
        let whole = a.div_floor(b) + a.div_trunc(b);
        joined([a.clamp_min(b), a.clamp_max(b), a.fmod(b), whole, a.sub_scaled(b, 2), a.masked_fill(&b.lt(0), 1.0)])
    });
}

#[test]
fn views() {
    check(&[&[2, 3, 4]], |x| x[0].permute((2, 0, 1)).reshape((4, 6)).flip(1).slice((1.., ..4)).t());
    check(&[&[3, 1]], |x| x[0].expand((2, 3, 4)) * x[0].slice(1));
    check(&[&[2, 7]], |x| x[0].chunk(3, 1).iter().fold(x[0].narrow(1, 2, 1), |product, part| product * part.sum()));
    check(&[&[2, 3], &[2, 1]], |x| Tensor::cat(&[&x[0], &x[1], &x[0], &x[1], &x[1], &x[0]], 1));
    check(&[&[3, 4], &[2]], |x| x[0].slice_assign((1.., 1..3), &x[1]) * &x[0]);
    check(&[&[3, 1, 4]], |x| {
        let x = x[0].squeeze(1);
        let parts = [x.unbind(0), x.split(3, 1), x.split_with_sizes([1, 2], 0)].concat();
        joined(parts.into_iter().chain([x.select(1, -1), x.unfold(1, 2, 1), Tensor::stack(&[&x, &x], 1)]))
    });
    check(&[&[3, 4]], |x| {
        let x = &x[0];
        joined([x.repeat((2, 1, 2)), x.repeat_interleave(2, 0), x.roll((1, -1), (0, 1))])
    });
    check(&[&[3, 4]], |x| joined([x[0].tril(0), x[0].triu(1), x[0].diagonal(1, 0, 1)]));
}

#[test]
fn padding() {
    let modes = [PadMode::Constant(0.5), PadMode::Reflect, PadMode::Replicate, PadMode::Circular];
    check(&[&[1, 3, 4]], |x| joined(modes.map(|mode| pad(&x[0], (2, -1, 1, 2), mode))));
}

#[test]
fn reductions() {
    check(&[&[3, 4, 2]], |x| x[0].sum_dim((0, 2)) * x[0].mean() + x[0].max_dim(0).min_dim(1));
    check(&[&[3, 4]], |x| x[0].prod_dim(0) + x[0].logsumexp_keepdim(1));
    check(&[&[3, 4]], |x| x[0].softmax(0) + x[0].log_softmax(1));
    check(&[&[3, 4]], |x| {
        joined([x[0].var_dim(0), x[0].std(), x[0].max_with_indices(1).0, x[0].min_with_indices(0).0])
    });
    let orders = [0.0, 1.0, 2.0, 3.5, -1.5, f64::INFINITY, f64::NEG_INFINITY];
    check(&[&[2, 3]], |x| joined(orders.map(|order| x[0].vector_norm_dim(order, 1))));
}

#[test]
fn scans_and_sorts() {
    check(&[&[2, 5]], |x| joined([x[0].cumsum(1), x[0].cumprod(1), x[0].sort(1).0, x[0].topk(1, 0).0]));
}

#[test]
fn products_are_exact_at_zeros_to_the_third_order() {
    let rows = [Tensor::from_data(vec![3.0, 0.0, 0.5, 0.0, 2.0, 0.0, 0.0, 0.0, 0.0], [3, 3])];
    let products = |x: &[Tensor]| x[0].prod_keepdim(1) + x[0].cumprod(1);
    check_at(&rows, |x| grad(&products(x), &[&x[0]]).remove(0) + products(x));
}

#[test]
fn gradients_are_finite_where_a_branch_is_not_taken_or_a_norm_is_zero() {
    let slopes = |data: &[f32], f: fn(&Tensor) -> Tensor| {
        let x = vector(data).with_grad();
        grad(&f(&x), &[&x])[0].to_vec()
    };
    assert_eq!(slopes(&[200.0, -200.0], |x| x.elu(1.0) + x.softplus() + x.mish() - x.logsigmoid()), [3.0, -1.0]);
    assert_eq!(slopes(&[0.0, 0.0], |x| x.vector_norm(2.0) + x.vector_norm(0.5) + x.std() + x.atan2(x)), [0.0, 0.0]);
    assert_eq!(slopes(&[0.0], |x| x.logaddexp(0.0) + x.softplus()), [1.0]);
}

#[test]
fn indexing() {
    check(&[&[4, 3]], |x| embedding(&indices(&[2, 0, 2, 2], &[2, 2], &x[0]), &x[0]));
    check(&[&[3, 4]], |x| x[0].gather(1, &indices(&[3, 3, 0, 1], &[2, 2], &x[0])));
    check(&[&[3, 4], &[2, 3]], |x| {
        let index = indices(&[3, 0, 1, 3], &[2, 2], &x[0]);
        let rows = x[0].narrow(1, 0, 3).index_add_scaled(0, &indices(&[2, 2], &[2], &x[0]), &x[1], -2);
        joined([x[0].scatter(1, &index, &x[1]), x[0].scatter_add(1, &index, &x[1]), rows])
    });
    check(&[&[3, 2]], |x| {
        let counts = indices(&[2, 0, 1], &[3], &x[0]);
        joined([x[0].masked_select(&x[0].gt(0)), x[0].repeat_interleave_by(&counts, 0), x[0].index_select(0, &counts)])
    });
    check(&[&[4, 2], &[5]], |x| {
        let options = EmbeddingBagOptions::new().offsets(&indices(&[0, 2, 2], &[3], &x[0]));
        let weighted = options.clone().mode(EmbeddingBagMode::Sum).per_sample_weights(&x[1]);
        joined(
            [options, weighted].map(|options| embedding_bag(&indices(&[3, 1, 1, 0, 3], &[5], &x[0]), &x[0], options)),
        )
    });
}

#[test]
fn matmuls() {
    check(&[&[2, 1, 3, 4], &[2, 4, 2]], |x| x[0].matmul(&x[1]));
    check(&[&[4], &[3, 4]], |x| x[0].matmul(&x[1].t()).matmul(&x[1]).matmul(&x[0]));
    check(&[&[2, 3, 4], &[5, 4], &[5]], |x| linear(&x[0], &x[1], Some(&x[2])));
    check(&[&[3], &[2, 2], &[2, 3]], |x| x[0].addmm(&x[1], &x[2]));
    check(&[&[3], &[2, 2], &[2, 3]], |x| x[0].addmm_scaled(&x[1], &x[2], 0.5, 2) + x[1].slice(0).outer(&x[0]));
    check(&[&[2, 3, 3], &[2, 3, 2]], |x| Tensor::einsum("bii,bij,b...j->j...", &[&x[0], &x[1], &x[0].bmm(&x[1])]));
}

#[test]
fn convolutions() {
    let (strided, transposed) = (ConvOptions::new().stride(2).padding(1), ConvTransposeOptions::new().stride(2));
    check(&[&[1, 2, 4, 3], &[2, 1, 3, 2], &[2]], |x| conv2d(&x[0], &x[1], Some(&x[2]), strided.clone().groups(2)));
    check(&[&[2, 5], &[2, 2, 2]], |x| conv1d(&x[0], &x[1], None, ConvOptions::new().dilation(3).padding_same()));
    check(&[&[1, 2, 2, 2], &[2, 1, 2, 3]], |x| conv_transpose2d(&x[0], &x[1], None, transposed.clone().padding(1)));
    check(&[&[1, 3], &[1, 2, 3]], |x| conv_transpose1d(&x[0], &x[1], None, transposed.clone().output_padding(1)));
}

#[test]
fn pooling_and_resizing() {
    let (max, mean) = (MaxPoolOptions::new().stride(2).padding(1), AvgPoolOptions::new().stride(2).ceil_mode(true));
    check(&[&[1, 4, 5]], |x| joined([max_pool2d(&x[0], 3, max.clone()), max_pool1d(&x[0], 2, max.clone())]));
    check(&[&[1, 4, 5]], |x| {
        joined([avg_pool2d(&x[0], 3, mean.clone()), avg_pool1d(&x[0], 2, mean.clone()), adaptive_avg_pool2d(&x[0], 3)])
    });
    let resized = |x: &Tensor, mode| interpolate(x, InterpolateOptions::new().scale_factor(1.7).mode(mode));
    check(&[&[1, 1, 3, 2]], |x| {
        let modes = [InterpolateMode::Nearest, InterpolateMode::Bilinear, InterpolateMode::Bicubic];
        joined(
            modes
                .map(|mode| resized(&x[0], mode))
                .into_iter()
                .chain([resized(&x[0].slice(0), InterpolateMode::Linear)]),
        )
    });
}

#[test]
fn norms() {
    check(&[&[3, 5], &[5], &[5]], |x| layer_norm(&x[0], [5], Some(&x[1]), Some(&x[2]), 1e-5));
    check(&[&[2, 4, 2], &[4], &[4]], |x| group_norm(&x[0], 2, Some(&x[1]), Some(&x[2]), 1e-5));
    check(&[&[3, 2, 2], &[2], &[2]], |x| {
        batch_norm(&x[0], None, None, Some(&x[1]), Some(&x[2]), BatchNormOptions::new().training(true))
    });
    check(&[&[2, 3], &[3]], |x| {
        let cosines = cosine_similarity(&x[0], &x[1], 1, 1e-8);
        joined([rms_norm(&x[0], [3], Some(&x[1]), 1e-5), normalize(&x[0], 3.0, 1, 1e-12), cosines])
    });
}

#[test]
fn losses() {
    check(&[&[4, 3]], |x| cross_entropy(&x[0], &indices(&[2, -100, 0, 1], &[4], &x[0])));
    check(&[&[2, 3], &[2, 3], &[3]], |x| {
        let (targets, weight) = (indices(&[2, 0], &[2], &x[0]), &x[2] + 2.0);
        let loss = CrossEntropyLoss::new().weight(&weight).label_smoothing(0.2);
        joined([loss.forward(&x[0], &targets), loss.forward(&x[0], &x[1].softmax(1)), nll_loss(&x[0], &targets)])
    });
    check(&[&[6], &[6]], |x| {
        let losses = [mse_loss, l1_loss, huber_loss, smooth_l1_loss];
        joined(losses.map(|loss| loss(&(&x[0] * 2.0), &x[1])))
    });
    check(&[&[4], &[4]], |x| {
        let losses = [binary_cross_entropy, binary_cross_entropy_with_logits, kl_div, poisson_nll_loss];
        joined(losses.map(|loss| loss(&x[0].sigmoid(), &x[1].sigmoid())))
    });
    check(&[&[2, 3], &[2, 3], &[2, 3]], |x| {
        gaussian_nll_loss(&x[0], &x[1], &x[2].exp()) + TripletMarginLoss::new().swap(true).forward(&x[0], &x[1], &x[2])
    });
}

#[test]
fn attention() {
    let attend = |x: &[Tensor], options| scaled_dot_product_attention(&x[0], &x[1], &x[2], options);
    check(&[&[1, 2, 3, 2], &[1, 2, 3, 2], &[1, 2, 3, 2]], |x| attend(x, AttentionOptions::new().causal(true)));
    check(&[&[2, 2], &[4, 2], &[4, 3]], |x| attend(x, AttentionOptions::new().causal_offset(1)));
    check(&[&[2, 2], &[3, 2], &[3, 2], &[2, 3]], |x| attend(x, AttentionOptions::new().mask(&x[3])));
    check(&[&[3, 2]], |x| scaled_dot_product_attention(&x[0], &x[0], &x[0], AttentionOptions::new()));
    let grouped = AttentionOptions::new().enable_gqa(true).sliding_window(2).soft_cap(0.7).sequence_lengths(&[2, 1]);
    check(&[&[2, 3, 2], &[1, 3, 2], &[1, 3, 2]], |x| attend(x, grouped.clone()));
    let curved = AttentionOptions::new().soft_cap(0.7).score_mod(|score, at| score.gelu() * (&at.key - &at.query));
    check(&[&[2, 2], &[3, 2], &[3, 2]], |x| attend(x, curved.clone()));
    check(&[&[2, 2], &[3, 2], &[3, 2], &[3]], |x| {
        let gains = x[3].clone();
        attend(x, AttentionOptions::new().score_mod(move |score, _| score * &gains))
    });
}

#[test]
fn sums_over_alignments_taps_and_planes() {
    check(&[&[4, 2, 3]], |x| {
        let integers = |data: &[i64], shape: &[usize]| indices(data, shape, &x[0]);
        let (times, lengths) = (integers(&[4, 3], &[2]), integers(&[2, 1], &[2]));
        ctc_loss(&x[0].log_softmax(-1), &integers(&[1, 1, 2, 0], &[2, 2]), &times, &lengths)
    });
    check(&[&[2, 2, 2, 3], &[2, 1, 2, 2]], |x| grid_sample(&x[0], &x[1], GridSampleOptions::new()));
    check(&[&[1, 4, 3, 1, 2], &[2, 2, 2, 1, 1]], |x| conv3d(&x[0], &x[1], None, ConvOptions::new().groups(2)));
}
