//! Cutting, repeating and rolling, and the parts of a matrix. All are composed of views.

use super::{Dim, Dims, Shape, Tensor, arguments::checked};
use crate::{
    graph::Value,
    ir::op::Window,
    layout::{Sizes, resized},
    origin::{enter, fail, require},
};

impl Tensor {
    /// Drops those of `dims` that have size one.
    #[track_caller]
    pub fn squeeze(&self, dims: impl Dims) -> Tensor {
        let (_op, axes) = (enter("squeeze"), self.axes(dims));
        self.without(axes.iter().filter(|&dim| self.shape()[dim] == 1).collect())
    }

    /// Drops every dimension of size one.
    #[track_caller]
    pub fn squeeze_all(&self) -> Tensor {
        let _op = enter("squeeze_all");
        self.without((0..self.ndim()).filter(|&dim| self.shape()[dim] == 1).collect())
    }

    /// The slice at `index` along `dim`, which is dropped.
    #[track_caller]
    pub fn select(&self, dim: impl Dim, index: impl Dim) -> Tensor {
        let (_op, size, dim, index) = (enter("select"), self.size(dim) as i64, self.axis(dim), index.signed());
        require!((-size..size).contains(&index), "position {index} is outside dimension {dim} of {:?}", self.shape());
        self.narrow(dim, index.rem_euclid(size) as usize, 1).squeeze(dim)
    }

    /// Every slice along `dim`, which is dropped.
    #[track_caller]
    pub fn unbind(&self, dim: impl Dim) -> Vec<Tensor> {
        let (_op, size) = (enter("unbind"), self.size(dim));
        (0..size).map(|index| self.select(dim, index)).collect()
    }

    /// Cuts `dim` into pieces of `size`, the last perhaps smaller.
    #[track_caller]
    pub fn split(&self, size: usize, dim: impl Dim) -> Vec<Tensor> {
        let (_op, whole) = (enter("split"), self.size(dim));
        require!(size > 0 || whole == 0, "pieces of size 0 cannot make up {whole}");
        let starts = (0..whole.max(1)).step_by(size.max(1));
        starts.map(|start| self.narrow(dim, start, size.min(whole - start))).collect()
    }

    /// Cuts `dim` into pieces of these sizes, which must add up to its own.
    #[track_caller]
    pub fn split_with_sizes(&self, sizes: impl Shape, dim: impl Dim) -> Vec<Tensor> {
        let (_op, whole, sizes) = (enter("split_with_sizes"), self.size(dim), sizes.sizes());
        require!(
            sizes.iter().try_fold(0usize, |total, &size| total.checked_add(size)) == Some(whole),
            "the sizes {sizes:?} do not add up to dimension {} of {:?}",
            self.axis(dim),
            self.shape()
        );
        let mut end = 0;
        let piece = |&size: &usize| {
            end += size;
            self.narrow(dim, end - size, size)
        };
        sizes.iter().map(piece).collect()
    }

    /// Tiles each dimension so many times. Further counts, in front, add dimensions.
    #[track_caller]
    pub fn repeat(&self, repeats: impl Dims) -> Tensor {
        let (_op, repeats) = (enter("repeat"), repeats.integers());
        let Some(added) = repeats.len().checked_sub(self.ndim()) else {
            fail!("{repeats:?} needs a count for each dimension of {:?}", self.shape())
        };
        require!(repeats.iter().all(|&count| count >= 0), "{repeats:?} has a negative count");
        let mut x = self.view(&checked(&[&vec![1; added][..], self.shape()].concat()));
        for (dim, &count) in repeats.iter().enumerate() {
            x = x.copies(dim, dim, count as usize);
        }
        x
    }

    /// Repeats each slice along `dim` so many times in a row. For a count per slice, see
    /// [`repeat_interleave_by`](Tensor::repeat_interleave_by).
    #[track_caller]
    pub fn repeat_interleave(&self, repeats: usize, dim: impl Dim) -> Tensor {
        let (_op, dim) = (enter("repeat_interleave"), self.axis(dim));
        self.at_least_1d().copies(dim, dim + 1, repeats)
    }

    /// Adds a dimension of `count` copies `at` one side of `dim`, and merges the two.
    #[track_caller]
    fn copies(&self, dim: usize, at: usize, count: usize) -> Tensor {
        if count == 1 {
            return self.clone();
        }
        let x = self.unsqueeze(at);
        x.broadcast(&checked(&resized(x.shape(), at, count))).flatten(dim, dim + 1)
    }

    /// Moves the elements along each of `dims` by its shift. Those that pass one end come in at the other.
    #[track_caller]
    pub fn roll(&self, shifts: impl Dims, dims: impl Dims) -> Tensor {
        let (_op, shifts, dims) = (enter("roll"), shifts.integers(), dims.integers());
        require!(
            !shifts.is_empty() && shifts.len() == dims.len(),
            "there must be one or more shifts and as many dimensions, not {shifts:?} and {dims:?}"
        );
        let mut x = self.clone();
        for (shift, dim) in shifts.into_iter().zip(dims) {
            let size = self.size(dim);
            let moved = shift.rem_euclid(size.max(1) as i64) as usize;
            x = Tensor::cat(&[x.narrow(dim, size - moved, moved), x.narrow(dim, 0, size - moved)], dim);
        }
        x
    }

    /// Zeroes what is above a diagonal of the last two dimensions. The main one is 0, and those above it are positive.
    #[track_caller]
    pub fn tril(&self, diagonal: impl Dim) -> Tensor {
        let _op = enter("tril");
        self.only_where(&self.diagonal_numbers().le(diagonal.signed()))
    }

    /// Zeroes what is below a diagonal of the last two dimensions. The main one is 0, and those above it are positive.
    #[track_caller]
    pub fn triu(&self, diagonal: impl Dim) -> Tensor {
        let _op = enter("triu");
        self.only_where(&self.diagonal_numbers().ge(diagonal.signed()))
    }

    #[track_caller]
    fn diagonal_numbers(&self) -> Tensor {
        let &[.., rows, columns] = self.shape() else { fail!("{:?} is not a matrix or a batch of them", self.shape()) };
        Tensor::new(Value::positions(columns, 1, 2, self.device()) - Value::positions(rows, 0, 2, self.device()))
    }

    /// The elements whose position along `dim2` is that along `dim1` plus `offset`, as a new last dimension.
    #[track_caller]
    pub fn diagonal(&self, offset: impl Dim, dim1: impl Dim, dim2: impl Dim) -> Tensor {
        let (_op, offset, pair) = (enter("diagonal"), offset.signed(), self.axis_list((dim1, dim2)));
        let [rows, columns] = [pair[0], pair[1]].map(|dim| self.shape()[dim]);
        let [row, column] = [offset.min(0), offset.max(0)].map(|start| start.unsigned_abs() as usize);
        let (row, column) = (row.min(rows), column.min(columns));
        let (len, last) = ((rows - row).min(columns - column), self.ndim() - 2);
        let order: Sizes = (0..self.ndim()).filter(|dim| !pair.contains(dim)).chain(pair.iter().copied()).collect();
        let square = self.permute(&*order).narrow(-2, row, len).narrow(-1, column, len).flatten(-2, -1);
        if len <= 1 {
            return square;
        }
        square.windows(last, Window { len: 1, stride: len + 1, padding: 0, dilation: 1 }, len).squeeze(-1)
    }
}
