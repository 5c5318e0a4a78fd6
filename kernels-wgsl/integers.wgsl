// Integer maps whose meaning differs from WGSL's, 64-bit integers as (low, high) pairs, index checks and Philox.

fn div_i32(a: i32, b: i32) -> i32 {
    if b == 0 || b == -1 { return a * b; }
    return a / b;
}

fn div_u32(a: u32, b: u32) -> u32 { return select(a / max(b, 1u), 0u, b == 0u); }
// Vulkan leaves `%` undefined for negative operands.
fn rem_i32(a: i32, b: i32) -> i32 { return select(a - div_i32(a, b) * b, 0, b == 0); }
fn rem_u32(a: u32, b: u32) -> u32 { return a % max(b, 1u); }
fn shl_i32(a: i32, b: i32) -> i32 { return i32(shl_u32(u32(a), u32(b))); }
fn shl_u32(a: u32, b: u32) -> u32 { return select(a << (b & 31u), 0u, b > 31u); }
fn shr_i32(a: i32, b: i32) -> i32 { return a >> min(u32(b), 31u); }
fn shr_u32(a: u32, b: u32) -> u32 { return select(a >> (b & 31u), 0u, b > 31u); }
fn pow_i32(a: i32, b: i32) -> i32 { return i32(pow_i64(i64_from_i32(a), i64_from_i32(b)).x); }
fn pow_u32(a: u32, b: u32) -> u32 { return pow_u64(vec2u(a, 0u), vec2u(b, 0u)).x; }

fn i64_from_i32(a: i32) -> vec2u { return vec2u(u32(a), u32(a >> 31u)); }
fn is_negative_i64(a: vec2u) -> bool { return i32(a.y) < 0; }

fn wide_product(a: u32, b: u32) -> vec2u {
    let low = (a & 0xffffu) * (b & 0xffffu);
    let first = (a >> 16u) * (b & 0xffffu) + (low >> 16u);
    let second = (a & 0xffffu) * (b >> 16u) + (first & 0xffffu);
    return vec2u(a * b, (a >> 16u) * (b >> 16u) + (first >> 16u) + (second >> 16u));
}

// These five serve signed numbers too.
fn add_u64(a: vec2u, b: vec2u) -> vec2u { return a + b + vec2u(0u, u32(a.x + b.x < a.x)); }
fn sub_u64(a: vec2u, b: vec2u) -> vec2u { return a - b - vec2u(0u, u32(a.x < b.x)); }
fn neg_u64(a: vec2u) -> vec2u { return sub_u64(vec2u(), a); }
fn mul_u64(a: vec2u, b: vec2u) -> vec2u { return wide_product(a.x, b.x) + vec2u(0u, a.x * b.y + a.y * b.x); }
fn shl_u64(a: vec2u, b: vec2u) -> vec2u {
    let by = select(b.x, 64u, b.y != 0u);
    return vec2u(shl_u32(a.x, by), shl_u32(a.y, by) | shr_u32(a.x, 32u - by) | shl_u32(a.x, by - 32u));
}

fn shr_u64(a: vec2u, b: vec2u) -> vec2u {
    let by = select(b.x, 64u, b.y != 0u);
    return vec2u(shr_u32(a.x, by) | shl_u32(a.y, 32u - by) | shr_u32(a.y, by - 32u), shr_u32(a.y, by));
}

fn shr_i64(a: vec2u, b: vec2u) -> vec2u {
    let signs = vec2u(u32(i32(a.y) >> 31u));
    return shr_u64(a ^ signs, b) ^ signs;
}

fn lt_u64(a: vec2u, b: vec2u) -> bool { return select(a.y < b.y, a.x < b.x, a.y == b.y); }
fn lt_i64(a: vec2u, b: vec2u) -> bool { return select(i32(a.y) < i32(b.y), a.x < b.x, a.y == b.y); }
fn negated_if(a: vec2u, negates: bool) -> vec2u { return select(a, neg_u64(a), negates); }
fn abs_i64(a: vec2u) -> vec2u { return negated_if(a, is_negative_i64(a)); }

// The quotient, then the remainder.
fn long_division(a: vec2u, b: vec2u) -> vec4u {
    if (b.x | b.y) == 0u { return vec4u(); }
    if (a.y | b.y) == 0u { return vec4u(a.x / b.x, 0u, a.x % b.x, 0u); }
    var quotient = a;
    var rest = vec2u();
    for (var bit = 0; bit < 64; bit++) {
        rest = add_u64(rest, rest) | vec2u(quotient.y >> 31u, 0u);
        quotient = add_u64(quotient, quotient);
        if !lt_u64(rest, b) {
            rest = sub_u64(rest, b);
            quotient.x |= 1u;
        }
    }
    return vec4u(quotient, rest);
}

fn div_u64(a: vec2u, b: vec2u) -> vec2u { return long_division(a, b).xy; }
fn rem_u64(a: vec2u, b: vec2u) -> vec2u { return long_division(a, b).zw; }
fn div_i64(a: vec2u, b: vec2u) -> vec2u { return negated_if(div_u64(abs_i64(a), abs_i64(b)), is_negative_i64(a ^ b)); }
fn rem_i64(a: vec2u, b: vec2u) -> vec2u { return negated_if(rem_u64(abs_i64(a), abs_i64(b)), is_negative_i64(a)); }

fn pow_u64(base: vec2u, exponent: vec2u) -> vec2u {
    var result = vec2u(1u, 0u);
    var square = base;
    for (var bits = exponent; (bits.x | bits.y) != 0u; bits = shr_u64(bits, vec2u(1u, 0u))) {
        if (bits.x & 1u) != 0u { result = mul_u64(result, square); }
        square = mul_u64(square, square);
    }
    return result;
}

// A negative exponent gives the truncated quotient.
fn pow_i64(base: vec2u, exponent: vec2u) -> vec2u {
    if is_negative_i64(exponent) && any(abs_i64(base) != vec2u(1u, 0u)) { return vec2u(); }
    return pow_u64(base, abs_i64(exponent));
}

fn guard_index(index: i32, size: u32) -> i32 { return select(0, index, u32(index) < size); }

// The ticket's high half chooses the entry, and its low half is never zero.
fn report_index(ticket: vec2u, index: vec2u) { faults[ticket.y] = vec4u(ticket.x, 0u, index); }

// Philox-4x32-10.
fn random_block(key: vec2u, counter: vec2u) -> vec4u {
    var words = vec4u(counter, 0u, 0u);
    for (var turn = 0u; turn < 10u; turn++) {
        let turn_key = key + turn * vec2u(0x9e3779b9u, 0xbb67ae85u);
        let p = wide_product(words.x, 0xd2511f53u);
        let q = wide_product(words.z, 0xcd9e8d57u);
        words = vec4u(q.y ^ words.y ^ turn_key.x, q.x, p.y ^ words.w ^ turn_key.y, p.x);
    }
    return words;
}

// Sort keys, from an element's bits, are in the order of the numbers. Both zeros have one key, and NaN the greatest.
fn key_u64(bits: vec2u) -> vec2u { return bits; }
fn key_i64(bits: vec2u) -> vec2u { return bits ^ vec2u(0u, 0x80000000u); }
fn key_f32(bits: u32) -> vec2u { return float_key(vec2u(0u, bits), 0x7f800000u); }
fn key_f64(bits: vec2u) -> vec2u { return float_key(bits, 0x7ff00000u); }
fn float_key(bits: vec2u, infinite: u32) -> vec2u {
    let size = vec2u(bits.x, bits.y & 0x7fffffffu);
    return select(key_i64(negated_if(size, is_negative_i64(bits))), ~vec2u(), lt_u64(vec2u(0u, infinite), size));
}
