//! A few rows, rounded to 8 bits, times a quantised matrix. One instruction of AVX2 multiplies eight rows' quads.

use super::{
    strips::{AHEAD, Rows, Strips},
    words::Words,
};
use crate::{
    backend::cpu::{
        matrix::Matrix,
        parallel::{self, cut},
        scratch::with_scratch,
        simd::{Vector, avx2, prefetch},
    },
    ir::packing::{EACH_BYTE, QUAD, STRIP},
};
use std::{arch::x86_64::*, array};

/// The activations that share a scale.
const RUN: usize = 32;
const QUADS: usize = RUN / QUAD;
/// The weight's rows in a task.
const TASK: usize = 4 * STRIP;

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Run {
    quads: [i32; QUADS],
    scale: f32,
    /// Of its two halves: the sums of the codes, and those times the scale.
    sums: [i32; 2],
    totals: [f32; 2],
}

impl Run {
    #[inline(always)]
    fn of(x: &[f32; RUN]) -> Run {
        // By their bits, so that NaN wins and reaches the result.
        let scale = f32::from_bits(x.iter().fold(0, |most, x| x.abs().to_bits().max(most))) / 127.0;
        let factor = if scale.is_normal() { scale.recip() } else { 0.0 };
        // Adding this rounds to a whole number, and leaves that in the low bits.
        let codes = x.map(|x| x.mul_add(factor, 12_582_912.0).to_bits() as i8);
        let total = |half: usize| codes[half * RUN / 2..][..RUN / 2].iter().map(|&code| i32::from(code)).sum::<i32>();
        let sums = array::from_fn(total);
        Run { quads: bytemuck::cast(codes), scale, sums, totals: sums.map(|sum| sum as f32 * scale) }
    }
}

/// The processor has AVX2.
pub(super) unsafe fn multiply(x: Matrix, weight: Strips, result: Matrix, threads: usize) {
    // SAFETY: the caller vouches for the matrices and the processor, and no two tasks write the same columns.
    with_scratch([x.len(), x.len() / RUN * size_of::<Run>() / 4], |[floats, runs]| unsafe {
        let runs: &mut [Run] = bytemuck::cast_slice_mut(runs);
        x.copy_into(floats);
        avx2(
            #[inline(always)]
            || runs.iter_mut().zip(floats.as_chunks().0).for_each(|(run, x)| *run = Run::of(x)),
        );
        let sum = [sum::<2>, sum::<3>, sum::<4>, sum::<5>, sum::<6>, sum::<7>, sum::<8>][weight.packing.bits() - 2];
        parallel::for_each(result.columns.div_ceil(TASK), threads, &|task| {
            for strip in cut(task * TASK..result.columns.min((task + 1) * TASK), STRIP) {
                for (row, runs) in runs.chunks(x.columns / RUN).enumerate() {
                    result.at::<[__m256; 2]>(row, strip.start).write_unaligned(sum(&weight, strip.start, runs));
                }
            }
        });
    });
}

/// Of a strip, with one row.
#[target_feature(enable = "avx2,fma,f16c")]
unsafe fn sum<const BITS: usize>(weight: &Strips, first: usize, runs: &[Run]) -> [__m256; 2] {
    let (packing, mut block) = (weight.packing, weight.rows(first, 0).block);
    let (mut sums, group) = ([_mm256_setzero_ps(); 2], packing.group().ilog2());
    for runs in runs.chunks(packing.block() / RUN) {
        for (at, run) in runs.iter().enumerate() {
            let own = block.wrapping_add(at * BITS * STRIP);
            (0..=BITS).for_each(|line| prefetch(own.wrapping_add(line * STRIP + 2 * AHEAD).cast()));
            for (lane, sum) in [0, STRIP / 2].into_iter().zip(&mut sums) {
                let (rows, codes) = (Rows { block, lane }, Rows { block: own, lane });
                // SAFETY: the caller vouches for the strip, which has a run of codes for each run.
                unsafe {
                    let mut add = |column: usize, dots: __m256i, total: f32| {
                        let [scale, offset] = weight.scale_and_offset::<__m256>(rows, column >> group);
                        let offsets = offset.mul_add(__m256::splat(total), *sum);
                        *sum = _mm256_cvtepi32_ps(dots).mul_add(scale.times(__m256::splat(run.scale)), offsets);
                    };
                    let [low, high] = [dots::<BITS, 0>(codes, run), dots::<BITS, { QUADS / 2 }>(codes, run)];
                    if packing.group() < RUN {
                        add(at * RUN, low, run.totals[0]);
                        add(at * RUN + RUN / 2, high, run.totals[1]);
                    } else {
                        add(at * RUN, _mm256_add_epi32(low, high), run.totals[0] + run.totals[1]);
                    }
                }
            }
        }
        block = block.wrapping_add(weight.fields.end);
    }
    sums
}

/// Of eight rows with half a run. Products are added in 16 bits for as long as they fit.
#[inline(always)]
unsafe fn dots<const BITS: usize, const FIRST: usize>(codes: Rows, run: &Run) -> __m256i {
    let together = match BITS {
        ..=5 => 4,
        6 => 2,
        _ => 1,
    };
    // SAFETY: the caller vouches for the codes and the processor.
    unsafe {
        let (mut wide, mut narrow) = (_mm256_setzero_si256(), _mm256_setzero_si256());
        let (ones, top) = (_mm256_set1_epi16(1), _mm256_set1_epi8(i8::MIN));
        for quad in FIRST..FIRST + QUADS / 2 {
            let own = _mm256_castps_si256(codes.quad::<__m256>(BITS, quad).and(((1 << BITS) - 1) * EACH_BYTE));
            let x = _mm256_set1_epi32(run.quads[quad]);
            let products = if BITS == 8 {
                // Two products of whole bytes would not fit, so the code is taken about its middle.
                let signed = _mm256_xor_si256(own, top);
                _mm256_maddubs_epi16(_mm256_abs_epi8(signed), _mm256_sign_epi8(x, signed))
            } else {
                _mm256_maddubs_epi16(own, x)
            };
            narrow = _mm256_add_epi16(narrow, products);
            if (quad + 1) % together == 0 {
                (wide, narrow) = (_mm256_add_epi32(wide, _mm256_madd_epi16(narrow, ones)), _mm256_setzero_si256());
            }
        }
        if BITS == 8 { _mm256_add_epi32(wide, _mm256_set1_epi32(128 * run.sums[2 * FIRST / QUADS])) } else { wide }
    }
}
