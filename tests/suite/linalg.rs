//! Linear algebra, by reconstruction and by finite differences.

use crate::support::*;
use oxyfuse::prelude::*;

/// wgpu must refuse, and say what to do.
fn has_solvers() -> bool {
    let x = tensor(&[1.0], [1, 1]);
    match Device::best() {
        Device::Wgpu(_) => assert!(panic_of(|| x.inv()).contains("`.to(Device::Cpu)`")),
        Device::Cpu if cfg!(not(feature = "linalg")) => assert!(panic_of(|| x.inv()).contains("feature `linalg`")),
        _ => return true,
    }
    false
}

fn identity(like: &Tensor) -> Tensor {
    Tensor::eye(like.size(-1)).to_dtype(like.dtype()).to(like.device())
}

fn positive_definite(a: &Tensor) -> Tensor {
    a.matmul(&a.t()) / a.size(-1) + identity(&a.t())
}

#[track_caller]
fn assert_orthonormal(q: &Tensor, tolerance: f64) {
    let products = q.t().matmul(q);
    assert_same(&products, &identity(q).expand(products.shape()), tolerance);
}

/// The sizes lie on both sides of those at which CUDA leaves its batched calls.
#[test]
fn each_decomposition_gives_its_matrix_back() {
    let shapes: [&[usize]; 7] = [&[1, 1], &[6, 6], &[2, 3, 5, 5], &[3, 9, 4], &[2, 4, 9], &[2, 45, 45], &[130, 70]];
    for (shape, (dtype, tolerance)) in
        shapes.into_iter().flat_map(|shape| [(shape, (DType::F32, 2e-4)), (shape, (DType::F64, 1e-11))])
    {
        if !has_solvers() {
            return;
        }
        let full = noise(shape, 1).to_dtype(dtype).to(Device::best());
        let halved = Tensor::cat(
            &[
                full.narrow(-1, 0, full.size(-1) / 2) * 0.0,
                full.narrow(-1, full.size(-1) / 2, full.size(-1).div_ceil(2)),
            ],
            -1,
        );
        for a in [&full, &halved] {
            for (q, r) in [a.qr(), a.qr_complete()] {
                assert_orthonormal(&q, tolerance);
                assert_same(&q.matmul(&r.triu(0)), a, tolerance);
            }
            let ((u, s, vh), k) = (a.svd(true), a.size(-1).min(a.size(-2)));
            assert_eq!([u.size(-1), vh.size(-2)], [a.size(-2), a.size(-1)]);
            [&u, &vh].into_iter().for_each(|q| assert_orthonormal(q, tolerance));
            assert_same(&(u.narrow(-1, 0, k) * s.unsqueeze(-2)).matmul(&vh.narrow(-2, 0, k)), a, tolerance);
            assert_same(&s, &a.svdvals().sort_descending(-1).0, tolerance);
            assert_same(&a.matmul(&a.pinv()).matmul(a), a, 10.0 * tolerance);
        }
        let square = positive_definite(&full);
        // The other triangle is not read.
        let (lower, (values, vectors)) = (square.tril(0).cholesky(), square.tril(0).eigh());
        assert_same(&lower.matmul(&lower.t()), &square, tolerance);
        assert_same(&(&vectors * values.unsqueeze(-2)).matmul(&vectors.t()), &square, tolerance);
        assert_same(&values, &values.sort(-1).0, 0.0);
        assert_same(&square.slogdet().1, &values.log().sum_dim(-1), tolerance);
        assert_same(&square.matmul(&full.cholesky_solve(&lower)), &full, tolerance);
        let pivoted = square.flip(-1);
        assert_same(&pivoted.matmul(&pivoted.solve(&full)), &full, tolerance);
        assert_same(&pivoted.lstsq(&full), &pivoted.inv().matmul(&full), tolerance);
    }
}

#[test]
fn large_systems_and_shared_matrices_are_solved() {
    if has_solvers() {
        let on_device = |shape: &[usize]| noise(shape, 2).to_dtype(DType::F32).to(Device::best());
        let (a, b) = (positive_definite(&on_device(&[2, 520, 520])), on_device(&[520, 100]));
        assert_same(&a.flip(-2).matmul(&a.flip(-2).solve(&b)), &b.expand((2, -1, -1)), 1e-4);
        assert_same(&a.matmul(&b.cholesky_solve(&a.cholesky())), &b.expand((2, -1, -1)), 1e-4);
        // Often enough to be replayed, if it may be.
        let (a, b) = (positive_definite(&on_device(&[3, 3])), on_device(&[70, 3, 2]));
        for scale in 1..6 {
            assert_same(&a.matmul(&(&a * scale).solve(&b)), &(&b / scale), 1e-5);
        }
    }
}

#[test]
fn the_derivatives_are_the_slopes() {
    if !has_solvers() {
        return;
    }
    let (square, sides) = (noise(&[2, 3, 3], 3) + Tensor::eye(3).flip(0) * 2.0, noise(&[2, 3, 2], 4));
    let joined =
        |parts: &[Tensor]| Tensor::cat(&Vec::from_iter(parts.iter().map(|part| part.flatten(0, -1).square())), 0);
    let twice = |inputs: &[Tensor], f: &dyn Fn(&[Tensor]) -> Tensor| {
        check_gradients(inputs, f);
        check_gradients(inputs, |x| grad(&f(x).sin(), &[&x[0]]).remove(0));
    };
    for a in [square.clone(), square.select(0, 0)] {
        twice(&[a.clone(), sides.clone()], &|x| x[0].solve(&x[1]));
        twice(&[a.flip(-1), sides.clone()], &|x| {
            x[0].solve_triangular(&x[1], true) + x[0].solve_triangular(&x[1], false)
        });
    }
    let square = [square];
    twice(&square, &|x| joined(&[x[0].inv(), x[0].det() / 10.0, x[0].slogdet().1]));
    twice(&square, &|x| positive_definite(&x[0]).cholesky());
    twice(&square, &|x| joined(&<[Tensor; 2]>::from(((&x[0] + x[0].t()) / 4.0).eigh())));
    for shape in [[3, 3], [4, 2], [2, 4]] {
        let a = [noise(&shape, 5) + Tensor::eye(4).slice((..shape[0], ..shape[1]))];
        twice(&a, &|x| joined(&<[Tensor; 2]>::from(x[0].qr())));
        twice(&a, &|x| joined(&<[Tensor; 3]>::from(x[0].svd(false))));
        twice(&a, &|x| x[0].pinv());
    }
}

#[test]
fn a_matrix_without_a_factor_is_an_error_and_a_singular_one_has_a_determinant() {
    if !has_solvers() {
        return;
    }
    let singular = tensor(&[1.0, 0.0, 0.0, 1.0, 1.0, 2.0, 2.0, 4.0], [2, 2, 2]).with_grad();
    assert!(matches!(singular.inv().try_to_data::<f32>(), Err(Error::Singular { op: "inv", .. })));
    for a in [singular.clone(), -singular.select(0, 0), &singular * f64::NAN] {
        assert!(matches!(a.cholesky().sum().try_to_data::<f32>(), Err(Error::NotPositiveDefinite { .. })));
    }
    assert_eq!((singular.det().to_vec(), singular.slogdet().0.to_vec()), (vec![1.0, 0.0], vec![1.0, 0.0]));
    assert_close(&grad(&singular.det(), &[&singular])[0], &[1.0, 0.0, 0.0, 1.0, 4.0, -2.0, -2.0, 1.0], 1e-5);
    assert_eq!(tensor(&[0.0, 1.0, 2.0, 0.0, 3.0, 4.0, 0.0, 5.0, 7.0], [3, 3]).det().item(), 0.0);
    // Equal values have no gradient of their vectors, and that must not reach their own.
    assert_close(&grad(&singular.select(0, 0).eigvalsh(), &[&singular])[0].select(0, 0), &[1.0, 0.0, 0.0, 1.0], 1e-6);
    for values in [(&singular * f64::NAN).svdvals(), (&singular * f64::NAN).eigvalsh()] {
        assert!(values.sum().item().is_nan());
    }
    assert!(panic_of(|| singular.narrow(2, 0, 1).det()).contains("are not square"));
}

#[test]
fn the_exponential_of_a_generator_is_its_rotation() {
    let angles = [0.0f32, 0.3, 25.0];
    let rotations = (vector(&angles).reshape([3, 1, 1]) * tensor(&[0.0, -1.0, 1.0, 0.0], [2, 2])).matrix_exp();
    assert_close(&rotations, &angles.map(f64::from).map(|x| [x.cos(), -x.sin(), x.sin(), x.cos()]).concat(), 1e-5);
    check_gradients(&[noise(&[2, 2, 2], 6) * 1.5], |x| x[0].matrix_exp());
}

#[test]
#[cfg(feature = "linalg")]
fn an_orthogonal_weight_has_orthonormal_rows_or_columns() {
    let [wide, tall] = [[3, 2, 4], [9, 2, 2]].map(|shape| Param::new(Tensor::zeros(shape)).to(Device::best()));
    [&wide, &tall].into_iter().for_each(|weight| init::orthogonal(weight, 2.0));
    assert_orthonormal(&(wide.tensor().flatten(1, 2).t() / 2.0), 1e-5);
    assert_orthonormal(&(tall.tensor().flatten(1, 2) / 2.0), 1e-5);
}
