//! A line for each node, such as `%2 = sub %0, %1: f32[4, 8]`, and then one for each output.

use super::{constant, names, tensor_type};
use crate::ir::tensor::{Graph, Node, Op, View};
use std::fmt::{self, Display};

impl Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (id, node) in self.nodes.iter().enumerate() {
            write!(f, "%{id} = {}", name(node))?;
            if !node.inputs.is_empty() {
                write!(f, " {}", names(&node.inputs))?;
            }
            if let Some(region) = self.regions.get(&id) {
                write!(f, " with {}", names(&region.results))?;
            }
            if !matches!(node.op, Op::Call(_)) {
                // The strides of any other are only a hint.
                let strides = if node.strided.is_some() { &node.strides[..] } else { &[] };
                write!(f, ": {}", tensor_type(node.dtype, &node.shape, strides))?;
            }
            let mut owners = node.strided.into_iter().chain([node.alias]);
            if let Some((owner, offset)) = owners.find(|(owner, _)| *owner != id) {
                write!(f, " in %{owner}")?;
                if offset != 0 {
                    write!(f, " from {offset}")?;
                }
            }
            writeln!(f)?;
        }
        self.outputs.iter().enumerate().try_for_each(|(at, output)| writeln!(f, "output {at} = %{}", output.node))
    }
}

fn name(node: &Node) -> String {
    match node.op {
        Op::Input(index) => format!("input {index}"),
        Op::Scalar(index) => format!("scalar {index}"),
        Op::Constant(bits) => constant(bits, node.dtype),
        Op::Iota => "iota".into(),
        Op::Random => "random".into(),
        Op::Map(op) => op.to_string(),
        Op::View(View::Reshape) => "reshape".into(),
        Op::View(View::Expand) => "expand".into(),
        Op::View(View::Permute(order)) => format!("permute {:?}", order.order(node.shape.len())),
        Op::View(View::Slice { dim, start, step }) => format!("slice dim {dim} start {start} step {step}"),
        Op::View(View::Unfold { dim, step, dilation }) => format!("unfold dim {dim} step {step} dilation {dilation}"),
        Op::Gather { dim } => format!("gather dim {dim}"),
        Op::Scatter { dim, merge } => format!("{merge} dim {dim}"),
        Op::Assign => "assign".into(),
        Op::Concat { dim } => format!("concat dim {dim}"),
        Op::RowReduce(combiner) => format!("row_reduce {combiner}"),
        Op::SerialReduce(combiner) => format!("serial_reduce {combiner}"),
        Op::SplitReduce(combiner) => format!("split_reduce {combiner}"),
        Op::Copy => "copy".into(),
        Op::Part => "part".into(),
        Op::InPlaceConcat => "in_place_concat".into(),
        Op::Call(routine) => format!("call {routine}"),
        Op::Given => "given".into(),
        Op::Result => "result".into(),
        Op::Strided => "strided".into(),
    }
}
