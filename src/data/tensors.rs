//! The shapes that a sample or a batch can take.

use crate::{
    Tensor,
    origin::{fail, require},
};

/// A sample or a batch: a `Tensor`, a tuple of two to six, a `Vec` of them, or a struct of your own.
///
/// ```
/// use oxyfuse::{Tensors, prelude::*};
///
/// struct Batch {
///     ids: Tensor,
///     labels: Tensor,
/// }
///
/// impl Tensors for Batch {
///     fn parts(&self) -> Vec<&Tensor> {
///         vec![&self.ids, &self.labels]
///     }
///
///     fn from_parts(mut parts: impl Iterator<Item = Tensor>) -> Batch {
///         Batch { ids: parts.next().unwrap(), labels: parts.next().unwrap() }
///     }
/// }
/// ```
pub trait Tensors: Sized + Send + Sync + 'static {
    /// Its tensors, in a fixed order.
    fn parts(&self) -> Vec<&Tensor>;

    /// From as many parts as [`parts`](Tensors::parts) gives.
    fn from_parts(parts: impl Iterator<Item = Tensor>) -> Self;
}

fn next(parts: &mut impl Iterator<Item = Tensor>) -> Tensor {
    parts.next().expect("there is a part for each field")
}

impl Tensors for Tensor {
    fn parts(&self) -> Vec<&Tensor> {
        vec![self]
    }

    fn from_parts(mut parts: impl Iterator<Item = Tensor>) -> Tensor {
        next(&mut parts)
    }
}

impl Tensors for Vec<Tensor> {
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
        impl Tensors for ($(tuples!(@each $field Tensor)),+) {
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
