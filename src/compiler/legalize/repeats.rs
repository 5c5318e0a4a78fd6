//! Takes a program, and gives the ops whose products are made again, though they repeat earlier ones.
//!
//! Merging a repeat keeps the first result alive until then. A loop that recomputes one product gains by that. But a second
//! pass over many chunks would keep them all, as the gradients of decomposed attention would keep every layer's scores.

use crate::{
    graph::{Op, Program},
    ir::{op::AttentionPart, tensor::NodeIds},
    target::Target,
};
use rustc_hash::FxHashMap;

/// Results that an eager run would have freed may be kept up to this share of its peak.
const KEPT_SHARE: usize = 2;

pub(super) struct Repeats<'a> {
    program: &'a Program,
    /// By recorded node: its last user, through any views.
    last_uses: Vec<usize>,
    /// By op and operands: the last use of its result so far.
    products: FxHashMap<(Op, NodeIds), usize>,
    /// By its operands: where an attention was made whose gradients have yet to start.
    attended: FxHashMap<NodeIds, usize>,
    /// For each result that was kept past its last use: where its repeat is, and the bytes of all before it.
    kept: Vec<(usize, usize)>,
    kept_bytes: usize,
    /// The most bytes that may be kept at once.
    room: usize,
}

fn is_product(op: Op) -> bool {
    matches!(op, Op::Matmul { .. } | Op::PackedMatmul { .. } | Op::Convolution(..))
}

impl<'a> Repeats<'a> {
    pub fn new(program: &'a Program, stored: &[bool], target: &Target) -> Repeats<'a> {
        let mut last_uses: Vec<usize> =
            stored.iter().map(|&is_stored| if is_stored { stored.len() } else { 0 }).collect();
        for (id, node) in program.nodes.iter().enumerate().rev() {
            let until = if node.op().is_some_and(Op::is_view) { last_uses[id] } else { id };
            node.inputs.iter().for_each(|&input| last_uses[input] = last_uses[input].max(until));
        }
        let room = (eager_peak(program, &last_uses) / KEPT_SHARE).max(target.spare_bytes);
        let (products, attended, kept) = Default::default();
        Repeats { program, last_uses, products, attended, kept, kept_bytes: 0, room }
    }

    /// Called on the recorded nodes in order, each with its operands in tensor IR.
    pub fn is_redone(&mut self, id: usize, op: Op, operands: &[usize]) -> bool {
        let node = &self.program.nodes[id];
        match op {
            Op::Attention(attention, AttentionPart::Stats | AttentionPart::Output) => {
                self.attended.insert(operands[..attention.operands()].into(), id);
                false
            }
            Op::Attention(attention, _) => {
                let [queries, keys] = [0, 1].map(|at| &self.program.nodes[node.inputs[at]].shape);
                let scores = [queries[0], queries[1], queries[2], keys[2], node.dtype.computed_in().size()];
                let bytes = scores.into_iter().fold(1, usize::saturating_mul);
                self.attended
                    .remove(&operands[..attention.operands()])
                    .is_some_and(|made| !self.try_keep(bytes, made, id))
            }
            _ if is_product(op) => {
                let last_use = self.products.entry((op, operands.into())).or_insert(id);
                let earlier = std::mem::replace(last_use, self.last_uses[id].max(*last_use));
                earlier < id && !self.try_keep(node.bytes(), earlier, id)
            }
            _ => false,
        }
    }

    /// One result at a time may be kept whatever its size.
    fn try_keep(&mut self, bytes: usize, from: usize, until: usize) -> bool {
        let first_overlapping = self.kept.get(self.kept.partition_point(|&(repeat, _)| repeat <= from));
        let others = first_overlapping.map(|&(_, before)| self.kept_bytes - before);
        let fits = others.is_none_or(|others| others.saturating_add(bytes) <= self.room);
        if fits {
            self.kept.push((until, self.kept_bytes));
            self.kept_bytes = self.kept_bytes.saturating_add(bytes);
        }
        fits
    }
}

/// Of the values that the program computes.
fn eager_peak(program: &Program, last_uses: &[usize]) -> usize {
    let (mut freed, mut alive, mut peak) = (vec![0; last_uses.len() + 1], 0, 0);
    for (id, node) in program.nodes.iter().enumerate() {
        let is_computed = node.op().is_some_and(|op| !op.is_view() && !op.is_fill());
        let bytes = if is_computed { node.bytes() as u128 } else { 0 };
        freed[last_uses[id].max(id)] += bytes;
        peak = peak.max(alive + bytes);
        alive = alive + bytes - freed[id];
    }
    usize::try_from(peak).unwrap_or(usize::MAX)
}
