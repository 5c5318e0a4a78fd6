// Transposes a row-major matrix of bytes whose sides are multiples of 8.
//
// A thread turns 8 x 8 bytes in its registers, and a block 128 x 128. A warp reads and writes whole sectors.

INLINE void turn(u32 a, u32 b, u32 c, u32 d, u32* to) {
    const u32 low_ab = __byte_perm(a, b, 0x5140), high_ab = __byte_perm(a, b, 0x7362);
    const u32 low_cd = __byte_perm(c, d, 0x5140), high_cd = __byte_perm(c, d, 0x7362);
    to[0] = __byte_perm(low_ab, low_cd, 0x5410);
    to[1] = __byte_perm(low_ab, low_cd, 0x7632);
    to[2] = __byte_perm(high_ab, high_cd, 0x5410);
    to[3] = __byte_perm(high_ab, high_cd, 0x7632);
}

// (source, result, rows, columns)
extern "C" __global__ void __launch_bounds__(256) fused(const __grid_constant__ Parameters<4> p) {
    const u64 rows = p.words[2], columns = p.words[3], across = (columns + 127) / 128;
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const u64 row = blockIdx.x / across * 128 + warp / 4 * 64 + lane / 4 * 8;
    const u64 column = blockIdx.x % across * 128 + warp % 4 * 32 + lane % 4 * 8;
    if (row >= rows || column >= columns) return;
    uint2 lines[8];
#pragma unroll
    for (int at = 0; at < 8; ++at) lines[at] = *global<uint2>(p.words[0] + (row + at) * columns + column);
    u32 upper[8], lower[8];
    turn(lines[0].x, lines[1].x, lines[2].x, lines[3].x, upper);
    turn(lines[0].y, lines[1].y, lines[2].y, lines[3].y, upper + 4);
    turn(lines[4].x, lines[5].x, lines[6].x, lines[7].x, lower);
    turn(lines[4].y, lines[5].y, lines[6].y, lines[7].y, lower + 4);
#pragma unroll
    for (int at = 0; at < 8; ++at) *global<uint2>(p.words[1] + (column + at) * rows + row) = uint2{upper[at], lower[at]};
}
