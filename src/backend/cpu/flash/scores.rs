//! From products to scores: the call's region, compiled for mixed tiles and for plain ones.

use super::{
    super::fused::{Patch, RegionProgram},
    blocks::{CHUNK, Sizes, TILE},
};
use crate::{
    backend::{Bindings, Fault},
    ir::{
        flash::Term,
        kernel::{Instr, Kernel, Uniformity},
        op::MapOp,
        plan::{Call, Region},
    },
};

pub(in super::super) struct Scorers {
    pub(super) mixed: Scorer,
    pub(super) plain: Scorer,
}

/// Overwrites products with their scores, and writes the slopes beside them if the call has any.
pub(super) struct Scorer {
    pub program: RegionProgram,
    /// The score is the product times a scalar, and the slope is a scalar.
    only_scales: bool,
}

impl Scorers {
    pub fn new(call: &Call) -> Scorers {
        let region = call.region.as_ref().expect("attention has a region");
        let [mixed, plain] = [Term::Score, Term::PlainScore].map(|term| Scorer::new(region, term, Sizes::new(call)));
        Scorers { mixed, plain }
    }

    pub fn host_bytes(&self) -> usize {
        size_of::<Scorers>() + self.mixed.program.host_bytes() + self.plain.program.host_bytes()
    }
}

impl Scorer {
    fn new(region: &Region, term: Term, sizes: Sizes) -> Scorer {
        let kernel = &region.kernel;
        let passed = (0..kernel.arguments.len()).filter(|&at| region.arguments[at].is_none());
        let (terms, given): (Vec<usize>, Vec<usize>) = passed.partition(|&at| kernel.writes(at));
        let (score, slope) = (*terms.get(term as usize).unwrap_or(&terms[0]), terms.get(Term::Slope as usize).copied());
        let only_scales =
            is_scaled(kernel, score, &given) && slope.is_none_or(|slope| is_scalar(kernel, stored(kernel, slope)));
        let buffers =
            given.iter().map(|&product| (product, 0)).chain([(score, 0)]).chain(slope.map(|slope| (slope, 1)));
        let program = RegionProgram::new(region, buffers.collect(), sizes.pitch(), [sizes.group_rows(), CHUNK], TILE);
        Scorer { program, only_scales }
    }

    /// The scale and the slope, if they are all that there is to it.
    pub fn factors(&self, bindings: &Bindings, faults: &[Fault]) -> Option<[f32; 2]> {
        self.only_scales.then(|| {
            let [mut scale, mut slope] = [[1.0]; 2];
            let patch = Patch { rows: 0..1, columns: 0..1, buffers: [&mut scale, &mut slope] };
            self.program.run(patch, bindings, faults);
            [scale[0], slope[0]]
        })
    }
}

fn stored(kernel: &Kernel, argument: usize) -> usize {
    kernel.stores.iter().find(|store| store.argument == argument).expect("the argument is written").value
}

fn is_scalar(kernel: &Kernel, reg: usize) -> bool {
    kernel.values[reg].uniformity == Uniformity::Scalar
}

/// Whether a result is the product, or that times a scalar.
fn is_scaled(kernel: &Kernel, result: usize, given: &[usize]) -> bool {
    let is_product = |reg: usize| {
        !is_scalar(kernel, reg)
            && matches!(kernel.values[reg].instr, Instr::Load { argument, .. } if given.contains(&argument))
    };
    let score = stored(kernel, result);
    match &kernel.values[score].instr {
        Instr::Map(MapOp::Mul, factors) => {
            factors.iter().any(|&reg| is_product(reg)) && factors.iter().any(|&reg| is_scalar(kernel, reg))
        }
        _ => is_product(score),
    }
}
