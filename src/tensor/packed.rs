//! A quantised matrix. As a tensor it is a pending unpacking, which `linear` and `embedding` see through.

use super::Tensor;
use crate::{
    device::Device,
    dtype::DType,
    error::Result,
    graph::{Op, Value},
    ir::packing::{Packing, STRIP},
    layout, runtime,
};

#[derive(Clone)]
pub(crate) struct Packed {
    pub packing: Packing,
    pub shape: [usize; 2],
    /// What its elements are given as.
    pub dtype: DType,
    pub words: Tensor,
    /// The `i64` column that lies at each place, unless they are in order.
    pub order: Option<Tensor>,
}

impl Packed {
    /// What the tensor is to be unpacked from, if that is still to happen.
    pub fn behind(tensor: &Tensor) -> Option<Packed> {
        let Op::Unpack(packing) = tensor.value.pending_op()? else { return None };
        let mut inputs = tensor.value.pending()?.1.into_iter().map(Tensor::untracked);
        let shape = [tensor.shape()[0], tensor.shape()[1]];
        Some(Packed { packing, shape, dtype: tensor.dtype(), words: inputs.next()?, order: inputs.next() })
    }

    /// Likewise, if an op may read the codes in its place.
    pub(super) fn standing_for(weight: &Tensor) -> Option<Packed> {
        Packed::behind(weight).filter(|packed| packed.dtype != DType::F64 && !weight.requires_grad())
    }

    /// A new one each time, so that what one reader unpacks is freed with its tensor.
    pub fn tensor(&self) -> Tensor {
        let (op, inputs) = (Op::Unpack(self.packing), self.parts().map(|part| part.value.clone()).collect());
        Tensor::untracked(Value::record(op, inputs, layout::copied(&self.shape), self.dtype))
    }

    pub fn parts(&self) -> impl Iterator<Item = &Tensor> {
        [&self.words].into_iter().chain(&self.order)
    }

    pub fn with_parts(&self, mut change: impl FnMut(&Tensor) -> Tensor) -> Packed {
        Packed { words: change(&self.words), order: self.order.as_ref().map(change), ..*self }
    }

    pub fn to(&self, device: Device) -> Result<Packed> {
        let moved = self.with_parts(|part| part.to(device));
        runtime::start(&Vec::from_iter(moved.parts().map(|part| part.value.clone())), 0).map(|()| moved)
    }

    /// For a vector of indices.
    #[track_caller]
    pub(super) fn rows(&self, indices: &Tensor) -> Tensor {
        // A look-up that only checks them, since a row of the padding is in the words' range.
        let rows = Tensor::positions(self.shape[0], self.words.device()).index_select(0, indices);
        let (rows, inputs) = (rows.value.reshape(&[rows.numel(), 1]), self.parts().map(|part| part.value.clone()));
        Tensor::new(self.packing.rows(&Vec::from_iter(inputs), &rows, self.shape[1]).cast(self.dtype))
    }

    /// `x · selfᵀ + bias`, for a matrix.
    #[track_caller]
    pub(super) fn linear(&self, x: &Tensor, bias: Option<&Tensor>) -> Tensor {
        let ordered = self.order.iter().fold(x.clone(), |x, order| x.index_select(1, order));
        let product =
            times(&resized(&ordered, self.words.size(1) * self.packing.block()), &self.words, self.packing, false);
        let product = resized(&product, self.shape[0]);
        bias.into_iter().fold(product, |product, bias| product + bias.widened()).to_dtype(x.dtype())
    }
}

impl Tensor {
    /// A user's tensor is its values, whether or not they have been unpacked yet.
    pub(crate) fn into_floats(self) -> Tensor {
        if Packed::behind(&self).is_some() { Tensor::untracked(self.value.contiguous()) } else { self }
    }
}

/// Cut to so many columns, or padded with zeros.
#[track_caller]
fn resized(x: &Tensor, columns: usize) -> Tensor {
    match x.size(1) {
        own if own == columns => x.clone(),
        own => Tensor::record(x.value.slice(1, 0, 1, columns)).linear(x, move |g| resized(g, own)).done(),
    }
}

/// In `f32`, and with the padding. The gradient `is_backward`: it sums over the matrix's rows.
#[track_caller]
fn times(x: &Tensor, words: &Tensor, packing: Packing, is_backward: bool) -> Tensor {
    let columns = if is_backward { words.size(1) * packing.block() } else { words.size(0) * STRIP };
    let (op, inputs) = (Op::PackedMatmul { packing, is_backward }, [x, words].map(|x| x.value.clone()));
    let (product, dtype) =
        (Value::record(op, inputs.into_iter().collect(), layout::copied(&[x.size(0), columns]), DType::F32), x.dtype());
    let rule = move |g: &Tensor, [words]: &[Tensor; 1]| times(&g.to_dtype(dtype), words, packing, !is_backward);
    Tensor::record(product).wrt(x, [words], move |g, words| rule(g, words).to_dtype(dtype)).done()
}
