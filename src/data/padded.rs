//! Batches of samples that differ in length.

use super::{Dataset, Pass, Tensors, rows::Rows};
use crate::{
    Result,
    error::OrPanic,
    origin::{enter, require},
};

/// A dataset whose batches are padded at the end, along each tensor's first dimension, to their longest sample.
///
/// ```
/// use oxyfuse::prelude::*;
///
/// // Ids, a mask and labels. A mask is a tensor of ones that is padded with zeros.
/// let samples = [3, 5].map(|len| (Tensor::full([len], 7), Tensor::full([len], 1), Tensor::full([len], 2)));
/// let (ids, mask, labels) = Padded::new(Samples(samples.to_vec()), &[0, 0, -100]).multiple_of(2).batch(&[0, 1]);
/// assert_eq!((ids.shape(), mask.sum().item(), labels.min().item()), (&[2, 6][..], 8.0, -100.0));
/// ```
#[derive(Clone, Debug)]
pub struct Padded<D> {
    dataset: D,
    values: Vec<f64>,
    multiple: usize,
}

impl<D: Dataset> Padded<D> {
    /// With the value that pads each tensor of a sample. A 0-d tensor is only stacked.
    pub fn new(dataset: D, values: &[impl Into<f64> + Copy]) -> Padded<D> {
        Padded { dataset, values: values.iter().map(|&value| value.into()).collect(), multiple: 1 }
    }

    /// Rounds each batch's length up. Each length takes a plan of its own, so fewer lengths start sooner.
    #[must_use]
    pub fn multiple_of(self, multiple: usize) -> Padded<D> {
        Padded { multiple: multiple.max(1), ..self }
    }
}

impl<D: Dataset> Dataset for Padded<D> {
    type Item = D::Item;

    fn len(&self) -> usize {
        self.dataset.len()
    }

    fn get(&self, index: usize) -> D::Item {
        self.dataset.get(index)
    }

    #[track_caller]
    fn batch(&self, indices: &[usize]) -> D::Item {
        self.try_batch(indices, Pass::Training).or_panic()
    }

    #[track_caller]
    fn try_batch(&self, indices: &[usize], pass: Pass) -> Result<D::Item> {
        let samples = indices.iter().map(|&index| self.dataset.try_get(index, pass)).collect::<Result<Vec<_>>>()?;
        let (_op, samples) = (enter("Padded::batch"), Vec::from_iter(samples.iter().map(Tensors::parts)));
        require!(!samples.is_empty(), "there are no indices");
        for (index, parts) in indices.iter().zip(&samples) {
            require!(
                parts.len() == self.values.len(),
                "sample {index} has {} tensors, and there are {} values to pad with",
                parts.len(),
                self.values.len()
            );
        }
        let mut stacked = Vec::new();
        for (at, &value) in self.values.iter().enumerate() {
            let longest = samples.iter().filter_map(|parts| parts[at].shape().first()).max();
            let mut rows =
                Rows::like(samples[0][at]).lengthened(longest.map(|len| len.next_multiple_of(self.multiple)));
            for (&index, parts) in indices.iter().zip(&samples) {
                rows.push_padded(parts[at], value, index);
            }
            stacked.push(rows.into_tensor());
        }
        Ok(D::Item::from_parts(stacked.into_iter()))
    }
}
