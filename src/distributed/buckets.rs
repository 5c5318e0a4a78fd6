//! Many tensors as a few long ones, since each collective has a latency of its own.

use super::ProcessGroup;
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
#[track_caller]
pub(super) fn exchange(
    group: &ProcessGroup,
    collective: Collective,
    mut tensors: Vec<Tensor>,
    start: impl FnOnce(&[Value]) -> Result<()>,
) -> Result<Vec<Tensor>> {
    let buckets = assign(&tensors);
    let shapes: Vec<Vec<usize>> = tensors.iter().map(|tensor| tensor.shape().to_vec()).collect();
    let mut join = |members: &Vec<usize>| {
        // Taken out, as a tensor that is still held would be stored beside its bucket.
        let take = |&at: &usize| std::mem::replace(&mut tensors[at], Tensor::zeros([0])).value;
        let parts = members.iter().map(take).map(|part| part.reshape(&[part.numel()]));
        Value::concat(&parts.collect::<Vec<_>>(), 0)
    };
    let joined = group.exchange(collective, buckets.iter().map(&mut join).collect(), start)?;
    for (members, bucket) in buckets.iter().zip(joined) {
        let mut start = 0;
        for &at in members {
            let length = shapes[at].iter().product();
            tensors[at] = Tensor::untracked(bucket.slice(0, start as i64, 1, length).reshape(&shapes[at]));
            start += length;
        }
    }
    Ok(tensors)
}
