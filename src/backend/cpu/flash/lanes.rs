//! The vector loops over a row of scores.

use super::super::{math, scratch::LINE, simd::next_vector};

/// A weight below `exp` of this, or 10⁻³⁰, is zero. Its products might be subnormal, which some processors are slow at.
const NEGLIGIBLE: f32 = -69.0;

#[inline(always)]
pub(super) fn weight(shifted_score: f32) -> f32 {
    math::exp(if shifted_score < NEGLIGIBLE { f32::NEG_INFINITY } else { shifted_score })
}

/// Maps whole cache lines, each of which is then a few vectors with no remainder. The map also gets the others' lanes.
#[inline(always)]
pub(super) fn each_lane<const N: usize>(row: &mut [f32], others: [&[f32]; N], map: impl Fn(f32, [f32; N]) -> f32) {
    for (line, lanes) in row.as_chunks_mut::<LINE>().0.iter_mut().enumerate() {
        let (mut mapped, mut beside) = (*lanes, [[0.0; LINE]; N]);
        for other in 0..N {
            beside[other] = others[other].as_chunks().0[line];
        }
        for at in 0..LINE {
            let mut operands = [0.0; N];
            for other in 0..N {
                operands[other] = beside[other][at];
            }
            mapped[at] = map(mapped[at], operands);
        }
        *lanes = mapped;
        next_vector();
    }
}
