//! Tensor IR: the order of nodes, their shapes and dtypes, and that views lie within their buffers.

use super::{Verdict, agree, map_types, view_within};
use crate::{
    dtype::DType,
    ir::tensor::{Graph, Node, NodeId, Op, View},
    layout,
};
use rustc_hash::FxHashSet;
use smallvec::SmallVec;

impl Graph {
    pub fn verify(&self) -> Verdict {
        for id in 0..self.nodes.len() {
            self.verify_node(id).map_err(|fault| format!("%{id}: {fault}"))?;
        }
        let mut taken = FxHashSet::default();
        for (at, output) in self.outputs.iter().enumerate() {
            let Some(node) = self.nodes.get(output.node) else { return Err(format!("output {at} is no node")) };
            let is_own = !matches!(node.op, Op::Input(_)) && !node.is_view() && taken.insert(node.alias.0);
            ensure!(is_own, "output {at} has no memory of its own");
            ensure!(node.bytes() == output.bytes, "output {at} has {} bytes, not {}", node.bytes(), output.bytes);
        }
        Ok(())
    }

    fn verify_node(&self, id: NodeId) -> Verdict {
        let node = &self[id];
        ensure!(node.inputs.iter().all(|&input| input < id), "it does not follow its inputs");
        let inputs: SmallVec<[&Node; 4]> = node.inputs.iter().map(|&input| &self[input]).collect();
        if let Op::Call(_) = node.op {
            let results = self.results.get(&id).map_or(&[][..], |results| results);
            ensure!(!results.is_empty(), "it has no results");
            let is_readable = |node: &Node| node.strided.is_some() || matches!(node.op, Op::Scalar(_));
            let is_strided = |&id: &NodeId| self.nodes.get(id).is_some_and(is_readable);
            ensure!(node.inputs.iter().chain(results).all(is_strided), "an operand is not a strided view");
            return Ok(());
        }
        let reads_call = inputs.iter().any(|input| matches!(input.op, Op::Call(_)));
        ensure!(reads_call == (node.op == Op::Result), "results, and only they, read a call");
        ensure!(shapes_fit(node, &inputs), "its shape does not follow from its inputs");
        dtypes(node, &inputs)?;

        let Some((base, offset)) = node.strided else { return Ok(()) };
        let owner = self.nodes.get(base).and_then(|base| Some((self.nodes.get(base.alias.0)?, base.alias.1)));
        let Some((owner, start)) = owner.filter(|_| base <= id) else { return Err("its base is no node".into()) };
        ensure!(owner.dtype == node.dtype, "it is a view of {}", owner.dtype);
        view_within(&node.shape, &node.strides, start + offset, owner.numel())
    }
}

fn shapes_fit(node: &Node, inputs: &[&Node]) -> bool {
    let (shape, rank) = (&node.shape[..], node.shape.len());
    let stretches = |input: &Node| layout::broadcast(&input.shape, shape).is_some_and(|both| *both == *shape);
    // Along each dimension but `free`.
    let each = |input: &Node, free: Option<u8>, holds: fn(&usize, &usize) -> bool| {
        let is_free = |dim: usize| free == Some(dim as u8);
        let sizes_hold = || (0..rank).all(|dim| is_free(dim) || holds(&input.shape[dim], &shape[dim]));
        input.shape.len() == rank && free.is_none_or(|dim| usize::from(dim) < rank) && sizes_hold()
    };
    let are_numbers = |inputs: &[&Node]| inputs.iter().all(|input| input.shape.is_empty());
    match (node.op, inputs) {
        (Op::Input(_) | Op::Scalar(_) | Op::Constant(_) | Op::Iota | Op::Given, _) => inputs.is_empty(),
        (Op::Random, _) => inputs.len() == 1 && are_numbers(inputs),
        (Op::Map(_), _) => inputs.iter().all(|input| stretches(input)),
        (Op::Concat { dim }, _) => {
            inputs.iter().all(|part| each(part, Some(dim), usize::eq))
                && shape.get(usize::from(dim)) == Some(&inputs.iter().map(|part| part.shape[usize::from(dim)]).sum())
        }
        (Op::InPlaceConcat, _) => {
            let is_inside = |part: &Node| {
                let steps = part.shape.iter().zip(&part.strides).map(|(&size, stride)| (size as i64 - 1) * stride);
                part.alias.1 + steps.sum::<i64>() < node.numel() as i64
            };
            inputs.iter().all(|part| part.op == Op::Part && part.alias.0 == node.alias.0 && is_inside(part))
                && inputs.iter().map(|part| part.numel()).sum::<usize>() == node.numel()
        }
        (Op::Call(_), _) => true,
        // All the rest have a source.
        (_, []) => false,
        (Op::View(View::Slice { dim, .. }), [source, start @ ..]) => {
            each(source, Some(dim), usize::eq) && start.len() <= 1 && are_numbers(start)
        }
        (Op::Gather { dim }, [source, rest @ ..]) => {
            each(source, Some(dim), usize::ge) && matches!(rest, [index, _ticket] if *index.shape == *shape)
        }
        (Op::Scatter { dim, .. }, [base, rest @ ..]) => {
            *base.shape == *shape
                && matches!(rest, [index, source, _] if index.shape == source.shape && each(source, Some(dim), usize::le))
        }
        (Op::Assign, [base, rest @ ..]) => rest.split_first().is_some_and(|(source, starts)| {
            let partial = source.shape.iter().zip(shape).filter(|(own, whole)| own < whole).count();
            *base.shape == *shape && each(source, None, usize::le) && starts.len() == partial && are_numbers(starts)
        }),
        // And nothing else.
        (_, [_, _, ..]) => false,
        (Op::View(View::Reshape), [source]) => source.numel() == node.numel(),
        (Op::View(View::Expand), [source]) => stretches(source),
        (Op::View(View::Permute(order)), [source]) => {
            let sizes = order.order(rank).into_iter().map(|dim| source.shape.get(dim));
            source.shape.len() == rank && sizes.eq(shape.iter().map(Some))
        }
        (Op::View(View::Unfold { dim, .. }), [source]) => {
            let (dim, sizes) = (usize::from(dim), &source.shape);
            dim < sizes.len()
                && rank > sizes.len()
                && sizes[..dim] == shape[..dim]
                && sizes[dim + 1..] == shape[dim + 2..]
        }
        (Op::RowReduce(_) | Op::SerialReduce(_), [source]) => matches!(*source.shape, [rows, _] if shape == [rows, 1]),
        (Op::SplitReduce(_), [source]) => rank == 2 && each(source, Some(0), usize::eq),
        (Op::Copy | Op::Part, [source]) => *source.shape == *shape,
        (Op::Result, [_]) => true,
        (Op::Strided, [base]) => base.op == Op::Result && node.strided.is_some(),
    }
}

/// The number of inputs is known to be right, except in a map.
fn dtypes(node: &Node, inputs: &[&Node]) -> Verdict {
    let dtypes: SmallVec<[DType; 4]> = inputs.iter().map(|input| input.dtype).collect();
    let like = |values: &[DType]| values.iter().all(|&dtype| agree(dtype, node.dtype));
    let integers = |values: &[DType]| values.iter().all(|dtype| dtype.is_integer());
    let fits = match node.op {
        Op::Map(op) => return map_types(op, &dtypes, node.dtype),
        Op::Input(_) | Op::Scalar(_) | Op::Constant(_) | Op::Iota | Op::Call(_) | Op::Result | Op::Given => true,
        Op::Random => integers(&dtypes) && node.dtype.is_integer(),
        Op::View(_) | Op::Gather { .. } => like(&dtypes[..1]) && integers(&dtypes[1..]),
        Op::Scatter { .. } => like(&[dtypes[0], dtypes[2]]) && integers(&[dtypes[1], dtypes[3]]),
        Op::Assign => like(&dtypes[..2]) && integers(&dtypes[2..]),
        Op::Concat { .. } | Op::InPlaceConcat | Op::Part | Op::Copy | Op::Strided => like(&dtypes),
        Op::RowReduce(_) | Op::SerialReduce(_) | Op::SplitReduce(_) => like(&dtypes),
    };
    ensure!(fits, "it cannot make {} of {dtypes:?}", node.dtype);
    Ok(())
}
