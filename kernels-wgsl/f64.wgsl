// What `real.wgsl` needs of f64, for which GPUs have arithmetic and roots but no other function.

const FRACTION_BITS_f64 = 20u;
const DIGITS_f64 = 52;
const BIAS_f64 = 1023;
const INFINITE_f64 = 0x7ff00000u;
const ROOT_HALF_f64 = 0x3fe6a09eu;
const ODD_TERMS_f64 = 21;
const WAVE_TERMS_f64 = 9;
const HALF_PI_f64 = vec3<f64>(1.57079632673412561417, 6.07710050630396597660e-11, 2.02226624879595063154e-21);
const NEAR_f64 = 1048576.0;

fn words_f64(x: f64) -> vec2u {
    let bits = bitcast<u64>(x);
    return vec2u(u32(bits), u32(bits >> 32u));
}

fn high_word_f64(x: f64) -> u32 { return words_f64(x).y; }
fn low_word_f64(x: f64) -> u32 { return words_f64(x).x; }
fn from_words_f64(low: u32, high: u32) -> f64 { return bitcast<f64>((u64(high) << 32u) | u64(low)); }
fn f64_value(bits: vec2u) -> f64 { return from_words_f64(bits.x, bits.y); }
fn mantissa_f64(x: f64) -> vec2u { return vec2u(low_word_f64(x), (high_word_f64(x) & 0xfffffu) | 0x100000u); }
fn enlarged_f64(x: f64) -> f64 { return x * 0x1p64; }
fn f64_from_u64(x: vec2u) -> f64 { return f64(x.y) * 0x1p32 + f64(x.x); }
fn div_f64(a: f64, b: f64) -> f64 { return a / b; }
fn root_f64(x: f64) -> f64 { return sqrt(x); }

// lavapipe without AVX-512 rounds an f64 as if it were an f32: ties go the wrong way, and nothing past 2²⁴ changes. So the
// built-ins serve only to reduce an argument.
fn trunc_f64(x: f64) -> f64 {
    let exponent = i32(magnitude_f64(x) >> FRACTION_BITS_f64) - BIAS_f64;
    let fraction = select(u32(max(DIGITS_f64 - exponent, 0)), 63u, exponent < 0);
    return bitcast<f64>((bitcast<u64>(x) >> fraction) << fraction);
}

fn floor_f64(x: f64) -> f64 {
    let whole = trunc_f64(x);
    return select(whole, whole - 1.0, lt_f64(x, whole));
}

fn ceil_f64(x: f64) -> f64 {
    let whole = trunc_f64(x);
    return select(whole, whole + 1.0, lt_f64(whole, x));
}

fn round_f64(x: f64) -> f64 {
    let whole = trunc_f64(x);
    let rest = abs(x - whole);
    let is_odd = !eq_f64(0.5 * whole, trunc_f64(0.5 * whole));
    return select(whole, whole + copysign_f64(1.0, x), lt_f64(0.5, rest) | (eq_f64(0.5, rest) & is_odd));
}

// eˣ - 1 for |x| < 0.35.
fn exp_series_f64(x: f64) -> f64 {
    var sum = f64(1);
    for (var n = 14; n > 1; n--) { sum = 1.0 + sum * x / f64(n); }
    return sum * x;
}

// eʳ · 2ⁿ, in two factors, as 2ⁿ alone may be out of range when the result is not.
fn scaled_exp_f64(r: f64, n: i32) -> f64 {
    return fence_f64((1.0 + exp_series_f64(r)) * power_of_two_f64(n >> 1u)) * power_of_two_f64(n - (n >> 1u));
}

fn exp_f64(x: f64) -> f64 {
    let bounded = clamp(x, -750.0, 750.0);
    let n = round(bounded * LOG2_E);
    let r = fence_f64(bounded - n * 6.93147180369123816490e-1) - n * 1.90821492927058770002e-10;
    return select(scaled_exp_f64(r, i32(n)), x, is_nan_f64(x));
}

fn exp2_f64(x: f64) -> f64 {
    let bounded = clamp(x, -1080.0, 1080.0);
    let n = round(bounded);
    return select(scaled_exp_f64(fence_f64(bounded - n) * LN_2, i32(n)), x, is_nan_f64(x));
}

// 2/√π · exp(-x²) · Σ x · (2x²)ⁿ / (2n + 1)!!, whose terms all have one sign.
fn erf_f64(x: f64) -> f64 {
    if !lt_f64(abs(x), 6.0) { return select(copysign_f64(1.0, x), x, is_nan_f64(x)); }
    var term = x;
    var sum = x;
    for (var n = 3; abs(term) > 1e-17 * abs(sum); n += 2) {
        term *= 2.0 * x * x / f64(n);
        sum += term;
    }
    return TWO_OVER_ROOT_PI * exp_f64(-x * x) * sum;
}
