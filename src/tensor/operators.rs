//! Rust's operators on tensors.

use super::{Operand, Tensor, arguments::sealed::Operand as _};
use std::ops;

macro_rules! operators {
    ($($trait:ident $method:ident, $assign_trait:ident $assign:ident: $op:ident;)+) => {$(
        operators!(@left $trait $method $op: Tensor, &Tensor);

        impl<T: Operand> ops::$assign_trait<T> for Tensor {
            #[track_caller]
            fn $assign(&mut self, other: T) {
                *self = self.$op([(&*self).argument(), other.argument()]);
            }
        }
    )+};
    (@left $trait:ident $method:ident $op:ident: $($tensor:ty),+) => {$(
        impl<T: Operand> ops::$trait<T> for $tensor {
            type Output = Tensor;

            #[track_caller]
            fn $method(self, other: T) -> Tensor {
                let tensor: &Tensor = std::borrow::Borrow::borrow(&self);
                tensor.$op([tensor.argument(), other.argument()])
            }
        }

        // A second float type here would keep `(2.0 * &x).sin()` from inferring.
        impl ops::$trait<$tensor> for f64 {
            type Output = Tensor;

            #[track_caller]
            fn $method(self, other: $tensor) -> Tensor {
                let tensor: &Tensor = std::borrow::Borrow::borrow(&other);
                tensor.$op([self.argument(), tensor.argument()])
            }
        }
    )+};
}

operators! {
    Add add, AddAssign add_assign: total;
    Sub sub, SubAssign sub_assign: difference;
    Mul mul, MulAssign mul_assign: product;
    Div div, DivAssign div_assign: quotient;
}

impl ops::Neg for Tensor {
    type Output = Tensor;

    #[track_caller]
    fn neg(self) -> Tensor {
        Tensor::neg(&self)
    }
}

impl ops::Neg for &Tensor {
    type Output = Tensor;

    #[track_caller]
    fn neg(self) -> Tensor {
        Tensor::neg(self)
    }
}
