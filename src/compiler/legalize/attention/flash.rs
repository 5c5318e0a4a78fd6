//! Takes any attention, and gives a call of the crate's own kernels, with the kernels that prepare and finish it.

use super::{
    marks::masks,
    operands::{LINE, gradients, is_heads, strides_like},
    region::Inlining,
};
use crate::{
    compiler::{
        legalize::{
            Legalizer,
            builder::Builder,
            calls::{cut, is_aligned_row_major},
        },
        tiling::{Pass, Tiling, Widths},
    },
    dtype::DType,
    graph::{Attention, Value},
    ir::{
        flash::{Flash, Tile},
        gpu::{Gpu, Team},
        op::{Axes, Combiner, MapOp, Routine},
        tensor::{NodeId, NodeIds, Op, Region},
    },
    layout::{self, Sizes},
    target::Target,
};
use rustc_hash::FxHashMap;
use smallvec::smallvec;

/// A workgroup that decodes has one tile in flight, so the memory is busy only with this many on each multiprocessor.
const DECODING_WORKGROUPS: usize = 4;
/// The fewest tiles that are worth a workgroup of their own, if it fetches one while it multiplies another.
const SPLIT_TILES: usize = 2;
/// Up to so many splits are joined by one kernel, which has the code of each.
const JOINED_IN_TURN: u16 = 16;
/// What the kernel for the keys binds, apart from its map and its region's tensors.
const GRADIENT_TENSORS: usize = 8;
/// With up to so many keys for each feature, dropout's bits take half the memory of the queries. They are then drawn once,
/// and not by each of the three kernels.
const STORED_KEYS: usize = 8;

/// An attention's sizes.
#[derive(Clone, Copy)]
struct Problem {
    batch: usize,
    heads: usize,
    /// How many of them share their keys.
    group: usize,
    queries: usize,
    keys: usize,
    /// Of a query, and of a value.
    features: [usize; 2],
    dtype: DType,
}

impl Legalizer<'_> {
    /// The output and the stats, or the three gradients.
    pub(super) fn flash(&mut self, attention: Attention, inputs: &[NodeId]) -> Option<NodeIds> {
        let [q, k, v] = [0, 1, 2].map(|at| &self.graph[inputs[at]]);
        let (&[batch, heads, queries, features], dtype) = (&*q.shape, q.dtype) else {
            unreachable!("it has four dimensions")
        };
        let (group, keys, features) = (heads / k.shape[1], k.shape[2], [features, v.shape[3]]);
        let problem = Problem { batch, heads, group, queries, keys, features, dtype };
        let (is_gradient, dropout) = (inputs.len() > attention.operands(), attention.dropout(inputs));
        let (mut flash, folded) = settings(problem, attention.allows_tf32(), is_gradient, self.target)?;

        let shape = [batch, heads, queries, keys];
        let product = self.graph.push_given(&shape);
        let all = [inputs, &[product]].concat();
        let score = self.expand(&all, |x| attention.score(&x[inputs.len()], x));
        let slope =
            if attention.has_slope() { self.expand(&all, |x| attention.slope(&x[inputs.len()], x)) } else { score };
        let inlining = Inlining::new(&self.graph, &[score, slope], product);
        // Both directions take the same way, or their scores might not have the same bits.
        if GRADIENT_TENSORS + 1 + inlining.captures(&self.graph, &[score, slope]).len() > self.target.kernel_tensors {
            return None;
        }
        let (masks, done) = (masks(&self.graph, &inlining, score), &mut FxHashMap::default());
        let mut results: NodeIds = smallvec![score, self.unmasked(score, &masks, &inlining, done)];
        if is_gradient {
            results.extend([slope, self.unmasked(slope, &masks, &inlining, done)]);
        }
        let captures = Inlining::new(&self.graph, &results, product).captures(&self.graph, &results);
        (flash.has_dropout, flash.has_maps) =
            (dropout.is_some(), !masks.is_empty() && keys > flash.by_queries.walked.into());

        let folded_shape = [batch, heads / folded, folded * queries, features[0]];
        let own = [self.graph.reshape(inputs[0], &folded_shape), inputs[1], inputs[2]];
        let mut operands: Vec<NodeId> = own.iter().map(|&id| self.heads(id, flash.terms)).collect();
        if let [stats, output, incoming] = inputs[attention.operands()..] {
            let means = self
                .expand(&[output, incoming], |x| (x[0].widened() * x[1].widened()).reduce(Combiner::Sum, Axes::one(3)));
            operands.extend([stats, means].map(|id| self.readable(id, is_aligned_row_major)));
            operands.push(self.heads(incoming, flash.terms));
        }
        if let Some([key, threshold, gain]) = dropout {
            let words = layout::numel(&shape).div_ceil(32) + 1;
            let has_binding = GRADIENT_TENSORS + 2 + captures.len() <= self.target.kernel_tensors;
            flash.reads_dropout =
                self.target.gpu.is_some() && has_binding && keys <= STORED_KEYS * features[0] && words < 1 << 30;
            let result = [(smallvec![words], DType::U32, layout::row_major(&[words]))];
            // Only scores are too large to keep for the gradient.
            self.graph.merges_calls = true;
            let source =
                if flash.reads_dropout { self.call(Routine::KeptBits, &[key, threshold], &result)[0] } else { key };
            operands.extend([source, threshold, gain]);
        }
        if flash.has_maps {
            let Flash { by_queries, by_keys, .. } = flash;
            let map = |legalizer: &mut Self, tile: [u16; 2], by_keys| {
                legalizer.tile_map((&masks, &inlining), &shape, tile.map(usize::from), by_keys, folded)
            };
            operands.push(map(self, [by_queries.kept, by_queries.walked], false));
            operands.extend(is_gradient.then(|| match self.target.gpu {
                Some(_) => map(self, [by_keys.walked, by_keys.kept], true),
                None => operands[operands.len() - 1],
            }));
        }
        let region = Region { shape: shape.into_iter().collect(), results, captures: captures.len() };
        operands.extend(captures);
        let call =
            self.graph.push(Op::Call(Routine::Flash(flash)), &operands, &folded_shape, dtype, Default::default());
        let padded = own.map(|id| self.padded(&self.graph[id].shape));
        let results = match is_gradient {
            true => gradients(&mut self.graph, call, own, padded, dtype),
            false => outputs(
                &mut self.graph,
                call,
                own[0],
                layout::resized(&padded[0], 3, padded[2][3]),
                flash.splits.into(),
            ),
        };
        self.graph.complete(call, results.clone(), region);

        if is_gradient {
            return Some(
                (0..3).map(|at| self.expand(&[results[at], inputs[at]], |x| cut(&x[0], &x[1].shape))).collect(),
            );
        }
        let is_in_turn = flash.splits <= JOINED_IN_TURN && self.choices.baseline.is_none();
        let finished = [features[1], 2].into_iter().enumerate().map(|(at, width)| {
            self.expand(&results, |x| {
                let whole = match (flash.splits, at) {
                    (1, _) => x[at].clone(),
                    (_, 0) if is_in_turn => joined_in_turn(&x[0], &x[1]).cast(dtype),
                    (_, 0) => joined(&x[0], &x[1])[0].cast(dtype),
                    _ => joined(&x[0], &x[1])[1].clone(),
                };
                whole.slice(3, 0, 1, width).reshape(&[batch, heads, queries, width])
            })
        });
        Some(finished.collect())
    }

    fn padded(&self, shape: &[usize]) -> Sizes {
        layout::resized(shape, 3, shape[3].next_multiple_of(if self.target.gpu.is_some() { LINE } else { 1 }))
    }

    /// An operand as the kernels read it.
    fn heads(&mut self, id: NodeId, terms: u8) -> NodeId {
        if self.target.gpu.is_none() {
            return self.readable(id, |_| true);
        }
        let shape = self.padded(&self.graph[id].shape);
        let mut rest = self.expand(&[id], |x| cut(&x[0], &shape));
        if terms == 1 {
            let strides = strides_like(&self.graph[id], &shape);
            return if is_heads(&self.graph[rest]) { rest } else { self.graph.copy(rest, strides) };
        }
        let parts: Vec<NodeId> = (0..terms)
            .map(|_| {
                let term = self.expand(&[rest], |x| x[0].cast(DType::BF16));
                rest = self.expand(&[rest, term], |x| &x[0] - x[1].widened());
                term
            })
            .collect();
        let whole = layout::resized(&shape, 3, shape[3] * parts.len());
        self.graph.concat_with_strides(3, &parts, &whole, strides_like(&self.graph[id], &whole))
    }
}

/// The call's settings, and how many heads stand as further queries of one. `None` if matmuls and maps are better.
fn settings(problem: Problem, tf32: bool, is_gradient: bool, target: &Target) -> Option<(Flash, usize)> {
    let Problem { batch, heads, group, queries, keys, dtype, .. } = problem;
    // With one row of scores for each head of keys, its products are reductions that fuse with their neighbours.
    let rows = if target.gpu.is_some() { group * queries } else { queries };
    if dtype.computed_in() != DType::F32 || rows == 1 || keys == 1 {
        return None;
    }
    let flash = |[by_queries, by_keys]: [Tile; 2], terms: usize, splits: usize| Flash {
        is_gradient,
        has_dropout: false,
        reads_dropout: false,
        terms: terms as u8,
        splits: splits as u16,
        by_queries,
        by_keys,
        has_maps: false,
    };
    let Some(gpu) = &target.gpu else { return Some((flash([target.libraries.attention_tile()?; 2], 1, 1), 1)) };
    let (widths, [output, by_queries, by_keys]) = tilings(problem, tf32, gpu)?;
    if is_gradient {
        return Some((flash([by_queries.tile(), by_keys.tile()], widths.terms, 1), 1));
    }
    // Few queries leave a tile's rows to the other heads of their group, and the GPU to the other tiles of keys.
    let grouped = Tiling::choose(gpu, widths, Pass::Output, rows).filter(|tiling| rows <= tiling.kept);
    let (tiling, folded) = grouped.map_or((output, 1), |tiling| (tiling, group));
    let splits = (DECODING_WORKGROUPS * gpu.multiprocessors / (batch * heads / folded))
        .min(keys / (if tiling.stages > 1 { SPLIT_TILES } else { 1 } * tiling.walked));
    let splits = if queries <= tiling.kept { splits.max(1) } else { 1 };
    Some((flash([tiling.tile(), Tile::default()], widths.terms, splits), folded))
}

/// Those of all three passes, or none.
fn tilings(problem: Problem, tf32: bool, gpu: &Gpu) -> Option<(Widths, [Tiling; 3])> {
    let whole =
        Widths { dtype: problem.dtype, features: problem.features.map(|size| size.next_multiple_of(LINE)), terms: 1 };
    // Only a warpgroup's tensor cores do six products faster than the other units do one. Splitting reads and writes each
    // key once more, which few queries do not repay.
    let pays = problem.dtype == DType::F32 && gpu.tensor_cores == Some(Team::Warpgroup) && problem.queries >= 64;
    let in_terms = pays.then_some(Widths { dtype: DType::BF16, terms: if tf32 { 2 } else { 3 }, ..whole });
    in_terms.into_iter().chain([whole]).find_map(|widths| {
        let choose = |pass, rows| Tiling::choose(gpu, widths, pass, rows);
        let (queries, keys) = (problem.queries, problem.keys);
        Some((
            widths,
            [choose(Pass::Output, queries)?, choose(Pass::QueryGrad, queries)?, choose(Pass::KeyGrad, keys)?],
        ))
    })
}

/// Adds the output and the stats to a call.
fn outputs(graph: &mut Builder, call: NodeId, q: NodeId, shape: Sizes, splits: usize) -> NodeIds {
    let (stats, dtype, strides) = (layout::resized(&shape, 3, 2), graph[q].dtype, strides_like(&graph[q], &shape));
    let mut in_f32 = |shape: Sizes| graph.push(Op::Result, &[call], &shape, DType::F32, layout::row_major(&shape));
    if splits > 1 {
        return [shape, stats].map(|shape| in_f32(layout::joined(&[&[splits], &shape]))).into_iter().collect();
    }
    let stats = in_f32(stats);
    smallvec![graph.push(Op::Result, &[call], &shape, dtype, strides), stats]
}

/// The output and the stats, from those of the splits.
fn joined(totals: &Value, stats: &Value) -> [Value; 2] {
    let ([greatest, sums], splits) = ([0, 1].map(|at| stats.slice(4, at, 1, 1)), Axes::one(0));
    let shift = greatest.stable_shift(splits);
    let weights = (greatest - &shift).unary(MapOp::Exp);
    let sum = (sums * &weights).reduce(Combiner::Sum, splits).one_if_zero();
    let output = (totals * (weights / &sum)).reduce(Combiner::Sum, splits);
    [output, Value::concat(&[shift, sum.unary(MapOp::Log)], 4)].map(|whole| whole.reshape(&whole.shape[1..]))
}

/// The same output with no reduction. Each feature works out its query's weights for itself, so that all is one kernel.
fn joined_in_turn(totals: &Value, stats: &Value) -> Value {
    let split = |x: &Value, at: usize| x.slice(0, at as i64, 1, 1).reshape(&x.shape[1..]);
    let stat = |at: usize, which| split(stats, at).slice(3, which, 1, 1).expand(&totals.shape[1..]);
    let all =
        |op: MapOp, term: &dyn Fn(usize) -> Value| (1..totals.shape[0]).fold(term(0), |x, at| x.binary(op, &term(at)));
    let shift = all(MapOp::Max, &|at| stat(at, 0)).stable_shift(Axes::default());
    let weight = |at: usize| (stat(at, 0) - &shift).unary(MapOp::Exp);
    all(MapOp::Add, &|at| split(totals, at) * weight(at))
        / all(MapOp::Add, &|at| stat(at, 1) * weight(at)).one_if_zero()
}
