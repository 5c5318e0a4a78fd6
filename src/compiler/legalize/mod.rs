//! Takes a program, and gives tensor IR: composites expanded, repeats merged, and each op in the form that a kernel takes.

mod attention;
mod builder;
mod calls;
mod cast;
mod concat;
mod fp8;
mod library;
mod matmul;
mod reduce;
mod repeats;
mod samples;
mod scatter;
mod solver;
mod time_loop;

use super::choices::Choices;
use crate::{
    dtype::DType,
    graph::{self, Program, Source, Value},
    ir::{
        op::{Contraction, MapOp},
        plan::{Refusal, Unrolled},
        tensor::{Graph, NodeId, NodeIds, Op, Stored, View},
    },
    layout::{self, Sizes, Strides},
    target::Target,
};
use builder::Builder;
use repeats::Repeats;
use rustc_hash::{FxHashMap, FxHashSet};

pub(super) struct Legalized {
    pub graph: Graph,
    pub unrolled: Unrolled,
    /// Those of the choices' that made a difference.
    pub refusals: Vec<Refusal>,
}

struct Legalizer<'a> {
    graph: Builder,
    target: &'a Target,
    choices: &'a Choices,
    /// By a node of `f32` and a half: its cast, perhaps in another shape.
    rounded: FxHashMap<(NodeId, DType), NodeId>,
    /// The copies of matrices with zeros added, by source and shape.
    padded: FxHashMap<(NodeId, Sizes), NodeId>,
    /// By attention and operands: its call's results, unless it is decomposed.
    attended: FxHashMap<(graph::Attention, NodeIds), Option<NodeIds>>,
    /// By their parts.
    tile_maps: FxHashMap<[NodeId; 3], NodeId>,
    loops: time_loop::Loops,
    unrolled: Unrolled,
    refusals: Vec<Refusal>,
}

/// `stored` says by recorded node whether it is an output.
pub(super) fn legalize(program: &Program, stored: &[bool], target: &Target, choices: &Choices) -> Legalized {
    let needed = program.needed_by(stored);
    let (graph, (rounded, padded, attended, tile_maps, loops, unrolled, refusals)) =
        (Builder::new(program.nodes.len()), Default::default());
    let mut legalizer =
        Legalizer { graph, target, choices, rounded, padded, attended, tile_maps, loops, unrolled, refusals };
    let (mut legal, is_sample) = (vec![NodeId::MAX; program.nodes.len()], samples::samples(program));
    let mut repeats = Repeats::new(program, stored, target);
    let (mut outputs, mut taken) = (Vec::new(), FxHashSet::default());
    for (id, recorded) in program.nodes.iter().enumerate().filter(|(id, _)| needed[*id]) {
        let (graph, shape, dtype) = (&mut legalizer.graph, &recorded.shape, recorded.dtype);
        graph.origin = recorded.origin;
        let mut inputs: NodeIds = recorded.inputs.iter().map(|&input| legal[input]).collect();
        legal[id] = match recorded.source {
            Source::Input { index, ref strides } => graph.push(Op::Input(index), &[], shape, dtype, strides.clone()),
            Source::Op { op: graph::Op::Scalar(_), scalar: Some(scalar) } => {
                graph.generate(Op::Scalar(scalar), &[], shape, dtype)
            }
            Source::Op { op, scalar } => {
                inputs.extend(scalar.map(|scalar| graph.generate(Op::Scalar(scalar), &[], &[], DType::I64)));
                graph.merges_calls = !repeats.is_redone(id, op, &inputs);
                legalizer.op(op, &inputs, shape, dtype)
            }
        };
        if is_sample[id] {
            legal[id] = legalizer.graph.private_copy(legal[id]);
        }
        if stored[id] {
            let (node, strides) = legalizer.own_memory(legal[id], &taken);
            taken.insert(node);
            outputs.push(Stored { recorded: id, node, strides, bytes: recorded.bytes(), is_asked: recorded.root });
        }
    }
    Legalized { graph: legalizer.graph.finish(outputs), unrolled: legalizer.unrolled, refusals: legalizer.refusals }
}

impl Legalizer<'_> {
    fn op(&mut self, op: graph::Op, inputs: &[NodeId], shape: &[usize], dtype: DType) -> NodeId {
        use graph::Op as Recorded;
        if let Some(id) = self.fp8(op, inputs, shape, dtype) {
            return id;
        }
        if matches!((op, inputs.len()), (Recorded::Gather { .. }, 2) | (Recorded::Scatter { .. }, 3)) {
            // An expansion's indices are its own and in range, so nothing is ever reported under this ticket.
            let ticket = self.graph.generate(Op::Constant(0), &[], &[], DType::I64);
            return self.op(op, &[inputs, &[ticket]].concat(), shape, dtype);
        }
        let graph = &mut self.graph;
        match op {
            Recorded::Constant(bits) => graph.generate(Op::Constant(bits), inputs, shape, dtype),
            Recorded::Iota => graph.generate(Op::Iota, inputs, shape, dtype),
            Recorded::Random => graph.generate(Op::Random, inputs, shape, dtype),
            Recorded::Placeholder(id) => id,
            Recorded::Scalar(_) => unreachable!("a run-time scalar is an argument, and an expansion has none"),
            Recorded::Map(MapOp::Cast) => self.cast(inputs[0], shape, dtype),
            Recorded::Map(map) => graph.compute(Op::Map(map), inputs, shape, dtype),
            Recorded::Reshape => graph.reshape(inputs[0], shape),
            Recorded::Permute(order) => graph.permute(inputs[0], &order.order(shape.len())),
            Recorded::Expand => graph.view(View::Expand, inputs, shape),
            Recorded::Slice { dim, start, step } => graph.view(View::Slice { dim, start, step }, inputs, shape),
            Recorded::Unfold { dim, step, dilation } => graph.view(View::Unfold { dim, step, dilation }, inputs, shape),
            Recorded::Contiguous => graph.copy(inputs[0], layout::row_major(shape)),
            Recorded::Reduce { combiner, axes } => self.reduce(combiner, axes, inputs[0]),
            Recorded::Gather { dim } => graph.compute(Op::Gather { dim }, inputs, shape, dtype),
            Recorded::Scatter { dim, merge } => scatter::scatter(graph, Op::Scatter { dim, merge }, inputs),
            Recorded::Assign => graph.update(Op::Assign, inputs),
            Recorded::Concat { dim } => self.concat(dim, inputs, shape),
            Recorded::Matmul { tf32 } => self.matmul(tf32, inputs, shape, dtype),
            Recorded::GroupedMatmul(grouping) => self.grouped_matmul(grouping, inputs, shape),
            Recorded::Unpack(packing) => self.expand(inputs, |inputs| {
                packing.rows(inputs, &Value::positions(shape[0], 0, 2, inputs[0].device), shape[1]).cast(dtype)
            }),
            Recorded::PackedMatmul { packing, is_backward } => {
                self.packed_matmul(Contraction::PackedMatmul { packing, is_backward }, inputs, shape)
            }
            Recorded::Attention(attention, part) => self.attention(attention, part, inputs),
            Recorded::Convolution(convolution, part) => self.convolution(convolution, part, inputs, shape),
            Recorded::Scan(combiner) => self.scan(combiner, inputs[0]),
            Recorded::Argsort { descending } => self.argsort(descending, inputs[0], shape),
            Recorded::Select { rank } => self.select(rank, inputs[0], shape),
            Recorded::Solver(solver) => self.solver(solver, inputs, dtype),
            Recorded::Fourier(fourier) => self.fourier(fourier, inputs[0], shape),
            Recorded::Loop { body, result } => self.time_loop(body, result as usize, inputs, shape),
            Recorded::Custom(source) => self.custom(source, inputs, shape, dtype),
            Recorded::Composite(composite) => self.expand(inputs, |inputs| (composite.expand)(inputs).cast(dtype)),
        }
    }

    /// Legalises what `build` records on stand-ins for these nodes.
    fn expand(&mut self, inputs: &[NodeId], build: impl FnOnce(&[Value]) -> Value) -> NodeId {
        let result = build(&inputs.iter().map(|&id| self.graph.stand_in(id)).collect::<Vec<_>>());
        self.splice(&result, &mut FxHashMap::default())
    }

    fn splice(&mut self, value: &Value, spliced: &mut FxHashMap<u64, NodeId>) -> NodeId {
        if let Some(&id) = spliced.get(&value.sequence) {
            return id;
        }
        let (op, inputs) = value.pending().expect("an expansion is built from stand-ins and constants");
        let inputs: NodeIds = inputs.iter().map(|input| self.splice(input, spliced)).collect();
        let id = self.op(op, &inputs, &value.shape, value.dtype);
        spliced.insert(value.sequence, id);
        id
    }

    /// A node with memory of its own that holds exactly these elements, and their strides in it.
    fn own_memory(&mut self, id: NodeId, taken: &FxHashSet<NodeId>) -> (NodeId, Strides) {
        let node = &self.graph[id];
        let strides = node.dense_strides();
        let fills = |base: NodeId| {
            let owner = &self.graph[base];
            !matches!(owner.op, Op::Input(_)) && !taken.contains(&base) && owner.numel() == node.numel()
        };
        match node.strided {
            Some((base, 0)) if fills(base) && layout::same_strides(&node.shape, &node.strides, &strides) => {
                (base, strides)
            }
            _ => (self.graph.private_copy(id), strides),
        }
    }
}
