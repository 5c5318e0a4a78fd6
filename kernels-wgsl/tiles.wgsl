// A product in tiles: a workgroup takes TILE_M × TILE_N of C, and each thread EACH_M × EACH_N of that, in registers.
// Before this come those, `TILE_K`, `SKEW`, `store_unit`, and whether each operand's memory runs `ALONG_K`.
//
// All goes in blocks of 4 × 4. Each thread fetches one block of A or of B a turn ahead, transposes it if need be, and
// puts it in shared memory, where a vector is four values of m or n at one k. Sums are named variables, as an indexed
// array would leave the registers wherever a driver does not unroll.

const QUADS_M = TILE_M / 4u;
const QUADS_N = TILE_N / 4u;
const QUADS_K = TILE_K / 4u;
const THREADS_M = TILE_M / EACH_M;
const THREADS_N = TILE_N / EACH_N;
const A_BLOCKS = QUADS_M * QUADS_K;
const B_BLOCKS = QUADS_N * QUADS_K;
// From one four of k to the next. The skew puts the blocks that neighbouring threads write in different banks.
const A_PITCH = TILE_M + SKEW;
const B_PITCH = TILE_N + SKEW;
const B_START = QUADS_K * A_PITCH;

struct Block { x: Four, y: Four, z: Four, w: Four }

var<workgroup> tiles: array<Four, B_START + QUADS_K * B_PITCH>;
var<private> top_left: Block;
var<private> top_right: Block;
var<private> bottom_left: Block;
var<private> bottom_right: Block;

// Four elements that are neighbours in memory.
fn a_four(batch: u32, m: u32, k: u32) -> Four {
    if A_VECTORS { return a_unit(batch, m, k); }
    let ms = m + select(vec4u(0u, 1u, 2u, 3u), vec4u(), A_ALONG_K);
    let ks = k + select(vec4u(), vec4u(0u, 1u, 2u, 3u), A_ALONG_K);
    return Four(a_unit(batch, m, k).x, a_unit(batch, ms.y, ks.y).x, a_unit(batch, ms.z, ks.z).x, a_unit(batch, ms.w, ks.w).x);
}

fn b_four(batch: u32, k: u32, n: u32) -> Four {
    if B_VECTORS { return b_unit(batch, k, n); }
    let ns = n + select(vec4u(0u, 1u, 2u, 3u), vec4u(), B_ALONG_K);
    let ks = k + select(vec4u(), vec4u(0u, 1u, 2u, 3u), B_ALONG_K);
    return Four(b_unit(batch, k, n).x, b_unit(batch, ks.y, ns.y).x, b_unit(batch, ks.z, ns.z).x, b_unit(batch, ks.w, ns.w).x);
}

fn a_block(batch: u32, m: u32, k: u32) -> Block {
    let ms = m + select(vec4u(), vec4u(0u, 1u, 2u, 3u), A_ALONG_K);
    let ks = k + select(vec4u(0u, 1u, 2u, 3u), vec4u(), A_ALONG_K);
    return Block(a_four(batch, m, k), a_four(batch, ms.y, ks.y), a_four(batch, ms.z, ks.z), a_four(batch, ms.w, ks.w));
}

fn b_block(batch: u32, k: u32, n: u32) -> Block {
    let ns = n + select(vec4u(), vec4u(0u, 1u, 2u, 3u), B_ALONG_K);
    let ks = k + select(vec4u(0u, 1u, 2u, 3u), vec4u(), B_ALONG_K);
    return Block(b_four(batch, k, n), b_four(batch, ks.y, ns.y), b_four(batch, ks.z, ns.z), b_four(batch, ks.w, ns.w));
}

// A block's place among the fours of m or n, and of k. Neighbouring threads take neighbours in memory.
fn block_place(index: u32, quads: u32, along_k: bool) -> vec2u {
    return select(vec2u(index % quads, index / quads), vec2u(index / QUADS_K, index % QUADS_K), along_k);
}

fn share(block: Block, at: u32, quads: u32, along_k: bool) {
    tiles[at] = select(block.x, Four(block.x.x, block.y.x, block.z.x, block.w.x), along_k);
    tiles[at + quads] = select(block.y, Four(block.x.y, block.y.y, block.z.y, block.w.y), along_k);
    tiles[at + 2u * quads] = select(block.z, Four(block.x.z, block.y.z, block.z.z, block.w.z), along_k);
    tiles[at + 3u * quads] = select(block.w, Four(block.x.w, block.y.w, block.z.w, block.w.w), along_k);
}

fn plus_outer(sums: Block, down: Four, across: Four) -> Block {
    return Block(
        fma(Four(down.x), across, sums.x),
        fma(Four(down.y), across, sums.y),
        fma(Four(down.z), across, sums.z),
        fma(Four(down.w), across, sums.w),
    );
}

// One value of k. A thread's second four is half a tile from its first, so that each read is dense across threads.
fn accumulate(a_at: u32, b_at: u32) {
    let top = tiles[a_at];
    let left = tiles[b_at];
    top_left = plus_outer(top_left, top, left);
    if EACH_M == 8u { bottom_left = plus_outer(bottom_left, tiles[a_at + THREADS_M], left); }
    if EACH_N == 8u {
        let right = tiles[b_at + THREADS_N];
        top_right = plus_outer(top_right, top, right);
        if EACH_M == 8u { bottom_right = plus_outer(bottom_right, tiles[a_at + THREADS_M], right); }
    }
}

fn store_row(sums: Four, part: u32, batch: u32, m: u32, n: u32) {
    if m >= parameters.m || n >= parameters.n { return; }
    let at = c_address(part, batch, m, n);
    store_unit(at / select(1u, 4u, C_VECTORS), sums);
    if !C_VECTORS {
        if n + 1u < parameters.n { store_unit(at + 1u, sums.yyyy); }
        if n + 2u < parameters.n { store_unit(at + 2u, sums.zzzz); }
        if n + 3u < parameters.n { store_unit(at + 3u, sums.wwww); }
    }
}

fn store_block(sums: Block, part: u32, batch: u32, m: u32, n: u32) {
    let biases = Four(bias_of(part, n), bias_of(part, n + 1u), bias_of(part, n + 2u), bias_of(part, n + 3u));
    store_row(sums.x + biases, part, batch, m, n);
    store_row(sums.y + biases, part, batch, m + 1u, n);
    store_row(sums.z + biases, part, batch, m + 2u, n);
    store_row(sums.w + biases, part, batch, m + 3u, n);
}

@compute @workgroup_size(THREADS_M * THREADS_N)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u, @builtin(local_invocation_index) thread: u32) {
    let group = id.y * grid.x + id.x;
    let count = (vec2u(parameters.m, parameters.n) + vec2u(TILE_M, TILE_N) - 1u) / vec2u(TILE_M, TILE_N);
    let first_m = group / count.y % count.x * TILE_M;
    let first_n = group % count.y * TILE_N;
    let batch = group / (count.x * count.y) % parameters.batches;
    let part = group / (count.x * count.y * parameters.batches);
    if part >= parameters.parts { return; }

    // Pairs of threads share their B, and threads two apart their A, which halves the cost of a read of shared memory.
    let x = thread / 2u % THREADS_N;
    let y = thread / (2u * THREADS_N) * 2u + thread % 2u;
    let fetches_a = thread < A_BLOCKS;
    let fetches_b = thread - A_BLOCKS < B_BLOCKS;
    let place = select(block_place(thread - A_BLOCKS, QUADS_N, B_ALONG_K), block_place(thread, QUADS_M, A_ALONG_K), fetches_a);
    let line = select(first_n, first_m, fetches_a) + 4u * place.x;
    let shared_at = select(B_START + place.y * B_PITCH, place.y * A_PITCH, fetches_a) + place.x;

    let start = part * parameters.part_length;
    let end = min(start + parameters.part_length, parameters.k);
    // Each turn fetches the tiles at k while it multiplies those before them.
    for (var k = start; k < end + TILE_K; k += TILE_K) {
        var block = Block();
        if k < end {
            if fetches_a {
                block = a_block(batch, line, k + 4u * place.y);
            } else if fetches_b {
                block = b_block(batch, k + 4u * place.y, line);
            }
        }
        if k > start {
            for (var quad = 0u; quad < QUADS_K; quad++) {
                let a_at = quad * A_PITCH + y;
                let b_at = B_START + quad * B_PITCH + x;
                accumulate(a_at, b_at);
                accumulate(a_at + QUADS_M, b_at + QUADS_N);
                accumulate(a_at + 2u * QUADS_M, b_at + 2u * QUADS_N);
                accumulate(a_at + 3u * QUADS_M, b_at + 3u * QUADS_N);
            }
        }
        workgroupBarrier();
        if fetches_a {
            share(block, shared_at, QUADS_M, A_ALONG_K);
        } else if fetches_b {
            share(block, shared_at, QUADS_N, B_ALONG_K);
        }
        workgroupBarrier();
    }

    let m = first_m + 4u * y;
    let n = first_n + 4u * x;
    store_block(top_left, part, batch, m, n);
    if EACH_N == 8u { store_block(top_right, part, batch, m, n + TILE_N / 2u); }
    if EACH_M == 8u { store_block(bottom_left, part, batch, m + TILE_M / 2u, n); }
    if EACH_M == 8u && EACH_N == 8u { store_block(bottom_right, part, batch, m + TILE_M / 2u, n + TILE_N / 2u); }
}
