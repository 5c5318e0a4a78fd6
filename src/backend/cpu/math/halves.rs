//! Conversions of halves that vectorise. Those of `half` branch, or ask for the processor's features, at each element.

use half::{bf16, f16};

/// What moves an exponent from one format's bias to the other's.
const REBIAS: u32 = (127 - 15) << 23;
const LEAST_NORMAL: f32 = 1.0 / 16384.0;

#[inline(always)]
pub(in super::super) fn from_f16(x: f16) -> f32 {
    let bits = u32::from(x.to_bits());
    let moved = ((bits & 0x7fff) << 13) + REBIAS;
    let subnormal = f32::from_bits(moved + (1 << 23)) - LEAST_NORMAL;
    let finite = if bits & 0x7c00 == 0 { subnormal.to_bits() } else { moved };
    f32::from_bits(if bits & 0x7c00 == 0x7c00 { moved + REBIAS } else { finite } | (bits & 0x8000) << 16)
}

#[inline(always)]
pub(in super::super) fn to_f16(x: f32) -> f16 {
    let (size, bits) = (x.abs(), x.abs().to_bits());
    // The last bit of a half is worth what a subnormal's is, so the sum rounds.
    let subnormal = (size + 0.5).to_bits().wrapping_sub(0.5f32.to_bits());
    let normal = (bits + 0xfff + (bits >> 13 & 1)).wrapping_sub(REBIAS) >> 13;
    let number = if size < LEAST_NORMAL { subnormal } else { normal.min(0x7c00) };
    f16::from_bits((if x.is_nan() { 0x7e00 | bits >> 13 & 0x3ff } else { number } | x.to_bits() >> 16 & 0x8000) as u16)
}

#[inline(always)]
pub(in super::super) fn from_bf16(x: bf16) -> f32 {
    f32::from_bits(u32::from(x.to_bits()) << 16)
}

#[inline(always)]
pub(in super::super) fn to_bf16(x: f32) -> bf16 {
    let bits = x.to_bits();
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    bf16::from_bits((if x.is_nan() { bits | 1 << 22 } else { rounded } >> 16) as u16)
}
