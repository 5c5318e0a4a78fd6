//! Losses. Each has a function with PyTorch's defaults, and a type whose builder methods are its keyword arguments.

/// Declares a loss: its function, and its type with a builder method for each keyword and for the reduction.
///
/// The type must have `fn compute`, which takes the function's tensors.
macro_rules! loss {
    (
        $(#[$doc:meta])*
        $function:ident($($operand:ident),+), $name:ident {
            $($(#[$keyword_doc:meta])* $keyword:ident: $type:ty = $default:expr;)*
            $([$($(#[$tensor_doc:meta])* $tensor:ident;)+])?
        }
    ) => {
        $(#[$doc])*
        ///
        #[doc = concat!("[`", stringify!($name), "`] has the keyword arguments.")]
        #[track_caller]
        pub fn $function($($operand: &Tensor),+) -> Tensor {
            $name::new().forward($($operand),+)
        }

        #[doc = concat!("[`", stringify!($function), "`] with keyword arguments.")]
        #[derive(Clone, Debug)]
        #[must_use]
        pub struct $name {
            reduction: Reduction,
            $($keyword: $type,)*
            $($($tensor: Option<Tensor>,)+)?
        }

        impl $name {
            #[doc = concat!("The same as [`", stringify!($function), "`].")]
            pub fn new() -> $name {
                $name { reduction: Reduction::Mean, $($keyword: $default,)* $($($tensor: None,)+)? }
            }

            /// How the losses of the elements become the result: by default, their mean.
            pub fn reduction(mut self, reduction: Reduction) -> $name {
                self.reduction = reduction;
                self
            }

            $(
                $(#[$keyword_doc])*
                #[doc = concat!("The default is `", stringify!($default), "`.")]
                pub fn $keyword(self, $keyword: $type) -> $name {
                    $name { $keyword, ..self }
                }
            )*

            $($(
                $(#[$tensor_doc])*
                pub fn $tensor(self, $tensor: &Tensor) -> $name {
                    $name { $tensor: Some($tensor.clone()), ..self }
                }
            )+)?

            /// The loss.
            #[track_caller]
            pub fn forward(&self, $($operand: &Tensor),+) -> Tensor {
                let _op = crate::origin::enter(stringify!($function));
                self.compute($($operand),+)
            }
        }

        impl Default for $name {
            fn default() -> $name {
                $name::new()
            }
        }
    };
}

mod alignment;
mod classes;
pub(super) mod count;
mod distance;
mod imbalance;
mod likelihood;
mod pairs;

pub use alignment::*;
pub use classes::*;
pub use distance::*;
pub use imbalance::*;
pub use likelihood::*;
pub use pairs::*;

use super::{Tensor, promote::common_shape};
use crate::{dtype::DType, layout::numel, origin::require};

/// How the losses of the elements become a loss's result.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// Their mean.
    #[default]
    Mean,
    /// Their sum.
    Sum,
    /// Their sum, divided by the size of the first dimension. This makes a true divergence of [`KlDivLoss`].
    BatchMean,
    /// They stay as they are.
    None,
}

impl Reduction {
    #[track_caller]
    fn apply(self, losses: Tensor, dtype: DType) -> Tensor {
        let reduced = match self {
            Reduction::Mean => losses.mean(),
            Reduction::Sum => losses.sum(),
            Reduction::BatchMean => losses.sum() / losses.shape().first().copied().unwrap_or(1),
            Reduction::None => losses,
        };
        reduced.to_dtype(dtype)
    }
}

/// Operands that broadcast to the size of one of them, the first a float, in the dtype that their loss is computed in; and that of the result.
#[track_caller]
fn computable<const N: usize>(operands: [&Tensor; N]) -> ([Tensor; N], DType) {
    operands[0].require_float();
    let common = common_shape(&operands);
    require!(
        operands.iter().any(|operand| operand.numel() == numel(&common)),
        "the shapes {:?} would all stretch to {common:?}, which pairs every sample with every other. \
         Reshape one to match, or `expand` one if that is meant",
        operands.map(Tensor::shape)
    );
    let dtype = operands.iter().fold(DType::Bool, |dtype, operand| dtype.promote(operand.autocast_up_dtype()));
    (operands.map(|operand| operand.to_dtype(dtype.computed_in())), dtype)
}
