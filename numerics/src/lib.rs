//! faer and rustfft behind functions that are not generic, so that they are compiled once and not with each change.
//! Use it through oxyfuse.
//!
//! Matrices are column-major, without gaps. Each call runs on the calling thread alone.

#![forbid(unsafe_code)]

use faer::{
    Conj, Mat, MatMut, MatRef, Par,
    diag::DiagMut,
    dyn_stack::{MemBuffer, MemStack},
    linalg::{cholesky::llt, evd, householder, lu::partial_pivoting, qr::no_pivoting, svd, triangular_solve},
};
use std::cell::RefCell;

/// Transforms whole rows, from the first slice to the second.
pub type Transform<T> = Box<dyn Fn(&[T], &mut [T]) + Send + Sync>;

/// `f32` or `f64`.
pub trait Real: Copy + Into<f64> {
    /// Rounded to this type.
    fn from_f64(number: f64) -> Self;
    /// Overwrites the lower triangle with its Cholesky factor, and says whether it has one.
    fn cholesky(a: &mut [Self], n: usize) -> bool;
    /// Writes the LU factors of the rows in the returned order, and also gives the number of swaps.
    fn lu(a: &[Self], factors: &mut [Self], n: usize) -> (Vec<usize>, usize);
    /// Overwrites the columns of `b` with the solutions.
    fn solve_triangular(a: &[Self], b: &mut [Self], n: usize, upper: bool, unit: bool);
    /// Of rows of `n` pairs, without scaling.
    fn fourier(n: usize, inverse: bool) -> Transform<Self>;
    /// From rows of `n` numbers to rows of `n / 2 + 1` pairs.
    fn real_fourier(n: usize) -> Transform<Self>;
}

macro_rules! real {
    ($($real:ty),+) => {$(
        impl Real for $real {
            fn from_f64(number: f64) -> $real {
                number as $real
            }

            fn cholesky(a: &mut [$real], n: usize) -> bool {
                let room = llt::factor::cholesky_in_place_scratch::<$real>(n, Par::Seq, Default::default());
                let (a, mut memory) = (MatMut::from_column_major_slice_mut(a, n, n), MemBuffer::new(room));
                llt::factor::cholesky_in_place(a, Default::default(), Par::Seq, MemStack::new(&mut memory), Default::default())
                    .is_ok()
            }

            fn lu(a: &[$real], factors: &mut [$real], n: usize) -> (Vec<usize>, usize) {
                let room = partial_pivoting::factor::lu_in_place_scratch::<usize, $real>(n, n, Par::Seq, Default::default());
                let (mut order, mut inverse, mut memory) = (vec![0; n], vec![0; n], MemBuffer::new(room));
                factors.copy_from_slice(a);
                let (matrix, stack) = (MatMut::from_column_major_slice_mut(factors, n, n), MemStack::new(&mut memory));
                let (info, _) =
                    partial_pivoting::factor::lu_in_place(matrix, &mut order, &mut inverse, Par::Seq, stack, Default::default());
                if factors.iter().step_by(n + 1).all(|pivot| pivot.is_normal()) {
                    return (order, info.transposition_count);
                }
                let mut wide: Vec<f64> = a.iter().map(|&element| element.into()).collect();
                let pivoting = singular_lu(&mut wide, n);
                factors.iter_mut().zip(wide).for_each(|(factor, wide)| *factor = Self::from_f64(wide));
                pivoting
            }

            fn solve_triangular(a: &[$real], b: &mut [$real], n: usize, upper: bool, unit: bool) {
                let columns = b.len() / n;
                let (a, b) = (MatRef::from_column_major_slice(a, n, n), MatMut::from_column_major_slice_mut(b, n, columns));
                match (upper, unit) {
                    (false, false) => triangular_solve::solve_lower_triangular_in_place(a, b, Par::Seq),
                    (false, true) => triangular_solve::solve_unit_lower_triangular_in_place(a, b, Par::Seq),
                    (true, false) => triangular_solve::solve_upper_triangular_in_place(a, b, Par::Seq),
                    (true, true) => triangular_solve::solve_unit_upper_triangular_in_place(a, b, Par::Seq),
                }
            }

            fn fourier(n: usize, inverse: bool) -> Transform<$real> {
                thread_local!(static PLANNER: RefCell<rustfft::FftPlanner<$real>> = RefCell::new(rustfft::FftPlanner::new()));
                let plan = PLANNER.with_borrow_mut(|plans| if inverse { plans.plan_fft_inverse(n) } else { plans.plan_fft_forward(n) });
                Box::new(move |rows, results| {
                    results.copy_from_slice(rows);
                    plan.process(bytemuck::cast_slice_mut(results));
                })
            }

            fn real_fourier(n: usize) -> Transform<$real> {
                thread_local!(static PLANNER: RefCell<realfft::RealFftPlanner<$real>> = RefCell::new(realfft::RealFftPlanner::new()));
                let plan = PLANNER.with_borrow_mut(|plans| plans.plan_fft_forward(n));
                Box::new(move |rows, results| {
                    let (mut copy, mut scratch) = (plan.make_input_vec(), plan.make_scratch_vec());
                    for (row, result) in rows.chunks(n).zip(bytemuck::cast_slice_mut(results).chunks_mut(n / 2 + 1)) {
                        copy.copy_from_slice(row);
                        plan.process_with_scratch(&mut copy, result, &mut scratch).expect("the lengths are the plan's");
                    }
                })
            }
        }
    )+};
}

real!(f32, f64);

/// faer divides by a pivot of zero, which would make a singular matrix's determinant NaN. This passes over such a column.
fn singular_lu(a: &mut [f64], n: usize) -> (Vec<usize>, usize) {
    let (mut order, mut swaps) = (Vec::from_iter(0..n), 0);
    for k in 0..n {
        let size = |row: &usize| a[k * n + row].abs();
        let best = (k..n).rev().max_by(|one, other| size(one).total_cmp(&size(other))).unwrap_or(k);
        order.swap(k, best);
        a.chunks_mut(n).for_each(|column| column.swap(k, best));
        swaps += usize::from(best != k);
        let (column, rest) = a[k * n..].split_at_mut(n);
        let pivot = column[k];
        if pivot != 0.0 {
            column[k + 1..].iter_mut().for_each(|element| *element /= pivot);
            for other in rest.chunks_mut(n) {
                (k + 1..n).for_each(|row| other[row] -= column[row] * other[k]);
            }
        }
    }
    (order, swaps)
}

/// Overwrites the upper triangle of `a`, which has `m` rows, with R, and fills `q` with the first columns of Q.
///
/// There is none for `f32`, as faer takes what is left of a column for zero once it is under `16 m ε` of its length.
pub fn qr(a: &mut [f64], q: &mut [f64], m: usize) {
    let (n, columns) = (a.len() / m, q.len() / m);
    let block = no_pivoting::factor::recommended_block_size::<f64>(m, n);
    let room = no_pivoting::factor::qr_in_place_scratch::<f64>(m, n, block, Par::Seq, Default::default())
        .or(householder::apply_block_householder_sequence_on_the_left_in_place_scratch::<f64>(m, block, columns));
    let (mut memory, mut factors) = (MemBuffer::new(room), Mat::zeros(block, m.min(n)));
    let (mut a, stack) = (MatMut::from_column_major_slice_mut(a, m, n), MemStack::new(&mut memory));
    no_pivoting::factor::qr_in_place(a.as_mut(), factors.as_mut(), Par::Seq, stack, Default::default());
    let mut q = MatMut::from_column_major_slice_mut(q, m, columns);
    q.fill(0.0);
    q.as_mut().diagonal_mut().fill(1.0);
    let reflections = a.as_ref().subcols(0, m.min(n));
    householder::apply_block_householder_sequence_on_the_left_in_place_with_conj(
        reflections,
        factors.as_ref(),
        Conj::No,
        q,
        Par::Seq,
        stack,
    );
}

/// Of the symmetric matrix with this lower triangle, in ascending order. Says whether it converged.
pub fn eigh(a: &[f64], vectors: &mut [f64], values: &mut [f64]) -> bool {
    let n = values.len();
    let room = evd::self_adjoint_evd_scratch::<f64>(n, evd::ComputeEigenvectors::Yes, Par::Seq, Default::default());
    let (a, vectors) = (MatRef::from_column_major_slice(a, n, n), MatMut::from_column_major_slice_mut(vectors, n, n));
    let (values, mut memory) = (DiagMut::from_slice_mut(values), MemBuffer::new(room));
    evd::self_adjoint_evd(a, values, Some(vectors), Par::Seq, MemStack::new(&mut memory), Default::default()).is_ok()
}

/// Of a square matrix, in descending order. Says whether it converged.
pub fn svd(a: &[f64], [u, v]: [&mut [f64]; 2], values: &mut [f64]) -> bool {
    let (n, all) = (values.len(), svd::ComputeSvdVectors::Full);
    let mut memory = MemBuffer::new(svd::svd_scratch::<f64>(n, n, all, all, Par::Seq, Default::default()));
    let [u, v] = [u, v].map(|vectors| Some(MatMut::from_column_major_slice_mut(vectors, n, n)));
    let (a, values) = (MatRef::from_column_major_slice(a, n, n), DiagMut::from_slice_mut(values));
    svd::svd(a, values, u, v, Par::Seq, MemStack::new(&mut memory), Default::default()).is_ok()
}
