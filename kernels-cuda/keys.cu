// What sorting and selection compare.

// Keys are in the order of their numbers. Both zeros have one key, and every NaN has the greatest.
INLINE u64 key_of(u64 x) { return x; }
INLINE u64 key_of(i64 x) { return (u64)x ^ 1ull << 63; }
INLINE u64 key_of(f64 x) {
    const u64 bits = (u64)__double_as_longlong(x);
    return x != x ? ~0ull : x < 0.0 ? ~bits : bits | 1ull << 63;
}
INLINE u64 key_of(f32 x) {
    const u32 bits = __float_as_uint(x);
    return x != x ? ~0u : x < 0.0f ? ~bits : bits | 1u << 31;
}
