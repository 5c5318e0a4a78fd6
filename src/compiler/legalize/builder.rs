//! Takes ops one by one, and gives their nodes in tensor IR, with repeats merged and layouts chosen.

use crate::{
    device::Device,
    dtype::DType,
    graph::{self, Value},
    ir::{
        op::{Permutation, Routine},
        tensor::{Graph, MAX_DEPTH, Node, NodeId, NodeIds, Op, Region, Stored, View},
    },
    layout::{self, Sizes, Strides},
    origin::Origin,
};
use rustc_hash::FxHashMap;
use smallvec::smallvec;

/// The most parts that one kernel is expected to make.
const NESTED_PARTS: usize = 4;

pub(super) struct Builder {
    graph: Graph,
    /// Given to the nodes that are added.
    pub origin: Origin,
    /// Otherwise a call is made anew, and takes the place of any that it repeats.
    pub merges_calls: bool,
    /// By node: what the chain of views that ends there adds to the depth of lowering.
    view_depths: Vec<usize>,
    known: FxHashMap<(Op, NodeIds, Sizes, DType, Strides), NodeId>,
}

impl std::ops::Index<NodeId> for Builder {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.graph[id]
    }
}

impl Builder {
    /// With room for this many nodes.
    pub fn new(nodes: usize) -> Builder {
        let graph = Graph { nodes: Vec::with_capacity(nodes), ..Graph::default() };
        let known = FxHashMap::with_capacity_and_hasher(nodes, Default::default());
        Builder { graph, origin: Origin::current(), merges_calls: true, view_depths: Vec::with_capacity(nodes), known }
    }

    pub fn finish(mut self, outputs: Vec<Stored>) -> Graph {
        self.graph.nodes.iter_mut().for_each(|node| node.dtype = node.dtype.in_kernels());
        Graph { outputs, ..self.graph }
    }

    /// What stands for a node while a composite is expanded.
    pub fn stand_in(&self, id: NodeId) -> Value {
        Value::leaf(graph::Op::Placeholder(id), &self[id].shape, self[id].dtype, Device::Cpu)
    }

    /// Adds what a call will give its region.
    pub fn push_given(&mut self, shape: &[usize]) -> NodeId {
        let id = self.push(Op::Given, &[], shape, DType::F32, layout::row_major(shape));
        self.graph.nodes[id].strided = None;
        id
    }

    /// Gives a call that was pushed its results and its region.
    pub fn complete(&mut self, call: NodeId, results: NodeIds, region: Region) {
        self.graph.results.insert(call, results);
        self.graph.regions.insert(call, region);
    }

    /// Adds a node that is distinct from all others.
    pub fn push(&mut self, op: Op, inputs: &[NodeId], shape: &[usize], dtype: DType, strides: Strides) -> NodeId {
        let id = self.graph.nodes.len();
        let (inputs, shape, origin) = (NodeIds::from_slice(inputs), Sizes::from_slice(shape), self.origin);
        self.view_depths.push(0);
        self.graph.nodes.push(Node {
            op,
            inputs,
            shape,
            dtype,
            strides,
            strided: Some((id, 0)),
            alias: (id, 0),
            origin,
        });
        id
    }

    /// Adds a node, or finds the one that computes the same.
    pub fn add(&mut self, op: Op, inputs: &[NodeId], shape: &[usize], dtype: DType, strides: Strides) -> NodeId {
        let key = (op, NodeIds::from_slice(inputs), Sizes::from_slice(shape), dtype, strides.clone());
        if let Some(&id) = self.known.get(&key).filter(|_| self.merges_calls || !matches!(op, Op::Call(_))) {
            return id;
        }
        let id = self.push(op, inputs, shape, dtype, strides);
        self.known.insert(key, id);
        id
    }

    /// Adds a node that is computed from its position alone, and so has no layout to pass on.
    pub fn generate(&mut self, op: Op, inputs: &[NodeId], shape: &[usize], dtype: DType) -> NodeId {
        let id = self.add(op, inputs, shape, dtype, smallvec![0; shape.len()]);
        self.graph.nodes[id].strided = None;
        id
    }

    /// Adds a node whose order of dimensions is that of the first operand that spans the most of them.
    pub fn compute(&mut self, op: Op, inputs: &[NodeId], shape: &[usize], dtype: DType) -> NodeId {
        let strides = self.strides_like(inputs, shape);
        self.add(op, inputs, shape, dtype, strides)
    }

    pub fn strides_like(&self, operands: &[NodeId], shape: &[usize]) -> Strides {
        let spans = |node: &Node, dim: usize| node.shape[dim] > 1 && node.strides[dim] != 0;
        let spanned = |node: &&Node| (0..shape.len()).filter(|&dim| spans(node, dim)).count();
        let models = operands.iter().map(|&id| &self[id]).filter(|node| node.shape.len() == shape.len());
        let Some(model) = models.rev().max_by_key(spanned) else { return layout::row_major(shape) };
        let mut order = model.memory_order();
        // A dimension that the model is repeated along follows the one before it, as a window follows its axis.
        for dim in (0..shape.len()).filter(|&dim| shape[dim] > 1 && !spans(model, dim)) {
            order.retain(|other| *other != dim);
            let before = (0..dim).rfind(|&other| shape[other] > 1);
            order.insert(order.iter().position(|&other| Some(other) == before).map_or(0, |at| at + 1), dim);
        }
        layout::dense(shape, &order)
    }

    pub fn copy(&mut self, source: NodeId, strides: Strides) -> NodeId {
        let (shape, dtype) = (self[source].shape.clone(), self[source].dtype);
        self.add(Op::Copy, &[source], &shape, dtype, strides)
    }

    /// A copy that nothing else shares.
    pub fn private_copy(&mut self, source: NodeId) -> NodeId {
        let (shape, dtype) = (self[source].shape.clone(), self[source].dtype);
        self.push(Op::Copy, &[source], &shape, dtype, self[source].dense_strides())
    }

    pub fn reshape(&mut self, source: NodeId, shape: &[usize]) -> NodeId {
        match &self[source] {
            node if *node.shape == *shape => source,
            node if node.op == Op::View(View::Reshape) => self.reshape(node.inputs[0], shape),
            _ => self.view(View::Reshape, &[source], shape),
        }
    }

    pub fn permute(&mut self, source: NodeId, order: &[usize]) -> NodeId {
        let node = &self[source];
        if let Op::View(View::Permute(first)) = node.op {
            let first = first.order(order.len());
            return self.permute(node.inputs[0], &order.iter().map(|&dim| first[dim]).collect::<Sizes>());
        }
        if order.is_sorted() {
            return source;
        }
        let shape: Sizes = order.iter().map(|&dim| node.shape[dim]).collect();
        self.view(View::Permute(Permutation::new(order)), &[source], &shape)
    }

    /// `inputs` is the source and, for a slice whose start varies, that scalar.
    pub fn view(&mut self, view: View, inputs: &[NodeId], shape: &[usize]) -> NodeId {
        let mut inputs = NodeIds::from_slice(inputs);
        if self.view_depths[inputs[0]] >= MAX_DEPTH / 2 {
            inputs[0] = self.copy(inputs[0], self[inputs[0]].dense_strides());
        }
        let source = &self[inputs[0]];
        let (strides, shift) = view_strides(view, source, shape);
        let shift = shift.filter(|_| inputs.len() == 1);
        let strided = source.strided.zip(shift).map(|((base, offset), shift)| (base, offset + shift));
        let depth = self.view_depths[inputs[0]];
        let id = self.add(Op::View(view), &inputs, shape, source.dtype, strides);
        self.graph.nodes[id].strided = strided;
        self.view_depths[id] = depth + self[id].depth();
        id
    }

    pub fn strided_view(&mut self, base: NodeId, offset: i64, shape: &[usize], strides: Strides) -> NodeId {
        let id = self.push(Op::Strided, &[base], shape, self[base].dtype, strides);
        self.graph.nodes[id].strided = Some((base, offset));
        id
    }

    /// The concatenation as one strided view, if its parts already lie one after another in a library's result.
    pub fn adjoining(&mut self, dim: usize, parts: &[NodeId], shape: &[usize]) -> Option<NodeId> {
        let (first, (base, start)) = (&self[parts[0]], self[parts[0]].strided?);
        let mut strides = first.strides.clone();
        if first.shape[dim] == 1 {
            strides[dim] = self[*parts.get(1)?].strided?.1 - start;
        }
        let mut next = start;
        let adjoin = parts.iter().map(|&id| &self[id]).all(|part| {
            let fits = part.strided == Some((base, next)) && layout::same_strides(&part.shape, &part.strides, &strides);
            next += part.shape[dim] as i64 * strides[dim];
            fits
        });
        (adjoin && strides[dim] > 0 && self[base].op == Op::Result)
            .then(|| self.strided_view(base, start, shape, strides))
    }

    /// Writes into a copy of the base. When nothing else needs the base, memory planning makes that copy free.
    pub fn update(&mut self, op: Op, inputs: &[NodeId]) -> NodeId {
        let mut inputs = NodeIds::from_slice(inputs);
        inputs[0] = self.private_copy(inputs[0]);
        let base = &self[inputs[0]];
        let (shape, dtype, strides) = (base.shape.clone(), base.dtype, base.strides.clone());
        let id = self.push(op, &inputs, &shape, dtype, strides);
        self.graph.nodes[id].alias = (inputs[0], 0);
        id
    }

    /// Each part is written straight to its place in the whole.
    pub fn concat_in_place(&mut self, dim: usize, sources: &[NodeId], shape: &[usize]) -> NodeId {
        self.concat_with_strides(dim, sources, shape, self.strides_like(sources, shape))
    }

    pub fn concat_with_strides(&mut self, dim: usize, sources: &[NodeId], shape: &[usize], strides: Strides) -> NodeId {
        let (stride, dtype) = (strides[dim], self[sources[0]].dtype);
        let (mut parts, mut start) = (Vec::new(), 0);
        for &source in sources {
            for (source, offset, strides) in self.pieces(source, &strides) {
                let part = self.push(Op::Part, &[source], &self[source].shape.clone(), dtype, strides);
                parts.push((part, start * stride + offset));
            }
            start += self[source].shape[dim] as i64;
        }
        let whole =
            self.push(Op::InPlaceConcat, &parts.iter().map(|part| part.0).collect::<NodeIds>(), shape, dtype, strides);
        parts.into_iter().for_each(|(part, offset)| self.graph.nodes[part].alias = (whole, offset));
        whole
    }

    /// What to write, at which offset and with which strides, so that the source lies with these. One that was itself
    /// concatenated in place gives its own parts, so that their kernel stores them twice and no other has to copy them.
    fn pieces(&self, source: NodeId, strides: &Strides) -> Vec<(NodeId, i64, Strides)> {
        let node = &self[source];
        let is_whole = |base: NodeId| {
            let inner = &self[base];
            inner.op == Op::InPlaceConcat && inner.inputs.len() <= NESTED_PARTS && inner.numel() == node.numel()
        };
        match node.strided {
            Some((base, 0)) if is_whole(base) && layout::same_strides(&node.shape, &node.strides, strides) => {
                let parts = self[base].inputs.iter().map(|&part| &self[part]);
                parts.map(|part| (part.inputs[0], part.alias.1, part.strides.clone())).collect()
            }
            _ => vec![(source, 0, strides.clone())],
        }
    }

    /// Gives a call's results. It has its first one's shape and dtype, which the operands do not always fix.
    pub fn call(
        &mut self,
        routine: Routine,
        operands: &[NodeId],
        (shape, dtype): (&[usize], DType),
        add_results: impl FnOnce(&mut Builder, NodeId) -> NodeIds,
    ) -> NodeIds {
        let call = self.add(Op::Call(routine), operands, shape, dtype, Strides::new());
        if !self.graph.results.contains_key(&call) {
            let results = add_results(self, call);
            self.graph.results.insert(call, results);
        }
        self.graph.results[&call].clone()
    }
}

/// A view's strides and, if they describe it exactly, how far its first element is from the source's.
fn view_strides(view: View, source: &Node, shape: &[usize]) -> (Strides, Option<i64>) {
    let mut strides = source.strides.clone();
    let inside = |dim: usize, index: i64| (0..source.shape[dim] as i64).contains(&index);
    let last = |dim: usize| shape[dim] as i64 - 1;
    match view {
        View::Reshape => match layout::reshaped(&source.shape, &strides, shape) {
            Some(strides) => (strides, Some(0)),
            None => (layout::row_major(shape), None),
        },
        View::Expand => {
            let kept = source.shape.iter().zip(strides).map(|(&size, stride)| if size == 1 { 0 } else { stride });
            (std::iter::repeat_n(0, shape.len() - source.shape.len()).chain(kept).collect(), Some(0))
        }
        View::Permute(order) => (order.order(shape.len()).iter().map(|&dim| strides[dim]).collect(), Some(0)),
        View::Slice { dim, start, step } => {
            let (dim, stride) = (dim as usize, strides[dim as usize]);
            let exact = inside(dim, start) && inside(dim, start + last(dim) * step);
            strides[dim] = if exact { stride * step } else { stride };
            (strides, exact.then_some(start * stride))
        }
        View::Unfold { dim, step, dilation } => {
            let (dim, stride) = (dim as usize, strides[dim as usize]);
            let (across, within) = (last(dim) * step, last(dim + 1) * dilation);
            strides[dim] = stride * step;
            strides.insert(dim + 1, stride * dilation);
            (strides, [across, within, across + within].iter().all(|&corner| inside(dim, corner)).then_some(0))
        }
    }
}
