//! A node's result that may be the beginning of several nodes that are faster or more exact as one op.

use crate::{DType, Tensor, layout::Sizes, origin::Origin, tensor::is_autocast};
use std::{cell::LazyCell, rc::Rc};

/// Recording a result records those that it waits on, by recursion.
const MOST_WAITING: usize = 8;

pub(super) enum Pattern {
    /// A product with a matrix, which a bias would make a linear layer.
    Product([Tensor; 2]),
    /// The matrices of this tensor, with its leading dimensions made one.
    Stacked(Tensor),
    /// Queries or keys, times a part of their scores' scale.
    Scaled(Tensor, f64),
    Scores(Scores),
    /// Their softmax.
    Weights(Scores),
    /// Where this softmax is NaN, as it is for a query that sees no key.
    Blind(Rc<Begun>),
    /// The exponential of this, summed over the axes if there are any.
    Exponential(Tensor, Vec<usize>),
}

/// `scale · q kᵀ + mask`
#[derive(Clone)]
pub(super) struct Scores {
    pub q: Tensor,
    pub k: Tensor,
    pub scale: f64,
    pub mask: Option<Tensor>,
}

/// If the rest of the pattern follows, its own tensor is never recorded.
pub(super) struct Begun {
    pub pattern: Pattern,
    pub shape: Sizes,
    pub dtype: DType,
    waiting: usize,
    tensor: LazyCell<Tensor, Box<dyn FnOnce() -> Tensor>>,
}

impl Begun {
    pub fn now(pattern: Pattern, tensor: Tensor) -> Rc<Begun> {
        let (shape, dtype) = (tensor.shape().into(), tensor.dtype());
        Rc::new(Begun { pattern, shape, dtype, waiting: 0, tensor: LazyCell::new(Box::new(|| tensor)) })
    }

    /// `record` cannot fail, and gives this shape and dtype unless autocast is on.
    pub fn later(
        pattern: Pattern,
        (shape, dtype): (&[usize], DType),
        after: Option<&Begun>,
        record: impl FnOnce() -> Tensor + 'static,
    ) -> Rc<Begun> {
        let (waiting, origin) = (after.map_or(1, |earlier| earlier.waiting + 1), Origin::current());
        if waiting > MOST_WAITING || is_autocast() {
            return Begun::now(pattern, record());
        }
        let record = move || {
            let _op = origin.resume();
            record()
        };
        Rc::new(Begun { pattern, shape: shape.into(), dtype, waiting, tensor: LazyCell::new(Box::new(record)) })
    }

    /// A later one of the same shape and dtype.
    pub fn then(self: &Rc<Begun>, pattern: Pattern, map: impl FnOnce(Tensor) -> Tensor + 'static) -> Rc<Begun> {
        let source = self.clone();
        Begun::later(pattern, (&self.shape, self.dtype), Some(self), move || map(source.tensor()))
    }

    pub fn tensor(&self) -> Tensor {
        self.tensor.clone()
    }
}
