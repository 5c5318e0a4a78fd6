//! The gradients of the queries, keys and values, from weights that are redone with the stats.

use super::{
    super::{
        matrix::Matrix,
        panels::Panels,
        parallel::{self, cut},
        scratch::{LINE, with_scratch},
        simd::widest,
    },
    blocks::{BLOCK, Block, CHUNK, Sizes},
    job::Job,
    lanes::{each_lane, weight},
    transposed::Transposed,
};
use crate::ir::{flash::Gradient, plan::Operand};
use std::ops::Range;

/// What a task takes of a group. It gives the gradients that it has all the terms of.
struct Task {
    group: usize,
    blocks: Range<usize>,
    keys: Range<usize>,
    gives_queries: bool,
    gives_keys: bool,
}

pub(super) fn run(job: &Job<'_>, operands: &Gradient<&Operand>) {
    let (sizes @ Sizes { groups, keys, .. }, threads) = (job.sizes, job.sizes.threads());
    let blocks = sizes.group_blocks();
    let whole = |group| Task { group, blocks: 0..blocks, keys: 0..keys, gives_queries: true, gives_keys: true };
    // Few groups are cut by keys and again by queries. That takes seven products in place of five, and the weights twice.
    let tasks: Vec<Task> = if 2 * groups.next_multiple_of(threads) <= 3 * groups {
        (0..groups).map(whole).collect()
    } else {
        let of_group = |group| {
            let by_keys = job.chunks().map(move |keys| Task { keys, gives_queries: false, ..whole(group) });
            let pieces = cut(0..blocks, blocks.div_ceil(2 * threads));
            by_keys.chain(pieces.map(move |blocks| Task { blocks, gives_keys: false, ..whole(group) }))
        };
        (0..groups).flat_map(of_group).collect()
    };
    parallel::for_each(tasks.len(), threads, &|task| pull_back(job, operands, &tasks[task]));
}

fn pull_back(job: &Job<'_>, operands: &Gradient<&Operand>, task: &Task) {
    let (sizes @ Sizes { features, value_features, .. }, bindings) = (job.sizes, job.bindings);
    let blocks: Vec<Block> = task.blocks.clone().map(|number| sizes.block(task.group, number)).collect();
    let (first, chunk) = (blocks[0].rows.start, sizes.keys.min(CHUNK));
    let q_sums = if task.gives_queries { (blocks[blocks.len() - 1].rows.end - first) * features } else { 0 };
    let [k_room, v_room] = [features, value_features].map(|features| Panels::room(chunk * features));
    let (tile, rows) = (BLOCK * sizes.pitch(), Panels::room(BLOCK * features.max(value_features)));
    let lengths = [k_room, v_room, k_room, k_room, v_room, q_sums, tile, tile, tile, rows, rows, rows];
    // SAFETY: the matrices are the call's own, and no other task writes the gradients that this one gives.
    with_scratch(lengths, |memory| unsafe {
        let [k_t, v_t, k_rows, k_sums, v_sums, q_sums, weights, grads, slopes, q, incoming, panels] = memory;
        q_sums.fill(0.0);
        for chunk in cut(task.keys.clone(), CHUNK) {
            k_sums.fill(0.0);
            v_sums.fill(0.0);
            let mut seeing = blocks.iter().filter_map(|block| Some((block, job.span(block, &chunk)?))).peekable();
            if seeing.peek().is_some() {
                let [k, v] = job.chunk(task.group, &chunk);
                let (k_t, v_t) =
                    (Transposed::new(k, sizes.group_rows(), k_t), Transposed::new(v, sizes.group_rows(), v_t));
                let k_rows = task.gives_queries.then(|| Panels::pack(k, k_rows));
                for (block, span) in seeing {
                    let key = span.keys.start - chunk.start;
                    let q = block.load(job.operands.q, bindings, q);
                    let incoming = block.load(operands.incoming, bindings, incoming);
                    k_t.multiply(q, key, sizes.scores(weights, block, &span.keys));
                    let keys = &job.score(block, &span, weights, slopes);
                    v_t.multiply(incoming, key, sizes.scores(grads, block, keys));
                    differentiate(job, operands, block, keys, [weights, grads, slopes]);

                    let (weights, grads) = (sizes.scores(weights, block, keys), sizes.scores(grads, block, keys));
                    if task.gives_keys {
                        for (left, right, sums) in [(weights, incoming, &mut *v_sums), (grads, q, &mut *k_sums)] {
                            let sums = Matrix::dense(&mut sums[key * right.columns..], keys.len(), right.columns);
                            Panels::pack(right, panels).multiply(left.t(), sums, true);
                        }
                    }
                    if let Some(k_rows) = k_rows {
                        let sums = &mut q_sums[(block.rows.start - first) * features..];
                        k_rows.part_from(key, 0).multiply(grads, Matrix::dense(sums, q.rows, features), true);
                    }
                }
            }
            for (output, sums) in job.outputs[1..].iter().zip([&*k_sums, &*v_sums]).filter(|_| task.gives_keys) {
                Matrix::of(output, bindings, task.group).with_rows(chunk.clone()).fill_from(sums);
            }
        }
        for block in blocks.iter().filter(|_| task.gives_queries) {
            block.store(&job.outputs[0], bindings, &q_sums[(block.rows.start - first) * features..]);
        }
    });
}

/// Turns scores into the weights that the values got, and the gradients of those into the products'.
fn differentiate(
    job: &Job<'_>,
    operands: &Gradient<&Operand>,
    block: &Block,
    keys: &Range<usize>,
    [scores, grads, slopes]: [&mut [f32]; 3],
) {
    let (mut stats, mut means) = ([[0.0; 2]; BLOCK], [0.0; BLOCK]);
    // SAFETY: these are the call's own operands.
    unsafe {
        block.load(operands.stats, job.bindings, stats.as_flattened_mut());
        block.load(operands.means, job.bindings, &mut means);
    }
    let (pitch, lanes) = (job.sizes.pitch(), keys.len().next_multiple_of(LINE));
    widest(
        #[inline(always)]
        || {
            for row in 0..block.rows.len() {
                let ([shift, log_total], mean) = (stats[row], means[row]);
                let (weights, grads) = (&mut scores[row * pitch..][..lanes], &mut grads[row * pitch..][..lanes]);
                each_lane(
                    weights,
                    [],
                    #[inline(always)]
                    |score, []| weight(score - shift - log_total),
                );
                let factors = job.dropout.map(
                    #[inline(always)]
                    |dropout| dropout.factors(block.rows.start + row, keys),
                );
                if let Some(factors) = &factors {
                    each_lane(grads, [factors], |grad, [factor]| grad * factor);
                }
                // A hidden score's slope may be anything.
                each_lane(grads, [weights, &slopes[row * pitch..]], |grad, [weight, slope]| {
                    std::hint::select_unpredictable(weight == 0.0, 0.0, weight * (grad - mean) * slope)
                });
                if let Some(factors) = &factors {
                    each_lane(weights, [factors], |weight, [factor]| weight * factor);
                }
            }
        },
    );
}
