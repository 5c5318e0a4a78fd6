//! Keeps a program whose sizes vary from run to run, as with batches of many lengths, from compiling kernels for each.
//!
//! A family is the programs that the same lines record for the same state. Its first sizes get kernels that are
//! fitted to them. At any others, a kernel that is not one of those is made general: its sizes are arguments.

use super::{Capabilities, Domain, Kernel, Plan, Program, Work};
use crate::graph::Op;
use lru::LruCache;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use std::{
    hash::{BuildHasher, Hash},
    num::NonZero,
};

const FAMILIES: NonZero<usize> = NonZero::new(512).unwrap();
/// Sizes that make up this many of a window of a family's runs are fitted after all.
const SETTLED_RUNS: usize = 32;
const WINDOW: usize = 128;
const FITTED_SIZES: usize = 64;

/// Which family a program is of, and which of its sizes it has.
#[derive(Clone, Copy)]
pub(crate) struct Variant {
    family: u64,
    sizes: u64,
}

pub(crate) struct Families(LruCache<u64, Family, FxBuildHasher>);

struct Family {
    fitted: Vec<u64>,
    /// Those of its first plan, and the lengths of the reductions that it unrolls.
    kernels: FxHashSet<u64>,
    unrolled: u64,
    /// By sizes: the runs of general plans in this window.
    runs: FxHashMap<u64, usize>,
}

impl Families {
    pub fn new() -> Families {
        Families(LruCache::with_hasher(FAMILIES, FxBuildHasher))
    }

    pub fn plan(&mut self, program: &Program, capabilities: Capabilities) -> Plan {
        if !capabilities.is_gpu() {
            return Plan::new(program, capabilities);
        }
        let variant = Variant::of(program);
        if capabilities.ragged {
            return Plan::new(program, capabilities).generalised(variant, |_| true);
        }
        let Some(family) = self.0.get(&variant.family) else {
            let plan = Plan::new(program, capabilities);
            self.0.put(variant.family, Family::new(&plan, variant.sizes));
            return plan;
        };
        if family.fitted.contains(&variant.sizes) {
            return Plan::new(program, capabilities);
        }
        let plan = Plan::new(program, Capabilities { unrolled: family.unrolled, ragged: true, ..capabilities });
        plan.generalised(variant, |kernel| !family.kernels.contains(&identity(kernel)))
    }

    /// Counts a run of a general plan. Gives whether it is time to plan its program again, and so to fit it.
    pub fn has_settled(&mut self, Variant { family, sizes }: Variant) -> bool {
        let Some(family) = self.0.get_mut(&family) else { return false };
        if family.runs.values().sum::<usize>() >= WINDOW {
            family.runs.clear();
        }
        let runs = family.runs.entry(sizes).or_default();
        *runs += 1;
        if *runs >= SETTLED_RUNS && !family.fitted.contains(&sizes) {
            family.fitted.truncate(FITTED_SIZES - 1);
            family.fitted.push(sizes);
        }
        family.fitted.contains(&sizes)
    }
}

impl Family {
    fn new(first: &Plan, sizes: u64) -> Family {
        let kernels = first.steps.iter().filter_map(|step| match &step.work {
            Work::Kernel(kernel, _) => Some(identity(kernel)),
            Work::Call(_) => None,
        });
        Family { fitted: vec![sizes], kernels: kernels.collect(), unrolled: first.unrolled, runs: FxHashMap::default() }
    }
}

impl Variant {
    fn of(program: &Program) -> Variant {
        let (inputs, recorded): (Vec<_>, Vec<_>) = program.nodes.iter().partition(|node| node.op().is_none());
        // A step is asked for the next value of each parameter, so another model on the same lines is another family.
        let given: FxHashSet<&[usize]> = inputs.iter().map(|node| &*node.shape).collect();
        let asked = || recorded.iter().filter(|node| node.asked);
        let state = asked().map(|node| &*node.shape).filter(|shape| given.contains(shape));
        let state = if asked().count() > 1 { of_set(state) } else { 0 };
        // A view comes and goes with the sizes, as a slice of the whole is none. A size of one changes the kernels' very
        // form, and tells decoding a token from reading a prompt.
        let computed = recorded.iter().filter(|node| !node.op().is_some_and(Op::is_view));
        let ones = |shape: &[usize]| shape.iter().fold(1u32, |ones, &size| ones << 1 | u32::from(size == 1));
        let lines = of_set(computed.map(|node| (node.origin, node.dtype, ones(&node.shape))));
        Variant { family: lines ^ state.rotate_left(32), sizes: of_set(program.nodes.iter().map(|node| &node.shape)) }
    }
}

/// The same whatever the items' order, and however often each occurs.
fn of_set(items: impl Iterator<Item = impl Hash>) -> u64 {
    let mut hashes: Vec<u64> = items.map(|item| FxBuildHasher.hash_one(item)).collect();
    hashes.sort_unstable();
    hashes.dedup();
    FxBuildHasher.hash_one(hashes)
}

/// The same for kernels that differ only in what is always an argument.
fn identity(kernel: &Kernel) -> u64 {
    let columns = if let Domain::Grid { columns, .. } = kernel.domain { Some(columns) } else { None };
    FxBuildHasher.hash_one((columns, &kernel.values, &kernel.stores, &kernel.arguments))
}

impl Plan {
    fn generalised(mut self, variant: Variant, varies: impl Fn(&Kernel) -> bool) -> Plan {
        for step in &mut self.steps {
            if let Work::Kernel(kernel, _) = &mut step.work {
                kernel.is_general = varies(kernel);
            }
        }
        Plan { ragged: Some(variant), ..self }
    }
}
