//! Work on host data that is too large for a device, a run of rows at a time.

use super::{
    Tensors,
    tensors::{self, common_rows},
};
use crate::{
    Device, Error, Explanation, Result, Tensor,
    memory::ALIGNMENT,
    no_grad,
    origin::{enter, require},
    runtime,
};

/// Applies `map` on `device` to runs of the input's rows, and joins the results along their first dimension on the CPU.
///
/// Each run, the temporaries of `map` and its result together take at most `budget` bytes. What is on the device already,
/// such as a model, does not count, nor does a library's workspace. To find that size, `map` may be recorded for a run
/// and then again for a shorter one. No gradients are tracked.
///
/// It is [`Error::OutOfMemory`] if even one row does not fit.
#[track_caller]
pub fn map_chunks<T: Tensors>(input: &T, device: Device, budget: usize, map: impl Fn(&T) -> Tensor) -> Result<Tensor> {
    let (rows, mut results) = (rows_of(input, "map_chunks"), Vec::new());
    for_each_chunk(
        input,
        rows,
        device,
        budget,
        |chunk, _| map(chunk),
        |result| {
            let mut bytes = vec![0; result.value.bytes()];
            runtime::read(&result.value, &mut bytes)?;
            results.push((bytes, result.shape().to_vec(), result.dtype()));
            Ok(None)
        },
    )?;
    let (_op, mut shape, dtype) = (enter("map_chunks"), results[0].1.clone(), results[0].2);
    require!(!shape.is_empty(), "the results have no first dimension. To combine them, use `map_reduce_chunks`");
    for (_, other, other_dtype) in &results {
        let agrees = other.get(1..) == Some(&shape[1..]) && *other_dtype == dtype;
        require!(agrees, "the results {dtype}{shape:?} and {other_dtype}{other:?} differ in more than their rows");
    }
    shape[0] = results.iter().map(|(_, shape, _)| shape[0]).sum();
    let mut bytes = Vec::with_capacity(results.iter().map(|(bytes, ..)| bytes.len()).sum());
    results.into_iter().for_each(|(part, ..)| bytes.extend(part));
    Ok(Tensor::from_bytes(&bytes, &shape, dtype))
}

/// As [`map_chunks`], but folds each result into those before it with `reduce`. The total stays on the device, and counts
/// toward the budget.
#[track_caller]
pub fn map_reduce_chunks<T: Tensors>(
    input: &T,
    device: Device,
    budget: usize,
    map: impl Fn(&T) -> Tensor,
    reduce: impl Fn(&Tensor, &Tensor) -> Tensor,
) -> Result<Tensor> {
    let fold = |chunk: &T, total: Option<&Tensor>| total.into_iter().fold(map(chunk), |new, total| reduce(total, &new));
    let total = for_each_chunk(input, rows_of(input, "map_reduce_chunks"), device, budget, fold, |total| {
        runtime::start(std::slice::from_ref(&total.value), 0).map(|()| Some(total))
    })?;
    Ok(total.expect("even an input with no rows is one run"))
}

#[track_caller]
fn rows_of(input: &impl Tensors, op: &'static str) -> usize {
    let _op = enter(op);
    common_rows(input)
}

/// Records a result for each run, and has `finish` compute it. What that gives is shown to the next, and returned last.
fn for_each_chunk<T: Tensors>(
    input: &T,
    rows: usize,
    device: Device,
    budget: usize,
    record: impl Fn(&T, Option<&Tensor>) -> Tensor,
    mut finish: impl FnMut(Tensor) -> Result<Option<Tensor>>,
) -> Result<Option<Tensor>> {
    device.check()?;
    let stored = |bytes: usize| bytes.next_multiple_of(ALIGNMENT);
    let row_bytes: Vec<usize> = input.parts().iter().map(|part| part.value.bytes() / rows.max(1)).collect();
    let input_bytes = |len: usize| row_bytes.iter().map(|bytes| stored(bytes * len)).sum::<usize>();
    let (mut start, mut len, mut kept) = (0, rows, None::<Tensor>);
    loop {
        len = len.min(rows - start);
        let mut needed = input_bytes(len) + kept.as_ref().map_or(0, |kept| stored(kept.value.bytes()));
        if needed <= budget {
            let chunk = tensors::map(input, |part| part.detach().narrow(0, start, len).to(device));
            let result = no_grad(|| record(&chunk, kept.as_ref()));
            let plans = Explanation::of(std::slice::from_ref(&result.value))?.plans;
            for (_, plan) in &plans {
                needed += plan.arena_bytes + plan.outputs.iter().map(|output| stored(output.bytes)).sum::<usize>();
            }
            if needed <= budget {
                (kept, start) = (finish(result)?, start + len);
                if start == rows {
                    return Ok(kept);
                }
                continue;
            }
        }
        if len <= 1 {
            let needed_by = Some("one row and the work on it".to_owned());
            return Err(Error::OutOfMemory { device, requested: needed, in_use: 0, limit: Some(budget), needed_by });
        }
        // A little under the share that fits, as not all of the cost shrinks with the rows.
        len = ((len as f64 * 0.95 * budget as f64 / needed as f64) as usize).clamp(1, len - 1);
    }
}
