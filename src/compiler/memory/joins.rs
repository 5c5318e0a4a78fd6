//! Makes room for a matmul and the kernel after it to run as one. Accesses are by step, to the buffers that own memory.

use crate::{
    compiler::rivals,
    ir::plan::{Allocation, Join, Step},
    target::Target,
};

/// Has each kernel that could be an epilogue read its product's operands too, and gives those products' steps.
///
/// One that writes over an input could not be timed before the plan runs.
pub(super) fn hold_operands(
    steps: &[Step],
    accesses: &mut [Vec<(usize, bool)>],
    allocations: &[Option<Allocation>],
    target: &Target,
) -> Vec<usize> {
    let is_joined = |&step: &usize| {
        let is_over_input = |&(buffer, is_written): &(usize, bool)| {
            is_written && matches!(allocations[buffer], Some(Allocation::Input(_)))
        };
        let pair = [&steps[step].work, &steps[step + 1].work];
        target.gpu.and_then(|gpu| rivals::joined_argument(pair, &gpu)).is_some()
            && !accesses[step + 1].iter().any(is_over_input)
    };
    let joined: Vec<usize> = (0..steps.len().saturating_sub(1)).filter(is_joined).collect();
    for &step in &joined {
        let operands: Vec<_> = accesses[step].iter().copied().filter(|(_, is_written)| !is_written).collect();
        accesses[step + 1].extend(operands);
    }
    joined
}

/// `lives` has each buffer's first and last step, and only temporaries have no allocation yet.
pub(super) fn finish(
    joined: &[usize],
    accesses: &[Vec<(usize, bool)>],
    lives: &[Option<[usize; 2]>],
    allocations: &[Option<Allocation>],
) -> Vec<Join> {
    let join = |&step: &usize| {
        let result @ (buffer, _) = *accesses[step].last().expect("a call's result comes last");
        let is_needed = allocations[buffer].is_some() || lives[buffer].is_some_and(|[_, last]| last > step + 1);
        Join { step, keeps_result: is_needed && !accesses[step + 1].contains(&result) }
    };
    joined.iter().map(join).collect()
}
