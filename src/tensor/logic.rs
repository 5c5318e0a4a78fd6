//! Truth values and bits.

use super::{
    Operand, Tensor,
    arguments::{Argument, lit, sealed::Operand as _},
    promote::common_shape,
};
use crate::{
    dtype::DType,
    ir::op::MapOp,
    origin::{enter, require},
};

macro_rules! binary_ops {
    ($($(#[$doc:meta])* $name:ident: $kind:ident($op:ident);)+) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self, other: impl Operand) -> Tensor {
            let _op = enter(stringify!($name));
            self.$kind(MapOp::$op, other.argument())
        }
    )+};
}

impl Tensor {
    binary_ops! {
        /// Where both are nonzero, as Bool.
        logical_and: logical(And);
        /// Where either is nonzero, as Bool.
        logical_or: logical(Or);
        /// Where just one is nonzero, as Bool.
        logical_xor: logical(Xor);
        /// `x & y`, of integers or bools.
        bitwise_and: bitwise(And);
        /// `x | y`, of integers or bools.
        bitwise_or: bitwise(Or);
        /// `x ^ y`, of integers or bools.
        bitwise_xor: bitwise(Xor);
        /// `x << y`, of integers. A shift by their width or more gives zero.
        bitwise_left_shift: bitwise(Shl);
        /// `x >> y`, of integers. Signed ones keep their sign.
        bitwise_right_shift: bitwise(Shr);
    }

    #[track_caller]
    fn logical(&self, op: MapOp, other: Argument) -> Tensor {
        let (a, b) = (self.to_dtype(DType::Bool), self.adopt(other, DType::Bool));
        common_shape(&[&a, &b]);
        Tensor::new(a.value.binary(op, &b.value))
    }

    #[track_caller]
    fn bitwise(&self, op: MapOp, other: Argument) -> Tensor {
        let [a, b] = self.promoted([self.argument(), other]);
        let takes_bools = !matches!(op, MapOp::Shl | MapOp::Shr);
        require!(
            a.dtype().is_integer() || (takes_bools && a.dtype() == DType::Bool),
            "the operands have the common dtype {}. Cast both to one integer dtype",
            a.dtype()
        );
        Tensor::new(a.value.binary(op, &b.value))
    }

    /// Which elements are zero or false.
    #[track_caller]
    pub fn logical_not(&self) -> Tensor {
        let _op = enter("logical_not");
        Tensor::new(self.value.cast(DType::Bool).unary(MapOp::Not))
    }

    /// `!x`, of integers or bools.
    #[track_caller]
    pub fn bitwise_not(&self) -> Tensor {
        let _op = enter("bitwise_not");
        require!(!self.dtype().is_float(), "needs integers or bools, not {}. Cast it first", self.dtype());
        Tensor::new(self.value.unary(MapOp::Not))
    }

    /// Which elements are NaN.
    #[track_caller]
    pub fn isnan(&self) -> Tensor {
        let _op = enter("isnan");
        self.ne(self)
    }

    /// Which elements are infinite.
    #[track_caller]
    pub fn isinf(&self) -> Tensor {
        let _op = enter("isinf");
        self.detach().floating().abs().eq(lit(f64::INFINITY))
    }

    /// Which elements are neither infinite nor NaN.
    #[track_caller]
    pub fn isfinite(&self) -> Tensor {
        let _op = enter("isfinite");
        self.detach().floating().abs().lt(lit(f64::INFINITY))
    }
}
