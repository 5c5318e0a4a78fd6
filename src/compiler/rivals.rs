//! Which kernels could be the epilogue of the library's matmul before them. One generated kernel is then the pair's rival.
//!
//! The plan stays what the library needs, so a rival that turns out slower has cost only its compiling.

use crate::{
    ir::{
        gpu::Gpu,
        kernel::{Definition, EPILOGUE_VALUES, Effect, Instr, Kernel, Store},
        op::{Contraction, Routine},
        plan::{Call, Item, Join, Plan, Region, Work},
    },
    layout,
};

pub(super) const TILE_ROWS: usize = 128;

/// Whether a batch of products has a fair tile for each multiprocessor.
pub(super) fn fills(batches: usize, [m, k, n]: [usize; 3], gpu: &Gpu) -> bool {
    let has_tiles = batches * m * n >= gpu.multiprocessors * TILE_ROWS * TILE_ROWS;
    gpu.has_crews && has_tiles && m.min(n) >= TILE_ROWS && m.max(k).max(n) < 1 << 30
}

fn contested<'a>(work: &'a Work, gpu: &Gpu) -> Option<&'a Call> {
    let call = work.call().filter(|call| matches!(call.routine, Routine::Matmul { .. }) && call.addend().is_none())?;
    let (result, k) = (&call.outputs[0], *call.inputs[0].shape.last()?);
    let (batches, &[m, n]) = result.shape.split_last_chunk()?;
    (result.dtype.is_half() && fills(layout::numel(batches), [m, k, n], gpu)).then_some(call)
}

/// The argument by which the `next` step reads the product, if it could be that one's epilogue.
///
/// It is timed before the plan runs, on whatever is in memory. So it may not index by what it loads.
pub(super) fn joined_argument([product, next]: [&Work; 2], gpu: &Gpu) -> Option<usize> {
    let (call, Work::Kernel(kernel, items)) = (contested(product, gpu)?, next) else { return None };
    let ([Item { extent, arguments }], result) = (&items[..], &call.outputs[0]) else { return None };
    let (elements, columns) = (layout::numel(&result.shape), kernel.domain.columns());
    let has_its_domain = match columns {
        None => *extent == elements,
        Some(columns) => {
            result.shape[..] == [*extent, columns] && kernel.domain.chunks() >= Some(extent.div_ceil(TILE_ROWS))
        }
    };
    let is_map = |value: &Definition| {
        !matches!(value.instr, Instr::Check { .. } | Instr::Reduce(..))
            && value.instr.index().is_none_or(|index| index.regs().is_empty())
    };
    let is_plain = kernel.values.len() <= EPILOGUE_VALUES
        && kernel.values.iter().all(is_map)
        && kernel.stores.iter().all(|store| matches!(store.effect, Effect::Element | Effect::SplitReduce(_)));
    let uses = |buffer: usize| arguments.iter().filter(|slice| slice.buffer == buffer).count();
    let is_apart = uses(result.slice.buffer) == 1 && call.inputs.iter().all(|input| uses(input.slice.buffer) == 0);
    let own =
        arguments.iter().position(|&slice| slice == result.slice).filter(|_| has_its_domain && is_plain && is_apart)?;
    let reach = reach(&kernel.flattened(*extent), own)?;
    result.shape.last()?.is_multiple_of(reach).then_some(own)
}

/// The least power of two such that a flat kernel reads an argument only in the aligned run of that length which holds its own
/// position. `None` unless it reads at that position too, and every tile that is as wide as it is high has whole runs.
pub(super) fn reach(kernel: &Kernel, argument: usize) -> Option<usize> {
    let addresses = || {
        let loads = kernel
            .values
            .iter()
            .filter(|value| matches!(value.instr, Instr::Load { argument: own, .. } if own == argument));
        loads.filter_map(|value| value.instr.index())
    };
    let own = addresses().find(|&address| *address == Kernel::own_address())?;
    let holds_all = |&length: &usize| addresses().all(|address| address.div(length as i64) == own.div(length as i64));
    (0..=TILE_ROWS.ilog2()).map(|power| 1 << power).find(holds_all)
}

/// The generated call that could stand for both steps.
pub(super) fn rival(plan: &Plan, Join { step, argument: own, keeps_result }: Join) -> Call {
    let pair = [&plan.steps[step].work, &plan.steps[step + 1].work];
    let [Work::Call(call), Work::Kernel(kernel, items)] = pair else { unreachable!("a join is a call and a kernel") };
    let result = &call.outputs[0];
    let (mut kernel, mut arguments) =
        (Kernel::clone(kernel), Vec::from_iter(items[0].arguments.iter().copied().map(Some)));
    put_first(&mut kernel, own);
    arguments.swap(0, own);
    arguments[0] = None;
    if keeps_result {
        let given = kernel.flattened(items[0].extent).given();
        let address = kernel.values[given].instr.index().expect("a load has an address").clone();
        kernel.stores.push(Store { argument: arguments.len(), address, value: given, effect: Effect::Element });
        kernel.arguments.push(result.dtype);
        arguments.push(Some(result.slice));
    }
    let region = Region { kernel, rows: items[0].extent, shape: result.shape.clone(), arguments };
    let routine = Routine::Generated(Contraction::Matmul);
    Call { routine, inputs: call.inputs.clone(), outputs: Vec::new(), region: Some(region) }
}

/// Swaps an argument with the first.
fn put_first(kernel: &mut Kernel, own: usize) {
    let swapped = |at: usize| match at {
        0 => own,
        _ if at == own => 0,
        _ => at,
    };
    kernel.arguments.swap(0, own);
    kernel.stores.iter_mut().for_each(|store| store.argument = swapped(store.argument));
    for value in &mut kernel.values {
        if let Instr::Load { argument, .. } = &mut value.instr {
            *argument = swapped(*argument);
        }
    }
}
