//! Attention, a block of queries at a time. Only that block's scores are ever in memory.

use super::{
    fused::fold,
    math,
    matmul::PARALLEL_PRODUCTS,
    matrix::Matrix,
    panels::Panels,
    parallel::{self, cut},
    rules::ATTENTION_TILE,
    scratch::{LINE, with_scratch},
    simd::{next_vector, widest},
};
use crate::{backend::Bindings, ir::op::Attention, ir::plan::Call};
use std::ops::Range;

const BLOCK: usize = ATTENTION_TILE.kept as usize;

struct Sizes {
    /// Of the whole batch.
    heads: usize,
    queries: usize,
    keys: usize,
    features: usize,
    causal: bool,
    scale: f32,
}

impl Sizes {
    fn new(attention: Attention, call: &Call) -> Sizes {
        let (q, keys) = (&call.inputs[0].shape, call.inputs[1].shape[2]);
        let (causal, scale) = (attention.causal, f64::from_bits(attention.scale) as f32);
        Sizes { heads: q[0] * q[1], queries: q[2], keys, features: q[3], causal, scale }
    }

    fn threads(&self) -> usize {
        parallel::threads(2 * self.heads * self.queries * self.keys * self.features >= PARALLEL_PRODUCTS)
    }

    /// How many keys the queries before this one see.
    fn visible(&self, queries: usize) -> usize {
        if self.causal { queries.min(self.keys) } else { self.keys }
    }

    /// A row of scores: an odd number of cache lines, so that a column is spread over the cache's sets.
    fn score_row(&self) -> usize {
        self.keys.next_multiple_of(LINE) | LINE
    }

    fn scores(&self, memory: &mut [f32], block: &Range<usize>) -> Matrix {
        Matrix::dense(memory, block.len(), self.score_row()).with_columns(0..self.visible(block.end))
    }

    /// Turns a block's products into weights, and gives each row's log-sum-exp.
    fn softmax(&self, scores: &mut [f32], block: &Range<usize>) -> [f32; BLOCK] {
        let (mut stats, scale) = ([0.0; BLOCK], self.scale);
        widest(
            #[inline(always)]
            || {
                for ((row, query), stat) in scores.chunks_exact_mut(self.score_row()).zip(block.clone()).zip(&mut stats)
                {
                    let seen = self.visible(query + 1);
                    let row = &mut row[..self.visible(block.end).next_multiple_of(LINE)];
                    let (row, unseen) = row.split_at_mut(seen.next_multiple_of(LINE));
                    unseen.fill(0.0);
                    each_lane(row, |key, score| if key < seen as u32 { score * scale } else { f32::NEG_INFINITY });
                    let most = fold(f32::NEG_INFINITY, row, |a, b| if a > b { a } else { b });
                    let shift = if most.is_infinite() { 0.0 } else { most };
                    each_lane(
                        row,
                        #[inline(always)]
                        |_, score| math::exp(score - shift),
                    );
                    let sum = fold(0.0, row, |a, b| a + b);
                    each_lane(row, |_, exp| exp / sum);
                    *stat = math::log(sum) + shift;
                }
            },
        );
        stats
    }

    /// Turns the gradient of a block's weights into that of its products.
    fn softmax_gradient(&self, gradients: &mut [f32], weights: &[f32], block: &Range<usize>) {
        let visible = self.visible(block.end);
        let rows = gradients.chunks_exact_mut(self.score_row()).zip(weights.chunks_exact(self.score_row()));
        widest(
            #[inline(always)]
            || {
                for (row, weights) in rows.take(block.len()) {
                    let row = &mut row[..visible.next_multiple_of(LINE)];
                    let weight = |key: u32| weights[key as usize];
                    each_lane(row, |key, gradient| if key < visible as u32 { gradient * weight(key) } else { 0.0 });
                    let mean = fold(0.0, row, |a, b| a + b);
                    each_lane(row, |key, weighted| (weighted - mean * weight(key)) * self.scale);
                }
            },
        );
    }
}

/// Maps whole cache lines, each of which is then a few vectors with no remainder.
#[inline(always)]
fn each_lane(row: &mut [f32], map: impl Fn(u32, f32) -> f32) {
    for (line, lanes) in row.as_chunks_mut::<LINE>().0.iter_mut().enumerate() {
        let mut mapped = *lanes;
        for (at, lane) in mapped.iter_mut().enumerate() {
            *lane = map((line * LINE + at) as u32, *lane);
        }
        *lanes = mapped;
        next_vector();
    }
}

pub(super) fn forward(attention: Attention, call: &Call, bindings: &Bindings) {
    let sizes @ Sizes { heads, queries, keys, features, .. } = &Sizes::new(attention, call);
    let threads = sizes.threads();
    // Few heads are cut by queries too. The blocks are dealt in turn, as later ones see more keys.
    let pieces = (2 * threads - 1).div_ceil(*heads).min(queries.div_ceil(BLOCK));
    parallel::for_each(heads * pieces, threads, &|task| {
        let of_head = |operand| Matrix::of(operand, bindings, task / pieces);
        let [q, k, v] = [0, 1, 2].map(|at| of_head(&call.inputs[at]));
        let [output, stats] = [0, 1].map(|at| of_head(&call.outputs[at]));
        let (panels, rows) = (Panels::room(keys * features), BLOCK * features);
        // SAFETY: the matrices are the call's own, and no other task writes these rows.
        with_scratch([panels, panels, BLOCK * sizes.score_row(), rows], |[k_t, values, scores, rows]| unsafe {
            let (k_t, values) = (Panels::pack(k.t(), k_t), Panels::pack(v, values));
            for block in cut(0..*queries, BLOCK).skip(task % pieces).step_by(pieces) {
                k_t.multiply(q.with_rows(block.clone()).widened(rows), sizes.scores(scores, &block), false);
                stats.with_rows(block.clone()).fill_from(&sizes.softmax(scores, &block));
                values.multiply(sizes.scores(scores, &block), Matrix::dense(rows, block.len(), *features), false);
                output.with_rows(block).fill_from(rows);
            }
        });
    });
}

/// Redoes each softmax in full: `exp(scores - stats)` would lose the sum to rounding when the scores are large.
pub(super) fn backward(attention: Attention, call: &Call, bindings: &Bindings) {
    let sizes @ &Sizes { heads, queries, keys, features, .. } = &Sizes::new(attention, call);
    parallel::for_each(heads, sizes.threads(), &|head| {
        let [q, k, v, grad] = [0, 1, 2, 5].map(|at| Matrix::of(&call.inputs[at], bindings, head));
        let [q_grad, k_grad, v_grad] = [0, 1, 2].map(|at| Matrix::of(&call.outputs[at], bindings, head));
        let (all, scores, rows) =
            (Panels::room(keys * features), BLOCK * sizes.score_row(), Panels::room(BLOCK * features));
        let lengths = [all, all, all, all, all, scores, scores, rows];
        // SAFETY: the matrices are the call's own, and no other task writes this head.
        with_scratch(lengths, |[k_t, v_t, k_rows, k_sums, v_sums, weights, slopes, rows]| unsafe {
            let (k_t, v_t, k_rows) = (Panels::pack(k.t(), k_t), Panels::pack(v.t(), v_t), Panels::pack(k, k_rows));
            k_sums.fill(0.0);
            v_sums.fill(0.0);
            for block in cut(0..queries, BLOCK) {
                let [q, grad, q_grad] = [q, grad, q_grad].map(|matrix| matrix.with_rows(block.clone()));
                k_t.multiply(q.widened(rows), sizes.scores(weights, &block), false);
                sizes.softmax(weights, &block);
                v_t.multiply(grad.widened(rows), sizes.scores(slopes, &block), false);
                sizes.softmax_gradient(slopes, weights, &block);

                let (weights, slopes) = (sizes.scores(weights, &block), sizes.scores(slopes, &block));
                Panels::pack(grad, rows).multiply(weights.t(), Matrix::dense(v_sums, weights.columns, features), true);
                Panels::pack(q, rows).multiply(slopes.t(), Matrix::dense(k_sums, slopes.columns, features), true);
                k_rows.multiply(slopes, Matrix::dense(rows, block.len(), features), false);
                q_grad.fill_from(rows);
            }
            k_grad.fill_from(k_sums);
            v_grad.fill_from(v_sums);
        });
    });
}
