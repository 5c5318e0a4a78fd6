//! Samples as plain host memory. Batching them is a copy: it needs no plan, and takes no device's lock.

use crate::{DType, Result, Tensor, dtype::Number, error::OrPanic, io::reserve, layout, origin::require, runtime};

/// Rows of one shape and dtype, side by side.
pub(super) struct Rows {
    bytes: Vec<u8>,
    count: usize,
    shape: Vec<usize>,
    dtype: DType,
}

impl Rows {
    /// The slices of a tensor along its first dimension.
    #[track_caller]
    pub fn of(tensor: &Tensor) -> Rows {
        Rows::try_of(tensor).or_panic()
    }

    #[track_caller]
    pub fn try_of(tensor: &Tensor) -> Result<Rows> {
        let mut bytes = reserve(tensor.value.bytes())?;
        bytes.resize(tensor.value.bytes(), 0);
        runtime::read(&tensor.value, &mut bytes)?;
        Ok(Rows { bytes, count: tensor.size(0), shape: tensor.shape()[1..].to_vec(), dtype: tensor.dtype() })
    }

    /// With no rows yet.
    pub fn like(row: &Tensor) -> Rows {
        Rows { bytes: Vec::new(), count: 0, shape: row.shape().to_vec(), dtype: row.dtype() }
    }

    /// For rows of this first size, unless they have none.
    pub fn lengthened(mut self, len: Option<usize>) -> Rows {
        self.shape.iter_mut().zip(len).for_each(|(first, len)| *first = len);
        self
    }

    /// As [`push`](Rows::push), for a row that may be shorter.
    #[track_caller]
    pub fn push_padded(&mut self, row: &Tensor, value: f64, index: usize) {
        if row.dtype() != self.dtype || row.shape().get(1..) != self.shape.get(1..) || row.ndim() == 0 {
            return self.push(row, index);
        }
        let (least, most) = self.dtype.extremes();
        let is_outside = value < least.to_f64() || value > most.to_f64();
        require!(!is_outside, "a tensor of {} cannot hold the padding {value}. Make it i64", self.dtype);
        let (start, fill) = (self.bytes.len(), Number::Float(value).to_bits(self.dtype).to_le_bytes());
        self.bytes.extend(fill[..self.dtype.size()].repeat(layout::numel(&self.shape)));
        runtime::read(&row.value, &mut self.bytes[start..][..row.value.bytes()]).or_panic();
        self.count += 1;
    }

    /// `index` is the sample's place in its dataset.
    #[track_caller]
    pub fn push(&mut self, row: &Tensor, index: usize) {
        require!(
            (row.shape(), row.dtype()) == (&self.shape[..], self.dtype),
            "sample {index} has a tensor of {}{:?} where another in its batch has {}{:?}. Use `Padded`, or \
             implement `Dataset::batch`",
            row.dtype(),
            row.shape(),
            self.dtype,
            self.shape
        );
        let start = self.bytes.len();
        self.bytes.resize(start + row.value.bytes(), 0);
        runtime::read(&row.value, &mut self.bytes[start..]).or_panic();
        self.count += 1;
    }

    pub fn len(&self) -> usize {
        self.count
    }

    #[track_caller]
    pub fn bytes_of(&self, index: usize) -> &[u8] {
        require!(index < self.count, "index {index} is out of range for {} samples", self.count);
        let size = layout::numel(&self.shape) * self.dtype.size();
        &self.bytes[index * size..][..size]
    }

    #[track_caller]
    pub fn row(&self, index: usize) -> Tensor {
        Tensor::from_bytes(self.bytes_of(index), &self.shape, self.dtype)
    }

    #[track_caller]
    pub fn select(&self, indices: &[usize]) -> Tensor {
        let rows: Vec<&[u8]> = indices.iter().map(|&index| self.bytes_of(index)).collect();
        Tensor::from_bytes(&rows.concat(), &self.stacked_shape(indices.len()), self.dtype)
    }

    pub fn into_tensor(self) -> Tensor {
        Tensor::from_bytes(&self.bytes, &self.stacked_shape(self.count), self.dtype)
    }

    pub fn stacked_shape(&self, count: usize) -> Vec<usize> {
        [&[count], &self.shape[..]].concat()
    }
}
