//! Samples by index.

use super::{Tensors, rows::Rows, tensors::common_rows};
use crate::{
    Result, Scalar, Tensor,
    dtype::Number,
    origin::{enter, fail, require},
    tensor::random,
};
use std::{fmt, marker::PhantomData, sync::Arc};

/// What a batch is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pass {
    /// A loop over a loader, or a trainer's steps.
    Training,
    /// A trainer's validation, `evaluate` or `predict`.
    Evaluation,
}

/// Samples that can be had in any order, from any thread.
///
/// Under a [`DataLoader`](super::DataLoader), random ops in these methods draw from a generator of the batch's own, so
/// an augmentation repeats with the loader's seed, under `par_iter` too. A panic in them comes out of the loader's iterator.
pub trait Dataset: Send + Sync {
    /// A sample, such as `(Tensor, Tensor)`. A batch is the same, with a new first dimension on each tensor.
    type Item: Tensors;

    /// The number of samples.
    fn len(&self) -> usize;

    /// One sample.
    fn get(&self, index: usize) -> Self::Item;

    /// Whether there are no samples.
    fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// These samples, stacked. Implement it to pad samples of unequal sizes, or to build a batch at once.
    #[track_caller]
    fn batch(&self, indices: &[usize]) -> Self::Item {
        let mut stacks: Option<Vec<Rows>> = None;
        for &index in indices {
            let sample = self.get(index);
            let (_op, parts) = (enter("Dataset::batch"), sample.parts());
            let stacks = stacks.get_or_insert_with(|| parts.iter().map(|part| Rows::like(part)).collect());
            require!(parts.len() == stacks.len(), "sample {index} has {} tensors, not {}", parts.len(), stacks.len());
            for (stack, part) in stacks.iter_mut().zip(parts) {
                stack.push(part, index);
            }
        }
        let _op = enter("Dataset::batch");
        let Some(stacks) = stacks else { fail!("there are no indices") };
        Self::Item::from_parts(stacks.into_iter().map(Rows::into_tensor))
    }

    /// What [`Padded`](super::Padded) calls in place of `get`.
    fn try_get(&self, index: usize, _pass: Pass) -> Result<Self::Item> {
        Ok(self.get(index))
    }

    /// What a loader calls in place of `batch`. Implement it if a sample may fail to load, or is augmented only for training.
    #[track_caller]
    fn try_batch(&self, indices: &[usize], _pass: Pass) -> Result<Self::Item> {
        Ok(self.batch(indices))
    }

    /// Whether `batch` draws nothing, which saves a loader the trip to a thread where draws are seeded.
    #[doc(hidden)]
    fn never_draws(&self) -> bool {
        false
    }
}

macro_rules! pointers {
    ($($pointer:ty),+) => {$(
        impl<D: Dataset + ?Sized> Dataset for $pointer {
            type Item = D::Item;

            fn len(&self) -> usize {
                D::len(self)
            }

            fn get(&self, index: usize) -> D::Item {
                D::get(self, index)
            }

            fn batch(&self, indices: &[usize]) -> D::Item {
                D::batch(self, indices)
            }

            fn try_get(&self, index: usize, pass: Pass) -> Result<D::Item> {
                D::try_get(self, index, pass)
            }

            fn try_batch(&self, indices: &[usize], pass: Pass) -> Result<D::Item> {
                D::try_batch(self, indices, pass)
            }

            fn never_draws(&self) -> bool {
                D::never_draws(self)
            }
        }
    )+};
}

pointers!(Box<D>, Arc<D>);

/// Samples that are at hand, and may differ in shape.
#[derive(Clone, Debug)]
pub struct Samples<T>(pub Vec<T>);

impl<T: Tensors> Dataset for Samples<T> {
    type Item = T;

    fn len(&self) -> usize {
        self.0.len()
    }

    #[track_caller]
    fn get(&self, index: usize) -> T {
        super::tensors::map(&self.0[index], Tensor::clone)
    }
}

/// The rows of some tensors, which are copied to host memory. A clone shares that copy.
pub struct TensorDataset<T = (Tensor, Tensor)> {
    parts: Arc<[Rows]>,
    item: PhantomData<T>,
}

impl TensorDataset {
    /// Sample `i` is row `i` of each.
    #[track_caller]
    pub fn new(inputs: Tensor, targets: Tensor) -> TensorDataset {
        let _op = enter("TensorDataset::new");
        TensorDataset::from_tensors((inputs, targets))
    }
}

impl<T: Tensors> TensorDataset<T> {
    /// From one tensor, a tuple or a `Vec`. Each sample takes the same form.
    #[track_caller]
    pub fn from_tensors(tensors: T) -> TensorDataset<T> {
        let _op = enter("TensorDataset::from_tensors");
        common_rows(&tensors);
        TensorDataset { parts: tensors.parts().into_iter().map(Rows::of).collect(), item: PhantomData }
    }
}

impl<T: Tensors> Dataset for TensorDataset<T> {
    type Item = T;

    fn len(&self) -> usize {
        self.parts[0].len()
    }

    #[track_caller]
    fn get(&self, index: usize) -> T {
        let _op = enter("Dataset::get");
        require!(index < self.len(), "index {index} is out of range for {} samples", self.len());
        T::from_parts(self.parts.iter().map(|rows| rows.row(index)))
    }

    fn batch(&self, indices: &[usize]) -> T {
        let _op = enter("Dataset::batch");
        T::from_parts(self.parts.iter().map(|rows| rows.select(indices)))
    }

    fn never_draws(&self) -> bool {
        true
    }
}

impl<T> Clone for TensorDataset<T> {
    fn clone(&self) -> TensorDataset<T> {
        TensorDataset { parts: self.parts.clone(), item: PhantomData }
    }
}

impl<T> fmt::Debug for TensorDataset<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shapes: Vec<Vec<usize>> = self.parts.iter().map(|rows| rows.stacked_shape(rows.len())).collect();
        f.debug_tuple("TensorDataset").field(&shapes).finish()
    }
}

/// Some of another dataset's samples.
#[derive(Debug)]
pub struct Subset<D> {
    dataset: Arc<D>,
    indices: Vec<usize>,
}

impl<D: Dataset> Subset<D> {
    /// Sample `i` is the dataset's `indices[i]`.
    #[track_caller]
    pub fn new(dataset: D, indices: Vec<usize>) -> Subset<D> {
        let (_op, len) = (enter("Subset::new"), dataset.len());
        if let Some(bad) = indices.iter().find(|&&index| index >= len) {
            fail!("index {bad} is out of range for {len} samples");
        }
        Subset { dataset: Arc::new(dataset), indices }
    }

    /// The place of each sample in the whole dataset.
    pub fn indices(&self) -> &[usize] {
        &self.indices
    }
}

impl<D: Dataset> Dataset for Subset<D> {
    type Item = D::Item;

    fn len(&self) -> usize {
        self.indices.len()
    }

    fn get(&self, index: usize) -> D::Item {
        self.dataset.get(self.indices[index])
    }

    fn batch(&self, indices: &[usize]) -> D::Item {
        self.dataset.batch(&indices.iter().map(|&index| self.indices[index]).collect::<Vec<_>>())
    }

    fn try_get(&self, index: usize, pass: Pass) -> Result<D::Item> {
        self.dataset.try_get(self.indices[index], pass)
    }

    fn try_batch(&self, indices: &[usize], pass: Pass) -> Result<D::Item> {
        self.dataset.try_batch(&indices.iter().map(|&index| self.indices[index]).collect::<Vec<_>>(), pass)
    }

    fn never_draws(&self) -> bool {
        self.dataset.never_draws()
    }
}

/// Deals the samples at random into parts of these `lengths`: integers that sum to the dataset's length, or fractions that
/// sum to one. A seed gives the same parts on every machine and in every release.
#[track_caller]
pub fn random_split<D: Dataset, const N: usize>(dataset: D, lengths: [impl Scalar; N], seed: u64) -> [Subset<D>; N] {
    let (_op, total, lengths) = (enter("random_split"), dataset.len(), lengths.map(|length| length.to_number()));
    let (numbers, is_counts) = (lengths.map(Number::to_f64), matches!(lengths.first(), Some(Number::Int(_))));
    let (sum, whole) = (numbers.iter().sum::<f64>(), if is_counts { total as f64 } else { 1.0 });
    require!(
        numbers.iter().all(|&number| number >= 0.0) && (sum - whole).abs() <= 1e-6,
        "the lengths {numbers:?} must not be negative, and must sum to {whole}"
    );
    let mut counts = numbers.map(|number| if is_counts { number } else { number / sum * total as f64 } as usize);
    // As in PyTorch, what rounding down leaves over goes to the first parts.
    let spare = total.saturating_sub(counts.iter().sum());
    (0..spare).for_each(|at| counts[at % N] += 1);
    let (dataset, mut order) = (Arc::new(dataset), shuffled(total, seed).into_iter());
    counts.map(|count| Subset { dataset: dataset.clone(), indices: order.by_ref().take(count).collect() })
}

/// `0..len` in an order that only the seed decides. Splits and checkpoints rely on it, so it must never change.
pub(super) fn shuffled(len: usize, seed: u64) -> Vec<usize> {
    let mut order: Vec<usize> = (0..len).collect();
    random::with_seed(seed, || {
        for last in (1..len).rev() {
            order.swap(last, ((u128::from(random::next_key()) * (last as u128 + 1)) >> 64) as usize);
        }
    });
    order
}
