//! NumPy's indexing, for reading, assigning and accumulating.

use super::{
    Operand, Ranges, Tensor,
    arguments::{Selection, checked},
    promote::common_shape,
    view::Region,
};
use crate::{
    dtype::DType,
    ir::op::Window,
    layout::{self, Sizes},
    origin::{enter, fail, require},
};

impl Tensor {
    /// NumPy's indexing: `x.slice((.., -1, 2..))` is `x[:, -1, 2:]`.
    ///
    /// | Python | Here |
    /// |---|---|
    /// | `1:9:2`, `::-1` | `(1..9).by(2)`, `(..).by(-1)` |
    /// | `None`, `...` | [`NewAxis`](crate::NewAxis), [`Ellipsis`](crate::Ellipsis) |
    /// | An array of integers | A `&Tensor`. Several broadcast, and may count from the end |
    /// | A mask | A Bool `&Tensor`, for as many dimensions as it has. This waits for its count |
    ///
    /// A range is cut to fit, and a position must exist. The index tensors' dimensions take their place if they stand side by
    /// side, and otherwise come first. As in NumPy, and unlike PyTorch, a single position counts among them for that.
    ///
    /// ```
    /// use oxyfuse::prelude::*;
    ///
    /// let (x, at) = (Tensor::arange(0, 12, 1).reshape([3, 4]), Tensor::from_data(vec![2i64, 0], [2]));
    /// assert_eq!(x.slice((&at, (..).by(-2))).to_vec(), [11.0, 9.0, 3.0, 1.0]);
    /// assert_eq!(x.slice((&at, &at)).to_vec(), [10.0, 0.0]);
    /// assert_eq!(x.slice((Ellipsis, NewAxis)).shape(), [3, 4, 1]);
    /// ```
    #[track_caller]
    pub fn slice(&self, ranges: impl Ranges) -> Tensor {
        let (_op, selections) = (enter("slice"), ranges.selections());
        match self.region(&selections) {
            Some((region, shape)) => self.within(&region).view(&shape),
            None => self.selected(&selections),
        }
    }

    /// This tensor with a [`slice`](Tensor::slice) replaced by `value`, which broadcasts to it and takes its dtype. Of
    /// several elements that meet, any one stays.
    ///
    /// The result is a new value. It reuses the memory when nothing else needs the old one.
    #[track_caller]
    pub fn slice_assign(&self, ranges: impl Ranges, value: impl Operand) -> Tensor {
        let (_op, selections) = (enter("slice_assign"), ranges.selections());
        let value = self.adopt(value.argument(), self.dtype());
        self.require_same_device(&value);
        match (self.region(&selections), &selections[..]) {
            (Some((region, shape)), _) => {
                let sizes = layout::from_fn(region.len(), |dim| region[dim].len());
                self.assigned(region, &value.fitted(&shape).view(&sizes))
            }
            // This need not wait for the mask's count.
            (None, [Selection::Tensor(mask)]) if mask.dtype() == DType::Bool && value.ndim() == 0 => {
                self.require_mask(mask, 0);
                mask.view(&[mask.shape(), &vec![1; self.ndim() - mask.ndim()]].concat()).if_else(value, self)
            }
            (None, _) => self.written(&selections, &value, false),
        }
    }

    /// This tensor with `value` added to a [`slice`](Tensor::slice). An element that is named twice gets both terms, as with
    /// `index_put(accumulate=True)`.
    #[track_caller]
    pub fn slice_add(&self, ranges: impl Ranges, value: impl Operand) -> Tensor {
        let (_op, selections) = (enter("slice_add"), ranges.selections());
        let value = self.adopt(value.argument(), self.dtype());
        self.require_same_device(&value);
        match self.region(&selections) {
            Some((region, shape)) => {
                let part = self.within(&region);
                self.assigned(region, &(value.fitted(&shape).view(part.shape()) + part))
            }
            None => self.written(&selections, &value, true),
        }
    }

    /// A range for each dimension, and the shape without those that were dropped, if there are only positions and ranges.
    #[track_caller]
    fn region(&self, selections: &[Selection]) -> Option<(Region, Sizes)> {
        if !selections.iter().all(|selection| matches!(selection, Selection::At(_) | Selection::Between(_, _, 1))) {
            return None;
        }
        require!(selections.len() <= self.ndim(), "{} ranges are too many for {:?}", selections.len(), self.shape());
        let (mut region, mut shape) = (Region::new(), Sizes::new());
        for (dim, &size) in self.shape().iter().enumerate() {
            let (start, len) = match selections.get(dim) {
                Some(&Selection::At(position)) => (self.position(position, dim), None),
                Some(&Selection::Between(start, end, _)) => {
                    let (start, len) = stepped([start, end], 1, size);
                    (start, Some(len))
                }
                _ => (0, Some(size)),
            };
            len.inspect(|&len| shape.push(len));
            region.push(start..start + len.unwrap_or(1));
        }
        Some((region, shape))
    }

    #[track_caller]
    fn position(&self, position: i64, dim: usize) -> usize {
        let size = self.shape()[dim] as i64;
        require!(
            (-size..size).contains(&position),
            "position {position} is outside dimension {dim} of {:?}",
            self.shape()
        );
        position.rem_euclid(size) as usize
    }

    #[track_caller]
    fn require_mask(&self, mask: &Tensor, dim: usize) {
        self.require_same_device(mask);
        require!(
            self.shape()[dim..].starts_with(mask.shape()),
            "the mask {:?} does not have the sizes of {:?} from dimension {dim}",
            mask.shape(),
            self.shape()
        );
    }

    /// These positions among `size` as `i64`, with those that count from the end counted from the start.
    #[track_caller]
    pub(super) fn counted_from_start(&self, size: usize) -> Tensor {
        require!(self.dtype().is_integer(), "an index must be an integer tensor, not {}", self.dtype());
        if self.is_known_below(size) {
            return self.clone();
        }
        let (least, most) = self.value.known_range().unwrap_or((0, -1));
        for extreme in [least, most].into_iter().filter(|_| least <= most) {
            require!(
                (-(size as i64)..size as i64).contains(&extreme),
                "index {extreme} is out of range for a dimension of size {size}"
            );
        }
        let index = self.to_dtype(DType::I64);
        index.lt(0).both(&index.ge(-(size as i64))).if_else(&index + size, &index)
    }

    #[track_caller]
    fn selected(&self, selections: &[Selection]) -> Tensor {
        let taken: usize = selections.iter().map(Selection::dimensions).sum();
        require!(taken <= self.ndim(), "indices for {taken} dimensions are too many for {:?}", self.shape());
        let ellipses = selections.iter().filter(|selection| matches!(selection, Selection::Ellipsis)).count();
        require!(ellipses <= 1, "there may be only one `Ellipsis`");

        // Each index tensor keeps one dimension of `x`, and a position is dropped at once.
        let (mut x, mut dim, mut own, mut indices, mut picks) = (self.clone(), 0, 0, Vec::new(), Vec::new());
        for (place, selection) in selections.iter().enumerate() {
            if matches!(selection, Selection::At(_) | Selection::Tensor(_)) {
                picks.push((place, dim));
            }
            let mut kept = 1;
            match selection {
                &Selection::At(position) => (x, kept) = (x.select(dim, self.position(position, own)), 0),
                &Selection::Between(start, end, step) => x = x.every(dim, [start, end], step),
                Selection::NewAxis => x = x.unsqueeze(dim),
                Selection::Ellipsis => (kept, own) = (self.ndim() - taken, own + self.ndim() - taken),
                Selection::Tensor(mask) if mask.dtype() == DType::Bool => {
                    self.require_mask(mask, own);
                    x = x.view(&[&x.shape()[..dim], &[mask.numel()], &x.shape()[dim + mask.ndim()..]].concat());
                    indices.push((dim, mask.nonzero_positions()));
                }
                Selection::Tensor(index) => {
                    self.require_same_device(index);
                    indices.push((dim, index.counted_from_start(x.shape()[dim])));
                }
            }
            (dim, own) = (dim + kept, own + selection.dimensions());
        }
        if indices.is_empty() {
            return x;
        }
        let are_adjacent = picks[picks.len() - 1].0 - picks[0].0 == picks.len() - 1;
        x.picked(&indices, if are_adjacent { picks[0].1 } else { 0 })
    }

    /// Indexes each of some dimensions at once. The indices' common shape goes to `place` among the others.
    #[track_caller]
    fn picked(&self, indices: &[(usize, Tensor)], place: usize) -> Tensor {
        let (dims, count): (Sizes, _) = (indices.iter().map(|index| index.0).collect(), indices.len());
        let common = common_shape(&indices.iter().map(|index| &index.1).collect::<Vec<_>>());
        let mut flat = indices[0].1.clone();
        for (at, (dim, index)) in indices.iter().enumerate().filter(|_| count > 1 && !common.contains(&0)) {
            // Each is checked alone, or it could pass into the next one's range.
            let size = self.shape()[*dim];
            self.check_index(index, size);
            let index = index.view(&[index.numel()]).checked_for(&[size], 0).view(index.shape());
            flat = if at == 0 { index } else { flat * size + index };
        }
        let merged = self.movedim(&*dims, Vec::from_iter(place..place + count)).flatten(place, place + count - 1);
        let shape = checked(&[&merged.shape()[..place], &common, &merged.shape()[place + 1..]].concat());
        merged.index_select(place, &flat.broadcast(&common).view(&[layout::numel(&common)])).view(&shape)
    }

    #[track_caller]
    fn every(&self, dim: usize, bounds: [Option<i64>; 2], step: i64) -> Tensor {
        require!(step != 0, "a step must not be zero");
        let ((start, len), stride) = (stepped(bounds, step, self.shape()[dim]), step.unsigned_abs() as usize);
        let span = if len == 0 { 0 } else { (len - 1) * stride + 1 };
        let mut x = self.narrow(dim, start, span);
        if len < span {
            x = x.windows(dim, Window { len: 1, stride, padding: 0, dilation: 1 }, len).squeeze(dim + 1);
        }
        if step < 0 { x.flip(dim) } else { x }
    }

    /// Reads the selection from a tensor of positions, and scatters to those.
    #[track_caller]
    fn written(&self, selections: &[Selection], value: &Tensor, adds: bool) -> Tensor {
        let places = Tensor::positions(self.numel(), self.device()).view(self.shape()).selected(selections);
        let (base, terms) = (self.view(&[self.numel()]), value.fitted(places.shape()).view(&[places.numel()]));
        let places = places.view(terms.shape());
        if adds { base.scatter_add(0, &places, &terms) } else { base.scatter(0, &places, &terms) }.view(self.shape())
    }

    /// Broadcast to a slice's shape. Sizes of one in front of that are dropped.
    #[track_caller]
    fn fitted(&self, shape: &[usize]) -> Tensor {
        if self.shape() == shape {
            return self.clone();
        }
        let spare = self.shape().iter().take(self.ndim().saturating_sub(shape.len())).take_while(|&&size| size == 1);
        let trimmed = self.view(&self.shape()[spare.count()..]);
        if layout::broadcast(shape, trimmed.shape()).is_none_or(|common| *common != *shape) {
            fail!("a value of {:?} does not broadcast to the slice's {shape:?}", self.shape());
        }
        trimmed.broadcast(shape)
    }
}

/// The least position that Python's `start:end:step` takes among `size`, and how many it takes.
fn stepped(bounds: [Option<i64>; 2], step: i64, size: usize) -> (usize, usize) {
    let (size, before) = (size as i64, -i64::from(step < 0));
    let fit = |position: i64| (if position < 0 { position + size } else { position }).clamp(before, size + before);
    let ends = if step < 0 { [size - 1, -1] } else { [0, size] };
    let [start, end] = [0, 1].map(|at| bounds[at].map_or(ends[at], fit));
    let len = (((end - start) * step.signum()).max(0) as u64).div_ceil(step.unsigned_abs()) as i64;
    (if step < 0 && len > 0 { start + (len - 1) * step } else { start.max(0) } as usize, len as usize)
}
