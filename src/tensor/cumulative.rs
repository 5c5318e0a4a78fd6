//! Running sums and products, and the ops whose result's size they find.

use super::{Dim, Tensor, arguments::lit, promote::common_shape};
use crate::{
    dtype::DType,
    graph::Value,
    ir::op::Combiner,
    ir::op::Merge,
    origin::{enter, require},
};

impl Tensor {
    /// The running sum along `dim`. Integers and bools are summed in 64 bits.
    #[track_caller]
    pub fn cumsum(&self, dim: impl Dim) -> Tensor {
        let (_op, dim, x) = (enter("cumsum"), self.axis(dim), self.accumulable().at_least_1d());
        let sums =
            Tensor::record(x.value.scan(Combiner::Sum, dim)).linear(&x, move |g| g.flip(dim).cumsum(dim).flip(dim));
        sums.done().view(self.shape())
    }

    /// The running product along `dim`. Integers and bools are multiplied in 64 bits.
    #[track_caller]
    pub fn cumprod(&self, dim: impl Dim) -> Tensor {
        let (_op, dim, input) = (enter("cumprod"), self.axis(dim), self.accumulable().at_least_1d());
        let (x, len) = (input.widened(), input.shape()[dim]);
        // The gradient is `yᵢ₋₁ sᵢ`, where `sᵢ = gᵢ + xᵢ₊₁ sᵢ₊₁`. Solving that by doubling divides by nothing, so it and
        // its own derivatives are exact at zeros.
        let rule = move |g: &Tensor, y: &Tensor, [x]: &[Tensor; 1]| {
            let positions = Tensor::new(Value::positions(len, dim, x.ndim(), x.device()));
            let (mut sums, mut factors) = (g.clone(), x.shifted(dim, 1, len));
            for reach in std::iter::successors(Some(1), |reach| Some(2 * reach)).take_while(|&reach| reach < len as i64)
            {
                sums = &sums + &factors * sums.shifted(dim, reach, len);
                factors = &factors * factors.shifted(dim, reach, len);
            }
            sums * y.shifted(dim, -1, len).masked_fill(&positions.eq(0), lit(1.0))
        };
        let products = Tensor::record(x.value.scan(Combiner::Prod, dim)).wrt_result(&x, [&x], rule).done();
        products.to_dtype(input.dtype()).view(self.shape())
    }

    /// The coordinates of the nonzero elements, a row each, in row-major order. This waits for their number.
    #[track_caller]
    pub fn nonzero(&self) -> Tensor {
        let (_op, positions) = (enter("nonzero"), self.nonzero_positions());
        if self.ndim() == 0 || positions.numel() == 0 {
            return Tensor::constant(0, &[positions.numel(), self.ndim()], DType::I64, self.device());
        }
        let (sizes, strides) = (self.shape().iter(), crate::layout::row_major(self.shape()));
        let along =
            |(&size, stride): (&usize, i64)| Tensor::new(&positions.value / positions.value.literal(stride)).fmod(size);
        Tensor::stack(&sizes.zip(strides).map(along).collect::<Vec<_>>(), 1)
    }

    /// PyTorch's `x[mask]`. The Bool `mask` has the shape of the leading dimensions, which become one dimension of the
    /// slices where it is true. This waits for their number.
    #[track_caller]
    pub fn index_mask(&self, mask: &Tensor) -> Tensor {
        let _op = enter("index_mask");
        self.require_same_device(mask);
        require!(
            mask.dtype() == DType::Bool && self.shape().starts_with(mask.shape()),
            "the mask is {}{:?}, but it must be bool, with the leading sizes of {:?}",
            mask.dtype(),
            mask.shape(),
            self.shape()
        );
        let slices = self.view(&[&[mask.numel()], &self.shape()[mask.ndim()..]].concat());
        slices.index_select(0, &mask.nonzero_positions())
    }

    /// The elements where the Bool `mask` is true, as a vector. This waits for their number.
    ///
    /// The two broadcast, so a smaller mask runs along the last dimensions. For rows, see [`index_mask`](Tensor::index_mask).
    #[track_caller]
    pub fn masked_select(&self, mask: &Tensor) -> Tensor {
        let _op = enter("masked_select");
        require!(
            mask.dtype() == DType::Bool,
            "the mask is {}, not bool. Compare it first, as in `.ne(0)`",
            mask.dtype()
        );
        let shape = common_shape(&[self, mask]);
        self.broadcast(&shape).flatten(0, -1).index_select(0, &mask.broadcast(&shape).nonzero_positions())
    }

    /// Repeats slice `i` along `dim` `repeats[i]` times. One count serves for all. This waits for their sum.
    #[track_caller]
    pub fn repeat_interleave_by(&self, repeats: &Tensor, dim: impl Dim) -> Tensor {
        let (_op, dim, x) = (enter("repeat_interleave_by"), self.axis(dim), self.at_least_1d());
        let size = x.shape()[dim];
        self.require_same_device(repeats);
        require!(repeats.dtype().is_integer(), "the repeats must be integers, not {}", repeats.dtype());
        require!(
            repeats.ndim() <= 1 && [1, size].contains(&repeats.numel()),
            "the repeats are {:?}, but dimension {dim} of {:?} needs one count or [{size}]",
            repeats.shape(),
            self.shape()
        );
        let counts = repeats.to_data::<i64>();
        require!(counts.iter().all(|&count| count >= 0), "a slice cannot be repeated a negative number of times");
        let total = counts.iter().cycle().take(size).fold(0usize, |total, &count| total.saturating_add(count as usize));
        let ends = repeats.to_dtype(DType::I64).at_least_1d().broadcast(&[size]).cumsum(0);
        x.index_select(dim, &ends.count_up_to_each(total))
    }

    /// For each of `0..len`, how many of this vector's integers, which are in `0..=len`, are no greater.
    #[track_caller]
    pub(super) fn count_up_to_each(&self, len: usize) -> Tensor {
        let [zeros, ones] = [(0, len.saturating_add(1)), (1, self.numel())]
            .map(|(fill, size)| Tensor::constant(fill, &[size], DType::I32, self.device()));
        zeros.scattered_add(0, self, &ones).narrow(0, 0, len).cumsum(0)
    }

    /// In row-major order.
    #[track_caller]
    pub(super) fn nonzero_positions(&self) -> Tensor {
        let chosen = self.detach().to_dtype(DType::Bool).view(&[self.numel()]);
        let ranks = chosen.cumsum(0);
        let count = if self.numel() == 0 { 0 } else { ranks.slice(-1).item() as usize };
        // All the others land on one spare place.
        let places = chosen.if_else(ranks - 1, count);
        let positions = Value::positions(self.numel(), 0, 1, self.device());
        let table = Value::constant(0, &[count + 1], DType::I64, self.device());
        Tensor::new(table.scatter(0, &places.value, &positions, Merge::Replace)).narrow(0, 0, count)
    }
}
