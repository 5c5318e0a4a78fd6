//! Maps the cases of convolution, pooling, resampling, scans and sorts onto the API.

use crate::args::Args;
use oxyfuse::prelude::*;

/// The op's outputs, or `None` to leave the case to `vocabulary`.
pub fn call(_op: &str, _args: &Args) -> Option<Vec<Tensor>> {
    None
}
