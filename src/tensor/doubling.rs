//! Running and scattered reductions that no primitive does. Each takes a pass for every doubling of its reach.

use super::{Dim, Tensor, arguments::lit, matmul::require_alike, modes::no_grad};
use crate::{
    dtype::DType,
    graph::Value,
    ir::op::Merge,
    layout::resized,
    origin::{enter, require},
};

/// How [`Tensor::scatter_reduce`] combines the elements that meet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ScatterReduction {
    /// Their sum.
    Sum,
    /// Their product.
    Prod,
    /// Their mean. That of integers is rounded down.
    Mean,
    /// The greatest. Ties share the gradient.
    Amax,
    /// The least. Ties share the gradient.
    Amin,
}

fn reaches(len: usize) -> impl Iterator<Item = usize> {
    std::iter::successors(Some(1), |reach| Some(2 * reach)).take_while(move |&reach| reach < len)
}

impl Tensor {
    #[track_caller]
    fn positions_along(&self, dim: usize) -> Tensor {
        Tensor::new(Value::positions(self.shape()[dim], dim, self.ndim(), self.device()))
    }

    /// What lies `reach` places earlier along `dim`, with zeros before the start.
    #[track_caller]
    fn earlier(&self, dim: usize, reach: usize) -> Tensor {
        self.shifted(dim, -(reach as i64), self.shape()[dim])
    }

    /// The greatest so far along `dim`, and its position: the last of those that tie. NaN wins.
    #[track_caller]
    pub fn cummax(&self, dim: impl Dim) -> (Tensor, Tensor) {
        let _op = enter("cummax");
        self.running_extreme(self.axis(dim), |earlier, own| earlier.gt(own))
    }

    /// The least so far along `dim`, and its position: the last of those that tie. NaN wins.
    #[track_caller]
    pub fn cummin(&self, dim: impl Dim) -> (Tensor, Tensor) {
        let _op = enter("cummin");
        self.running_extreme(self.axis(dim), |earlier, own| earlier.lt(own))
    }

    #[track_caller]
    fn running_extreme(&self, dim: usize, beats: fn(&Tensor, &Tensor) -> Tensor) -> (Tensor, Tensor) {
        let x = self.at_least_1d();
        let (places, mut best) = (x.positions_along(dim), x.detach());
        let mut found = places.broadcast(x.shape());
        for reach in reaches(x.shape()[dim]) {
            let earlier = best.earlier(dim, reach);
            let wins = beats(&earlier, &best).either(&earlier.isnan().both(&best.eq(&best))).both(&places.ge(reach));
            (best, found) = (wins.if_else(earlier, best), wins.if_else(found.earlier(dim, reach), &found));
        }
        (x.gather(dim, &found).view(self.shape()), found.view(self.shape()))
    }

    /// `log(cumsum(exp(x)))` along `dim`, without overflow.
    #[track_caller]
    pub fn logcumsumexp(&self, dim: impl Dim) -> Tensor {
        let (_op, dim, input) = (enter("logcumsumexp"), self.axis(dim), self.floating().at_least_1d());
        let (places, mut sums) = (input.positions_along(dim), input.widened());
        for reach in reaches(input.shape()[dim]) {
            sums = places.ge(reach).if_else(sums.logaddexp(sums.earlier(dim, reach)), &sums);
        }
        sums.to_dtype(input.autocast_up_dtype()).view(self.shape())
    }

    /// As [`scatter_add`](Tensor::scatter_add), with any reduction. Unless `include_self`, an element that some of `source`
    /// reaches takes no part in it.
    #[track_caller]
    pub fn scatter_reduce(
        &self,
        dim: impl Dim,
        index: &Tensor,
        source: &Tensor,
        reduction: ScatterReduction,
        include_self: bool,
    ) -> Tensor {
        let (_op, dim) = (enter("scatter_reduce"), self.axis(dim));
        require_alike(self, source);
        require!(self.dtype() != DType::Bool, "bool tensors have no such reductions. Cast them first");
        let [zeros, ones] =
            [(0, self), (1, source)].map(|(fill, x)| Tensor::constant(fill, x.shape(), DType::I32, x.device()));
        let (counts, base, terms) = (zeros.scatter_add(dim, index, &ones), self.widened(), source.widened());
        if index.numel() == 0 {
            return self.clone();
        }
        let is_reached = zeros.scatter(dim, index, &ones).gt(0);
        let sums =
            || if include_self { base.clone() } else { base.zero_where(&is_reached) }.scatter_add(dim, index, &terms);
        let combined = |combine: Combine| {
            let reduced = base.reduced_by_index(dim, index, &terms, combine);
            is_reached.if_else(if include_self { combine(&base, &reduced) } else { reduced }, &base)
        };
        let count = (&counts + i32::from(include_self)).maximum(1);
        let extreme = |combine: Combine, signed: fn(&Tensor) -> Tensor| {
            let combined = |combine| match base.dtype() {
                DType::F32 => {
                    let own = signed(&base);
                    let own = if include_self { own } else { own.masked_fill(&is_reached, lit(f64::NEG_INFINITY)) };
                    signed(&own.raised_by(dim, index, &signed(&terms)))
                }
                _ => combined(combine),
            };
            // The result, with the derivative of a mean over those that equal it.
            let (result, terms) = (no_grad(|| combined(combine)), terms.at_least_1d().corner(index));
            let is_own = if include_self { base.eq(&result) } else { base.eq(&result).both(&is_reached.logical_not()) };
            let is_chosen = terms.eq(result.at_least_1d().gather(dim, &index.at_least_1d()));
            let [own, chosen] = [&is_own, &is_chosen].map(|mask| mask.to_dtype(base.dtype()));
            let total = base.only_where(&is_own).scatter_add(dim, index, &terms.only_where(&is_chosen));
            result.recorder().through(&(total / own.scatter_add(dim, index, &chosen).maximum(lit(1.0)))).done()
        };
        let result = match reduction {
            ScatterReduction::Sum => sums(),
            ScatterReduction::Mean if base.dtype().is_float() => sums() / count,
            ScatterReduction::Mean => sums().div_floor(count.to_dtype(base.dtype())),
            ScatterReduction::Prod => combined(|a, b| a * b),
            ScatterReduction::Amax => extreme(|a, b| a.maximum(b), Tensor::clone),
            ScatterReduction::Amin => extreme(|a, b| a.minimum(b), |x| -x),
        };
        result.to_dtype(self.dtype())
    }

    /// The greatest of each element and the terms that go to it, in one pass. It has no derivative.
    #[track_caller]
    fn raised_by(&self, dim: usize, index: &Tensor, terms: &Tensor) -> Tensor {
        let scatter = |base: &Tensor, dim, index: &Tensor, terms: &Tensor| {
            Tensor::new(base.value.scatter(dim, &index.value, &terms.value, Merge::Max))
        };
        // An atomic maximum knows only one NaN, and that must not be there before.
        let is_nan = self.isnan();
        is_nan.if_else(self, self.zero_where(&is_nan).scatter_by(scatter, dim, index, terms))
    }

    /// The part that an index covers.
    #[track_caller]
    fn corner(&self, index: &Tensor) -> Tensor {
        self.within(&index.at_least_1d().shape().iter().map(|&size| 0..size).collect::<Vec<_>>())
    }

    /// In this tensor's shape: the terms that go to each place, combined, or else zero. Sorted by their places, the terms of
    /// one are a run, whose last gathers them all.
    #[track_caller]
    fn reduced_by_index(&self, dim: usize, index: &Tensor, terms: &Tensor, combine: Combine) -> Tensor {
        let (shape, (targets, order)) =
            (self.at_least_1d().shape().to_vec(), index.at_least_1d().to_dtype(DType::I64).sort(dim));
        let (places, len) = (targets.positions_along(dim), targets.shape()[dim]);
        let mut terms = terms.at_least_1d().corner(index).gathered(dim, &order);
        for reach in reaches(len) {
            let is_in_run = targets.earlier(dim, reach).eq(&targets).both(&places.ge(reach));
            // Another run's infinity must not reach a product's gradient.
            terms = is_in_run.if_else(combine(&terms, &is_in_run.if_else(terms.earlier(dim, reach), 1)), &terms);
        }
        let is_last = targets.shifted(dim, 1, len).ne(&targets).either(&places.eq(len - 1));
        let spare = Tensor::constant(0, &resized(&shape, dim, shape[dim] + 1), terms.dtype(), self.device());
        spare.scatter(dim, &is_last.if_else(&targets, shape[dim]), &terms).narrow(dim, 0, shape[dim]).view(self.shape())
    }
}

type Combine = fn(&Tensor, &Tensor) -> Tensor;
