//! The forms of ops that the conformance corpus does not reach: defaults, short spellings and corners.

use crate::support::*;
use oxyfuse::prelude::*;

fn counting(shape: &[usize]) -> Tensor {
    tensor(&(1..=shape.iter().product()).map(|x| x as f32).collect::<Vec<_>>(), shape)
}

#[test]
fn arithmetic_by_name_and_logarithms_to_any_base() {
    let x = vector(&[1f32, 9.0, 243.0]);
    assert_eq!(x.add(1).mul(&x).sub(2).div(4).to_vec(), [0.0, 22.0, 14822.5]);
    assert_close(&x.log_base(3), &[0.0, 2.0, 5.0], 1e-6);
    assert_close(&vector(&[8i32]).log_base(vector(&[2f32, 0.5])), &[3.0, -3.0], 1e-6);
}

#[test]
fn infinities_become_the_nearest_finite_numbers_by_default() {
    let x = vector(&[f16::NAN, f16::INFINITY, f16::NEG_INFINITY]);
    assert_eq!(x.nan_to_num(0.0, None, None).to_vec(), [0.0, 65504.0, -65504.0]);
    assert_eq!(x.nan_to_num(1.0, 2.0, None).to_vec(), [1.0, 2.0, -65504.0]);
}

#[test]
fn the_variance_is_a_samples_and_survives_a_large_mean() {
    let x = counting(&[2, 3]) + 1e4;
    assert_close(&Tensor::cat(&[x.var().reshape(1), x.std_dim(1)], 0), &[3.5, 1.0, 1.0], 1e-6);
    assert_eq!(
        (x.var_keepdim(0).shape(), x.var_with(VarOptions::new().dim(0).correction(0)).to_vec()),
        (&[1, 3][..], vec![2.25; 3])
    );
}

#[test]
fn padding_adds_and_cuts_at_once() {
    let padded = |mode| pad(&counting(&[4]), (2, -1), mode).to_vec();
    assert_eq!(padded(PadMode::Constant(9.0)), [9.0, 9.0, 1.0, 2.0, 3.0]);
    assert_eq!(padded(PadMode::Reflect), [3.0, 2.0, 1.0, 2.0, 3.0]);
    assert_eq!(padded(PadMode::Replicate), [1.0, 1.0, 1.0, 2.0, 3.0]);
    assert_eq!(padded(PadMode::Circular), [2.0, 3.0, 1.0, 2.0, 3.0]);
}

#[test]
fn einsum_agrees_with_the_ops_that_it_stands_for() {
    let (a, b, square) = (counting(&[2, 3]), counting(&[3, 2]), counting(&[2, 2]));
    let (batch, column) = (counting(&[4, 1, 2, 3]), counting(&[3, 1]));
    let cases = [
        (Tensor::einsum("ij,jk", &[&a, &b]), a.matmul(&b)),
        (Tensor::einsum("ba", &[&a]), a.t()),
        (Tensor::einsum("ii", &[&square]), square.diagonal(0, 0, 1).sum()),
        (Tensor::einsum("ij, jk, kl -> li", &[&a, &b, &square]), a.matmul(&b).matmul(&square).t()),
        (Tensor::einsum("...ij,...jk", &[&batch, &b.expand((5, 3, 2))]), batch.matmul(&b.expand((5, 3, 2)))),
        (Tensor::einsum("ij,ij->i", &[&b, &column]), (&b * &column).sum_dim(1)),
        (Tensor::einsum(",ij->ij", &[&a.sum(), &a]), a.sum() * &a),
    ];
    for (actual, expected) in cases {
        assert_same(&actual, &expected, 0.0);
    }
}

#[test]
fn the_plain_losses_have_pytorchs_defaults() {
    let (x, t) = (tensor(&[0.2, 0.9, 0.6, 0.3], [2, 2]), tensor(&[0.0, 1.0, 0.5, 0.25], [2, 2]));
    let losses = [
        l1_loss(&x, &t),
        huber_loss(&(&x * 4.0), &t),
        smooth_l1_loss(&(&x * 4.0), &t),
        binary_cross_entropy(&x, &t),
        binary_cross_entropy_with_logits(&x, &t),
        kl_div(&x, &t),
        poisson_nll_loss(&x, &t),
        gaussian_nll_loss(&x, &t, &x),
        triplet_margin_loss(&x, &t, &x.flip(0)),
        nll_loss(&x, &vector(&[1i64, -100])),
        cross_entropy(&x, &t),
    ];
    assert_close(
        &Tensor::stack(&losses, 0),
        &[0.1125, 1.067813, 1.067813, 0.40264, 0.664034, -0.492037, 1.394496, -0.399186, 0.446596, -0.9, 0.446976],
        2e-6,
    );
}

#[test]
fn autocast_lowers_products_and_raises_norms_and_losses() {
    let x = counting(&[2, 2]);
    let half = x.to_dtype(DType::BF16);
    autocast(DType::BF16, || {
        let lowered = [x.addmm(&x, &x), Tensor::einsum("ij,jk", &[&x, &x]), half.mish()];
        assert_eq!(lowered.map(|y| y.dtype()), [DType::BF16; 3]);
        let raised =
            [half.vector_norm(2.0), half.softplus(), group_norm(&half, 1, None, None, 1e-5), l1_loss(&half, &half)];
        assert_eq!(raised.map(|y| y.dtype()), [DType::F32; 4]);
    });
}

#[test]
fn hardtanh_keeps_an_integer_dtype_whatever_its_bounds() {
    assert_eq!(vector(&[-5, i64::MAX]).hardtanh(-1.0, f64::INFINITY).to_data::<i64>(), [-1, i64::MAX]);
    assert_eq!(vector(&[0u8, 200]).hardtanh(-1.0, 300.0).to_data::<u8>(), [0, 200]);
}

#[test]
fn index_mask_picks_along_the_leading_dimensions() {
    let x = Tensor::arange(0.0, 8.0, 1.0).reshape((2, 2, 2)).to(Device::best()).with_grad();
    let (rows, cells) = (vector(&[false, true]), vector(&[true, false, false, true]).reshape((2, 2)));
    assert_same(&x.index_mask(&rows), &tensor(&[4.0, 5.0, 6.0, 7.0], [1, 2, 2]), 0.0);
    assert_same(&x.index_mask(&cells), &tensor(&[0.0, 1.0, 6.0, 7.0], [2, 2]), 0.0);
    assert_same(&x.index_mask(&x.gt(5.0)), &tensor(&[6.0, 7.0], [2]), 0.0);
    assert_eq!(x.index_mask(&vector(&[false, false])).shape(), [0, 2, 2]);
    assert_eq!(x.index_mask(&rows.any()).shape(), [1, 2, 2, 2]);
    x.index_mask(&cells).sum().backward();
    assert_eq!(x.grad().unwrap().to_vec(), [1.0, 1.0, 0.0, 0.0, 0.0, 0.0, 1.0, 1.0]);
    assert!(panic_of(|| x.index_mask(&vector(&[true]))).contains("leading sizes of [2, 2, 2]"));
}
