//! Takes a node that broadcasts to attention's scores, and gives its least and greatest value in each tile.
//!
//! It follows the node's maps by interval arithmetic, so that a mask made of positions, lengths or sequence numbers is
//! judged with no work for each score. What is stored is reduced.

use super::region::{Inlining, Source};
use crate::{
    compiler::legalize::builder::Builder,
    device::Device,
    dtype::DType,
    graph::Value,
    ir::{
        op::{Combiner, MapOp},
        tensor::{Node, NodeId, Op, View},
    },
    layout::{self, Sizes},
};
use rustc_hash::FxHashMap;

/// Each has the node's shape, or a part of it that broadcasts, with tiles in place of queries and keys. Of a condition they
/// say whether it must hold, and whether it may. A NaN bounds nothing.
#[derive(Clone)]
pub(super) struct Bounds {
    pub least: Value,
    pub most: Value,
}

pub(super) struct Bounder<'a> {
    graph: &'a Builder,
    inlining: &'a Inlining,
    /// Its queries and its keys.
    tile: [usize; 2],
    known: FxHashMap<NodeId, Option<Bounds>>,
}

pub(super) fn both(a: &Value, b: &Value) -> Value {
    a.binary(MapOp::And, b)
}

pub(super) fn either(a: &Value, b: &Value) -> Value {
    a.binary(MapOp::Or, b)
}

pub(super) fn truth(holds: bool) -> Value {
    Value::constant(i32::from(holds), &[], DType::Bool, Device::Cpu)
}

impl Bounds {
    pub fn not(&self) -> Bounds {
        Bounds { least: self.most.unary(MapOp::Not), most: self.least.unary(MapOp::Not) }
    }

    fn map(&self, rising: impl Fn(&Value) -> Value) -> Bounds {
        Bounds { least: rising(&self.least), most: rising(&self.most) }
    }

    /// `op` is `Lt` or `Le`.
    fn below(&self, op: MapOp, other: &Bounds) -> Bounds {
        let opposite = if op == MapOp::Lt { MapOp::Le } else { MapOp::Lt };
        Bounds {
            least: self.most.binary(op, &other.least),
            most: other.most.binary(opposite, &self.least).unary(MapOp::Not),
        }
    }

    fn with(&self, rising: MapOp, other: &Bounds) -> Bounds {
        Bounds { least: self.least.binary(rising, &other.least), most: self.most.binary(rising, &other.most) }
    }

    fn equals(&self, other: &Bounds) -> Bounds {
        self.below(MapOp::Le, other).with(MapOp::And, &other.below(MapOp::Le, self))
    }

    /// Integers wrap. If both ends did, so did all between them. If one did, the ends have crossed.
    fn wrapped(self) -> Bounds {
        let (dtype, are_in_order) = (self.least.dtype, self.least.binary(MapOp::Le, &self.most));
        if dtype.is_float() {
            return self;
        }
        let or =
            |bound: &Value, extreme| are_in_order.select(bound, &Value::constant(extreme, &[], dtype, Device::Cpu));
        Bounds { least: or(&self.least, dtype.extremes().0), most: or(&self.most, dtype.extremes().1) }
    }
}

/// Its sizes along the queries and the keys.
fn last_two(shape: &[usize]) -> [usize; 2] {
    [1, 0].map(|back| shape.iter().rev().nth(back).copied().unwrap_or(1))
}

impl<'a> Bounder<'a> {
    pub fn new(graph: &'a Builder, inlining: &'a Inlining, tile: [usize; 2]) -> Bounder<'a> {
        Bounder { graph, inlining, tile, known: FxHashMap::default() }
    }

    /// `None` if only computing each element could tell.
    pub fn of(&mut self, id: NodeId) -> Option<Bounds> {
        if let Some(known) = self.known.get(&id) {
            return known.clone();
        }
        let (node, source) = (&self.graph[id], self.inlining.source(id));
        let [queries, keys] = last_two(&node.shape);
        let is_stored = node.strided.is_some_and(|(base, _)| self.inlining.source(base).is_none());
        let is_thin = queries == 1 || keys == 1;
        let bounds = match source {
            Some(Source::Product) => None,
            _ if [queries, keys] == [1, 1] => Some(self.reduced(id)),
            None => Some(self.reduced(id)),
            Some(Source::Memory) if is_thin => Some(self.reduced(id)),
            Some(_) => self.followed(id).or_else(|| (is_thin || is_stored).then(|| self.reduced(id))),
        };
        let anything = || (node.dtype == DType::Bool).then(|| Bounds { least: truth(false), most: truth(true) });
        self.known.entry(id).or_insert(bounds.or_else(anything)).clone()
    }

    fn followed(&mut self, id: NodeId) -> Option<Bounds> {
        let node = &self.graph[id];
        match node.op {
            Op::Constant(_) | Op::Scalar(_) => {
                let fill = self.graph.stand_in(id);
                let one = (0..fill.rank()).fold(fill, |fill, dim| fill.slice(dim, 0, 1, 1));
                Some(Bounds { least: one.clone(), most: one })
            }
            Op::Iota => self.positions(node),
            Op::View(View::Expand) => self.of(node.inputs[0]),
            Op::View(View::Reshape) => {
                let source = &self.graph[node.inputs[0]].shape;
                let bounds = (last_two(source) == last_two(&node.shape)).then(|| self.of(node.inputs[0]))??;
                let outer = |shape: &[usize]| Sizes::from_slice(&shape[..shape.len().saturating_sub(2)]);
                Some(bounds.map(|bound| {
                    let tiles = last_two(&bound.shape);
                    let whole = bound.expand(&layout::joined(&[&outer(source), &tiles]));
                    whole.reshape(&layout::joined(&[&outer(&node.shape), &tiles]))
                }))
            }
            Op::Map(op) => self.mapped(op, node),
            _ => None,
        }
    }

    fn positions(&self, node: &Node) -> Option<Bounds> {
        let axis = last_two(&node.shape).iter().position(|&size| size == node.numel())?;
        let (size, tile) = (node.numel(), self.tile[axis]);
        let tiles = Value::positions(size.div_ceil(tile), axis, 2, Device::Cpu);
        let least = &tiles * tiles.literal(tile);
        // The last tile's may pass the end. Cutting that off would compile the length in.
        let most = &least + least.literal(tile - 1);
        Some(Bounds { least, most }.map(|bound| bound.cast(node.dtype))).filter(|_| node.dtype == DType::I64)
    }

    fn mapped(&mut self, op: MapOp, node: &Node) -> Option<Bounds> {
        use MapOp::*;
        if !matches!(op, Cast | Not | Neg | Abs | Add | Sub | Max | Min | And | Or | Eq | Ne | Lt | Le | Select) {
            return None;
        }
        let operands = node.inputs.iter().map(|&input| self.of(input)).collect::<Option<Vec<Bounds>>>()?;
        let (a, b, source) = (&operands[0], &operands[operands.len() - 1], &self.graph[node.inputs[0]]);
        let (is_logic, zero) = (source.dtype == DType::Bool, || a.map(|bound| bound.literal(0).cast(bound.dtype)));
        let minus =
            |a: &Bounds, b: &Bounds| a.with(Sub, &Bounds { least: b.most.clone(), most: b.least.clone() }).wrapped();
        Some(match op {
            Cast if node.dtype == DType::Bool => a.equals(&zero()).not(),
            Cast if node.dtype.is_float() || is_logic || source.op == Op::Iota && node.dtype.size() >= 4 => {
                a.map(|bound| bound.cast(node.dtype))
            }
            Cast if source.dtype.is_integer() && source.dtype.size() < 8 && node.dtype == DType::I64 => {
                a.map(|bound| bound.cast(node.dtype))
            }
            Not if is_logic => a.not(),
            And | Or if is_logic => a.with(op, b),
            Max | Min => a.with(op, b),
            Add if !is_logic => a.with(Add, b).wrapped(),
            Sub => minus(a, b),
            Neg => minus(&zero(), a),
            Abs => a.with(Max, &minus(&zero(), a)),
            Lt | Le => a.below(op, b),
            Eq => a.equals(b),
            Ne => a.equals(b).not(),
            Select => {
                let pick = |yes: &Value, no: &Value, any| a.least.select(yes, &a.most.select(&yes.binary(any, no), no));
                Bounds { least: pick(&operands[1].least, &b.least, Min), most: pick(&operands[1].most, &b.most, Max) }
            }
            _ => return None,
        })
    }

    /// Exactly, by reading each element.
    fn reduced(&self, id: NodeId) -> Bounds {
        let (node, value) = (&self.graph[id], self.graph.stand_in(id));
        let sizes = last_two(&node.shape);
        if sizes == [1, 1] {
            return Bounds { least: value.clone(), most: value };
        }
        let outer = &node.shape[..node.shape.len().saturating_sub(2)];
        let [(rows, height), (columns, width)] = [0, 1].map(|axis| match sizes[axis] {
            1 => (1, 1),
            size => (size.div_ceil(self.tile[axis]), self.tile[axis]),
        });
        let whole = |value: Value| {
            let value = value.reshape(&[value.numel() / (sizes[0] * sizes[1]), sizes[0], sizes[1]]);
            value.slice(1, 0, 1, rows * height).slice(2, 0, 1, columns * width)
        };
        let is_real = whole(Value::constant(1, &sizes, DType::Bool, Device::Cpu));
        let [least, most] = [Combiner::Min, Combiner::Max].map(|combiner| {
            let identity = Value::constant(combiner.identity(node.dtype), &[], node.dtype, Device::Cpu);
            let tiles = is_real.select(&whole(value.clone()), &identity).reshape(&[
                layout::numel(outer),
                rows,
                height,
                columns,
                width,
            ]);
            tiles.reduce(combiner, [2, 4].into_iter().collect()).reshape(&layout::joined(&[outer, &[rows, columns]]))
        });
        Bounds { least, most }
    }
}
