//! The shapes that a sample or a batch can take.

use crate::{
    Tensor,
    origin::{fail, require},
};

pub(super) mod sealed {
    use super::Tensor;

    pub trait Tensors: Sized {
        fn parts(&self) -> Vec<&Tensor>;
        /// From as many parts as `parts` gives.
        fn from_parts(parts: impl Iterator<Item = Tensor>) -> Self;
    }
}

/// A sample or a batch: a `Tensor`, a tuple of two to six, or a `Vec` of them.
pub trait Tensors: sealed::Tensors + Send + Sync + 'static {}

impl<T: sealed::Tensors + Send + Sync + 'static> Tensors for T {}

fn next(parts: &mut impl Iterator<Item = Tensor>) -> Tensor {
    parts.next().expect("there is a part for each field")
}

impl sealed::Tensors for Tensor {
    fn parts(&self) -> Vec<&Tensor> {
        vec![self]
    }

    fn from_parts(mut parts: impl Iterator<Item = Tensor>) -> Tensor {
        next(&mut parts)
    }
}

impl sealed::Tensors for Vec<Tensor> {
    fn parts(&self) -> Vec<&Tensor> {
        self.iter().collect()
    }

    fn from_parts(parts: impl Iterator<Item = Tensor>) -> Vec<Tensor> {
        parts.collect()
    }
}

macro_rules! tuples {
    (@each $field:tt $same:ident) => { $same };
    ($(($($field:tt)+))+) => {$(
        impl sealed::Tensors for ($(tuples!(@each $field Tensor)),+) {
            fn parts(&self) -> Vec<&Tensor> {
                vec![$(&self.$field),+]
            }

            fn from_parts(mut parts: impl Iterator<Item = Tensor>) -> Self {
                ($(tuples!(@each $field next)(&mut parts)),+)
            }
        }
    )+};
}

tuples!((0 1) (0 1 2) (0 1 2 3) (0 1 2 3 4) (0 1 2 3 4 5));

pub(super) fn map<T: Tensors>(tensors: &T, change: impl FnMut(&Tensor) -> Tensor) -> T {
    T::from_parts(tensors.parts().into_iter().map(change))
}

/// The size of the first dimension, which all the parts must share.
#[track_caller]
pub(super) fn common_rows(tensors: &impl Tensors) -> usize {
    let parts = tensors.parts();
    let Some(first) = parts.first() else { fail!("there are no tensors") };
    for part in &parts {
        require!(part.ndim() > 0, "a 0-d tensor has no rows");
        require!(part.size(0) == first.size(0), "{:?} and {:?} differ in their rows", first.shape(), part.shape());
    }
    first.size(0)
}
