//! What both directions do with a block: find the keys that it sees, score them, and draw its dropout.

use super::{
    super::{
        fused::{Patch, philox},
        matrix::Matrix,
        parallel::cut,
        pointer,
        scratch::LINE,
        simd::widest,
    },
    blocks::{BLOCK, Block, CHUNK, Sizes, TILE},
    lanes::each_lane,
    scores::{Scorer, Scorers},
};
use crate::{
    backend::{Bindings, Fault},
    ir::{
        flash::{Flash, MAP_HEADER, Mark, Operands},
        plan::{Call, Operand},
    },
};
use smallvec::SmallVec;
use std::ops::Range;

pub(super) struct Job<'a> {
    pub sizes: Sizes,
    pub operands: Operands<&'a Operand>,
    pub outputs: &'a [Operand],
    pub bindings: &'a Bindings,
    pub dropout: Option<Dropout>,
    faults: &'a [Fault],
    /// For mixed tiles and for plain ones, each with its [factors](Scorer::factors).
    scorers: [(&'a Scorer, Option<[f32; 2]>); 2],
}

/// The keys of a chunk from the first tile that a block sees to the last.
pub(super) struct Span {
    pub keys: Range<usize>,
    /// For each tile.
    are_plain: SmallVec<[bool; CHUNK / TILE]>,
}

#[derive(Clone, Copy)]
pub(super) struct Dropout {
    key: u64,
    threshold: u32,
    gain: f32,
    keys: usize,
}

impl<'a> Job<'a> {
    pub fn new(
        flash: Flash,
        call: &'a Call,
        scorers: &'a Scorers,
        bindings: &'a Bindings,
        faults: &'a [Fault],
    ) -> Job<'a> {
        let (sizes, operands) = (Sizes::new(call), flash.name(&call.inputs));
        let dropout = operands.dropout.map(|scalars| {
            let [key, threshold, gain] = scalars.map(|scalar| bindings.address(scalar.slice));
            // SAFETY: these are the call's own scalars, of these types.
            unsafe {
                Dropout { key: *pointer(key), threshold: *pointer(threshold), gain: *pointer(gain), keys: sizes.keys }
            }
        });
        let scorers = [&scorers.mixed, &scorers.plain].map(|scorer| (scorer, scorer.factors(bindings, faults)));
        Job { sizes, operands, outputs: &call.outputs, bindings, dropout, faults, scorers }
    }

    /// A chunk of a group's keys, and of its values.
    pub fn chunk(&self, group: usize, keys: &Range<usize>) -> [Matrix; 2] {
        [self.operands.k, self.operands.v].map(|x| Matrix::of(x, self.bindings, group).with_rows(keys.clone()))
    }

    pub fn span(&self, block: &Block, chunk: &Range<usize>) -> Option<Span> {
        let tiles = chunk.start / TILE..chunk.end.div_ceil(TILE);
        let Some(map) = self.operands.maps.first() else {
            return Some(Span { keys: chunk.clone(), are_plain: tiles.map(|_| false).collect() });
        };
        let [mut seen, mut plain] = [[false; CHUNK / TILE], [true; CHUNK / TILE]];
        for head in block.heads.clone() {
            let marks = Matrix::of(map, self.bindings, head);
            for (at, tile) in tiles.clone().enumerate() {
                // SAFETY: the map is the call's own, and has a mark for each tile.
                let mark = unsafe { marks.at::<i32>(block.queries.start / BLOCK, MAP_HEADER + tile).read() };
                seen[at] |= mark != Mark::Hidden as i32;
                plain[at] &= mark == Mark::Plain as i32;
            }
        }
        let (first, last) = (seen.iter().position(|&seen| seen)?, seen.iter().rposition(|&seen| seen)?);
        let keys = chunk.start + first * TILE..chunk.end.min(chunk.start + (last + 1) * TILE);
        Some(Span { keys, are_plain: plain[first..=last].into() })
    }

    /// Turns products into scores, with hidden ones up to a whole cache line. Only the gradient has room for slopes.
    ///
    /// Gives the span's keys, less the last cache lines if the whole block finds them hidden, as on a causal diagonal.
    pub fn score(&self, block: &Block, span: &Span, scores: &mut [f32], slopes: &mut [f32]) -> Range<usize> {
        let (pitch, rows, mut start) = (self.sizes.pitch(), block.rows.len(), 0);
        for alike in span.are_plain.chunk_by(|a, b| a == b) {
            let length = (alike.len() * TILE).min(span.keys.len() - start);
            let (scores, slopes) = (&mut scores[start..], slopes.get_mut(start..).unwrap_or_default());
            match self.scorers[usize::from(alike[0])] {
                (_, Some([scale, slope])) => widest(
                    #[inline(always)]
                    || {
                        let lanes = length.next_multiple_of(LINE);
                        for row in scores.chunks_mut(pitch).take(rows) {
                            each_lane(&mut row[..lanes], [], |product, []| product * scale);
                        }
                        for row in slopes.chunks_mut(pitch).take(rows) {
                            each_lane(&mut row[..lanes], [], |_, []| slope);
                        }
                    },
                ),
                (scorer, None) => {
                    let columns = span.keys.start + start..span.keys.start + start + length;
                    let patch = Patch { rows: block.rows.clone(), columns, buffers: [scores, slopes] };
                    scorer.program.run(patch, self.bindings, self.faults);
                }
            }
            start += length;
        }
        if !start.is_multiple_of(LINE) {
            for row in scores.chunks_mut(pitch).take(rows) {
                row[start..start.next_multiple_of(LINE)].fill(f32::NEG_INFINITY);
            }
        }
        let is_seen = |line: &usize| {
            let is_shown = |any: bool, score: &f32| any | (*score != f32::NEG_INFINITY);
            (0..rows).rev().any(|row| scores[row * pitch + line * LINE..][..LINE].iter().fold(false, is_shown))
        };
        let lines = (1..start.div_ceil(LINE)).rfind(is_seen).unwrap_or(0) + 1;
        span.keys.start..span.keys.start + start.min(lines * LINE)
    }

    pub fn chunks(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        cut(0..self.sizes.keys, CHUNK)
    }
}

impl Dropout {
    /// The factors on some weights of a row, and on their gradients.
    #[inline(always)]
    pub fn factors(self, row: usize, keys: &Range<usize>) -> [f32; CHUNK] {
        let mut bits = [0; CHUNK];
        philox::fill(&mut bits[..keys.len()], self.key, (row * self.keys + keys.start) as i64, 1);
        let mut factors = [0.0; CHUNK];
        for (factor, bits) in factors.iter_mut().zip(bits) {
            *factor = if (bits as u32) < self.threshold { 0.0 } else { self.gain };
        }
        factors
    }
}
