//! Takes a matmul, and gives a call whose operands the library reads well, or a reduction that fuses.

use super::{
    Legalizer,
    calls::{cut, is_aligned_row_major},
};
use crate::{
    dtype::DType,
    graph::Value,
    ir::{
        op::{Axes, Combiner, Contraction, Grouping, Routine},
        plan::Operand,
        tensor::{Node, NodeId, NodeIds, Op, View},
    },
    layout::{self, Sizes},
    target::{Factors, Support},
};

/// A long line that must grow is made whole cache lines.
const WIDE_LINE: usize = 64;
/// From this many multiplications on, and with no size below `PADDED_SIZE`, aligning the lines is worth a copy.
const PADDED_PRODUCTS: usize = 1 << 28;
const PADDED_SIZE: usize = 24;
/// A vector times a matrix is one kernel, however the matrix lies, if it has up to this many launches' worth of elements.
const ONE_KERNEL_LAUNCHES: usize = 32;

impl Legalizer<'_> {
    pub(super) fn matmul(&mut self, tf32: bool, inputs: &[NodeId], shape: &[usize], dtype: DType) -> NodeId {
        let (source, has_bias) = (self.graph[inputs[0]].dtype, inputs.len() == 3);
        let rank = shape.len();
        let sizes = [shape[rank - 2], self.graph[inputs[0]].shape[rank - 1], shape[rank - 1]];
        let is_reduction = !source.is_float() || (!self.choices.eager && sizes.contains(&1));
        if has_bias && (is_reduction || source.computed_in() != DType::F32) {
            return self.with_bias_apart(tf32, inputs, dtype);
        }
        if is_reduction {
            return self.sum_of_products(inputs, shape, dtype);
        }
        let ([rows, terms, _], outputs) = (sizes, layout::numel(shape));
        let along_terms = self.lies_along_rows(inputs[0]) && !self.lies_along_rows(inputs[1]);
        let support = |along_terms| {
            self.target.libraries.matmul(Factors { dtype: source, tf32, outputs, rows, terms, along_terms })
        };
        let batches = layout::numel(&shape[..rank - 2]);
        let splits =
            source == DType::F32 && !tf32 && self.target.gpu.is_some_and(|gpu| gpu.splits_floats(batches, sizes));
        let (routine, line) = match (support(along_terms), support(true)) {
            _ if splits => (Routine::Generated(Contraction::Matmul), 1),
            (Support::Generated(line), _) => (Routine::Generated(Contraction::Matmul), line),
            // One transposed copy serves all of a loop's steps.
            (_, Support::Generated(_))
                if self.loops.invariants.contains(&inputs[1]) && self.lies_along_rows(inputs[0]) =>
            {
                let mut inputs = NodeIds::from_slice(inputs);
                let order: Sizes = (0..rank - 2).chain([rank - 1, rank - 2]).collect();
                inputs[1] = self.graph.copy(inputs[1], layout::dense(&self.graph[inputs[1]].shape, &order));
                return self.matmul(tf32, &inputs, shape, dtype);
            }
            (Support::Aligned(line), _) => (Routine::Matmul { tf32 }, line),
            (Support::None | Support::Widened, _) => return self.in_f32(tf32, inputs, dtype),
        };
        // A generated product adds a matrix in its epilogue.
        if matches!(routine, Routine::Generated(_)) && has_bias && self.graph[inputs[2]].shape.len() > 1 {
            return self.with_bias_apart(tf32, inputs, dtype);
        }
        let (operands, wide) = self.matrices(inputs, shape, sizes, line);
        if (has_bias || source.is_half()) && self.is_refused(routine, &operands) {
            return if has_bias { self.with_bias_apart(tf32, inputs, dtype) } else { self.in_f32(tf32, inputs, dtype) };
        }
        let result = self.call(routine, &operands, &[(wide.clone(), dtype, layout::row_major(&wide))]);
        self.expand(&result, |result| cut(&result[0], shape))
    }

    pub(super) fn grouped_matmul(&mut self, grouping: Grouping, inputs: &[NodeId], shape: &[usize]) -> NodeId {
        let [a, b] = [0, 1].map(|at| self.readable_matrices(inputs[at], 1));
        let routine = self.own_routine(Contraction::GroupedMatmul(grouping));
        let (ends, dtype) = (self.readable(inputs[2], is_aligned_row_major), self.graph[a].dtype);
        self.call(routine, &[a, b, ends], &[(shape.into(), dtype, layout::row_major(shape))])[0]
    }

    pub(super) fn packed_matmul(&mut self, contraction: Contraction, inputs: &[NodeId], shape: &[usize]) -> NodeId {
        let operands = [0, 1].map(|at| self.readable(inputs[at], is_aligned_row_major));
        let routine = self.own_routine(contraction);
        self.call(routine, &operands, &[(shape.into(), DType::F32, layout::row_major(shape))])[0]
    }

    /// For a product that no GPU's library has.
    fn own_routine(&self, contraction: Contraction) -> Routine {
        if self.target.gpu.is_some() { Routine::Generated(contraction) } else { contraction.routine() }
    }

    fn lies_along_rows(&self, id: NodeId) -> bool {
        self.graph[id].memory_order().last() == Some(&(self.graph[id].shape.len() - 1))
    }

    /// Matrices that are read transposed are copied as they lie, which is quicker, and may serve another call too.
    fn readable_matrices(&mut self, id: NodeId, line: usize) -> NodeId {
        let (node, fits) = (&self.graph[id], |node: &Node| is_matrices(node) && has_aligned_lines(node, line));
        if let (Op::View(View::Permute(order)), None) = (node.op, node.strided) {
            let (source, order) = (node.inputs[0], order.order(node.shape.len()));
            if order[..order.len() - 2].iter().enumerate().all(|(at, &dim)| at == dim) {
                let source = self.readable(source, fits);
                let transposed = self.graph.permute(source, &order);
                return self.readable(transposed, fits);
            }
        }
        self.readable(id, fits)
    }

    fn with_bias_apart(&mut self, tf32: bool, inputs: &[NodeId], dtype: DType) -> NodeId {
        let wide = dtype.computed_in();
        self.expand(inputs, |x| (x[0].matmul(&x[1], None, wide, tf32) + x[2].cast(wide)).cast(dtype))
    }

    fn in_f32(&mut self, tf32: bool, inputs: &[NodeId], dtype: DType) -> NodeId {
        self.expand(inputs, |x| {
            let bias = x.get(2).map(Value::widened);
            x[0].widened().matmul(&x[1].widened(), bias.as_ref(), DType::F32, tf32).cast(dtype)
        })
    }

    /// The call's operands and its result's shape, with lines padded to a multiple of `line` where that pays.
    fn matrices(
        &mut self,
        inputs: &[NodeId],
        shape: &[usize],
        [m, k, n]: [usize; 3],
        line: usize,
    ) -> (Vec<NodeId>, Sizes) {
        let rank = shape.len();
        let pays = m.min(k).min(n) >= PADDED_SIZE && layout::numel(shape).saturating_mul(k) >= PADDED_PRODUCTS;
        let line = if pays { line } else { 1 };
        let (a_rows, b_rows) = (self.lies_along_rows(inputs[0]), self.lies_along_rows(inputs[1]));
        let aligned = |size: usize, is_line: bool| match is_line && !size.is_multiple_of(line) {
            true => size.next_multiple_of(if size > 16 * WIDE_LINE { WIDE_LINE } else { line }),
            false => size,
        };
        let (wide_m, wide_k, wide_n) = (aligned(m, !a_rows), aligned(k, a_rows || !b_rows), aligned(n, true));
        let sized = |rows, columns| -> Sizes { shape[..rank - 2].iter().copied().chain([rows, columns]).collect() };
        let mut operands = Vec::new();
        for (&input, shape) in inputs.iter().zip([sized(wide_m, wide_k), sized(wide_k, wide_n)]) {
            let padded = self.pad(input, &shape);
            operands.push(self.readable_matrices(padded, line));
        }
        if let Some(&bias) = inputs.get(2) {
            let wide = &[wide_m, wide_n][2 - self.graph[bias].shape.len()..];
            // The sum of earlier products is still there with its padding.
            let padded = match self.graph[bias].strided {
                Some((base, 0))
                    if *self.graph[base].shape == *wide && self.graph[base].strides == self.graph[bias].strides =>
                {
                    base
                }
                _ => self.expand(&[bias], |bias| cut(&bias[0], wide)),
            };
            operands.push(self.readable(padded, is_aligned_row_major));
        }
        (operands, sized(wide_m, wide_n))
    }

    /// The node in a larger shape, with zeros in the rest.
    fn pad(&mut self, id: NodeId, shape: &[usize]) -> NodeId {
        let node = &self.graph[id];
        if *node.shape == *shape {
            return id;
        }
        // A gradient is read both as it is and transposed, from one copy.
        if let Op::View(View::Permute(order)) = node.op {
            let order = order.order(shape.len());
            let unpermuted: Sizes = layout::inverse(&order).iter().map(|&dim| shape[dim]).collect();
            let source = self.pad(node.inputs[0], &unpermuted);
            return self.graph.permute(source, &order);
        }
        if let Some(&known) = self.padded.get(&(id, shape.into())) {
            return known;
        }
        let (last, dtype, order) = (shape.len() - 1, node.dtype, node.memory_order());
        // As a part of a concatenation, the node keeps its own size, and so is written by the kernel that makes it.
        let padded = if node.shape[..last] == shape[..last] && order[last] == last && shape[last] > WIDE_LINE {
            let rest = layout::resized(shape, last, shape[last] - node.shape[last]);
            let zeros = self.graph.generate(Op::Constant(0), &[], &rest, dtype);
            self.graph.concat_in_place(last, &[id, zeros], shape)
        } else {
            let padded = self.expand(&[id], |source| cut(&source[0], shape));
            self.graph.copy(padded, layout::dense(shape, &order))
        };
        self.padded.insert((id, shape.into()), padded);
        padded
    }

    fn sum_of_products(&mut self, inputs: &[NodeId], shape: &[usize], dtype: DType) -> NodeId {
        let (rank, outputs) = (shape.len(), layout::numel(shape));
        let (has_one_row, k) = (shape[rank - 2] == 1, self.graph[inputs[0]].shape[rank - 1]);
        // `[.., m, n, k]`, laid out as the larger operand is.
        let products = self.expand(inputs, |x| {
            let with_one_at = |x: Value, dim: usize| x.reshape(&[&x.shape[..dim], &[1], &x.shape[dim..]].concat());
            let (a, b) = (with_one_at(x[0].widened(), rank - 1), with_one_at(x[1].widened().t(), rank - 2));
            if has_one_row { b * a } else { a * b }
        });
        let is_small = outputs * k <= ONE_KERNEL_LAUNCHES * self.target.launch_cost;
        let sums = if k == 1 {
            products
        } else if has_one_row && is_small && k <= outputs.max(1024) {
            let rows = self.graph.reshape(products, &[outputs, k]);
            self.reduce_rows(Combiner::Sum, rows)
        } else {
            self.reduce(Combiner::Sum, Axes::one(rank), products)
        };
        self.expand(&[sums], |sums| sums[0].reshape(shape).cast(dtype))
    }
}

fn is_matrices(node: &Node) -> bool {
    Operand::leading_dimension(&node.shape, &node.strides).is_some() && node.strides.iter().all(|&stride| stride >= 0)
}

fn has_aligned_lines(node: &Node, line: usize) -> bool {
    let steps = node.strides.iter().zip(&node.shape).filter(|(stride, size)| **stride > 1 && **size > 1);
    let mut starts = steps.map(|(stride, _)| *stride).chain(node.strided.map(|(_, offset)| offset));
    starts.all(|elements| elements % line as i64 == 0)
}
