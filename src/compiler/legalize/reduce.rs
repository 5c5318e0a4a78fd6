//! Takes a reduction over any dimensions, and gives one of the three that kernels do, chosen by the source's layout.

use super::Legalizer;
use crate::{
    dtype::DType,
    graph::Value,
    ir::{
        op::{Axes, Combiner},
        tensor::{NodeId, Op, View},
    },
    layout::{self, Sizes},
};

/// A reduction down this few rows is unrolled.
const SERIAL_EXTENT: usize = 32;
/// Rows that are made of runs this short, as a group's channels are in each pixel, would use a part of each cache line. So
/// the runs are first added to each other.
const SHORT_RUN: usize = 16;
/// Fewer rows than this cannot keep a device busy, so long ones are cut into pieces.
const FEW_ROWS: usize = 64;
const LONG_ROW: usize = 1 << 15;
const PIECE: usize = 4096;
const WINDOW_DEPTH: usize = 6;

impl Legalizer<'_> {
    pub(super) fn reduce(&mut self, combiner: Combiner, axes: Axes, source: NodeId) -> NodeId {
        let node = &self.graph[source];
        let (order, shape) = (node.memory_order(), node.shape.clone());
        let (reduced, kept): (Sizes, Sizes) = order.iter().copied().partition(|&dim| axes.contains(dim));
        let extent = axes.extent(&shape);
        let outputs = node.numel() / extent;
        let along_rows = order.iter().rfind(|&&dim| shape[dim] > 1).is_none_or(|&dim| axes.contains(dim));
        // Reading so little across the grain costs less than a second kernel.
        let small = node.numel() <= self.target.launch_cost;

        let outer: Axes = order
            .iter()
            .rev()
            .skip_while(|&&dim| axes.contains(dim) || shape[dim] == 1)
            .copied()
            .filter(|&dim| axes.contains(dim))
            .collect();
        let run = extent / outer.extent(&shape);
        if along_rows && !small && run <= SHORT_RUN && outer.extent(&shape) > SERIAL_EXTENT {
            let columns = self.reduce(combiner, outer, source);
            return self.reduce(combiner, axes, columns);
        }

        let order = [&kept[..], &reduced[..]].concat();
        let permuted = self.graph.permute(source, &order);
        let rows = self.graph.reshape(permuted, &[outputs, extent]);
        // The CPU's vectors would run along a window of a few elements, with an index for each.
        let across_windows =
            self.target.gpu.is_none() && self.unrolls(extent) && self.has_windows(source, WINDOW_DEPTH);
        let result = if (along_rows && !across_windows) || (small && !self.unrolls(extent)) {
            self.reduce_rows(combiner, rows)
        } else {
            self.reduce_columns(combiner, rows)
        };
        let sizes: Sizes = order.iter().map(|&dim| if axes.contains(dim) { 1 } else { shape[dim] }).collect();
        let result = self.graph.reshape(result, &sizes);
        self.graph.permute(result, &layout::inverse(&order))
    }

    /// Whether it is made of sliding windows, by at most so many maps and views.
    fn has_windows(&self, id: NodeId, depth: usize) -> bool {
        let node = &self.graph[id];
        match node.op {
            Op::View(View::Unfold { .. }) => true,
            Op::View(_) | Op::Map(_) if depth > 0 => {
                node.inputs.iter().any(|&input| self.has_windows(input, depth - 1))
            }
            _ => false,
        }
    }

    fn unrolls(&self, length: usize) -> bool {
        length <= SERIAL_EXTENT
            && self.choices.baseline.as_ref().is_none_or(|first| first.unrolled.terms >> length & 1 == 1)
    }

    fn fold_rows(&mut self, op: Op, source: NodeId) -> NodeId {
        let shape = [self.graph[source].shape[0], 1];
        self.graph.add(op, &[source], &shape, self.graph[source].dtype, layout::row_major(&shape))
    }

    pub(super) fn reduce_rows(&mut self, combiner: Combiner, source: NodeId) -> NodeId {
        let [rows, columns] = [0, 1].map(|dim| self.graph[source].shape[dim]);
        if rows >= FEW_ROWS || columns <= LONG_ROW {
            return self.fold_rows(Op::RowReduce(combiner), source);
        }
        let mut lengths = [PIECE, PIECE / 2, PIECE / 4].into_iter().chain((PIECE / 4..2 * PIECE).rev());
        let length = lengths.find(|length| columns % length == 0).unwrap_or(PIECE);
        let pieces = columns.div_ceil(length);
        let padded = self.expand(&[source], |source| pad(&source[0], pieces * length, combiner));
        let cut = self.graph.reshape(padded, &[rows * pieces, length]);
        let partials = self.fold_rows(Op::RowReduce(combiner), cut);
        let partials = self.graph.reshape(partials, &[rows, pieces]);
        self.reduce_rows(combiner, partials)
    }

    /// `source` is `[outputs, extent]` with the outputs next to each other in memory.
    fn reduce_columns(&mut self, combiner: Combiner, source: NodeId) -> NodeId {
        let [columns, rows] = [0, 1].map(|dim| self.graph[source].shape[dim]);
        if self.unrolls(rows) {
            self.unrolled.terms |= 1 << rows;
            return self.fold_rows(Op::SerialReduce(combiner), source);
        }
        let rows_per_chunk = match self.target.gpu.map(|gpu| gpu.multiprocessors) {
            // Some four workgroups for each multiprocessor, where a workgroup takes about a thousand columns.
            Some(count) => rows.div_ceil((4 * count / columns.div_ceil(1024)).max(1)).max(16),
            None => (8192 / columns).clamp(32, 1024),
        };
        let shape = [rows.div_ceil(rows_per_chunk), columns];
        let (grid, dtype) = (self.graph.permute(source, &[1, 0]), self.graph[source].dtype);
        let partials = self.graph.add(Op::SplitReduce(combiner), &[grid], &shape, dtype, layout::row_major(&shape));
        let partials = self.graph.permute(partials, &[1, 0]);
        match self.target.gpu {
            Some(_) if !self.unrolls(shape[0]) => self.fold_rows(Op::RowReduce(combiner), partials),
            None if shape[0] == 1 && !self.unrolls(1) => partials,
            _ => self.reduce_columns(combiner, partials),
        }
    }
}

/// Lengthens the rows with the combiner's identity.
fn pad(rows: &Value, length: usize, combiner: Combiner) -> Value {
    let padded = rows.slice(1, 0, 1, length);
    if combiner == Combiner::Sum || length == rows.shape[1] {
        return padded;
    }
    let real = Value::constant(1, &rows.shape[1..], DType::Bool, rows.device).slice(0, 0, 1, length);
    real.select(&padded, &rows.literal(combiner.identity(rows.dtype)))
}
