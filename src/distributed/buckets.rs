//! Many tensors as a few long ones, since each collective has a latency of its own.

use super::{ProcessGroup, group::Exchanges};
use crate::{Result, Tensor, backend::collective::Collective, graph::Value};

/// A bucket takes no further tensor past this size.
const BUCKET_BYTES: usize = 32 << 20;

/// The tensors of each bucket. It depends on shapes and dtypes alone, so it is the same on every rank.
pub(super) fn assign(tensors: &[Tensor]) -> Vec<Vec<usize>> {
    let mut buckets: Vec<(Vec<usize>, usize)> = Vec::new();
    for (at, tensor) in tensors.iter().enumerate().filter(|(_, tensor)| tensor.numel() > 0) {
        let bytes = tensor.value.bytes();
        match buckets.iter_mut().rfind(|(members, _)| tensors[members[0]].dtype() == tensor.dtype()) {
            Some((members, filled)) if *filled + bytes <= BUCKET_BYTES => {
                members.push(at);
                *filled += bytes;
            }
            _ => buckets.push((vec![at], bytes)),
        }
    }
    buckets.into_iter().map(|(members, _)| members).collect()
}

/// Each tensor after a collective that keeps its size, as a view of its bucket.
///
/// The buckets go in up to so many `stages`. `start` begins to compute each stage's, and is told whether it is the last.
/// Meanwhile those before are under way.
#[track_caller]
pub(super) fn exchange(
    group: &ProcessGroup,
    collective: Collective,
    (mut tensors, stages): (Vec<Tensor>, usize),
    mut start: impl FnMut(&[Value], bool) -> Result<()>,
) -> Result<Vec<Tensor>> {
    let buckets = assign(&tensors);
    let shapes: Vec<Vec<usize>> = tensors.iter().map(|tensor| tensor.shape().to_vec()).collect();
    let mut join = |members: &Vec<usize>| {
        // Taken out, as a tensor that is still held would be stored beside its bucket.
        let take = |&at: &usize| std::mem::replace(&mut tensors[at], Tensor::zeros([0])).value;
        let parts = members.iter().map(take).map(|part| part.reshape(&[part.numel()]));
        Value::concat(&parts.collect::<Vec<_>>(), 0)
    };
    let (mut exchanges, stages) = (Exchanges::new(group), buckets.chunks(buckets.len().div_ceil(stages).max(1)));
    for (left, stage) in (0..stages.len()).rev().zip(stages) {
        exchanges.begin(collective, stage.iter().map(&mut join).collect(), |values| start(values, left == 0))?;
    }
    for (members, bucket) in buckets.iter().zip(exchanges.finish()?) {
        let mut start = 0;
        for &at in members {
            let length = shapes[at].iter().product();
            tensors[at] = Tensor::untracked(bucket.slice(0, start as i64, 1, length).reshape(&shapes[at]));
            start += length;
        }
    }
    Ok(tensors)
}
