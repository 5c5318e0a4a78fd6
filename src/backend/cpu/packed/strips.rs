//! A quantised matrix in host memory, read a vector of rows at a time.

use super::words::{Words, with_words};
use crate::{
    backend::{
        Bindings,
        cpu::{pointer, simd::prefetch},
    },
    ir::{
        packing::{EACH_BYTE, Fields, Packing, QUAD, STRIP, Zero},
        plan::Operand,
    },
};
use std::ops::Range;

/// How many words before their use codes are asked for.
pub(super) const AHEAD: usize = 256;

/// It borrows nothing: whoever reads it vouches for its memory.
#[derive(Clone, Copy)]
pub(super) struct Strips {
    start: *const u32,
    pub packing: Packing,
    pub fields: Fields,
    /// Of a strip.
    pub blocks: usize,
}

// SAFETY: it is only an address and sizes. Each access is `unsafe`.
unsafe impl Sync for Strips {}

/// Some neighbouring rows of one block.
#[derive(Clone, Copy)]
pub(super) struct Rows {
    pub block: *const u32,
    pub lane: usize,
}

impl Rows {
    /// Each row's word of codes with this number.
    #[inline(always)]
    pub fn codes(self, word: usize) -> *const f32 {
        self.block.wrapping_add(word * STRIP + self.lane).cast()
    }

    /// Each byte has a code in its low bits, and anything above.
    #[inline(always)]
    pub unsafe fn quad<V: Words>(self, bits: usize, quad: usize) -> V {
        let (word, shift) = (self.codes(quad * bits / 8), (quad * bits % 8) as u32);
        // SAFETY: the caller vouches for the quad and the width.
        unsafe {
            let (low, kept) = (V::load(word).down(shift), (0xff >> shift) * EACH_BYTE);
            match shift as usize + bits {
                ..=8 => low,
                _ => low.and(kept).or(V::load(word.add(STRIP)).up(8 - shift).and(!kept)),
            }
        }
    }

    #[inline(always)]
    fn field<T>(self, start: usize, group: usize) -> *const T {
        self.block.wrapping_add(start).cast::<T>().wrapping_add(group * STRIP + self.lane)
    }
}

impl Strips {
    pub fn of(packing: Packing, words: &Operand, bindings: &Bindings) -> Strips {
        let start = pointer::<u32>(bindings.address(words.slice));
        Strips { start, packing, fields: packing.fields(), blocks: words.shape[1] }
    }

    #[inline(always)]
    pub fn rows(&self, first: usize, block: usize) -> Rows {
        Rows {
            block: self.start.wrapping_add((first / STRIP * self.blocks + block) * self.fields.end),
            lane: first % STRIP,
        }
    }

    #[inline(always)]
    pub unsafe fn scale_and_offset<V: Words>(&self, rows: Rows, group: usize) -> [V; 2] {
        let (packing, fields) = (self.packing, &self.fields);
        // SAFETY: the caller vouches for the rows, the group and the width.
        unsafe {
            let mut scale = V::halves(rows.field(fields.scale, 0));
            if packing.has_steps {
                scale = scale.times(V::signed(rows.field(fields.steps, group)));
            }
            let offset = match packing.zero {
                Zero::Middle => scale.times(V::splat(-((1 << (packing.bits - 1)) as f32))),
                Zero::Code => scale.times(V::unsigned(rows.field(fields.offset, 0))).times(V::splat(-1.0)),
                Zero::Offset if packing.has_steps => {
                    V::halves(rows.field(fields.offset, 0)).times(V::signed(rows.field(fields.offset_steps, group)))
                }
                Zero::Offset => V::halves(rows.field(fields.offset, 0)),
            };
            [scale, offset]
        }
    }

    /// Writes the elements of whole strips, a column after another. The columns start and end at multiples of 16.
    pub unsafe fn unpack(&self, rows: Range<usize>, columns: Range<usize>, into: &mut [f32]) {
        assert!(rows.len().is_multiple_of(STRIP) && rows.len() * columns.len() <= into.len());
        // SAFETY: the caller vouches for the ranges, and the processor has the width.
        unsafe { with_words!(V => self.unpack_by::<V>(rows, columns, into.as_mut_ptr())) }
    }

    #[inline(always)]
    unsafe fn unpack_by<V: Words>(&self, rows: Range<usize>, columns: Range<usize>, into: *mut f32) {
        const RUN: usize = 16;
        let (bits, mask, pitch) = (self.packing.bits(), self.packing.mask(), rows.len());
        let [block, group] = [self.packing.block(), self.packing.group()].map(usize::ilog2);
        // The next call takes the next columns.
        let ahead = columns.len().div_ceil(1 << block) * self.fields.end;
        for first in columns.clone().step_by(RUN) {
            let within = first & ((1 << block) - 1);
            for row in rows.clone().step_by(V::LANES) {
                let own = self.rows(row, first >> block);
                // SAFETY: the caller vouches for the ranges and the width.
                unsafe {
                    let [scale, offset] = self.scale_and_offset::<V>(own, within >> group);
                    let into = into.add((first - columns.start) * pitch + row - rows.start);
                    for quad in 0..RUN / QUAD {
                        let codes = own.quad::<V>(bits, within / QUAD + quad);
                        for byte in 0..QUAD {
                            let element = codes.down(8 * byte as u32).and(mask).floats().mul_add(scale, offset);
                            element.store(into.add((quad * QUAD + byte) * pitch));
                        }
                    }
                    for word in within * bits / 32..(within + RUN) * bits / 32 {
                        prefetch(own.codes(word).wrapping_add(ahead));
                    }
                }
            }
        }
    }
}
