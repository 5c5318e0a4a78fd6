//! The output and the stats, by an online softmax: a query's sums are rescaled as its greatest score grows.

use super::{
    super::{
        fused::fold,
        math,
        matrix::Matrix,
        panels::Panels,
        parallel,
        scratch::{LINE, with_scratch},
        simd::widest,
    },
    blocks::{BLOCK, Block, CHUNK, Sizes},
    job::Job,
    lanes::{each_lane, weight},
    transposed::Transposed,
};
use std::ops::Range;

/// Each task packs the keys anew. This many blocks hide that, and still fit the L2 cache.
const TASK_BLOCKS: usize = 32;
/// More tasks than threads even out what the blocks see.
const TASKS_PER_THREAD: usize = 4;

pub(super) fn run(job: &Job<'_>) {
    let (sizes, threads) = (job.sizes, job.sizes.threads());
    let blocks = sizes.group_blocks();
    let share = if threads == 1 { blocks } else { (sizes.groups * blocks).div_ceil(threads * TASKS_PER_THREAD) };
    let pieces = blocks.div_ceil(share.min(TASK_BLOCKS));
    parallel::for_each(sizes.groups * pieces, threads, &|task| {
        let (group, piece) = (task / pieces, task % pieces);
        attend(job, group, piece * blocks / pieces..(piece + 1) * blocks / pieces);
    });
}

fn attend(job: &Job<'_>, group: usize, numbers: Range<usize>) {
    let sizes @ Sizes { features, value_features, .. } = job.sizes;
    let blocks: Vec<Block> = numbers.map(|number| sizes.block(group, number)).collect();
    let (first, chunk) = (blocks[0].rows.start, sizes.keys.min(CHUNK));
    let rows = blocks[blocks.len() - 1].rows.end - first;
    let [k_room, v_room] = [features, value_features].map(|features| Panels::room(chunk * features));
    let lengths = [k_room, v_room, BLOCK * sizes.pitch(), rows * features, rows * value_features, rows * 2];
    // SAFETY: the matrices are the call's own, and no other task writes these rows.
    with_scratch(lengths, |[k_t, values, scores, q, sums, stats]| unsafe {
        for block in &blocks {
            block.load(job.operands.q, job.bindings, &mut q[(block.rows.start - first) * features..]);
        }
        sums.fill(0.0);
        stats.as_chunks_mut().0.fill([f32::NEG_INFINITY, 0.0]);
        for chunk in job.chunks() {
            let mut seeing = blocks.iter().filter_map(|block| Some((block, job.span(block, &chunk)?))).peekable();
            if seeing.peek().is_none() {
                continue;
            }
            let [k, v] = job.chunk(group, &chunk);
            let (k_t, values) = (Transposed::new(k, sizes.group_rows(), k_t), Panels::pack(v, values));
            for (block, span) in seeing {
                let (row, rows, key) = (block.rows.start - first, block.rows.len(), span.keys.start - chunk.start);
                let (q, sums) =
                    (Matrix::dense(&mut q[row * features..], rows, features), &mut sums[row * value_features..]);
                k_t.multiply(q, key, sizes.scores(scores, block, &span.keys));
                let keys = job.score(block, &span, scores, &mut []);
                weigh(job, block, &keys, scores, sums, &mut stats.as_chunks_mut().0[row..]);
                let weights = sizes.scores(scores, block, &keys);
                values.part_from(key, 0).multiply(weights, Matrix::dense(sums, rows, value_features), true);
            }
        }
        finish(sums, stats.as_chunks_mut().0);
        for block in &blocks {
            let row = block.rows.start - first;
            block.store(&job.outputs[0], job.bindings, &sums[row * value_features..]);
            block.store(&job.outputs[1], job.bindings, &stats[row * 2..]);
        }
    });
}

#[inline(always)]
fn shift(most: f32) -> f32 {
    if most.is_infinite() { 0.0 } else { most }
}

/// Turns scores into weights, and brings each row's greatest score, total weight and sums up to date.
fn weigh(
    job: &Job<'_>,
    block: &Block,
    keys: &Range<usize>,
    scores: &mut [f32],
    sums: &mut [f32],
    stats: &mut [[f32; 2]],
) {
    let (pitch, lanes, rows) = (job.sizes.pitch(), keys.len().next_multiple_of(LINE), block.rows.len());
    widest(
        #[inline(always)]
        || {
            // In passes over the rows, so that no row waits for its own folds.
            let [mut shifts, mut decays] = [[0.0; BLOCK]; 2];
            for (row, [most, _]) in stats[..rows].iter_mut().enumerate() {
                let greater = fold(*most, &scores[row * pitch..][..lanes], |a, b| if a > b { a } else { b });
                (shifts[row], decays[row], *most) = (shift(greater), *most - shift(greater), greater);
            }
            each_lane(
                &mut decays,
                [],
                #[inline(always)]
                |drop, []| weight(drop),
            );
            for (row, sums) in sums.chunks_exact_mut(job.sizes.value_features).take(rows).enumerate() {
                let (weights, shift, decay) = (&mut scores[row * pitch..][..lanes], shifts[row], decays[row]);
                each_lane(
                    weights,
                    [],
                    #[inline(always)]
                    |score, []| weight(score - shift),
                );
                // Before a row has any weight, its sums are zero.
                if decay != 1.0 && stats[row][1] != 0.0 {
                    sums.iter_mut().for_each(|sum| *sum *= decay);
                }
                stats[row][1] = fold(stats[row][1] * decay, weights, |a, b| a + b);
                if let Some(dropout) = job.dropout {
                    let factors = dropout.factors(block.rows.start + row, keys);
                    each_lane(weights, [&factors], |weight, [factor]| weight * factor);
                }
            }
        },
    );
}

/// Divides the sums by the total weights, and leaves the stats as the gradient takes them.
fn finish(sums: &mut [f32], stats: &mut [[f32; 2]]) {
    widest(
        #[inline(always)]
        || {
            for (sums, &[_, total]) in sums.chunks_exact_mut(sums.len() / stats.len()).zip(&*stats) {
                let share = total.recip();
                sums.iter_mut().for_each(|sum| *sum = if total == 0.0 { 0.0 } else { *sum * share });
            }
            for [most, total] in stats {
                (*most, *total) = (shift(*most), math::log(if *total == 0.0 { 1.0 } else { *total }));
            }
        },
    );
}
