//! Loads through views, for their values and for the loops that their indices take.

use super::Program;
use crate::{ir::plan::Work, prelude::*};

/// Whole numbers, whose sums are exact and which every float holds.
fn numbered(shape: &[usize], dtype: DType) -> Tensor {
    let numbers = (0..shape.iter().product()).map(|at: usize| (at % 251 + 1) as f32);
    let x = Tensor::from_vec(numbers.collect(), shape).to_dtype(dtype);
    realize(&[&x]);
    x
}

/// With the position along the dimension that each of the result's is taken from, given the size. `None` is a zero.
type Move = (fn(&Tensor, usize) -> Tensor, fn(usize, usize) -> Option<usize>);

const MOVES: [Move; 7] = [
    (|x, dim| x.roll(5, dim), |at, size| Some((at + 5 * size - 5) % size)),
    (
        |x, dim| pad(&x.transpose(dim, -1), (2, 1), PadMode::Constant(0.0)).transpose(dim, -1),
        |at, size| at.checked_sub(2).filter(|&at| at < size),
    ),
    (|x, dim| Tensor::cat(&[&x.flip(dim), x], dim), |at, size| Some(if at < size { size - 1 - at } else { at - size })),
    (
        |x, dim| Tensor::stack(&[x, &x.flip(dim)], dim + 1).flatten(dim, dim + 1),
        |at, size| Some([at / 2, size - 1 - at / 2][at % 2]),
    ),
    (|x, dim| x.repeat_interleave(3, dim), |at, _| Some(at / 3)),
    (|x, dim| x.transpose(0, dim).slice((..).by(2)).transpose(0, dim), |at, _| Some(2 * at)),
    (|x, dim| x.narrow(dim, x.size(dim) / 3, x.size(dim) - x.size(dim) / 3), |at, size| Some(at + size / 3)),
];

/// How many loops of its kernels compute an index for each element of each tile.
fn index_loops(result: &Tensor) -> usize {
    let plan = explain(&[result]).plans.swap_remove(0).1;
    let loops = plan.steps.iter().map(|step| match &step.work {
        Work::Kernel(kernel, items) => Program::new(kernel, items).index_loops(),
        Work::Call(_) => panic!("{plan}"),
    });
    loops.sum()
}

#[test]
fn shifted_joined_and_interleaved_rows_need_no_index_for_each_element() {
    for width in [23, 64, 301, 512] {
        let x = numbered(&[96, width], DType::F32);
        for (case, (moved, _)) in MOVES.into_iter().enumerate() {
            assert_eq!(index_loops(&(moved(&x, 1) * 2)), 0, "case {case} of {width}");
        }
    }
}

#[test]
fn a_small_window_is_pooled_with_no_index_for_each_element() {
    let x = numbered(&[2, 3, 40, 50], DType::F32);
    assert_eq!(index_loops(&avg_pool2d(&x, 3, AvgPoolOptions::new().stride(1).padding(1))), 0);
    assert_eq!(index_loops(&max_pool2d(&x, 3, MaxPoolOptions::new().stride(2).padding(1))), 0);
}

#[test]
fn random_moves_give_the_elements_that_plain_loops_do() {
    for seed in 0..400 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut shape = [4, 40, if seed % 8 == 0 { 3000 } else { 130 }].map(|most| rng.usize(1..=most));
        shape[1] = shape[1].min(30_000 / shape[2]);
        shape.iter_mut().filter(|_| rng.bool()).for_each(|size| *size = size.next_multiple_of(4));
        rng.shuffle(&mut shape);
        let mut x = numbered(&shape, [DType::F32, DType::BF16, DType::U8, DType::F64][rng.usize(..4)]);
        let mut expected = x.to_data::<i64>();
        for _ in 0..rng.usize(1..=3) {
            let (dim, (moved, source)) = (rng.usize(..3), MOVES[rng.usize(..MOVES.len())]);
            x = moved(&x, dim);
            let (from, to, inner) = (shape[dim], x.size(dim), shape[dim + 1..].iter().product::<usize>());
            let place =
                |at: usize| Some((at / inner / to * from + source(at / inner % to, from)?) * inner + at % inner);
            expected = (0..x.numel()).map(|at| place(at).map_or(0, |place| expected[place])).collect();
            shape[dim] = to;
        }
        let (rows, columns) = [(shape[0], shape[1] * shape[2]), (shape[0] * shape[1], shape[2])][rng.usize(..2)];
        let x = x.to_dtype(DType::I64).reshape([rows, columns]);
        let (result, expected) = match rng.u8(..3) {
            0 => (x, expected),
            1 => (x.sum_dim(1), expected.chunks(columns).map(|row| row.iter().sum()).collect()),
            _ => (x.sum_dim(0), (0..columns).map(|at| expected[at..].iter().step_by(columns).sum()).collect()),
        };
        assert!(result.to_data::<i64>() == expected, "seed {seed}");
    }
}
