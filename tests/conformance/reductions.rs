//! Maps the cases of reductions and the softmax onto the API.

use crate::args::{Args, both, with};
use oxyfuse::prelude::*;

pub fn call(op: &str, args: &Args) -> Option<Vec<Tensor>> {
    let (x, dim, keepdim) = (|| args.tensor("input"), || args.int("dim"), || args.bool("keepdim"));
    let dims = || args.optional("dim", Args::ints);
    let all = || (0..x().ndim() as i64).collect::<Vec<_>>();
    macro_rules! reduce {
        ($name:ident, $dim:ident, $keepdim:ident $(, $argument:expr)?) => {
            match dims() {
                dims if keepdim() => x().$keepdim($($argument,)? dims.unwrap_or_else(all)),
                Some(dims) => x().$dim($($argument,)? dims),
                None => x().$name($($argument)?),
            }
        };
    }
    macro_rules! position {
        ($name:ident, $dim:ident, $keepdim:ident) => {
            match args.optional("dim", Args::int) {
                Some(dim) if keepdim() => x().$keepdim(dim),
                Some(dim) => x().$dim(dim),
                None if keepdim() => x().$name().reshape(vec![1; x().ndim()]),
                None => x().$name(),
            }
        };
    }
    let spread =
        || with(VarOptions::new(), dims(), VarOptions::dim).correction(args.float("correction")).keepdim(keepdim());
    let output = match op {
        "sum" => reduce!(sum, sum_dim, sum_keepdim),
        "mean" => reduce!(mean, mean_dim, mean_keepdim),
        "prod" => reduce!(prod, prod_dim, prod_keepdim),
        "amax" => reduce!(max, max_dim, max_keepdim),
        "amin" => reduce!(min, min_dim, min_keepdim),
        "logsumexp" => reduce!(logsumexp, logsumexp_dim, logsumexp_keepdim),
        "any" => reduce!(any, any_dim, any_keepdim),
        "all" => reduce!(all, all_dim, all_keepdim),
        "vector_norm" => reduce!(vector_norm, vector_norm_dim, vector_norm_keepdim, args.float("ord")),
        "argmax" => position!(argmax, argmax_dim, argmax_keepdim),
        "argmin" => position!(argmin, argmin_dim, argmin_keepdim),
        "max_dim" if keepdim() => return both(x().max_with_indices_keepdim(dim())),
        "max_dim" => return both(x().max_with_indices(dim())),
        "min_dim" if keepdim() => return both(x().min_with_indices_keepdim(dim())),
        "min_dim" => return both(x().min_with_indices(dim())),
        "var" => x().var_with(spread()),
        "std" => x().std_with(spread()),
        "softmax" => x().softmax(dim()),
        "log_softmax" => x().log_softmax(dim()),
        _ => return None,
    };
    Some(vec![output])
}
