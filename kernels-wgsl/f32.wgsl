// What `real.wgsl` needs of f32, and the two half types, whose registers are f32s that are already rounded.

const FRACTION_BITS_f32 = 23u;
const DIGITS_f32 = 23;
const BIAS_f32 = 127;
const INFINITE_f32 = 0x7f800000u;
const ROOT_HALF_f32 = 0x3f3504f3u;
const ODD_TERMS_f32 = 9;
const WAVE_TERMS_f32 = 5;
// π/2 in three parts. Below `NEAR`, the products of the first two with a count of quarter turns are exact.
const HALF_PI_f32 = vec3f(1.5703125, 4.837512969970703125e-4, 7.54978995489188216e-8);
const NEAR_f32 = 8192.0;

fn high_word_f32(x: f32) -> u32 { return bitcast<u32>(x); }
fn low_word_f32(x: f32) -> u32 { return 0u; }
fn from_words_f32(low: u32, high: u32) -> f32 { return bitcast<f32>(high); }
fn mantissa_f32(x: f32) -> vec2u { return vec2u((high_word_f32(x) & 0x7fffffu) | 0x800000u, 0u); }
fn trunc_f32(x: f32) -> f32 { return trunc(x); }
// A subnormal number times 2⁶⁴, by its bits, as arithmetic may take it for zero.
fn enlarged_f32(x: f32) -> f32 { return f32(magnitude_f32(x)) * 0x1p-85; }

fn f32_from_u64(x: vec2u) -> f32 {
    let dropped = 32u - countLeadingZeros(x.y);
    // The lowest bit stands for all that were dropped, so that there is one rounding.
    let top = shr_u64(x, vec2u(dropped, 0u)).x | u32(shl_u32(x.x, 32u - dropped) != 0u);
    return f32(top) * power_of_two_f32(i32(dropped));
}

// GPUs divide by an approximate reciprocal. One step of Newton's method makes 6 / 3 exactly 2; likewise for roots.
fn div_f32(dividend: f32, divisor: f32) -> f32 {
    // Past 2¹²⁶ the reciprocal is subnormal, and may be taken for zero.
    let scale = select(1.0, 0.25, abs(divisor) > 0x1p126f);
    let a = dividend * scale;
    let b = fence_f32(divisor * scale);
    let rough = fence_f32(a / b);
    return refined(rough, fma(-rough, b, a), 1.0 / b);
}

fn root_f32(x: f32) -> f32 {
    let rough = fence_f32(sqrt(x));
    return refined(rough, fma(-rough, rough, x), 0.5 / rough);
}

fn refined(rough: f32, residual: f32, slope: f32) -> f32 {
    let better = fma(residual, slope, rough);
    return select(rough, better, magnitude_f32(better) - 1u < INFINITE_f32 - 1u);
}

fn exp_f32(x: f32) -> f32 { return exp(x); }
fn exp2_f32(x: f32) -> f32 { return exp2(x); }

// eˣ - 1 for |x| < 0.35.
fn exp_series_f32(x: f32) -> f32 {
    let tail = 1.0 / 24.0 + x * (1.0 / 120.0 + x * (1.0 / 720.0 + x * (1.0 / 5040.0)));
    return x * (1.0 + x * (0.5 + x * (1.0 / 6.0 + x * tail)));
}

fn erf_f32(x: f32) -> f32 {
    let z = x * x;
    let tail = 1.0 / 216.0 - z * (1.0 / 1320.0 - z * (1.0 / 9360.0 - z * (1.0 / 75600.0)));
    let near = TWO_OVER_ROOT_PI * x * (1.0 - z * (1.0 / 3.0 - z * (0.1 - z * (1.0 / 42.0 - z * tail))));
    // Abramowitz and Stegun, 7.1.26
    let t = 1.0 / (1.0 + 0.3275911 * abs(x));
    let rest = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    return select(copysign_f32(1.0 - rest * exp(-z), x), near, lt_f32(abs(x), 0.75));
}

// WGSL's own conversions of f16 leave rounding and overflow open.
fn f16_bits(x: f32) -> u32 {
    let size = magnitude_f32(x);
    let normal = min((size - 0x38000000u + 0xfffu + ((size >> 13u) & 1u)) >> 13u, 0x7c00u);
    let bits = select(normal, u32(round(abs(x) * 0x1p24)), size < 0x38800000u);
    return select(bits, 0x7e00u, size > INFINITE_f32) | ((high_word_f32(x) >> 16u) & 0x8000u);
}

fn f16_value(bits: u32) -> f32 {
    let size = bits & 0x7fffu;
    let normal = (size << 13u) + select(0x38000000u, 0x70000000u, size >= 0x7c00u);
    return bitcast<f32>(select(normal, bitcast<u32>(f32(size) * 0x1p-24), size < 0x400u) | ((bits & 0x8000u) << 16u));
}

fn round_f16(x: f32) -> f32 {
    // Its last place is that of the half, so adding it rounds.
    let large = bitcast<f32>(clamp(high_word_f32(x) & INFINITE_f32, 0x38800000u, 0x47800000u) + 0x06800000u);
    let size = bitcast<u32>(fence_f32(bitcast<f32>(magnitude_f32(x)) + large) - large);
    return bitcast<f32>(select(size, max(size, INFINITE_f32), size > 0x477fe000u) | (high_word_f32(x) & 0x80000000u));
}

fn round_bf16(x: f32) -> f32 {
    let bits = bitcast<u32>(x);
    return bitcast<f32>(select((bits + 0x7fffu + ((bits >> 16u) & 1u)) & 0xffff0000u, 0x7fc00000u, is_nan_f32(x)));
}
