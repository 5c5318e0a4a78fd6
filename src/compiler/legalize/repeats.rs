//! Takes a program, and gives the matmuls and convolutions that are done again though they repeat an earlier one.
//!
//! Merging a repeat keeps the first result alive until then. A loop that recomputes one product gains by that. A second pass
//! over many chunks, each recomputed so as not to be kept, would keep them all.

use crate::{
    graph::{Op, Program},
    target::Target,
};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

pub(super) struct Repeats {
    /// By recorded node: its last user, through any views.
    last_uses: Vec<usize>,
    /// By op and legal operands: the recorded node that has the result, and the last use of that or of a repeat.
    latest: FxHashMap<(Op, SmallVec<[usize; 3]>), (usize, usize)>,
    /// Those that have taken some of the room.
    kept: FxHashSet<usize>,
    /// The bytes that may yet be kept past their last use: at first, enough for any one result.
    room: usize,
}

fn is_product(op: Op) -> bool {
    matches!(op, Op::Matmul { .. } | Op::Convolution(..))
}

impl Repeats {
    pub fn new(program: &Program, stored: &[bool], target: &Target) -> Repeats {
        let mut last_uses: Vec<usize> = stored.iter().map(|&stored| if stored { usize::MAX } else { 0 }).collect();
        for (id, node) in program.nodes.iter().enumerate().rev() {
            let until = if node.op().is_some_and(Op::is_view) { last_uses[id] } else { id };
            node.inputs.iter().for_each(|&input| last_uses[input] = last_uses[input].max(until));
        }
        let products = program.nodes.iter().filter(|node| node.op().is_some_and(is_product));
        let largest = products.map(|node| node.bytes()).max().unwrap_or(0);
        let room = largest.max(target.spare_bytes);
        Repeats { last_uses, latest: FxHashMap::default(), kept: FxHashSet::default(), room }
    }

    /// Called on the recorded nodes in order.
    pub fn is_redone(&mut self, id: usize, op: Op, operands: &[usize], bytes: usize) -> bool {
        if !is_product(op) {
            return false;
        }
        let (holder, last_use) = self.latest.entry((op, operands.into())).or_insert((id, id));
        let is_revived = *last_use < id && !self.kept.contains(holder);
        *last_use = self.last_uses[id].max(*last_use);
        if is_revived && bytes > self.room {
            *holder = id;
            return true;
        }
        if is_revived {
            self.room -= bytes;
            self.kept.insert(*holder);
        }
        false
    }
}
