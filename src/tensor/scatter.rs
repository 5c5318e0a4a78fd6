//! Writing at positions that a tensor holds. Each op gives a new value, and indices are checked as those that read are.

use super::{Dim, Operand, Tensor, arguments::Argument, matmul::require_alike, view::Region};
use crate::{
    dtype::Scalar,
    ir::op::Merge,
    layout::resized,
    origin::{enter, require},
};

impl Tensor {
    /// The inverse of [`gather`](Tensor::gather): each element of `source` replaces this tensor's at its own position,
    /// with the coordinate along `dim` replaced by the index. Of several that meet, any one stays.
    #[track_caller]
    pub fn scatter(&self, dim: impl Dim, index: &Tensor, source: impl Operand) -> Tensor {
        let _op = enter("scatter");
        let source = match source.argument() {
            Argument::Tensor(source) => source,
            number => self.adopt(number, self.dtype()).broadcast(index.shape()),
        };
        self.scatter_by(Tensor::scattered, self.axis(dim), index, &source)
    }

    /// As [`scatter`](Tensor::scatter), but adds. On a GPU the order of the sum, and so its rounding, may vary.
    #[track_caller]
    pub fn scatter_add(&self, dim: impl Dim, index: &Tensor, source: &Tensor) -> Tensor {
        let _op = enter("scatter_add");
        self.scatter_by(Tensor::scattered_add, self.axis(dim), index, source)
    }

    #[track_caller]
    pub(super) fn scatter_by(
        &self,
        write: fn(&Tensor, usize, &Tensor, &Tensor) -> Tensor,
        dim: usize,
        index: &Tensor,
        source: &Tensor,
    ) -> Tensor {
        require_alike(self, source);
        let [base, flat, values] = [self, index, source].map(Tensor::at_least_1d);
        base.check_index(index, base.shape()[dim]);
        if index.numel() == 0 {
            return self.clone();
        }
        let fits =
            |at: usize| flat.shape()[at] <= values.shape()[at] && (at == dim || flat.shape()[at] <= base.shape()[at]);
        require!(
            flat.ndim() == base.ndim() && flat.ndim() == values.ndim() && (0..flat.ndim()).all(fits),
            "the index {:?} must have as many dimensions as the source {:?} and the tensor {:?}, and be no larger than \
             either, except than the tensor along dimension {dim}",
            index.shape(),
            source.shape(),
            self.shape()
        );
        let corner = |sizes: &[usize]| sizes.iter().map(|&size| 0..size).collect::<Region>();
        let reached = corner(&resized(flat.shape(), dim, base.shape()[dim]));
        let written = write(&base.within(&reached), dim, &flat, &values.within(&corner(flat.shape())));
        if written.shape() == base.shape() { written.view(self.shape()) } else { base.assigned(reached, &written) }
    }

    /// Adds slice `i` of `source` along `dim` to this tensor's slice `index[i]`.
    #[track_caller]
    pub fn index_add(&self, dim: impl Dim, index: &Tensor, source: &Tensor) -> Tensor {
        let (_op, dim) = (enter("index_add"), self.axis(dim));
        require!(index.ndim() <= 1, "the index is {:?}, not a vector. Flatten it, or use `scatter_add`", index.shape());
        let (values, needed) = (source.at_least_1d(), resized(self.at_least_1d().shape(), dim, index.numel()));
        require!(
            *values.shape() == *needed,
            "the source is {:?}, but {} indices into dimension {dim} of {:?} need {needed:?}",
            source.shape(),
            index.numel(),
            self.shape()
        );
        let along = index.view(&resized(&vec![1; needed.len()], dim, index.numel()));
        self.scatter_add(dim, &along.broadcast(&needed), &values)
    }

    /// [`index_add`](Tensor::index_add) of `alpha · source`.
    #[track_caller]
    pub fn index_add_scaled(&self, dim: impl Dim, index: &Tensor, source: &Tensor, alpha: impl Scalar) -> Tensor {
        let _op = enter("index_add_scaled");
        require_alike(self, source);
        self.widened().index_add(dim, index, &source.widened().scaled(alpha)).to_dtype(self.dtype())
    }

    /// The index has the shape of `source`, which has this tensor's sizes except along `dim`.
    #[track_caller]
    fn scattered(&self, dim: usize, index: &Tensor, source: &Tensor) -> Tensor {
        let zeros = |g: &Tensor, index: &Tensor| Tensor::constant(0, index.shape(), g.dtype(), g.device());
        Tensor::record(self.value.scatter(dim, &index.value, &source.value, Merge::Replace))
            .wrt(self, [index], move |g, [index]| g.scattered(dim, index, &zeros(g, index)))
            .wrt(source, [index], move |g, [index]| g.gathered(dim, index))
            .done()
    }

    /// The index has the shape of `source`, which has this tensor's sizes except along `dim`.
    #[track_caller]
    pub(super) fn scattered_add(&self, dim: usize, index: &Tensor, source: &Tensor) -> Tensor {
        let recorder = Tensor::record(self.value.scatter(dim, &index.value, &source.value, Merge::Add)).through(self);
        recorder.wrt(source, [index], move |g, [index]| g.gathered(dim, index)).done()
    }
}
