//! To and from `ndarray`.

use super::Tensor;
use crate::dtype::Element;
use ndarray::{ArrayBase, ArrayD, Data, Dimension};

/// A copy on the CPU, of an array or a view in any layout.
impl<T: Element, S: Data<Elem = T>, D: Dimension> From<&ArrayBase<S, D>> for Tensor {
    #[track_caller]
    fn from(array: &ArrayBase<S, D>) -> Tensor {
        Tensor::from_data(array.iter().copied().collect(), array.shape())
    }
}

impl Tensor {
    /// A copy in this shape, converted as [`to_data`](Tensor::to_data) does. It needs the feature `ndarray`.
    ///
    /// ```
    /// use oxyfuse::prelude::*;
    ///
    /// let array = ndarray::array![[1i32, 2, 3], [4, 5, 6]];
    /// assert_eq!(Tensor::from(&array.t()).t().to_ndarray::<i32>(), array.into_dyn());
    /// ```
    #[track_caller]
    pub fn to_ndarray<T: Element>(&self) -> ArrayD<T> {
        ArrayD::from_shape_vec(self.shape(), self.to_data()).expect("the elements fill the shape")
    }
}
