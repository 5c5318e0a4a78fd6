//! Marks the kernels whose sizes vary from plan to plan, so that their schedules take those sizes as parameters.

use super::choices::Baseline;
use crate::{
    ir::{
        kernel::{Dynamic, Kernel},
        plan::{Plan, Work},
    },
    origin::Origin,
};
use rustc_hash::FxBuildHasher;
use std::{hash::BuildHasher, sync::Arc};

pub(super) fn generalize(plan: &mut Plan, baseline: &Baseline) {
    plan.is_dynamic = true;
    for step in &mut plan.steps {
        if let Work::Kernel(kernel, _) = &mut step.work
            && !baseline.kernels.contains(&identity(kernel))
        {
            let columns = !baseline.rows.contains(&row_identity(kernel, &step.origins));
            Arc::make_mut(kernel).dynamic = Some(Dynamic { columns });
        }
    }
}

impl Baseline {
    pub fn of(first: &Plan) -> Baseline {
        let mut baseline = Baseline { unrolled: first.unrolled, ..Baseline::default() };
        for step in &first.steps {
            if let Work::Kernel(kernel, _) = &step.work {
                baseline.kernels.insert(identity(kernel));
                baseline.rows.insert(row_identity(kernel, &step.origins));
            }
        }
        baseline
    }
}

/// The same for kernels that differ only in what is always a parameter.
fn identity(kernel: &Kernel) -> u64 {
    FxBuildHasher.hash_one((kernel.domain.columns(), &kernel.values, &kernel.stores, &kernel.arguments))
}

fn row_identity(kernel: &Kernel, origins: &[Origin]) -> u64 {
    FxBuildHasher.hash_one((kernel.domain.columns(), origins))
}
