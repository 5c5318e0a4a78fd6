//! Transposes `f32`s, in blocks that stay in registers.

use super::simd::Width;

const BLOCK: usize = 8;
/// Rows that are a multiple of this apart share a few sets of the caches.
pub(super) const CLASHING_STRIDE: isize = 1024;

/// Each pointer comes with the distance between its rows. The source has `rows` of them, and the target `columns`.
pub(super) unsafe fn transpose(from: (*const f32, isize), to: (*mut f32, isize), [rows, columns]: [usize; 2]) {
    let source = |row: usize, column: usize| from.0.wrapping_offset(row as isize * from.1 + column as isize);
    let target = |row: usize, column: usize| to.0.wrapping_offset(column as isize * to.1 + row as isize);
    let whole = match Width::current() {
        Width::Portable => [0, 0],
        #[cfg(target_arch = "x86_64")]
        Width::Avx2 | Width::Avx512 => {
            let whole = [rows, columns].map(|size| size / BLOCK * BLOCK);
            // SAFETY: the caller vouches for the matrices, and the processor has the width that is current.
            unsafe { blocks(from, to, whole) };
            whole
        }
    };
    for first in (0..rows).step_by(BLOCK) {
        for column in if first < whole[0] { whole[1] } else { 0 }..columns {
            // SAFETY: the caller vouches for the matrices.
            (first..rows.min(first + BLOCK)).for_each(|row| unsafe { *target(row, column) = *source(row, column) });
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn blocks(from: (*const f32, isize), to: (*mut f32, isize), [rows, columns]: [usize; 2]) {
    use std::arch::x86_64::*;
    // Two blocks, one under the other, fill whole cache lines of the target. But sixteen rows of the source that share
    // a set of the cache would push each other out.
    let height = if from.1 % CLASHING_STRIDE == 0 && to.1 % CLASHING_STRIDE != 0 { BLOCK } else { 2 * BLOCK };
    for top in (0..rows).step_by(height) {
        for column in (0..columns).step_by(BLOCK / 2) {
            for row in (top..rows.min(top + height)).step_by(BLOCK) {
                let source = |down: usize| from.0.wrapping_offset((row + down) as isize * from.1 + column as isize);
                let target = |across: usize| to.0.wrapping_offset((column + across) as isize * to.1 + row as isize);
                // SAFETY: the caller vouches for the matrices.
                unsafe {
                    let (a, b) = (_mm256_loadu2_m128(source(4), source(0)), _mm256_loadu2_m128(source(5), source(1)));
                    let (c, d) = (_mm256_loadu2_m128(source(6), source(2)), _mm256_loadu2_m128(source(7), source(3)));
                    let low = (_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d));
                    let high = (_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d));
                    _mm256_storeu_ps(target(0), _mm256_shuffle_ps::<0x44>(low.0, low.1));
                    _mm256_storeu_ps(target(1), _mm256_shuffle_ps::<0xee>(low.0, low.1));
                    _mm256_storeu_ps(target(2), _mm256_shuffle_ps::<0x44>(high.0, high.1));
                    _mm256_storeu_ps(target(3), _mm256_shuffle_ps::<0xee>(high.0, high.1));
                }
            }
        }
    }
}
