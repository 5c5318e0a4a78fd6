//! The order in which an epoch takes a dataset's samples. It depends on the epoch's seed alone, so a run can resume.

use super::dataset::shuffled;
use crate::tensor::random;
use std::sync::Arc;

/// Shuffled samples are sorted by length within so many steps' worth.
const POOLED_STEPS: usize = 64;

#[derive(Clone, Default)]
pub(super) struct Sampler {
    /// A weight for each sample, and the draws in an epoch.
    pub weights: Option<(Arc<[f64]>, usize)>,
    pub lengths: Option<Arc<[usize]>>,
}

impl Sampler {
    /// For an epoch over a dataset of this length.
    pub fn samples(&self, len: usize) -> usize {
        self.weights.as_ref().map_or(len, |(_, draws)| *draws)
    }

    /// For a subset of the samples.
    pub fn within(&self, indices: &[usize]) -> Sampler {
        let weights = self.weights.as_ref().map(|(weights, draws)| {
            (indices.iter().map(|&at| weights[at]).collect(), (draws * indices.len()).div_ceil(weights.len()))
        });
        Sampler {
            weights,
            lengths: self.lengths.as_ref().map(|lengths| indices.iter().map(|&at| lengths[at]).collect()),
        }
    }

    /// `None` for the dataset's own order. A step takes `stride` samples.
    pub fn order(&self, len: usize, shuffle: bool, stride: usize, seed: u64) -> Option<Vec<usize>> {
        let order = match &self.weights {
            Some((weights, draws)) => Some(drawn(weights, *draws, seed)),
            None => shuffle.then(|| shuffled(len, seed)),
        };
        let Some(lengths) = &self.lengths else { return order };
        let Some(mut order) = order else {
            let mut order = Vec::from_iter(0..len);
            order.sort_by_key(|&at| lengths[at]);
            return Some(order);
        };
        // What fills no step stays out of the sorting, or `drop_last` would always drop the longest.
        let rest = order.split_off(order.len() / stride * stride);
        order.chunks_mut(stride.saturating_mul(POOLED_STEPS)).for_each(|pool| pool.sort_by_key(|&at| lengths[at]));
        let steps = shuffled(order.len() / stride, random::mix(seed)).into_iter();
        Some(steps.flat_map(|step| &order[step * stride..][..stride]).copied().chain(rest).collect())
    }
}

fn drawn(weights: &[f64], draws: usize, seed: u64) -> Vec<usize> {
    let mut total = 0.0;
    let ends = Vec::from_iter(weights.iter().map(|weight| {
        total += weight;
        total
    }));
    let last = weights.iter().rposition(|&weight| weight > 0.0).unwrap_or(0);
    let draw = |_| {
        let point = (random::next_key() >> 11) as f64 / (1u64 << 53) as f64 * total;
        ends.partition_point(|&end| end <= point).min(last)
    };
    random::with_seed(seed, || (0..draws).map(draw).collect())
}
