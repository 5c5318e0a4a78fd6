//! The sealed traits that let ops take shapes, dimensions, ranges and operands in their natural spellings.

use super::Tensor;
use crate::{
    dtype::{Number, Scalar},
    ir::op::Axes,
    layout::{self, MAX_RANK, Sizes},
    origin::{fail, require},
};
use smallvec::{SmallVec, smallvec};
use std::ops;

pub(crate) mod sealed {
    use super::{Number, SmallVec, Tensor};

    pub type Integers = SmallVec<[i64; 6]>;

    pub trait Shape {
        fn sizes(&self) -> &[usize];
    }

    pub trait Dim: Copy {
        fn signed(self) -> i64;
    }

    pub trait Dims {
        fn integers(&self) -> Integers;
    }

    /// What a slice takes of one dimension. Negative positions count from the end.
    #[derive(Clone)]
    pub enum Selection {
        At(i64),
        /// A start, an end and a step.
        Between(Option<i64>, Option<i64>, i64),
        NewAxis,
        Ellipsis,
        Tensor(Tensor),
    }

    impl Selection {
        /// How many of a tensor's it stands for. An ellipsis takes the rest.
        pub fn dimensions(&self) -> usize {
            match self {
                Selection::NewAxis | Selection::Ellipsis => 0,
                Selection::Tensor(mask) if mask.dtype() == crate::dtype::DType::Bool => mask.ndim(),
                Selection::At(_) | Selection::Between(..) | Selection::Tensor(_) => 1,
            }
        }
    }

    pub trait Range {
        fn selection(&self) -> Selection;
    }

    pub trait Ranges {
        fn selections(&self) -> SmallVec<[Selection; 6]>;
    }

    pub enum Argument {
        Tensor(Tensor),
        Number(Number),
        /// A number that the library spells out, and so compiles into kernels.
        Literal(f64),
    }

    pub trait Operand {
        fn argument(self) -> Argument;
    }
}

pub(crate) use sealed::{Argument, Selection};

/// Sizes: an array, slice or `Vec` of `usize`, by value or by reference.
pub trait Shape: sealed::Shape {}

/// A dimension or a position: `usize`, `isize`, `i32` or `i64`. A negative one counts from the end.
pub trait Dim: sealed::Dim {}

/// One [`Dim`], an array, slice or `Vec` of them, or a tuple of up to six.
pub trait Dims: sealed::Dims {}

/// What [`Tensor::slice`] takes: a range, a [`Dim`], a tensor, [`NewAxis`] or [`Ellipsis`]; a tuple of up to six; or a slice of
/// tensors.
pub trait Ranges: sealed::Ranges {}

/// A [`Scalar`], a `Tensor` or a `&Tensor`.
pub trait Operand: sealed::Operand {}

impl<T: sealed::Shape> Shape for T {}
impl<T: sealed::Dim> Dim for T {}
impl<T: sealed::Dims> Dims for T {}
impl<T: sealed::Ranges> Ranges for T {}
impl<T: sealed::Operand> Operand for T {}

macro_rules! lists {
    ($([$($generics:tt)*] $shape:ty, $dims:ty;)+) => {$(
        impl<$($generics)*> sealed::Shape for $shape {
            fn sizes(&self) -> &[usize] {
                &self[..]
            }
        }
        impl<D: Dim, $($generics)*> sealed::Dims for $dims {
            fn integers(&self) -> sealed::Integers {
                self.iter().map(|dim| dim.signed()).collect()
            }
        }
    )+};
}

lists! {
    [const N: usize] [usize; N], [D; N];
    [const N: usize] &[usize; N], &[D; N];
    [] &[usize], &[D];
    [] Vec<usize>, Vec<D>;
    [] &Vec<usize>, &Vec<D>;
}

macro_rules! dims {
    ($($dim:ty),+) => {$(
        impl sealed::Dim for $dim {
            fn signed(self) -> i64 {
                (self as i128).min(i64::MAX.into()) as i64
            }
        }
    )+};
}

dims!(usize, isize, i32, i64);

impl<D: Dim> sealed::Dims for D {
    fn integers(&self) -> sealed::Integers {
        smallvec![self.signed()]
    }
}

impl<D: Dim> sealed::Range for D {
    fn selection(&self) -> Selection {
        Selection::At(self.signed())
    }
}

/// In a [`slice`](Tensor::slice): a new dimension of size one, as Python's `None`.
#[derive(Clone, Copy, Debug)]
pub struct NewAxis;

/// In a [`slice`](Tensor::slice): all of as many dimensions as are left, as Python's `...`.
#[derive(Clone, Copy, Debug)]
pub struct Ellipsis;

/// A range with a step, from [`By::by`].
#[derive(Clone, Copy, Debug)]
pub struct Stepped(Option<i64>, Option<i64>, i64);

/// Gives a range a step, for a [`slice`](Tensor::slice).
pub trait By {
    /// As Python's `start:end:step`. With a negative step it goes down from `start`, and stops before `end`.
    fn by(self, step: i64) -> Stepped;
}

impl By for ops::RangeFull {
    fn by(self, step: i64) -> Stepped {
        Stepped(None, None, step)
    }
}

impl<D: Dim> By for ops::Range<D> {
    fn by(self, step: i64) -> Stepped {
        Stepped(Some(self.start.signed()), Some(self.end.signed()), step)
    }
}

impl<D: Dim> By for ops::RangeFrom<D> {
    fn by(self, step: i64) -> Stepped {
        Stepped(Some(self.start.signed()), None, step)
    }
}

impl<D: Dim> By for ops::RangeTo<D> {
    fn by(self, step: i64) -> Stepped {
        Stepped(None, Some(self.end.signed()), step)
    }
}

macro_rules! selections {
    ($($kind:ty: |$own:pat_param| $selection:expr;)+) => {$(
        impl sealed::Range for $kind {
            fn selection(&self) -> Selection {
                let $own = self;
                $selection
            }
        }
    )+};
}

selections! {
    ops::RangeFull: |_| Selection::Between(None, None, 1);
    Stepped: |&Stepped(start, end, step)| Selection::Between(start, end, step);
    NewAxis: |_| Selection::NewAxis;
    Ellipsis: |_| Selection::Ellipsis;
    Tensor: |index| Selection::Tensor(index.clone());
    &Tensor: |&index| Selection::Tensor(index.clone());
}

impl sealed::Ranges for &[Tensor] {
    fn selections(&self) -> SmallVec<[Selection; 6]> {
        self.iter().cloned().map(Selection::Tensor).collect()
    }
}

macro_rules! ranges {
    ($($range:ident),+) => {$(
        impl<D: Dim> sealed::Range for ops::$range<D> {
            fn selection(&self) -> Selection {
                use ops::{Bound, RangeBounds};
                let start = if let Bound::Included(start) = self.start_bound() { Some(start.signed()) } else { None };
                let end = match self.end_bound() {
                    Bound::Excluded(end) => Some(end.signed()),
                    Bound::Included(last) if last.signed() != -1 => Some(last.signed().saturating_add(1)),
                    _ => None,
                };
                Selection::Between(start, end, 1)
            }
        }
    )+};
}

ranges!(Range, RangeFrom, RangeTo, RangeInclusive, RangeToInclusive);

impl<R: sealed::Range> sealed::Ranges for R {
    fn selections(&self) -> SmallVec<[Selection; 6]> {
        smallvec![self.selection()]
    }
}

macro_rules! tuples {
    ($(($($element:ident $field:tt),+))+) => {$(
        impl<$($element: Dim),+> sealed::Dims for ($($element,)+) {
            fn integers(&self) -> sealed::Integers {
                smallvec![$(self.$field.signed()),+]
            }
        }
        impl<$($element: sealed::Range),+> sealed::Ranges for ($($element,)+) {
            fn selections(&self) -> SmallVec<[Selection; 6]> {
                smallvec![$(self.$field.selection()),+]
            }
        }
    )+};
}

tuples!((A 0) (A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) (A 0, B 1, C 2, D 3, E 4) (A 0, B 1, C 2, D 3, E 4, F 5));

impl<S: Scalar> sealed::Operand for S {
    fn argument(self) -> Argument {
        Argument::Number(self.to_number())
    }
}

impl sealed::Operand for Tensor {
    fn argument(self) -> Argument {
        Argument::Tensor(self)
    }
}

impl sealed::Operand for &Tensor {
    fn argument(self) -> Argument {
        Argument::Tensor(self.clone())
    }
}

impl sealed::Operand for Argument {
    fn argument(self) -> Argument {
        self
    }
}

/// A number that is part of an op's definition. Unlike a user's, it is compiled into kernels.
pub(crate) fn lit(number: f64) -> Argument {
    Argument::Literal(number)
}

/// A negative one counts from the end.
#[inline]
pub(super) fn position_among(dim: impl Dim, count: usize) -> Option<usize> {
    let dim = dim.signed();
    usize::try_from(if dim < 0 { dim + count as i64 } else { dim }).ok().filter(|&at| at < count)
}

/// A shape that a tensor can have.
#[track_caller]
pub(crate) fn checked(sizes: &[usize]) -> Sizes {
    require!(sizes.len() <= MAX_RANK, "{sizes:?} has more than {MAX_RANK} dimensions");
    require!(layout::is_addressable(sizes), "{sizes:?} has more than 2^48 elements");
    Sizes::from_slice(sizes)
}

impl Tensor {
    /// A dimension's number. As in PyTorch, a 0-d tensor takes 0 and -1.
    #[track_caller]
    pub(super) fn axis(&self, dim: impl Dim) -> usize {
        self.axis_among(dim, self.ndim().max(1))
    }

    #[track_caller]
    pub(super) fn axis_among(&self, dim: impl Dim, count: usize) -> usize {
        let Some(axis) = position_among(dim, count) else { self.refuse_axis(dim.signed(), count as i64) };
        axis
    }

    #[cold]
    #[track_caller]
    fn refuse_axis(&self, dim: i64, count: i64) -> ! {
        fail!("dimension {dim} is out of range for {:?}: use {}..={}", self.shape(), -count, count - 1)
    }

    /// The numbers of distinct dimensions, in the order given.
    #[track_caller]
    pub(super) fn axis_list(&self, dims: impl Dims) -> Sizes {
        let mut list = Sizes::new();
        for dim in dims.integers() {
            let axis = self.axis(dim);
            require!(
                !list.contains(&axis),
                "dimension {axis} of {:?} is named twice in {:?}",
                self.shape(),
                dims.integers()
            );
            list.push(axis);
        }
        list
    }

    #[track_caller]
    pub(super) fn axes(&self, dims: impl Dims) -> Axes {
        self.axis_list(dims).into_iter().filter(|_| self.ndim() > 0).collect()
    }

    pub(super) fn all_axes(&self) -> Axes {
        (0..self.ndim()).collect()
    }
}
