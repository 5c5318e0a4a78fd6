// The operands of a matmul. Strides are by batch, row and column.

struct Operands {
    a_strides: vec4u,
    b_strides: vec4u,
}

fn a_address(batch: u32, m: u32, k: u32) -> u32 {
    let strides = parameters.operands.a_strides;
    return batch * strides.x + select(m + k * strides.z, m * strides.y + k, A_ALONG_K);
}

fn b_address(batch: u32, k: u32, n: u32) -> u32 {
    let strides = parameters.operands.b_strides;
    return batch * strides.x + select(k * strides.y + n, k + n * strides.z, B_ALONG_K);
}
