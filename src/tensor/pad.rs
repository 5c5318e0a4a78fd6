//! Padding.

use super::{Dims, Tensor, arguments::checked};
use crate::{
    dtype::DType,
    layout::resized,
    origin::{enter, require},
};

/// What [`pad`] adds. The examples pad `[1, 2, 3]` by two in front.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum PadMode {
    /// This number.
    Constant(f64),
    /// The mirror image, without the edge: `[3, 2, 1, 2, 3]`.
    Reflect,
    /// The edge: `[1, 1, 1, 2, 3]`.
    Replicate,
    /// The other end: `[2, 3, 1, 2, 3]`.
    Circular,
}

/// Lengthens the last dimensions. A negative amount cuts instead.
///
/// The amounts come in pairs, before and after, starting with the last dimension: `(left, right, top, bottom)`.
#[track_caller]
pub fn pad(input: &Tensor, amounts: impl Dims, mode: PadMode) -> Tensor {
    let (_op, amounts, shape) = (enter("pad"), amounts.integers(), input.shape());
    require!(
        amounts.len() % 2 == 0 && amounts.len() / 2 <= input.ndim(),
        "{amounts:?} must be a pair for each of the last dimensions of {shape:?}"
    );
    let mut x = input.clone();
    for (dim, &[before, after]) in (0..input.ndim()).rev().zip(amounts.as_chunks().0) {
        let size = shape[dim] as i64;
        let len = size.saturating_add(before).saturating_add(after);
        require!(len >= 0 && before.min(after) >= -size, "{amounts:?} cuts more than dimension {dim} of {shape:?} has");
        checked(&resized(x.shape(), dim, len as usize));
        let added = [before, after].map(|amount| amount.max(0) as usize);
        let [cut_before, cut_after] = [before, after].map(|amount| amount.min(0).unsigned_abs() as usize);
        x = match mode {
            PadMode::Constant(_) => x.shifted(dim, -before, len as usize),
            PadMode::Circular => {
                x.narrow(dim, cut_before, shape[dim].saturating_sub(cut_before + cut_after)).extended(dim, added, mode)
            }
            PadMode::Reflect | PadMode::Replicate => x.extended(dim, added, mode).narrow(dim, cut_before, len as usize),
        };
    }
    match mode {
        PadMode::Constant(number) if number != 0.0 => {
            let all = Tensor::constant(1, &shape[input.ndim() - amounts.len() / 2..], DType::Bool, input.device());
            x.masked_fill(&pad(&all, &amounts[..], PadMode::Constant(0.0)).logical_not(), number)
        }
        _ => x,
    }
}

impl Tensor {
    /// With so many of its own elements added before and after.
    #[track_caller]
    fn extended(&self, dim: usize, [before, after]: [usize; 2], mode: PadMode) -> Tensor {
        let (size, most) = (self.shape()[dim], before.max(after));
        if most == 0 {
            return self.clone();
        }
        let needed = match mode {
            PadMode::Reflect => most + 1,
            PadMode::Circular => most,
            _ => 1,
        };
        require!(size >= needed, "{mode:?} padding of {most} needs {needed} elements, but dimension {dim} has {size}");
        let edge = |at: usize, len: usize| self.narrow(dim, at, 1).broadcast(&resized(self.shape(), dim, len));
        let [head, tail] = match mode {
            PadMode::Reflect => {
                [self.narrow(dim, 1, before), self.narrow(dim, size - 1 - after, after)].map(|part| part.flip(dim))
            }
            PadMode::Circular => [self.narrow(dim, size - before, before), self.narrow(dim, 0, after)],
            _ => [edge(0, before), edge(size - 1, after)],
        };
        Tensor::cat(&[&head, self, &tail], dim)
    }
}
