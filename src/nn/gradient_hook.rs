//! How something other than the optimizer gets a say in a parameter's gradient.

use crate::{Result, Tensor};
use std::any::Any;

/// Works on the gradients of some parameters before they are used, as data parallelism does to average them.
pub(crate) trait GradientHook: Any + Send + Sync {
    /// Readies the gradients, unless they are ready. An error is kept for [`try_prepare`](GradientHook::try_prepare).
    #[track_caller]
    fn prepare(&self);

    /// The same, for a caller that can fail.
    #[track_caller]
    fn try_prepare(&self) -> Result<()>;

    /// The gradients were made from ready ones, as by clipping, so they are ready too.
    fn accept(&self);

    /// Whether each gradient is on only one rank.
    fn shards_gradients(&self) -> bool;

    /// The sum of all ranks' numbers. An error is kept, and is in the result too.
    #[track_caller]
    fn total(&self, own: &[Tensor]) -> Tensor;

    /// A step has used the gradients, with this result. Gives the step's outcome.
    fn finish(&self, result: Result<()>) -> Result<()>;
}
