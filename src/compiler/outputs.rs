//! Takes a program, and gives the nodes that its plan stores and the inputs that may be donated to it.
//!
//! A Rust local lives to the end of its scope, so many values look wanted that will never be read. One that is a view
//! or a cheap map of something costly stays pending, and the costly ancestor is stored in its place.

use crate::graph::{Op, Program, Recorded, Source};

/// How many nodes a value that stays pending may have to redo.
const LAZY_NODES: usize = 24;
/// A view may keep alive a source this many times its size. Past that it is copied out.
const VIEW_SLACK: usize = 8;
/// Storing this many elements in vain costs less than a second plan that stores them after all.
const SMALL: usize = 1 << 14;

pub(super) struct Selection {
    /// By node.
    pub stored: Vec<bool>,
    /// By input: nothing can read it after this plan.
    pub released: Vec<bool>,
}

pub(super) fn select(program: &Program) -> Selection {
    let mut selector = Selector { program, outlives: vec![false; program.nodes.len()] };
    for (id, node) in program.nodes.iter().enumerate() {
        let Some(op) = node.op() else {
            selector.outlives[id] = node.held;
            continue;
        };
        if !node.held && !node.root {
            continue;
        }
        let sources = selector.sources(id, &mut { LAZY_NODES });
        let is_cheap_later =
            || op.is_fill() || selector.may_die_unread(node, &sources) || selector.saves_work(node, &sources);
        let stays_pending = op.is_view() || (!node.root && is_cheap_later());
        for source in if stays_pending { sources } else { vec![id] } {
            selector.outlives[source] = true;
        }
    }
    let nodes = || program.nodes.iter().zip(&selector.outlives);
    Selection {
        stored: nodes().map(|(node, &outlives)| outlives && node.op().is_some()).collect(),
        released: nodes().filter(|(node, _)| matches!(node.source, Source::Input { .. })).map(|(_, o)| !o).collect(),
    }
}

struct Selector<'a> {
    program: &'a Program,
    outlives: Vec<bool>,
}

impl Selector<'_> {
    /// A large map of what is kept anyway may be a temporary of the statement that reads. If a second plan meets it, it
    /// is not.
    fn may_die_unread(&self, node: &Recorded, sources: &[usize]) -> bool {
        !node.passed_over && node.numel() > SMALL && sources.iter().all(|&source| self.outlives[source])
    }

    /// Storing what the plan computes anyway is less work than storing a map of it. A single number is likely to be read.
    fn saves_work(&self, node: &Recorded, sources: &[usize]) -> bool {
        node.numel() > 1 && sources.iter().any(|&source| self.program.nodes[source].op().is_some())
    }

    /// The nodes with the fewest bytes from which this one can be had cheaply; perhaps itself.
    fn sources(&self, id: usize, budget: &mut usize) -> Vec<usize> {
        let node = &self.program.nodes[id];
        let room = match node.op() {
            _ if self.outlives[id] => return vec![id],
            Some(op) if op.is_fill() || op == Op::Iota => return Vec::new(),
            Some(op) if op.is_view() && *budget > 0 => VIEW_SLACK * node.bytes(),
            Some(Op::Map(_)) if *budget > 0 => node.bytes() + node.bytes() / 8,
            _ => return vec![id],
        };
        *budget -= 1;
        let mut sources: Vec<usize> = node.inputs.iter().flat_map(|&input| self.sources(input, budget)).collect();
        sources.sort_unstable();
        sources.dedup();
        let extra = sources.iter().filter(|&&source| !self.outlives[source]);
        let bytes: usize = extra.map(|&source| self.program.nodes[source].bytes()).sum();
        if bytes <= room + 64 { sources } else { vec![id] }
    }
}
