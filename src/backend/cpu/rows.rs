//! Scan, sort and selection, a row at a time.

use super::{parallel, pointer};
use crate::{
    backend::Bindings,
    dtype::DType,
    ir::{op::Combiner, plan::Call},
};
use std::{convert::identity, slice};

/// A task takes rows until it has about this many elements.
const TASK_ELEMENTS: usize = 1 << 14;
/// A partial sort thins out its candidates once they are this many more than twice those that it wants.
const SPARE_ENTRIES: usize = 8;

pub(super) fn scan(combiner: Combiner, call: &Call, bindings: &Bindings) {
    match combiner {
        Combiner::Sum => scan_by(call, bindings, |a, b| a + b, u64::wrapping_add),
        Combiner::Prod => scan_by(call, bindings, |a, b| a * b, u64::wrapping_mul),
        Combiner::Max | Combiner::Min => unreachable!("only sums and products are scanned"),
    }
}

fn scan_by(
    call: &Call,
    bindings: &Bindings,
    float: impl Fn(f64, f64) -> f64 + Sync,
    integer: impl Fn(u64, u64) -> u64 + Sync,
) {
    match call.inputs[0].dtype {
        // One long chain of `f32` additions would stop growing at 2²⁴ terms.
        DType::F32 => running(call, bindings, f64::from, float, |total| total as f32),
        DType::F64 => running(call, bindings, identity, float, identity),
        DType::I64 | DType::U64 => running(call, bindings, identity, integer, identity),
        narrow => unreachable!("{narrow} is widened before a scan"),
    }
}

fn running<T: Copy, Total: Copy>(
    call: &Call,
    bindings: &Bindings,
    widen: impl Fn(T) -> Total + Sync,
    combine: impl Fn(Total, Total) -> Total + Sync,
    narrow: impl Fn(Total) -> T + Sync,
) {
    for_each_row(call, bindings, |row: &[T], results: &mut [T]| {
        let mut total = widen(row[0]);
        results[0] = row[0];
        for (result, &element) in results.iter_mut().zip(row).skip(1) {
            total = combine(total, widen(element));
            *result = narrow(total);
        }
    });
}

pub(super) fn argsort(descending: bool, call: &Call, bindings: &Bindings) {
    let flip = if descending { u64::MAX } else { 0 };
    match call.inputs[0].dtype {
        // A key and its position then fit one word, which sorts twice as fast as a pair.
        DType::F32 if u32::try_from(call.inputs[0].shape[1]).is_ok() => {
            for_each_row(call, bindings, |row: &[f32], positions: &mut [i64]| {
                let entry = |x: f32, at: usize| u64::from(narrow_key(x) ^ flip as u32) << 32 | at as u64;
                write_leading(row, entry, |entry| (entry as u32).into(), positions);
            });
        }
        DType::F32 => by_key(call, bindings, |x: f32| float_key(x.into()) ^ flip),
        DType::F64 => by_key(call, bindings, |x: f64| float_key(x) ^ flip),
        DType::I64 => by_key(call, bindings, |x: u64| x ^ 1 << 63 ^ flip),
        DType::U64 => by_key(call, bindings, |x: u64| x ^ flip),
        narrow => unreachable!("{narrow} is widened before a sort"),
    }
}

pub(super) fn select(rank: usize, call: &Call, bindings: &Bindings) {
    match call.inputs[0].dtype {
        DType::F32 => at_rank(rank, call, bindings, narrow_key),
        DType::F64 => at_rank(rank, call, bindings, float_key),
        DType::I64 => at_rank(rank, call, bindings, |x: u64| x ^ 1 << 63),
        DType::U64 => at_rank(rank, call, bindings, |x: u64| x),
        narrow => unreachable!("{narrow} is widened before a selection"),
    }
}

fn at_rank<T: Copy, K: Copy + Ord>(rank: usize, call: &Call, bindings: &Bindings, key: impl Fn(T) -> K + Sync) {
    for_each_row(call, bindings, |row: &[T], position: &mut [i64]| {
        let mut keys: Vec<K> = row.iter().map(|&element| key(element)).collect();
        let (before, &mut found, _) = keys.select_nth_unstable(rank);
        let ties = before.iter().filter(|&&key| key == found).count();
        let mut equals = (0..).zip(row).filter(|(_, element)| key(**element) == found);
        position[0] = equals.nth(ties).expect("the key is one of the row's").0;
    });
}

/// Keys are in the order of their numbers. Both zeros have one key, and every NaN has the greatest.
fn float_key(x: f64) -> u64 {
    match (x + 0.0).to_bits() {
        _ if x.is_nan() => u64::MAX,
        bits if x < 0.0 => !bits,
        bits => bits | 1 << 63,
    }
}

fn narrow_key(x: f32) -> u32 {
    let bits = (x + 0.0).to_bits();
    if x.is_nan() { u32::MAX } else { bits ^ ((bits as i32 >> 31) as u32 | 1 << 31) }
}

fn by_key<T: Copy>(call: &Call, bindings: &Bindings, key: impl Fn(T) -> u64 + Sync) {
    for_each_row(call, bindings, |row: &[T], positions: &mut [i64]| {
        write_leading(row, |x, at| (key(x), at), |(_, at)| at as i64, positions);
    });
}

/// Fills `positions` from the least of the row's entries, in their order.
fn write_leading<T: Copy, Entry: Copy + Ord>(
    row: &[T],
    entry: impl Fn(T, usize) -> Entry,
    position: impl Fn(Entry) -> i64,
    positions: &mut [i64],
) {
    let (count, mut all) = (positions.len(), row.iter().enumerate().map(|(at, &element)| entry(element, at)));
    let room = 2 * count + SPARE_ENTRIES;
    let mut kept: Vec<Entry> = all.by_ref().take(room).collect();
    while kept.len() == room {
        let bar = *kept.select_nth_unstable(count - 1).1;
        kept.truncate(count);
        kept.extend(all.by_ref().filter(|&entry| entry < bar).take(room - count));
    }
    kept.sort_unstable();
    positions.iter_mut().zip(kept).for_each(|(own, entry)| *own = position(entry));
}

fn for_each_row<T, R>(call: &Call, bindings: &Bindings, work: impl Fn(&[T], &mut [R]) + Sync) {
    let (input, output) = (&call.inputs[0], &call.outputs[0]);
    let (rows, len) = (input.shape[0], input.shape[1]);
    let per_task = TASK_ELEMENTS.div_ceil(len);
    parallel::for_each(rows.div_ceil(per_task), parallel::threads(rows * len > 2 * TASK_ELEMENTS), &|task| {
        for row in task * per_task..rows.min((task + 1) * per_task) {
            // SAFETY: the matrices are row-major and apart, their elements have these sizes, and the row is this task's.
            unsafe {
                let source = pointer::<T>(bindings.address(input.slice)).add(row * len);
                let target = pointer::<R>(bindings.address(output.slice)).add(row * output.shape[1]);
                work(slice::from_raw_parts(source, len), slice::from_raw_parts_mut(target, output.shape[1]));
            }
        }
    });
}
