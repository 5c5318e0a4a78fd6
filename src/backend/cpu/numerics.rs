//! Decompositions and Fourier transforms. The threads share out matrices, right-hand sides or rows.

use super::{parallel, pointer};
use crate::{
    backend::Bindings,
    dtype::DType,
    ir::{
        plan::{Call, Operand},
        solver::{Fourier, Solver},
    },
    layout,
};
use oxyfuse_numerics::{self as numerics, Real};
use std::ops::Range;

/// A task takes rows until it has about this many elements.
const TASK_ELEMENTS: usize = 1 << 14;
/// The right-hand sides of one task. It does not depend on the threads, and so neither do the bits.
const TASK_COLUMNS: usize = 96;

/// These positions of an operand's first dimension.
///
/// # Safety
/// Its elements are `T`s. It must be only read if it is an input, and else this part of it must be the caller's alone.
unsafe fn part<T>(operand: &Operand, bindings: &Bindings, range: Range<usize>) -> *mut [T] {
    let len = layout::numel(&operand.shape[1..]);
    // SAFETY: the operand is row-major, and has these positions.
    let start = unsafe { pointer::<T>(bindings.address(operand.slice)).add(range.start * len) };
    std::ptr::slice_from_raw_parts_mut(start, range.len() * len)
}

pub(super) fn solve(solver: Solver, call: &Call, bindings: &Bindings) {
    let run = if call.inputs[0].dtype == DType::F64 { solve_in::<f64> } else { solve_in::<f32> };
    run(solver, call, bindings);
}

fn solve_in<T: Real>(solver: Solver, call: &Call, bindings: &Bindings) {
    let (last, rows) = (&call.inputs[call.inputs.len() - 1], call.inputs[0].shape[2]);
    let pieces = if let Solver::Triangular { .. } = solver { last.shape[1].div_ceil(TASK_COLUMNS) } else { 1 };
    let threads = parallel::threads(layout::numel(&last.shape) * rows > 4 * TASK_ELEMENTS);
    parallel::for_each(last.shape[0] * pieces, threads, &|task| {
        let own = task / pieces..task / pieces + 1;
        // SAFETY: the operands have the solver's types, each result is taken once, and this task's part of it is its own.
        unsafe {
            let a = &*part::<T>(&call.inputs[0], bindings, own.clone());
            let result = |at: usize| part::<T>(&call.outputs[at], bindings, own.clone());
            let integers = |at: usize| &mut *part::<i32>(&call.outputs[at], bindings, own.clone());
            match solver {
                Solver::Cholesky => {
                    (*result(0)).copy_from_slice(a);
                    integers(1)[0] = i32::from(!T::cholesky(&mut *result(0), rows));
                }
                Solver::Lu => {
                    let (order, swaps) = T::lu(a, &mut *result(0), rows);
                    integers(1).iter_mut().zip(order.into_iter().chain([swaps])).for_each(|(to, row)| *to = row as i32);
                }
                Solver::Triangular { upper, unit } => {
                    let b = &*part::<T>(last, bindings, own.clone());
                    let (start, len) = (task % pieces * TASK_COLUMNS * rows, TASK_COLUMNS * rows);
                    let b = &b[start..b.len().min(start + len)];
                    let x = std::slice::from_raw_parts_mut(result(0).cast::<T>().add(start), b.len());
                    x.copy_from_slice(b);
                    T::solve_triangular(a, x, rows, upper, unit);
                }
                Solver::Qr { .. } => in_f64(a, [0, 1].map(|at| &mut *result(at)), |a, [r, q]| {
                    r.copy_from_slice(a);
                    numerics::qr(r, q, rows);
                }),
                Solver::Eigh => {
                    let results = [0, 1].map(|at| &mut *result(at));
                    integers(2)[0] =
                        i32::from(!in_f64(a, results, |a, [vectors, values]| numerics::eigh(a, vectors, values)));
                }
                Solver::Svd => {
                    let results = [0, 1, 2].map(|at| &mut *result(at));
                    integers(3)[0] =
                        i32::from(!in_f64(a, results, |a, [u, v, values]| numerics::svd(a, [u, v], values)));
                }
            }
        }
    });
}

fn in_f64<T: Real, R, const N: usize>(
    a: &[T],
    results: [&mut [T]; N],
    decompose: impl FnOnce(&[f64], [&mut [f64]; N]) -> R,
) -> R {
    let (a, mut wide) =
        (Vec::from_iter(a.iter().map(|&x| x.into())), results.each_ref().map(|result| vec![0.0; result.len()]));
    let outcome = decompose(&a, wide.each_mut().map(Vec::as_mut_slice));
    results
        .into_iter()
        .flatten()
        .zip(wide.into_iter().flatten())
        .for_each(|(result, wide)| *result = T::from_f64(wide));
    outcome
}

pub(super) fn transform(fourier: Fourier, call: &Call, bindings: &Bindings) {
    let run = if call.inputs[0].dtype == DType::F64 { transform_in::<f64> } else { transform_in::<f32> };
    run(fourier, call, bindings);
}

fn transform_in<T: Real>(fourier: Fourier, call: &Call, bindings: &Bindings) {
    let (input, output) = (&call.inputs[0], &call.outputs[0]);
    let (rows, n) = (input.shape[0], input.shape[1]);
    let transform =
        if fourier == Fourier::Real { T::real_fourier(n) } else { T::fourier(n, fourier == Fourier::Inverse) };
    let per_task = TASK_ELEMENTS.div_ceil(n);
    parallel::for_each(rows.div_ceil(per_task), parallel::threads(rows * n > 2 * TASK_ELEMENTS), &|task| {
        let own = task * per_task..rows.min((task + 1) * per_task);
        // SAFETY: both hold `T`s, and these rows are this task's.
        unsafe { transform(&*part(input, bindings, own.clone()), &mut *part(output, bindings, own)) };
    });
}
