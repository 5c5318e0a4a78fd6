//! The vector loop of each combiner.

use super::super::{
    element::with_lane,
    simd::{prefetch, widest},
};
use crate::{dtype::DType, ir::op::Combiner};
use std::slice;

pub(super) struct Folds {
    /// `(target, source, rows, columns)`: folds each row into its element of the target.
    pub rows: unsafe fn(*mut u8, *const u8, usize, usize),
    /// Likewise, each column.
    pub columns: unsafe fn(*mut u8, *const u8, usize, usize),
}

/// The four ops that reductions fold with.
pub(super) trait Lane: Copy + PartialOrd {
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;

    #[inline(always)]
    fn is_unordered(self) -> bool {
        self.partial_cmp(&self).is_none()
    }

    #[inline(always)]
    fn greater(self, other: Self) -> Self {
        if (self > other) | self.is_unordered() { self } else { other }
    }

    #[inline(always)]
    fn lesser(self, other: Self) -> Self {
        if (self < other) | self.is_unordered() { self } else { other }
    }

    #[inline(always)]
    fn fold<const COMBINER: u8>(self, other: Self) -> Self {
        match COMBINER {
            SUM => self.plus(other),
            PROD => self.times(other),
            MAX => self.greater(other),
            _ => self.lesser(other),
        }
    }
}

const SUM: u8 = 0;
const PROD: u8 = 1;
const MAX: u8 = 2;
const MIN: u8 = 3;

macro_rules! lanes {
    ($($lane:ty),+: $plus:expr, $times:expr) => {$(
        impl Lane for $lane {
            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                $plus(self, other)
            }
            #[inline(always)]
            fn times(self, other: Self) -> Self {
                $times(self, other)
            }
        }
    )+};
}

lanes!(f32, f64: std::ops::Add::add, std::ops::Mul::mul);
lanes!(i64, u64: Self::wrapping_add, Self::wrapping_mul);
lanes!(u8: std::ops::BitOr::bitor, std::ops::BitAnd::bitand);

pub(super) fn of(combiner: Combiner, dtype: DType) -> Folds {
    fn typed<T: Lane, const COMBINER: u8>() -> Folds {
        Folds { rows: fold_rows::<T, COMBINER>, columns: fold_columns::<T, COMBINER> }
    }
    with_lane!(dtype, T => match combiner {
        Combiner::Sum => typed::<T, SUM>(),
        Combiner::Prod => typed::<T, PROD>(),
        Combiner::Max => typed::<T, MAX>(),
        Combiner::Min => typed::<T, MIN>(),
    })
}

/// The lanes of a fold, whatever the processor's vectors.
const WIDTH: usize = 16;
/// How far ahead of a product its factors are asked for, in elements.
const AHEAD: usize = 512;

/// Folds in an order that is the same on every processor.
#[inline(always)]
pub(in super::super) fn fold<T: Copy>(start: T, row: &[T], combine: impl Fn(T, T) -> T) -> T {
    let (vectors, rest) = row.as_chunks::<WIDTH>();
    // SAFETY: only those below the count are asked for.
    let folded = fold_vectors(start, vectors.len(), |at| unsafe { *vectors.get_unchecked(at) }, &combine);
    rest.iter().fold(folded, |folded, &x| combine(folded, x))
}

#[inline(always)]
fn fold_vectors<T: Copy>(
    start: T,
    count: usize,
    vector: impl Fn(usize) -> [T; WIDTH],
    combine: &impl Fn(T, T) -> T,
) -> T {
    if count == 0 {
        return start;
    }
    let both = |mut a: [T; WIDTH], b: [T; WIDTH]| {
        (0..WIDTH).for_each(|at| a[at] = combine(a[at], b[at]));
        a
    };
    let (mut lanes, fours) = (vector(0), (count - 1) / 4);
    // Four at a time, so that each step does not wait for the one before.
    for four in 0..fours {
        let at = 1 + 4 * four;
        lanes = both(lanes, both(both(vector(at), vector(at + 1)), both(vector(at + 2), vector(at + 3))));
    }
    for at in 1 + 4 * fours..count {
        lanes = both(lanes, vector(at));
    }
    // Opaque, or the compiler narrows the loops above to suit the halving below.
    let mut lanes = std::hint::black_box(lanes);
    for half in [8, 4, 2, 1] {
        (0..half).for_each(|at| lanes[at] = combine(lanes[at], lanes[at + half]));
    }
    combine(start, lanes[0])
}

/// Adds each row of the factors' products to its element of the target, with the bits of a map and then a fold. In one pass,
/// the memory never waits for the sums.
pub(super) unsafe fn add_products(target: *mut f32, factors: [*const f32; 2], rows: usize, columns: usize) {
    // SAFETY: the caller gives this many lanes, and a target that is apart from the factors.
    widest(
        #[inline(always)]
        move || unsafe {
            for row in 0..rows {
                let [a, b] = factors.map(|factor| factor.add(row * columns));
                let sum = fold_vectors(
                    target.add(row).read(),
                    columns / WIDTH,
                    #[inline(always)]
                    |at| {
                        let (a, b) = (a.add(at * WIDTH), b.add(at * WIDTH));
                        prefetch(a.wrapping_add(AHEAD));
                        prefetch(b.wrapping_add(AHEAD));
                        let (mut a, b) = (a.cast::<[f32; WIDTH]>().read(), b.cast::<[f32; WIDTH]>().read());
                        (0..WIDTH).for_each(|lane| a[lane] *= b[lane]);
                        a
                    },
                    &f32::plus,
                );
                let rest = columns / WIDTH * WIDTH..columns;
                target.add(row).write(rest.fold(sum, |sum, at| sum + a.add(at).read() * b.add(at).read()));
            }
        },
    );
}

/// Adds each product to its own lane of the target.
pub(super) unsafe fn accumulate_products(target: *mut f32, [a, b]: [*const f32; 2], count: usize) {
    #[inline(always)]
    fn over(target: &mut [f32], a: &[f32], b: &[f32]) {
        target.iter_mut().zip(a.iter().zip(b)).for_each(|(sum, (a, b))| *sum += a * b);
    }
    // SAFETY: the caller gives this many lanes, and a target that is apart from the factors.
    let (target, [a, b]) =
        unsafe { (slice::from_raw_parts_mut(target, count), [a, b].map(|at| slice::from_raw_parts(at, count))) };
    widest(
        #[inline(always)]
        || over(target, a, b),
    );
}

unsafe fn fold_rows<T: Lane, const COMBINER: u8>(target: *mut u8, source: *const u8, rows: usize, columns: usize) {
    // SAFETY: the caller gives this many lanes in two separate ranges.
    let (target, source): (&mut [T], &[T]) = unsafe {
        (slice::from_raw_parts_mut(target.cast(), rows), slice::from_raw_parts(source.cast(), rows * columns))
    };
    widest(
        #[inline(always)]
        || {
            for (result, row) in target.iter_mut().zip(source.chunks_exact(columns)) {
                *result = fold(*result, row, T::fold::<COMBINER>);
            }
        },
    );
}

unsafe fn fold_columns<T: Lane, const COMBINER: u8>(target: *mut u8, source: *const u8, rows: usize, columns: usize) {
    // SAFETY: the caller gives this many lanes in two separate ranges.
    let (target, source): (&mut [T], &[T]) = unsafe {
        (slice::from_raw_parts_mut(target.cast(), columns), slice::from_raw_parts(source.cast(), rows * columns))
    };
    widest(
        #[inline(always)]
        || {
            for row in source.chunks_exact(columns) {
                target.iter_mut().zip(row).for_each(|(result, &x)| *result = result.fold::<COMBINER>(x));
            }
        },
    );
}
