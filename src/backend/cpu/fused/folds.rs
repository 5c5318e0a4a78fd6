//! The vector loop of each combiner.

use super::super::{element::with_lane, simd::widest};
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

/// Folds in an order that is the same on every processor.
#[inline(always)]
pub(in super::super) fn fold<T: Copy>(start: T, row: &[T], combine: impl Fn(T, T) -> T) -> T {
    const WIDTH: usize = 16;
    let both = |mut a: [T; WIDTH], b: [T; WIDTH]| {
        (0..WIDTH).for_each(|at| a[at] = combine(a[at], b[at]));
        a
    };
    let (vectors, rest) = row.as_chunks::<WIDTH>();
    let mut folded = start;
    if let Some((&(mut lanes), vectors)) = vectors.split_first() {
        // Four at a time, so that each step does not wait for the one before.
        let (fours, others) = vectors.as_chunks::<4>();
        for &[a, b, c, d] in fours {
            lanes = both(lanes, both(both(a, b), both(c, d)));
        }
        for &vector in others {
            lanes = both(lanes, vector);
        }
        // Opaque, or the compiler narrows the loops above to suit the halving below.
        let mut lanes = std::hint::black_box(lanes);
        for half in [8, 4, 2, 1] {
            (0..half).for_each(|at| lanes[at] = combine(lanes[at], lanes[at + half]));
        }
        folded = combine(folded, lanes[0]);
    }
    rest.iter().fold(folded, |folded, &x| combine(folded, x))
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
