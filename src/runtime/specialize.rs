//! Keeps a program whose sizes vary from run to run, as with batches of many lengths, from compiling kernels for each.
//!
//! A family is the programs that the same lines record for the same state. Its first sizes get static kernels. Any
//! others get dynamic ones, until they come so often that static ones pay after all.

use crate::{
    compiler::Baseline,
    graph::{Op, Program},
    ir::plan::Plan,
};
use lru::LruCache;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use std::{
    hash::{BuildHasher, Hash},
    num::NonZero,
    sync::Arc,
};

const FAMILIES: NonZero<usize> = NonZero::new(512).unwrap();
/// Sizes that make up this many of a window of a family's runs get static kernels after all.
const SETTLED_RUNS: usize = 32;
const WINDOW: usize = 128;
const STATIC_SIZES: usize = 64;

/// Which family a program is of, and which of its sizes it has.
#[derive(Clone, Copy)]
pub(crate) struct Variant {
    family: u64,
    sizes: u64,
}

pub(crate) struct Specializer(LruCache<u64, Family, FxBuildHasher>);

struct Family {
    static_sizes: Vec<u64>,
    baseline: Arc<Baseline>,
    /// By sizes: the runs of dynamic plans in this window.
    runs: FxHashMap<u64, usize>,
}

impl Specializer {
    pub fn new() -> Specializer {
        Specializer(LruCache::with_hasher(FAMILIES, FxBuildHasher))
    }

    /// What to compile against, unless these sizes get static kernels.
    pub fn baseline(&self, Variant { family, sizes }: Variant) -> Option<Arc<Baseline>> {
        self.0
            .peek(&family)
            .filter(|family| !family.static_sizes.contains(&sizes))
            .map(|family| family.baseline.clone())
    }

    /// Tells it of a plan that was built.
    pub fn note(&mut self, Variant { family, sizes }: Variant, plan: &Plan) {
        let first =
            || Family { static_sizes: vec![sizes], baseline: Arc::new(Baseline::of(plan)), runs: FxHashMap::default() };
        self.0.get_or_insert(family, first);
    }

    /// Counts a run of a dynamic plan. Gives whether it is time to compile its program again, with static kernels.
    pub fn has_settled(&mut self, Variant { family, sizes }: Variant) -> bool {
        let Some(family) = self.0.get_mut(&family) else { return false };
        if family.runs.values().sum::<usize>() >= WINDOW {
            family.runs.clear();
        }
        let runs = family.runs.entry(sizes).or_default();
        *runs += 1;
        if *runs >= SETTLED_RUNS && !family.static_sizes.contains(&sizes) {
            family.static_sizes.truncate(STATIC_SIZES - 1);
            family.static_sizes.push(sizes);
        }
        family.static_sizes.contains(&sizes)
    }
}

impl Variant {
    pub fn of(program: &Program) -> Variant {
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
