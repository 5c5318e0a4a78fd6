//! Takes attention's score, and gives the simpler one of a tile that no mask touches, and the maps that mark such tiles and
//! those that are all hidden.

use super::{
    bounds::{Bounder, both, either, truth},
    region::{Inlining, Source},
};
use crate::{
    compiler::legalize::{Legalizer, builder::Builder},
    device::Device,
    dtype::DType,
    graph::Value,
    ir::{
        flash::Mark,
        op::{Axes, Combiner, MapOp},
        tensor::{NodeId, NodeIds, Op},
    },
    layout::{self, Sizes},
};
use rustc_hash::FxHashMap;

/// One of the last steps of a score, by which it may be hidden.
#[derive(Clone, Copy)]
pub(super) enum Mask {
    /// The score passes where the condition is so, and elsewhere gives way to the other value.
    Select {
        condition: NodeId,
        passes_if: bool,
        other: NodeId,
    },
    Add(NodeId),
}

/// The outermost first.
pub(super) fn masks(graph: &Builder, inlining: &Inlining, mut score: NodeId) -> Vec<Mask> {
    let (mut masks, has_product) = (Vec::new(), |id: NodeId| inlining.source(id) == Some(Source::Product));
    loop {
        let node = &graph[score];
        let (Op::Map(op), Some(at)) = (node.op, node.inputs.iter().position(|&input| has_product(input))) else {
            return masks;
        };
        match (op, &*node.inputs) {
            (_, inputs) if inputs[at + 1..].iter().any(|&input| has_product(input)) => return masks,
            (MapOp::Select, &[condition, ..]) if at > 0 => {
                masks.push(Mask::Select { condition, passes_if: at == 1, other: node.inputs[3 - at] });
            }
            (MapOp::Add, _) => {
                let term = node.inputs[1 - at];
                // One that differs by head is a bias, which is seldom zero in a whole tile.
                let is_bias =
                    graph[term].shape.iter().rev().nth(2).is_some_and(|&heads| heads > 1 && is_spanned(graph, term));
                let has_bounds = Bounder::new(graph, inlining, [2, 2]).of(term).is_some();
                masks.extend((has_bounds && !is_bias).then_some(Mask::Add(term)));
            }
            _ => return masks,
        }
        score = node.inputs[at];
    }
}

/// Whether the node is not merely repeated along the heads.
fn is_spanned(graph: &Builder, id: NodeId) -> bool {
    graph[id].strides[graph[id].shape.len() - 3] != 0
}

impl Legalizer<'_> {
    /// What a node comes to where no mask has any effect.
    pub(super) fn unmasked(
        &mut self,
        id: NodeId,
        masks: &[Mask],
        inlining: &Inlining,
        done: &mut FxHashMap<NodeId, NodeId>,
    ) -> NodeId {
        let node = &self.graph[id];
        if !matches!(node.op, Op::Map(_)) || inlining.source(id).is_none() {
            return id;
        }
        if let Some(&known) = done.get(&id) {
            return known;
        }
        let (op, inputs, dtype) = (node.op, node.inputs.clone(), node.dtype);
        let passed = masks.iter().find_map(|&mask| match (mask, op) {
            (Mask::Select { condition, passes_if, .. }, Op::Map(MapOp::Select)) if condition == inputs[0] => {
                Some(inputs[if passes_if { 1 } else { 2 }])
            }
            (Mask::Add(term), Op::Map(MapOp::Add)) => {
                inputs.iter().position(|&input| input == term).map(|at| inputs[1 - at])
            }
            _ => None,
        });
        let result = match passed.filter(|&passed| self.graph[passed].dtype == dtype) {
            Some(passed) => self.unmasked(passed, masks, inlining, done),
            None => {
                let plain: NodeIds = inputs.iter().map(|&input| self.unmasked(input, masks, inlining, done)).collect();
                let shapes = plain.iter().map(|&input| &self.graph[input].shape);
                let shape =
                    shapes.fold(Sizes::new(), |all, shape| layout::broadcast(&all, shape).expect("they did before"));
                if plain == inputs { id } else { self.graph.compute(op, &plain, &shape, dtype) }
            }
        };
        *done.entry(id).or_insert(result)
    }

    /// The map of the scores of this shape, for tiles of so many queries and keys. `folded` heads share each of its rows.
    pub(super) fn tile_map(
        &mut self,
        (masks, inlining): (&[Mask], &Inlining),
        shape: &[usize],
        tile: [usize; 2],
        by_keys: bool,
        folded: usize,
    ) -> NodeId {
        let tiles = [shape[0], shape[1] / folded, shape[2].div_ceil(tile[0]), shape[3].div_ceil(tile[1])];
        let [is_hidden, is_plain] = judge(masks, &mut Bounder::new(&self.graph, inlining, tile)).map(|mut holds| {
            holds = holds.reshape(&layout::joined(&[&[1; 4][holds.rank()..], &holds.shape]));
            if let &[batch, heads, queries, keys] = &*holds.shape
                && heads > 1
            {
                let each = holds.reshape(&[batch, tiles[1], folded, queries, keys]);
                holds = each.reduce(Combiner::Min, Axes::one(2)).reshape(&[batch, tiles[1], queries, keys]);
            }
            if by_keys { holds.t() } else { holds }
        });
        let (walked, number) =
            (tiles[3 - usize::from(by_keys)], |number: usize| Value::constant(number, &[], DType::I32, Device::Cpu));
        let [hidden, mixed, plain] = [Mark::Hidden, Mark::Mixed, Mark::Plain].map(|mark| number(mark as usize));
        let marks = is_hidden.select(&hidden, &is_plain.select(&plain, &mixed));
        // Row-major however it was made, so that one kernel writes a row and its header.
        let marks = marks.expand(&layout::resized(&marks.shape, 3, walked)).contiguous();
        let (is_hidden, place) =
            (marks.binary(MapOp::Eq, &hidden), Value::positions(walked, 3, 4, Device::Cpu).cast(DType::I32));
        let first = is_hidden.select(&number(i32::MAX as usize), &place).reduce(Combiner::Min, Axes::one(3));
        let end = is_hidden.select(&number(0), &(place + number(1))).reduce(Combiner::Max, Axes::one(3));

        let mut spliced = FxHashMap::default();
        let parts = [first, end, marks].map(|part| self.splice(&part, &mut spliced));
        let own = layout::resized(&self.graph[parts[2]].shape, 3, 2 + walked);
        // The layers of a model mostly have one mask.
        let map = match self.tile_maps.get(&parts) {
            Some(&known) => known,
            None => self.graph.concat_with_strides(3, &parts, &own, layout::row_major(&own)),
        };
        self.tile_maps.insert(parts, map);
        self.expand(&[map], |map| map[0].expand(&[tiles[0], tiles[1], tiles[2 + usize::from(by_keys)], 2 + walked]))
    }
}

/// For each tile: whether all its scores are hidden, and whether no mask has any effect on them.
fn judge(masks: &[Mask], bounder: &mut Bounder<'_>) -> [Value; 2] {
    let is = |bound: &Value, number: f64| bound.binary(MapOp::Eq, &bound.literal(number).cast(bound.dtype));
    masks.iter().rev().fold([truth(false), truth(true)], |[is_hidden, is_plain], &mask| match mask {
        Mask::Select { condition, passes_if, other } => {
            let holds = bounder.of(condition).expect("a condition has bounds");
            let passes = if passes_if { holds } else { holds.not() };
            let hides = bounder.of(other).map_or(truth(false), |other| is(&other.most, f64::NEG_INFINITY));
            let passed_is_hidden = either(&is_hidden, &passes.not().least);
            [both(&passed_is_hidden, &either(&hides, &passes.least)), both(&is_plain, &passes.least)]
        }
        Mask::Add(term) => {
            let term = bounder.of(term).expect("only such a term is taken for a mask");
            let is_zero = both(&is(&term.least, 0.0), &is(&term.most, 0.0));
            [either(&is_hidden, &is(&term.most, f64::NEG_INFINITY)), both(&is_plain, &is_zero)]
        }
    })
}
