//! Products with a quantised matrix. Activations stay in `f32`, unless it allows them to be rounded.
//!
//! A few rows are multiplied by the codes as they are read. For more, a panel at a time is unpacked into the cache.

mod direct;
#[cfg(target_arch = "x86_64")]
mod rounded;
mod strips;
mod words;

use super::{
    matmul::PARALLEL_PRODUCTS,
    matrix::Matrix,
    panels::{DEPTH, Panels, WIDEST_PANEL},
    parallel::{self, cut},
    product::accumulate,
    scratch::with_scratch,
};
use crate::{
    backend::Bindings,
    ir::{packing::Packing, plan::Call},
};
use std::ops::Range;
use strips::Strips;

/// Up to so many rows, unpacking a panel costs more than it saves.
const FEW_ROWS: usize = 8;

pub(super) fn run(packing: Packing, is_backward: bool, call: &Call, bindings: &Bindings) {
    let [x, result] = [&call.inputs[0], &call.outputs[0]].map(|operand| Matrix::of(operand, bindings, 0));
    let weight = Strips::of(packing, &call.inputs[1], bindings);
    // Reading a weight takes as long as a few products with it.
    let threads = parallel::threads((x.rows + 4) * x.columns * result.columns >= PARALLEL_PRODUCTS);
    if x.rows <= FEW_ROWS && !is_backward {
        #[cfg(target_arch = "x86_64")]
        if packing.may_round && super::simd::Width::current() >= super::simd::Width::Avx2 {
            // SAFETY: these are the call's operands, and the processor has AVX2.
            return unsafe { rounded::multiply(x, weight, result, threads) };
        }
        // SAFETY: these are the call's operands.
        return unsafe { direct::multiply(x, weight, result, threads) };
    }
    let width = result.columns.div_ceil(threads).next_multiple_of(WIDEST_PANEL);
    let height = x.rows.div_ceil(threads / result.columns.div_ceil(width));
    let tiles =
        cut(0..x.rows, height).flat_map(|rows| cut(0..result.columns, width).map(move |own| (rows.clone(), own)));
    let tiles = Vec::from_iter(tiles);
    parallel::for_each(tiles.len(), threads, &|task| {
        let (rows, columns) = tiles[task].clone();
        let unpack = |terms: Range<usize>, own: Range<usize>, panel: &mut [f32]| {
            let own = columns.start + own.start..columns.start + own.end;
            // SAFETY: the result's columns and the terms are the weight's rows and columns, or the other way round.
            unsafe {
                if !is_backward {
                    return weight.unpack(own, terms, panel);
                }
                with_scratch([DEPTH * WIDEST_PANEL], |[by_column]| {
                    weight.unpack(terms.clone(), own.clone(), by_column);
                    Matrix::dense(by_column, own.len(), terms.len()).t().copy_into(panel);
                });
            }
        };
        let (x, result) = (x.with_rows(rows.clone()), result.with_rows(rows).with_columns(columns.clone()));
        // SAFETY: the tile lies within the call's operands, and no other writes its part of the result.
        unsafe {
            accumulate(x, None, result, &|terms, own, memory| {
                Panels::filled([terms.len(), own.len()], memory, |part, panel| {
                    unpack(terms.clone(), own.start + part.start..own.start + part.end, panel);
                })
            });
        }
    });
}
