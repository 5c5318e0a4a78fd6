//! A vector's lanes as words of codes.

use crate::backend::cpu::simd::Vector;
use half::f16;
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

/// Each method needs the width's features, and a pointer needs `LANES` elements behind it.
pub(super) trait Words: Vector {
    unsafe fn and(self, mask: u32) -> Self;
    unsafe fn or(self, other: Self) -> Self;
    unsafe fn down(self, bits: u32) -> Self;
    unsafe fn up(self, bits: u32) -> Self;
    /// The floats of words below 2³¹.
    unsafe fn floats(self) -> Self;
    unsafe fn halves(from: *const f16) -> Self;
    unsafe fn signed(from: *const i8) -> Self;
    unsafe fn unsigned(from: *const u8) -> Self;
    unsafe fn times(self, other: Self) -> Self;
}

macro_rules! words {
    ($vector:ty: $(fn $name:ident($($argument:tt)*) $body:block)+) => {
        #[allow(unused_unsafe, reason = "the portable vector needs no features")]
        impl Words for $vector {$(
            #[inline(always)]
            unsafe fn $name($($argument)*) -> Self {
                // SAFETY: the caller vouches for the features and the pointer.
                unsafe { $body }
            }
        )+}
    };
}

words!([f32; 4]:
    fn and(self, mask: u32) { self.map(|word| f32::from_bits(word.to_bits() & mask)) }
    fn or(self, other: Self) { std::array::from_fn(|at| f32::from_bits(self[at].to_bits() | other[at].to_bits())) }
    fn down(self, bits: u32) { self.map(|word| f32::from_bits(word.to_bits() >> bits)) }
    fn up(self, bits: u32) { self.map(|word| f32::from_bits(word.to_bits() << bits)) }
    fn floats(self) { self.map(|word| word.to_bits() as i32 as f32) }
    fn halves(from: *const f16) { from.cast::<[f16; 4]>().read().map(f16::to_f32) }
    fn signed(from: *const i8) { from.cast::<[i8; 4]>().read().map(f32::from) }
    fn unsigned(from: *const u8) { from.cast::<[u8; 4]>().read().map(f32::from) }
    fn times(self, other: Self) { std::array::from_fn(|at| self[at] * other[at]) }
);

#[cfg(target_arch = "x86_64")]
words!(__m256:
    fn and(self, mask: u32) { _mm256_and_ps(self, _mm256_set1_ps(f32::from_bits(mask))) }
    fn or(self, other: Self) { _mm256_or_ps(self, other) }
    fn down(self, bits: u32) {
        _mm256_castsi256_ps(_mm256_srlv_epi32(_mm256_castps_si256(self), _mm256_set1_epi32(bits as i32)))
    }
    fn up(self, bits: u32) {
        _mm256_castsi256_ps(_mm256_sllv_epi32(_mm256_castps_si256(self), _mm256_set1_epi32(bits as i32)))
    }
    fn floats(self) { _mm256_cvtepi32_ps(_mm256_castps_si256(self)) }
    fn halves(from: *const f16) { _mm256_cvtph_ps(_mm_loadu_si128(from.cast())) }
    fn signed(from: *const i8) { _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from.cast()))) }
    fn unsigned(from: *const u8) { _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64(from.cast()))) }
    fn times(self, other: Self) { _mm256_mul_ps(self, other) }
);

#[cfg(target_arch = "x86_64")]
words!(__m512:
    fn and(self, mask: u32) { _mm512_and_ps(self, _mm512_set1_ps(f32::from_bits(mask))) }
    fn or(self, other: Self) { _mm512_or_ps(self, other) }
    fn down(self, bits: u32) {
        _mm512_castsi512_ps(_mm512_srlv_epi32(_mm512_castps_si512(self), _mm512_set1_epi32(bits as i32)))
    }
    fn up(self, bits: u32) {
        _mm512_castsi512_ps(_mm512_sllv_epi32(_mm512_castps_si512(self), _mm512_set1_epi32(bits as i32)))
    }
    fn floats(self) { _mm512_cvtepi32_ps(_mm512_castps_si512(self)) }
    fn halves(from: *const f16) { _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())) }
    fn signed(from: *const i8) { _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast()))) }
    fn unsigned(from: *const u8) { _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_loadu_si128(from.cast()))) }
    fn times(self, other: Self) { _mm512_mul_ps(self, other) }
);

/// Evaluates the body with `$vector` as the widest that the processor has.
macro_rules! with_words {
    ($vector:ident => $body:expr) => {
        match $crate::backend::cpu::simd::Width::current() {
            $crate::backend::cpu::simd::Width::Portable => {
                type $vector = [f32; 4];
                $body
            }
            #[cfg(target_arch = "x86_64")]
            $crate::backend::cpu::simd::Width::Avx2 => $crate::backend::cpu::simd::avx2(
                #[inline(always)]
                || {
                    type $vector = std::arch::x86_64::__m256;
                    $body
                },
            ),
            #[cfg(target_arch = "x86_64")]
            $crate::backend::cpu::simd::Width::Avx512 => $crate::backend::cpu::simd::avx512(
                #[inline(always)]
                || {
                    type $vector = std::arch::x86_64::__m512;
                    $body
                },
            ),
        }
    };
}

pub(super) use with_words;
