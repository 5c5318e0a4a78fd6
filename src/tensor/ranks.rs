//! What follows from the order of elements: medians, quantiles, searches and counts.

use super::{Dim, Dims, Tensor, arguments::checked};
use crate::{
    dtype::DType,
    layout::resized,
    origin::{enter, require, require_fraction},
};

/// What [`Tensor::quantile`] gives between two elements.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum QuantileInterpolation {
    /// The point that far along the way.
    #[default]
    Linear,
    /// The lesser.
    Lower,
    /// The greater.
    Higher,
    /// The nearer, or the even one of two.
    Nearest,
    /// Their mean.
    Midpoint,
}

impl Tensor {
    /// The `k`th least element along `dim`, counted from one, and its position. `dim` is dropped.
    #[track_caller]
    pub fn kthvalue(&self, k: usize, dim: impl Dim) -> (Tensor, Tensor) {
        let (_op, dim, x) = (enter("kthvalue"), self.axis(dim), self.at_least_1d());
        require!((1..=x.shape()[dim]).contains(&k), "dimension {dim} of {:?} has no element number {k}", self.shape());
        let positions = Tensor::new(x.value.position_at_rank(dim, k - 1));
        (x.gathered(dim, &positions).squeeze(dim), positions.squeeze(dim))
    }

    /// The middle element, or the lesser of two. NaN wins.
    #[track_caller]
    pub fn median(&self) -> Tensor {
        let _op = enter("median");
        self.flatten(0, -1).median_dim(0).0
    }

    /// The [`median`](Tensor::median) along `dim`, which is dropped, and its position.
    #[track_caller]
    pub fn median_dim(&self, dim: impl Dim) -> (Tensor, Tensor) {
        let (_op, dim, x) = (enter("median_dim"), self.axis(dim), self.at_least_1d());
        require!(x.shape()[dim] > 0, "{:?} has no elements to choose from", self.shape());
        let mut positions = Tensor::new(x.value.position_at_rank(dim, (x.shape()[dim] - 1) / 2));
        if x.dtype().is_float() {
            positions = x.isnan().any_keepdim(dim).if_else(x.argmax_keepdim(dim), positions);
        }
        (x.gathered(dim, &positions).squeeze(dim), positions.squeeze(dim))
    }

    /// What the share `q` of the elements along `dim` lie below. `dim` is dropped, and NaN wins.
    #[track_caller]
    pub fn quantile(&self, q: f64, dim: impl Dim, interpolation: QuantileInterpolation) -> Tensor {
        let (_op, dim, x) = (enter("quantile"), self.axis(dim), self.at_least_1d());
        self.require_float();
        require_fraction("share", q);
        require!(x.shape()[dim] > 0, "{:?} has no elements to choose from", self.shape());
        let (sorted, rank) = (x.sort(dim).0, q * (x.shape()[dim] - 1) as f64);
        let at = |rank: f64| sorted.select(dim, rank as usize);
        let chosen = match interpolation {
            QuantileInterpolation::Linear if rank.fract() > 0.0 => at(rank).lerp(at(rank.ceil()), rank.fract()),
            QuantileInterpolation::Midpoint if rank.fract() > 0.0 => at(rank).lerp(at(rank.ceil()), 0.5),
            QuantileInterpolation::Higher => at(rank.ceil()),
            QuantileInterpolation::Nearest => at(rank.round_ties_even()),
            _ => at(rank),
        };
        let last = sorted.select(dim, -1);
        last.isnan().if_else(last, chosen)
    }

    /// For each of `values`, the position in this sorted vector before which it would go: before any that equal it or, if
    /// `right`, after them. Sorted rows each take their own row of values.
    #[track_caller]
    pub fn searchsorted(&self, values: &Tensor, right: bool) -> Tensor {
        let (_op, rank, shape) = (enter("searchsorted"), self.ndim(), self.shape());
        self.require_same_device(values);
        require!(
            rank == 1 || (rank > 1 && values.ndim() == rank && values.shape()[..rank - 1] == shape[..rank - 1]),
            "the sorted {shape:?} must be a vector, or differ from the values {:?} only in its last dimension",
            values.shape()
        );
        let (len, sorted) = (shape[rank - 1], self.detach());
        let sought = if rank == 1 { values.view(&[values.numel()]) } else { values.clone() };
        let mut found = Tensor::constant(0, sought.shape(), DType::I64, self.device());
        for bit in (0..usize::BITS - len.leading_zeros()).rev() {
            let further = (&found + (1i64 << bit)).minimum(len);
            let before = sorted.gathered(rank - 1, &(&further - 1));
            found = if right { before.gt(&sought) } else { before.ge(&sought) }.if_else(&found, &further);
        }
        found.view(values.shape())
    }

    /// The number of each element's bucket, between sorted `boundaries`. One on a boundary goes below it or, if `right`, above.
    #[track_caller]
    pub fn bucketize(&self, boundaries: &Tensor, right: bool) -> Tensor {
        let _op = enter("bucketize");
        require!(boundaries.ndim() == 1, "the boundaries are {:?}, not a vector", boundaries.shape());
        boundaries.searchsorted(self, right)
    }

    /// Which elements are among those of `others`.
    #[track_caller]
    pub fn isin(&self, others: &Tensor) -> Tensor {
        let _op = enter("isin");
        if others.numel() == 0 {
            return Tensor::constant(0, self.shape(), DType::Bool, self.device());
        }
        // A NaN, which sorts last, would mislead a search upward.
        let (sorted, own) = (others.detach().flatten(0, -1).sort(0).0, self.view(&[self.numel()]));
        let searched =
            if sorted.dtype().is_float() { sorted.masked_fill(&sorted.isnan(), f64::INFINITY) } else { sorted.clone() };
        sorted.gathered(0, &searched.searchsorted(&own, false).minimum(others.numel() - 1)).eq(own).view(self.shape())
    }

    /// The distinct elements in order, each element's position among those, and how often each comes. This waits for their number.
    #[track_caller]
    pub fn unique(&self) -> (Tensor, Tensor, Tensor) {
        let (_op, len) = (enter("unique"), self.numel());
        let (sorted, order) = self.detach().view(&[len]).sort(0);
        let is_first = sorted.ne(sorted.shifted(0, -1, len)).either(&Tensor::positions(len, self.device()).eq(0));
        let (values, numbers) = (sorted.index_mask(&is_first), is_first.cumsum(0) - 1);
        let counts = Tensor::constant(0, values.shape(), DType::I64, self.device());
        let counts = counts.scatter_add(0, &numbers, &Tensor::ones_like(&numbers));
        (values, Tensor::zeros_like(&numbers).scatter(0, &order, &numbers).view(self.shape()), counts)
    }

    /// How often each integer from zero comes in this vector, or the sum of its `weights`. The result has at least
    /// `minlength` elements. This waits for the greatest.
    #[track_caller]
    pub fn bincount(&self, weights: Option<&Tensor>, minlength: usize) -> Tensor {
        let _op = enter("bincount");
        require!(
            self.ndim() == 1 && self.dtype().is_integer(),
            "needs a vector of integers, not {}{:?}",
            self.dtype(),
            self.shape()
        );
        let greatest = if self.numel() == 0 { -1 } else { self.max().to_data::<i64>()[0] };
        let terms = weights.cloned().unwrap_or_else(|| Tensor::constant(1, self.shape(), DType::I64, self.device()));
        require!(terms.shape() == self.shape(), "the weights are {:?}, not {:?}", terms.shape(), self.shape());
        let bins = checked(&resized(self.shape(), 0, minlength.max(greatest.saturating_add(1).max(0) as usize)));
        Tensor::constant(0, &bins, terms.dtype(), self.device()).scatter_add(0, self, &terms)
    }

    /// How many elements are not zero.
    #[track_caller]
    pub fn count_nonzero(&self) -> Tensor {
        let _op = enter("count_nonzero");
        self.detach().to_dtype(DType::Bool).sum()
    }

    /// The same along `dims`, which are dropped.
    #[track_caller]
    pub fn count_nonzero_dim(&self, dims: impl Dims) -> Tensor {
        let _op = enter("count_nonzero_dim");
        self.detach().to_dtype(DType::Bool).sum_dim(dims)
    }
}
