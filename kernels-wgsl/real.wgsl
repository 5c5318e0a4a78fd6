// The float maps, compiled once with `real` spelled f32 and once with it spelled f64.
//
// WGSL's built-ins may be off in the fourth digit, and are undefined for NaN, the infinities and a negative base. So
// these use little more than arithmetic, and tell special values by their bits.

const PI = 3.14159265358979323846;
const LN_2 = 0.69314718055994530942;
const LOG2_E = 1.44269504088896340736;
const LOG10_E = 0.43429448190325182765;
const TWO_OVER_ROOT_PI = 1.12837916709551257390;

// The same number, of which the compiler now knows nothing: it cannot fuse, reorder or cancel across this.
fn fence_real(x: real) -> real { return from_words_real(low_word_real(x), high_word_real(x) ^ parameters.zero); }

// Zero for zero, `INFINITE` for an infinity, and more for NaN.
fn magnitude_real(x: real) -> u32 { return (high_word_real(x) & 0x7fffffffu) | u32(low_word_real(x) != 0u); }
fn is_nan_real(x: real) -> bool { return magnitude_real(x) > INFINITE_real; }
fn is_finite_real(x: real) -> bool { return magnitude_real(x) < INFINITE_real; }
fn has_sign_real(x: real) -> bool { return i32(high_word_real(x)) < 0; }
fn unordered_real(a: real, b: real) -> bool { return max(magnitude_real(a), magnitude_real(b)) > INFINITE_real; }
fn infinity_real() -> real { return from_words_real(0u, INFINITE_real ^ parameters.zero); }
fn nan_real() -> real { return from_words_real(0u, 0x7fffffffu ^ parameters.zero); }
fn power_of_two_real(n: i32) -> real { return from_words_real(0u, u32(n + BIAS_real) << FRACTION_BITS_real); }

fn copysign_real(size: real, model: real) -> real {
    let high = (high_word_real(size) & 0x7fffffffu) | (high_word_real(model) & 0x80000000u);
    return from_words_real(low_word_real(size), high);
}

fn eq_real(a: real, b: real) -> bool { return (a == b) & !is_nan_real(a) & !is_nan_real(b); }
fn lt_real(a: real, b: real) -> bool { return (a < b) & !unordered_real(a, b); }
fn le_real(a: real, b: real) -> bool { return (a <= b) & !unordered_real(a, b); }
fn max_real(a: real, b: real) -> real { return select(max(a, b), nan_real(), unordered_real(a, b)); }
fn min_real(a: real, b: real) -> real { return select(min(a, b), nan_real(), unordered_real(a, b)); }

fn real_from_i64(x: vec2u) -> real {
    let size = real_from_u64(abs_i64(x));
    return select(size, -size, is_negative_i64(x));
}

// Both saturate, and give zero for NaN.
fn u64_from_real(x: real) -> vec2u {
    let whole = select(0.0, trunc_real(x), lt_real(0.0, x));
    let high = trunc_real(whole * 0x1p-32);
    return select(vec2u(u32(whole - high * 0x1p32), u32(high)), ~vec2u(), whole >= 0x1p64);
}

fn i64_from_real(x: real) -> vec2u {
    let size = u64_from_real(abs(x));
    let extreme = select(vec2u(0xffffffffu, 0x7fffffffu), vec2u(0u, 0x80000000u), has_sign_real(x));
    return select(negated_if(size, has_sign_real(x)), extreme, is_negative_i64(size));
}

fn sqrt_real(x: real) -> real { return select(root_real(x), nan_real(), x < 0.0); }
fn rsqrt_real(x: real) -> real { return div_real(1.0, fence_real(sqrt_real(x))); }

// Takes away the divisor at the remainder's own scale, which is exact, until less than one is left.
fn rem_real(a: real, b: real) -> real {
    if !is_finite_real(a) || is_nan_real(b) || (high_word_real(b) & INFINITE_real) == 0u { return nan_real(); }
    let fraction = high_word_real(b) & ((1u << FRACTION_BITS_real) - 1u);
    var rest = abs(a);
    while rest >= abs(b) {
        let scaled = from_words_real(low_word_real(b), (high_word_real(rest) & INFINITE_real) | fraction);
        rest -= select(scaled, 0.5 * scaled, scaled > rest);
    }
    return copysign_real(rest, a);
}

fn expm1_real(x: real) -> real { return select(exp_real(x) - 1.0, exp_series_real(x), abs(x) < 0.35); }
fn sigmoid_real(x: real) -> real { return 1.0 / (1.0 + exp_real(-x)); }

fn tanh_real(x: real) -> real {
    let grown = expm1_real(2.0 * abs(x));
    let size = select(grown / (grown + 2.0), 1.0 - 2.0 / (grown + 2.0), grown > 2.0);
    return select(copysign_real(size, x), x, is_nan_real(x));
}

// Half of eˣ, which is finite for longer than eˣ.
fn half_exp_real(x: real) -> real {
    let root = exp_real(0.5 * x);
    return fence_real(0.5 * root) * root;
}

fn sinh_real(x: real) -> real {
    let grown = expm1_real(abs(x));
    return copysign_real(select(half_exp_real(abs(x)), 0.5 * (grown + grown / (grown + 1.0)), abs(x) < 20.0), x);
}

fn cosh_real(x: real) -> real {
    let grown = exp_real(abs(x));
    return select(half_exp_real(abs(x)), 0.5 * (grown + 1.0 / grown), abs(x) < 20.0);
}

// Σ zⁿ / (2n + 1) for |z| < 0.18: atanh(s) / s at z = s², and atan(s) / s at z = -s².
fn odd_series_real(z: real) -> real {
    var sum = real(0);
    for (var n = ODD_TERMS_real - 1; n >= 0; n--) { sum = sum * z + 1.0 / real(2 * n + 1); }
    return sum;
}

// For a positive x = m · 2ᵉ with m in [√½, √2): e, and the logarithm of m.
fn log_parts_real(x: real) -> vec2<real> {
    let is_subnormal = (high_word_real(x) & INFINITE_real) == 0u;
    let normal = select(x, enlarged_real(x), is_subnormal);
    let e = i32(high_word_real(normal) - ROOT_HALF_real) >> FRACTION_BITS_real;
    let m = from_words_real(low_word_real(normal), high_word_real(normal) - (u32(e) << FRACTION_BITS_real));
    let s = (m - 1.0) / (m + 1.0);
    return vec2<real>(real(e - select(0, 64, is_subnormal)), 2.0 * s * odd_series_real(s * s));
}

fn scaled_log_real(x: real, of_two: real, of_e: real) -> real {
    let parts = log_parts_real(x);
    let positive = select(x, parts.x * of_two + parts.y * of_e, is_finite_real(x));
    return select(select(positive, nan_real(), has_sign_real(x)), -infinity_real(), magnitude_real(x) == 0u);
}

fn log_real(x: real) -> real { return scaled_log_real(x, LN_2, 1.0); }
fn log2_real(x: real) -> real { return scaled_log_real(x, 1.0, LOG2_E); }
fn log10_real(x: real) -> real { return scaled_log_real(x, LN_2 * LOG10_E, LOG10_E); }

fn log1p_real(x: real) -> real {
    let s = x / (2.0 + x);
    return select(log_real(1.0 + x), 2.0 * s * odd_series_real(s * s), abs(x) < 0.5);
}

fn pow_real(base: real, exponent: real) -> real {
    let is_whole = eq_real(exponent, trunc_real(exponent));
    var size = real(1);
    if is_whole && abs(exponent) <= 16.0 {
        // Small powers of small integers are exact this way.
        var square = abs(base);
        for (var bits = u32(abs(exponent)); bits != 0u; bits >>= 1u) {
            if (bits & 1u) != 0u { size *= square; }
            square *= square;
        }
        if exponent < 0.0 { size = div_real(1.0, size); }
    } else if !eq_real(base, 1.0) && !(is_whole && eq_real(base, -1.0)) {
        size = exp2_real(exponent * log2_real(abs(base)));
        if !is_whole && is_finite_real(base) && base < 0.0 { size = nan_real(); }
    }
    let is_odd = is_whole && !eq_real(0.5 * exponent, trunc_real(0.5 * exponent));
    return select(size, copysign_real(size, base), is_odd);
}

fn atan2_real(y: real, x: real) -> real {
    let is_steep = abs(y) > abs(x);
    let diagonal = select(real(1), real(0), magnitude_real(y) == 0u);
    let slope = select(min(abs(x), abs(y)) / max(abs(x), abs(y)), diagonal, abs(x) == abs(y));
    // Past tan(π/8), the angle is measured from the diagonal.
    let is_far = slope > 0.41421356;
    let s = select(slope, (slope - 1.0) / (slope + 1.0), is_far);
    var angle = s * odd_series_real(-s * s) + select(real(0), real(PI / 4.0), is_far);
    if is_steep { angle = PI / 2.0 - angle; }
    if has_sign_real(x) { angle = PI - angle; }
    return select(copysign_real(angle, y), nan_real(), unordered_real(x, y));
}

fn other_leg_real(x: real) -> real { return sqrt_real(fence_real(1.0 - x) * fence_real(1.0 + x)); }
fn atan_real(x: real) -> real { return atan2_real(x, 1.0); }
fn asin_real(x: real) -> real { return atan2_real(x, other_leg_real(x)); }
fn acos_real(x: real) -> real { return atan2_real(other_leg_real(x), x); }

// The bits of 2/π, after 64 zeros.
const TWO_OVER_PI = array<u32, 37>(
    0x00000000u, 0x00000000u, 0xa2f9836eu, 0x4e441529u, 0xfc2757d1u, 0xf534ddc0u, 0xdb629599u, 0x3c439041u,
    0xfe5163abu, 0xdebbc561u, 0xb7246e3au, 0x424dd2e0u, 0x06492eeau, 0x09d1921cu, 0xfe1deb1cu, 0xb129a73eu,
    0xe88235f5u, 0x2ebb4484u, 0xe99c7026u, 0xb45f7e41u, 0x3991d639u, 0x835339f4u, 0x9c845f8bu, 0xbdf9283bu,
    0x1ff897ffu, 0xde05980fu, 0xef2f118bu, 0x5a0a6d1fu, 0x6d367ecfu, 0x27cb09b7u, 0x4f463f66u, 0x9e5fea2du,
    0x7527bac7u, 0xebe5f17bu, 0x3d0739f7u, 0x8a5292eau, 0x6bfb5fb1u,
);

// m · 2ᵉ · 2/π modulo 4, with 62 bits after the point. Only 128 bits of 2/π bear on that (Payne and Hanek).
fn far_turns(m: vec2u, e: i32) -> vec2u {
    let first = u32(e + 62) / 32u;
    let by = u32(e + 62) % 32u;
    var words = vec4u();
    for (var at = first; at < first + 4u; at++) {
        words = vec4u(words.yzw, (TWO_OVER_PI[at] << by) | shr_u32(TWO_OVER_PI[at + 1u], 32u - by));
    }
    let whole = add_u64(wide_product(m.x, words.y), wide_product(m.y, words.z));
    let carried = add_u64(vec2u(wide_product(m.x, words.z).y, 0u), vec2u(wide_product(m.y, words.w).y, 0u));
    return add_u64(whole, carried) + vec2u(0u, m.x * words.x + m.y * words.y);
}

// 1 - z / (n(n + 1)) · (1 - z / ((n + 2)(n + 3)) · ...): the cosine from n = 1, and sin(r) / r from n = 2, at z = r².
fn wave_series_real(z: real, first: i32) -> real {
    var sum = real(1);
    for (var n = first + 2 * WAVE_TERMS_real - 2; n > 0; n -= 2) { sum = 1.0 - sum * z * (1.0 / real(n * (n + 1))); }
    return sum;
}

fn sin_cos_real(x: real) -> vec2<real> {
    let n = round(x * (2.0 / PI));
    var quarters = i32(n);
    var r = fence_real(fence_real(x - n * HALF_PI_real.x) - n * HALF_PI_real.y) - n * HALF_PI_real.z;
    if abs(x) > NEAR_real {
        let e = i32(magnitude_real(x) >> FRACTION_BITS_real) - BIAS_real - DIGITS_real;
        let turns = negated_if(far_turns(mantissa_real(x), e), has_sign_real(x));
        quarters = i32((turns.y + 0x20000000u) >> 30u);
        r = real_from_i64(turns - vec2u(0u, u32(quarters) << 30u)) * (PI * 0x1p-63);
    }
    var point = vec2<real>(r * wave_series_real(r * r, 2), wave_series_real(r * r, 1));
    if (quarters & 1) != 0 { point = vec2<real>(point.y, -point.x); }
    if (quarters & 2) != 0 { point = -point; }
    return select(vec2<real>(nan_real()), point, is_finite_real(x));
}

fn sin_real(x: real) -> real { return sin_cos_real(x).x; }
fn cos_real(x: real) -> real { return sin_cos_real(x).y; }

fn tan_real(x: real) -> real {
    let point = sin_cos_real(x);
    return point.x / point.y;
}
