//! The gradients that reach one node of the tape. A loop over time sends its weights one for each step, and those are
//! gathered so that they take a few large kernels.

use super::{
    Tensor, anomaly,
    modes::Modes,
    tape::{Factors, TapeNode, Term},
};

/// Terms of up to this many elements in all may wait, however small the node is.
const WAITING_ELEMENTS: usize = 1 << 17;

#[derive(Default)]
pub(super) struct Sum {
    /// For a node with several results: the gradient of each, and nothing else.
    pub of_results: Vec<Option<Tensor>>,
    whole: Option<Tensor>,
    /// Each covers the range from a start along a dimension.
    parts: Vec<(usize, usize, Tensor)>,
    /// Their products are to be one matmul.
    factors: Vec<Factors>,
    /// Still in the shape that the node was broadcast to.
    unreduced: Option<Tensor>,
}

impl Sum {
    #[track_caller]
    pub fn add(&mut self, term: Term, node: &TapeNode) {
        match term {
            Term::Whole(gradient) => self.add_whole(gradient, node),
            Term::Part(dim, start, gradient) => self.parts.push((dim, start, gradient)),
            Term::Product(factors) => self.add_product(factors, node),
        }
    }

    #[track_caller]
    pub fn add_of_result(&mut self, at: usize, gradient: &Tensor) {
        self.of_results.resize(self.of_results.len().max(at + 1), None);
        self.of_results[at] = Some(self.of_results[at].iter().fold(gradient.clone(), |sum, earlier| sum + earlier));
    }

    /// An addition fuses with what makes its term, where a reduction would take a kernel.
    #[track_caller]
    fn add_whole(&mut self, gradient: Tensor, node: &TapeNode) {
        if self.whole.is_none() || *gradient.shape() == *node.shape || gradient.numel() > WAITING_ELEMENTS {
            return self.add_now(gradient, node);
        }
        if let Some(unlike) = self.unreduced.take_if(|earlier| earlier.shape() != gradient.shape()) {
            self.add_now(unlike, node);
        }
        let gradient = gradient.to_dtype(gradient.dtype().promote(node.dtype).computed_in());
        self.unreduced = Some(self.unreduced.take().into_iter().fold(gradient, |gradient, earlier| earlier + gradient));
    }

    /// Factors wait until they are as large as their product, so memory grows by no more than one term.
    #[track_caller]
    fn add_product(&mut self, factors: Factors, node: &TapeNode) {
        if self.whole.is_none() {
            return self.add_products(&[factors], node);
        }
        let room = crate::layout::numel(&node.shape).max(WAITING_ELEMENTS) / factors.elements().max(1);
        if self.factors.first().is_some_and(|first| !first.is_like(&factors)) {
            self.multiply(node);
        }
        self.factors.push(factors);
        if self.factors.len() >= room {
            self.multiply(node);
        }
    }

    /// Parts that tile a dimension, as those of `chunk` do, are concatenated instead of each being padded.
    #[track_caller]
    pub fn total(mut self, node: &TapeNode) -> Tensor {
        self.multiply(node);
        if let Some(unreduced) = self.unreduced.take() {
            self.add_now(unreduced, node);
        }
        let mut parts = std::mem::take(&mut self.parts);
        parts.sort_by_key(|&(dim, start, _)| (dim, start));
        for parts in parts.chunk_by(|a, b| a.0 == b.0 && a.1 + a.2.shape()[a.0] == b.1) {
            let (dim, start, _) = parts[0];
            let joined = Tensor::cat(&parts.iter().map(|part| &part.2).collect::<Vec<_>>(), dim);
            self.add_now(joined.shifted(dim, -(start as i64), node.shape[dim]), node);
        }
        self.whole.expect("a node waits only once a gradient has reached it")
    }

    #[track_caller]
    fn multiply(&mut self, node: &TapeNode) {
        if !self.factors.is_empty() {
            let all = std::mem::take(&mut self.factors);
            self.add_products(&all, node);
        }
    }

    #[track_caller]
    fn add_products(&mut self, all: &[Factors], node: &TapeNode) {
        let Factors { dtype, is_transposed, tf32, origin, .. } = all[0];
        let _origin = origin.resume();
        let joined: [Tensor; 2];
        let [left, right] = match all {
            [only] => &only.sides,
            _ => {
                joined =
                    [0, 1].map(|side| Tensor::cat(&Vec::from_iter(all.iter().map(|factors| &factors.sides[side])), -2));
                &joined
            }
        };
        let _modes = Modes { tf32, ..Modes::current() }.apply();
        let product = if is_transposed { right.t().times(left, dtype).t() } else { left.t().times(right, dtype) };
        self.add_now(product, node);
    }

    #[track_caller]
    fn add_now(&mut self, mut gradient: Tensor, node: &TapeNode) {
        if *gradient.shape() != *node.shape {
            gradient = gradient.to_dtype(gradient.dtype().promote(node.dtype)).sum_to(&node.shape);
        }
        let gradient = gradient.into_dtype(node.dtype);
        let whole = match self.whole.take() {
            Some(earlier) => earlier + gradient,
            None => gradient,
        };
        if !Modes::current().expands {
            anomaly::check_gradient(&whole.value);
        }
        self.whole = Some(whole);
    }
}
