//! Makes room for a matmul and the kernel after it to run as one. Accesses are by step, to the buffers that own memory.

use crate::{
    compiler::rivals,
    ir::plan::{Allocation, Join, Step},
    target::Target,
};

/// Has each kernel that could be an epilogue read its product's operands too, and gives those joins.
///
/// One that writes over an input could not be timed before the plan runs.
pub(super) fn hold_operands(
    steps: &[Step],
    accesses: &mut [Vec<(usize, bool)>],
    allocations: &[Option<Allocation>],
    target: &Target,
) -> Vec<Join> {
    let join = |step: usize| {
        let is_over_input = |&(buffer, is_written): &(usize, bool)| {
            is_written && matches!(allocations[buffer], Some(Allocation::Input(_)))
        };
        let argument = rivals::joined_argument([&steps[step].work, &steps[step + 1].work], &target.gpu?)?;
        (!accesses[step + 1].iter().any(is_over_input)).then_some(Join { step, argument, keeps_result: true })
    };
    let joins: Vec<Join> = (0..steps.len().saturating_sub(1)).filter_map(join).collect();
    for &Join { step, .. } in &joins {
        let operands: Vec<_> = accesses[step].iter().copied().filter(|(_, is_written)| !is_written).collect();
        accesses[step + 1].extend(operands);
    }
    joins
}

/// `lives` has each buffer's first and last step, and only temporaries have no allocation yet.
pub(super) fn drop_unread_results(
    joins: &mut [Join],
    accesses: &[Vec<(usize, bool)>],
    lives: &[Option<[usize; 2]>],
    allocations: &[Option<Allocation>],
) {
    for &mut Join { step, ref mut keeps_result, .. } in joins {
        let result @ (buffer, _) = *accesses[step].last().expect("a call's result comes last");
        let is_needed = allocations[buffer].is_some() || lives[buffer].is_some_and(|[_, last]| last > step + 1);
        *keeps_result = is_needed && !accesses[step + 1].contains(&result);
    }
}
