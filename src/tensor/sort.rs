//! Sorting, and the random draws that are made of it. Every sort is stable, and takes NaN as the greatest.

use super::{
    Dim, Tensor,
    arguments::checked,
    random::{exponential, wide_bits},
};
use crate::{
    dtype::DType,
    graph::Value,
    layout::resized,
    origin::{enter, require},
};

impl Tensor {
    /// The `i64` positions that sort `dim` upward. Equal elements keep their order, and NaN comes last.
    #[track_caller]
    pub fn argsort(&self, dim: impl Dim) -> Tensor {
        let _op = enter("argsort");
        self.order(self.axis(dim), false)
    }

    /// The `i64` positions that sort `dim` downward. Equal elements keep their order, and NaN comes first.
    #[track_caller]
    pub fn argsort_descending(&self, dim: impl Dim) -> Tensor {
        let _op = enter("argsort_descending");
        self.order(self.axis(dim), true)
    }

    /// The elements in the order of [`argsort`](Tensor::argsort), and their positions.
    #[track_caller]
    pub fn sort(&self, dim: impl Dim) -> (Tensor, Tensor) {
        let _op = enter("sort");
        self.leading(None, self.axis(dim), false)
    }

    /// The elements in the order of [`argsort_descending`](Tensor::argsort_descending), and their positions.
    #[track_caller]
    pub fn sort_descending(&self, dim: impl Dim) -> (Tensor, Tensor) {
        let _op = enter("sort_descending");
        self.leading(None, self.axis(dim), true)
    }

    /// The `k` greatest elements along `dim`, the greatest first, and their positions.
    #[track_caller]
    pub fn topk(&self, k: usize, dim: impl Dim) -> (Tensor, Tensor) {
        let _op = enter("topk");
        self.leading(Some(k), self.axis(dim), true)
    }

    /// The `k` least elements along `dim`, the least first, and their positions.
    #[track_caller]
    pub fn topk_smallest(&self, k: usize, dim: impl Dim) -> (Tensor, Tensor) {
        let _op = enter("topk_smallest");
        self.leading(Some(k), self.axis(dim), false)
    }

    #[track_caller]
    fn order(&self, dim: usize, descending: bool) -> Tensor {
        Tensor::new(self.at_least_1d().value.argsort(dim, descending).reshape(self.shape()))
    }

    #[track_caller]
    fn leading(&self, k: Option<usize>, dim: usize, descending: bool) -> (Tensor, Tensor) {
        let size = self.shape().get(dim).copied().unwrap_or(1);
        let k = k.unwrap_or(size);
        require!(k <= size, "dimension {dim} of {:?} has fewer than {k} elements", self.shape());
        if self.ndim() == 0 {
            return (self.clone(), self.order(dim, descending));
        }
        let positions = Tensor::new(self.value.leading_positions(dim, descending, k));
        (self.gathered(dim, &positions), positions)
    }

    /// `0..n` in a random order, in `i64`.
    #[track_caller]
    pub fn randperm(n: usize) -> Tensor {
        let _op = enter("randperm");
        Tensor::new(wide_bits(&checked(&[n])).argsort(0, false))
    }

    /// Draws `samples` positions from a vector of weights, or from each row of a matrix. They need not sum to one.
    ///
    /// # Panics
    /// If a weight is negative or not finite, or a row has too few positive ones. This waits for them to find out.
    #[track_caller]
    pub fn multinomial(&self, samples: usize, replacement: bool) -> Tensor {
        let _op = enter("multinomial");
        self.require_float();
        require!((1..=2).contains(&self.ndim()), "the weights are {:?}, not a vector or a matrix", self.shape());
        require!(samples > 0, "there must be at least one sample");
        let (weights, dim) = (self.detach().widened(), self.ndim() - 1);
        let needed = if replacement { 1 } else { samples };
        let is_valid = weights.ge(0.0).both(&weights.lt(f64::INFINITY)).all();
        let checks = Tensor::stack(&[is_valid, weights.gt(0.0).sum_dim(dim).ge(needed).all()], 0).to_data::<bool>();
        require!(checks[0], "a weight is negative, infinite or NaN. Are these logits? Apply `softmax` first");
        require!(checks[1], "each row of {:?} needs {needed} or more positive weights", self.shape());

        if !replacement || samples == 1 {
            // Each position arrives after an exponential time with its weight as the rate. The earliest are drawn.
            let times = Tensor::new(exponential(self.shape(), weights.dtype(), self.device()));
            let times = (times.log() - weights.log()).masked_fill(&weights.eq(0.0), f64::INFINITY);
            return if samples == 1 { times.argmin_keepdim(dim) } else { times.topk_smallest(samples, dim).1 };
        }
        let (len, shape) = (self.shape()[dim], checked(&resized(self.shape(), dim, samples)));
        // Searching the positive weights alone, sorted to the front, keeps rounding from ever choosing a zero.
        let (sorted, positions) = (&weights / weights.max_keepdim(dim)).sort_descending(dim);
        let (bounds, last) = (sorted.cumsum(dim), sorted.gt(0.0).sum_keepdim(dim) - 1);
        let zeros = |dtype| Tensor::new(Value::constant(0, &shape, dtype, self.device()));
        let targets = Tensor::rand_like(&zeros(weights.dtype())) * bounds.narrow(dim, len - 1, 1);
        let mut found = zeros(DType::I64);
        for bit in (0..len.next_power_of_two().ilog2()).rev() {
            let further = (&found + (1i64 << bit)).minimum(&last);
            found = bounds.gathered(dim, &(&further - 1).maximum(0)).le(&targets).if_else(&further, &found);
        }
        positions.gathered(dim, &found)
    }
}
