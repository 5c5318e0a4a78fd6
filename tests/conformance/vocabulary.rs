//! Maps cases onto the API.

use crate::args::Args;
use oxyfuse::prelude::*;

/// The op's outputs, or `None` for an unknown op.
pub fn call(op: &str, args: &Args) -> Option<Vec<Tensor>> {
    (op == "exp").then(|| vec![args.tensor("input").exp()])
}
