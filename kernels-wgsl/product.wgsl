// What the kernels for a batch of products C[m, n] = Σ A[m, k] · B[k, n] + bias[n] share.
//
// `matrices.wgsl` or `convolution.wgsl` says where the operands' elements are. Before this come the type `Real`, and for
// each of A, B and C a `Unit`, which is four of those if `VECTORS` is set and else one. The sum over k is cut into
// parts, each with a C of its own, which `parts.wgsl` then adds.

struct Parameters {
    m: u32,
    n: u32,
    k: u32,
    batches: u32,
    parts: u32,
    part_length: u32,
    a_start: u32,
    b_start: u32,
    bias_start: u32,
    has_bias: u32,
    c_batch_stride: u32,
    c_row_stride: u32,
    operands: Operands,
}

@group(0) @binding(0) var<uniform> parameters: Parameters;
@group(0) @binding(1) var<storage, read_write> a: array<AUnit>;
@group(0) @binding(2) var<storage, read_write> b: array<BUnit>;
@group(0) @binding(3) var<storage, read_write> c: array<CUnit>;
@group(0) @binding(4) var<storage, read_write> bias: array<Real>;

alias Four = vec4<Real>;

// The address of padding.
const NOWHERE = 0xffffffffu;

// The unit that starts at this element, or zeros outside the operand. A single number fills all four places.
fn a_unit(batch: u32, m: u32, k: u32) -> Four {
    let at = a_address(batch, m, k);
    var unit = Four();
    if (m < parameters.m) & (k < parameters.k) & (at != NOWHERE) {
        unit = Four(a[(parameters.a_start + at) / select(1u, 4u, A_VECTORS)]);
    }
    return unit;
}

fn b_unit(batch: u32, k: u32, n: u32) -> Four {
    let at = b_address(batch, k, n);
    var unit = Four();
    if (n < parameters.n) & (k < parameters.k) & (at != NOWHERE) {
        unit = Four(b[(parameters.b_start + at) / select(1u, 4u, B_VECTORS)]);
    }
    return unit;
}

fn c_address(part: u32, batch: u32, m: u32, n: u32) -> u32 {
    let outputs = parameters.batches * parameters.m * parameters.n;
    return part * outputs + batch * parameters.c_batch_stride + m * parameters.c_row_stride + n;
}

fn bias_of(part: u32, n: u32) -> Real {
    if parameters.has_bias == 0u || part != 0u || n >= parameters.n { return 0.0; }
    return bias[parameters.bias_start + n];
}
