// These take the place of those in `f32.wgsl` on an adapter with cooperative matrices, whose hardware keeps subnormal
// halves. The value is already rounded, so it does not matter how the adapter would round it.
fn f16_bits(x: f32) -> u32 { return pack2x16float(vec2f(x, 0.0)); }
fn f16_value(bits: u32) -> f32 { return unpack2x16float(bits).x; }
