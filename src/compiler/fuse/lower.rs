//! Takes a group of fusion roots, and gives their kernel, inlining all that lies between them and the roots that they read.

use crate::{
    dtype::DType,
    ir::{
        index::{Atom, Index, Reg, Var},
        kernel::{Definition, Domain, Effect, Instr, Kernel, Store, Uniformity},
        op::{MapOp, slice_starts},
        tensor::{Graph, Node, NodeId, Op, Region, View},
    },
    layout,
    origin::Origin,
};
use rustc_hash::FxHashMap;

/// What a pointer of the kernel points at: `offset` elements into a stored node or a scalar argument.
pub(super) struct Argument {
    pub node: NodeId,
    pub offset: i64,
    dtype: DType,
}

/// Serves one kernel after another, so that its tables are allocated once. The public ones are the latest kernel's.
pub(super) struct Lowering<'a> {
    graph: &'a Graph,
    is_root: &'a [bool],
    /// Set in a region: the only nodes that it loads.
    captures: Option<&'a [NodeId]>,
    rows: usize,
    columns: usize,
    values: Vec<Definition>,
    stores: Vec<Store>,
    pub arguments: Vec<Argument>,
    pub origins: Vec<Origin>,
    /// This kernel's own roots. Partitioning has made sure that each is read only where it was computed.
    roots: FxHashMap<NodeId, Reg>,
    inlined: FxHashMap<(NodeId, Vec<Index>), Reg>,
    defined: FxHashMap<(Instr, DType), Reg>,
}

/// The node over whose elements a root's threads range.
pub(super) fn domain_node(graph: &Graph, root: NodeId) -> &Node {
    let node = &graph[root];
    match node.op {
        Op::RowReduce(_) | Op::SplitReduce(_) => &graph[node.inputs[0]],
        Op::Assign => &graph[node.inputs[1]],
        Op::Scatter { .. } => &graph[node.inputs[2]],
        _ => node,
    }
}

impl<'a> Lowering<'a> {
    pub fn new(graph: &'a Graph, is_root: &'a [bool]) -> Lowering<'a> {
        let (values, stores, arguments, origins, roots, inlined, defined) = Default::default();
        Lowering {
            graph,
            is_root,
            captures: None,
            rows: 0,
            columns: 0,
            values,
            stores,
            arguments,
            origins,
            roots,
            inlined,
            defined,
        }
    }

    /// Each root comes with whether it is written to memory.
    pub fn kernel(&mut self, domain: Domain, extent: usize, roots: impl Iterator<Item = (NodeId, bool)>) -> Kernel {
        self.start(domain, extent);
        roots.for_each(|(id, stored)| self.root(id, stored));
        self.finish(domain)
    }

    /// The same for roots that read a call's result where it is made. That is the first argument, and is stored through
    /// another if it must be.
    pub fn epilogue(
        &mut self,
        (result, stored): (NodeId, bool),
        roots: impl Iterator<Item = (NodeId, bool)>,
    ) -> Kernel {
        let (elements, dtype) = (self.graph[result].numel(), self.graph[result].dtype);
        self.start(Domain::Flat, elements);
        let address = Index::var(Var::Column, elements);
        let value = self.load(result, address.clone(), dtype);
        roots.for_each(|(id, stored)| self.root(id, stored));
        if stored {
            let argument = self.argument(result, 0, dtype);
            self.stores.push(Store { argument, address, value, effect: Effect::Element });
        }
        self.finish(Domain::Flat)
    }

    /// A call's region. Each result is stored to an argument of its own, whose node is the call.
    pub fn region(&mut self, call: NodeId) -> Kernel {
        let (Region { shape, results, captures }, inputs) = (&self.graph.regions[&call], &self.graph[call].inputs);
        let (&columns, outer) = shape.split_last().expect("a region has columns");
        let domain = Domain::Rows { columns, chunks: None };
        self.start(domain, layout::numel(outer));
        self.captures = Some(&inputs[inputs.len() - captures..]);
        let (row, column) = (Index::var(Var::Row, self.rows), Index::var(Var::Column, columns));
        let address = row.clone() * columns as i64 + column.clone();
        let at = [row.coordinate(outer, &layout::row_major(outer)), vec![column]].concat();
        for &result in results {
            let (value, argument) = (self.broadcast(result, &at), self.argument(call, 0, self.graph[result].dtype));
            self.stores.push(Store { argument, address: address.clone(), value, effect: Effect::Element });
        }
        self.finish(domain)
    }

    fn finish(&mut self, domain: Domain) -> Kernel {
        let (values, stores) = (self.values.drain(..).collect(), self.stores.drain(..).collect());
        let arguments = self.arguments.iter().map(|argument| argument.dtype).collect();
        Kernel { domain, values, stores, arguments, dynamic: None }
    }

    /// The node and address of each load, and the number of values, in a flat kernel of this root alone.
    pub fn reads_alone(&mut self, id: NodeId) -> (Vec<(NodeId, Index)>, usize) {
        self.start(Domain::Flat, domain_node(self.graph, id).numel());
        self.root(id, false);
        let count = self.values.len();
        let reads = self.values.drain(..).filter_map(|value| match value.instr {
            Instr::Load { argument, address } => {
                let Argument { node, offset, .. } = self.arguments[argument];
                Some((node, address + offset))
            }
            _ => None,
        });
        (reads.collect(), count)
    }

    fn start(&mut self, domain: Domain, extent: usize) {
        (self.rows, self.columns) = domain.columns().map_or((1, extent), |columns| (extent, columns));
        self.captures = None;
        self.arguments.clear();
        self.origins.clear();
        self.roots.clear();
        self.inlined.clear();
        self.defined.clear();
    }

    fn root(&mut self, id: NodeId, stored: bool) {
        let (node, over) = (&self.graph[id], domain_node(self.graph, id));
        let (row, column) = (Index::var(Var::Row, self.rows), Index::var(Var::Column, self.columns));
        let (position, effect) = match over.numel() == self.rows * self.columns {
            true => (row.clone() * self.columns as i64 + column.clone(), Effect::Element),
            false => (row.clone(), Effect::Row),
        };
        let at = match node.op {
            Op::RowReduce(_) | Op::SplitReduce(_) => position.coordinate(&over.shape, &layout::row_major(&over.shape)),
            _ => position.coordinate(&over.shape, &over.dense_strides()),
        };
        self.note(node.origin);
        let (value, address, effect) = match node.op {
            Op::RowReduce(combiner) => {
                let element = self.value(node.inputs[0], &at);
                (self.define(Instr::Reduce(combiner, element), node.dtype), row, Effect::Row)
            }
            Op::SplitReduce(combiner) => (self.value(node.inputs[0], &at), column, Effect::SplitReduce(combiner)),
            Op::Assign => (self.value(node.inputs[1], &at), self.assigned_address(node, at), effect),
            Op::Scatter { dim, merge } => {
                let value = self.value(node.inputs[2], &at);
                let (mask, target) = self.redirect(node, dim as usize, node.shape[dim as usize], at);
                (value, Index::linear(&target, &node.strides), Effect::Scatter { mask, merge })
            }
            _ => (self.compute(id, &at), Index::linear(&at, &node.strides), effect),
        };
        self.roots.insert(id, value);
        if stored {
            let argument = self.argument(id, 0, node.dtype);
            self.stores.push(Store { argument, address, value, effect });
        }
    }

    fn value(&mut self, id: NodeId, at: &[Index]) -> Reg {
        if let Some(&reg) = self.roots.get(&id) {
            return reg;
        }
        if self.captures.map_or(self.is_root[id], |captures| captures.contains(&id)) {
            return self.load(id, Index::linear(at, &self.graph[id].strides), self.graph[id].dtype);
        }
        // These do not branch, so redoing one costs less than looking it up.
        if self.graph[id].is_view() || self.graph[id].inputs.is_empty() {
            return self.compute(id, at);
        }
        let key = (id, at.to_vec());
        if let Some(&reg) = self.inlined.get(&key) {
            return reg;
        }
        let reg = self.compute(id, at);
        self.inlined.insert(key, reg);
        reg
    }

    fn compute(&mut self, id: NodeId, at: &[Index]) -> Reg {
        let node = &self.graph[id];
        let position = || Index::linear(at, &layout::row_major(&node.shape));
        match node.op {
            Op::Scalar(_) => self.load(id, Index::default(), node.dtype.computed_in()),
            Op::Given => self.load(id, position(), node.dtype),
            Op::Copy | Op::Part => self.value(node.inputs[0], at),
            Op::Strided => {
                let (base, offset) = node.strided.expect("a strided view has a base");
                self.load(base, Index::linear(at, &node.strides) + offset, node.dtype)
            }
            Op::SerialReduce(combiner) => {
                let source = node.inputs[0];
                let steps = 0..self.graph[source].shape[1] as i64;
                let elements: Vec<Reg> = steps.map(|step| self.value(source, &[at[0].clone(), step.into()])).collect();
                self.note(node.origin);
                elements[1..]
                    .iter()
                    .fold(elements[0], |sum, &next| self.map(combiner.map_op(), &[sum, next], node.dtype))
            }
            Op::Constant(bits) => self.define(Instr::Constant(bits), node.dtype),
            Op::Iota => self.define(Instr::Position(position()), node.dtype),
            Op::Random => {
                let key = self.value(node.inputs[0], &[]);
                self.define(Instr::Random { key, position: position() }, node.dtype)
            }
            Op::Map(op) => {
                let operands: Vec<Reg> = node.inputs.iter().map(|&input| self.broadcast(input, at)).collect();
                self.note(node.origin);
                self.map(op, &operands, node.dtype)
            }
            Op::Gather { dim } => {
                let size = self.graph[node.inputs[0]].shape[dim as usize];
                let (mask, target) = self.redirect(node, dim as usize, size, at.to_vec());
                let element = self.value(node.inputs[0], &target);
                self.note(node.origin);
                self.or_zero(mask, element, node.dtype)
            }
            Op::Concat { dim } => self.concat(node, dim as usize, at),
            Op::View(view) => self.view(view, node, at),
            _ => unreachable!("{:?} is always a root", node.op),
        }
    }

    fn broadcast(&mut self, id: NodeId, at: &[Index]) -> Reg {
        let shape = &self.graph[id].shape;
        let at = &at[at.len() - shape.len()..];
        let aligned = at.iter().zip(shape);
        if aligned.clone().all(|(index, &size)| size != 1 || *index == Index::default()) {
            return self.value(id, at);
        }
        let at: Vec<Index> = aligned.map(|(index, &size)| if size == 1 { 0.into() } else { index.clone() }).collect();
        self.value(id, &at)
    }

    fn view(&mut self, view: View, node: &Node, at: &[Index]) -> Reg {
        let (id, source) = (node.inputs[0], &self.graph[node.inputs[0]]);
        let mut at = at.to_vec();
        let dim = match view {
            View::Expand => return self.broadcast(id, &at),
            View::Reshape => {
                let position = Index::linear(&at, &layout::row_major(&node.shape));
                return self.value(id, &position.coordinate(&source.shape, &layout::row_major(&source.shape)));
            }
            View::Permute(order) => {
                let places = layout::inverse(&order.order(at.len()));
                return self.value(id, &places.iter().map(|&place| at[place].clone()).collect::<Vec<_>>());
            }
            View::Slice { dim, start, step } => {
                let dim = dim as usize;
                let start = node.inputs.get(1).map_or(start.into(), |&start| {
                    let (least, most) = slice_starts(source.shape[dim], step, node.shape[dim]);
                    Index::from(Atom::Value(self.value(start, &[]), least, most))
                });
                at[dim] = at[dim].clone() * step + start;
                dim
            }
            View::Unfold { dim, step, dilation } => {
                let dim = dim as usize;
                at[dim] = at.remove(dim + 1) * dilation + at[dim].clone() * step;
                dim
            }
        };
        self.if_inside(id, dim, at, |lowering| lowering.define(Instr::Constant(0), node.dtype))
    }

    fn concat(&mut self, node: &Node, dim: usize, at: &[Index]) -> Reg {
        let (mut start, mut result) = (0, None);
        self.note(node.origin);
        for &part in &node.inputs {
            let mut at = at.to_vec();
            at[dim] = at[dim].clone() + -start;
            start += self.graph[part].shape[dim] as i64;
            let earlier =
                |lowering: &mut Self| result.unwrap_or_else(|| lowering.define(Instr::Constant(0), node.dtype));
            result = Some(self.if_inside(part, dim, at, earlier));
        }
        result.expect("a concatenation has parts")
    }

    /// The node's element if `at[dim]` is inside it, else what `outside` gives.
    fn if_inside(&mut self, id: NodeId, dim: usize, mut at: Vec<Index>, outside: impl FnOnce(&mut Self) -> Reg) -> Reg {
        let (index, size) = (at[dim].clone(), self.graph[id].shape[dim] as i64);
        if index.is_within(size) {
            return self.value(id, &at);
        }
        let (outside, (least, most)) = (outside(self), index.range());
        if most < 0 || least >= size {
            return outside;
        }
        at[dim] = index.guard(size);
        let (inside, mask) = (self.value(id, &at), self.define(Instr::Inside { index, size }, DType::Bool));
        self.map(MapOp::Select, &[mask, inside, outside], self.graph[id].dtype)
    }

    /// Whether a gather's or scatter's index is valid here, and the coordinate that it leads to: a safe one if not.
    fn redirect(&mut self, node: &Node, dim: usize, size: usize, mut at: Vec<Index>) -> (Reg, Vec<Index>) {
        let mut index = self.value(node.inputs[1], &at);
        if self.values[index].dtype != DType::I64 {
            index = self.map(MapOp::Cast, &[index], DType::I64);
        }
        let ticket = self.value(node.inputs[node.inputs.len() - 1], &[]);
        let valid = self.define(Instr::Check { index, size: size as i64, ticket }, DType::Bool);
        at[dim] = Atom::Value(self.or_zero(valid, index, DType::I64), 0, size as i64 - 1).into();
        (valid, at)
    }

    fn assigned_address(&mut self, node: &Node, mut at: Vec<Index>) -> Index {
        let source = &self.graph[node.inputs[1]];
        let partial = (0..at.len()).filter(|&dim| source.shape[dim] < node.shape[dim]);
        for (dim, &start) in partial.zip(&node.inputs[2..]) {
            let room = (node.shape[dim] - source.shape[dim]) as i64;
            at[dim] = at[dim].clone() + Index::from(Atom::Value(self.value(start, &[]), 0, room));
        }
        Index::linear(&at, &node.strides)
    }

    fn or_zero(&mut self, mask: Reg, value: Reg, dtype: DType) -> Reg {
        let zero = self.define(Instr::Constant(0), dtype);
        self.map(MapOp::Select, &[mask, value, zero], dtype)
    }

    fn map(&mut self, op: MapOp, operands: &[Reg], dtype: DType) -> Reg {
        self.define(Instr::Map(op, operands.into()), dtype)
    }

    /// The constant part of a node's first address goes into its pointer, so that slices share one kernel.
    fn load(&mut self, id: NodeId, address: Index, dtype: DType) -> Reg {
        let known = self.arguments.iter().position(|argument| argument.node == id);
        let argument = known.unwrap_or_else(|| {
            let start = if address.range().0 == address.constant { address.constant.max(0) } else { 0 };
            self.argument(id, start, dtype)
        });
        self.define(Instr::Load { argument, address: address + -self.arguments[argument].offset }, dtype)
    }

    fn argument(&mut self, node: NodeId, offset: i64, dtype: DType) -> usize {
        self.arguments.push(Argument { node, offset, dtype });
        self.arguments.len() - 1
    }

    fn define(&mut self, instr: Instr, dtype: DType) -> Reg {
        let values = &mut self.values;
        *self.defined.entry((instr, dtype)).or_insert_with_key(|(instr, _)| {
            let mut uniformity = match instr.index() {
                Some(index) if index.uses(Var::Column) => Uniformity::Element,
                Some(index) if index.uses(Var::Row) => Uniformity::Row,
                _ => Uniformity::Scalar,
            };
            let mut phase = 0;
            for operand in instr.operands() {
                uniformity = uniformity.max(values[operand].uniformity);
                phase = phase.max(values[operand].phase);
            }
            if let Instr::Reduce(..) = instr {
                (uniformity, phase) = (Uniformity::Row, phase + 1);
            }
            values.push(Definition { instr: instr.clone(), dtype, uniformity, phase });
            values.len() - 1
        })
    }

    fn note(&mut self, origin: Origin) {
        if !self.origins.contains(&origin) {
            self.origins.push(origin);
        }
    }
}
