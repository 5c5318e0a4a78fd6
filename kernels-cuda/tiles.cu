// What a kernel needs to copy tiles in the background and to multiply them on tensor cores, from sm_80 on.

INLINE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// Sixteen bytes, or zeros if they are not there.
INLINE void copy_async(void* to, const void* from, bool is_there) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(is_there ? 16 : 0) : "memory");
}

template <int PENDING> INLINE void wait_for_copies() {
    asm volatile("cp.async.commit_group; cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#if __CUDA_ARCH__ == 900
    // A warpgroup's products read shared memory by another path than the copies write it.
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

INLINE u32 pair_f16(f32 low, f32 high) {
    u32 bits;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
}

INLINE u32 pair_bf16(f32 low, f32 high) {
    u32 bits;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
}

// A warp's products. A tile has rows of 128 bytes, and each row's number permutes its pieces of 16.

// Four matrices of 8 × 8, for each of which eight threads name the rows.
template <bool TRANSPOSED> INLINE void load_matrices(u32* to, const void* tile, int row, int piece) {
    u32 address = shared_address(tile) + 128 * row + 16 * piece;
    address ^= (threadIdx.x & 7) << 4;
    if constexpr (TRANSPOSED) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address) : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address) : "memory");
    }
}

#define MULTIPLY_8(T)                                                                                                        \
    INLINE void multiply_8(f32* sum, const u32* a, const u32* b, const T*) {                                                 \
        asm("mma.sync.aligned.m16n8k16.row.col.f32." #T "." #T ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
            : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])                                                         \
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));                                             \
    }
MULTIPLY_8(f16)
MULTIPLY_8(bf16)

template <int COLUMNS, bool ADDS, bool ALONG_ROWS, class T> INLINE void multiply(f32* sum, const u32* left, const T* right) {
    const int lane = threadIdx.x & 31;
#pragma unroll
    for (int column = 0; column < COLUMNS; column += 16, sum += 8) {
        u32 b[4];
        if constexpr (ALONG_ROWS) load_matrices<false>(b, right, column + lane / 16 * 8 + lane % 8, lane / 8 % 2);
        else load_matrices<true>(b, right, column / 64 * 64 + lane % 16, column % 64 / 8 + lane / 16);
#pragma unroll
        for (int at = 0; at < 8 && !ADDS; ++at) sum[at] = 0.0f;
        multiply_8(sum, left, b, right);
        multiply_8(sum + 4, left, b + 2, right);
    }
}

struct Left { u32 pairs[4]; };

template <bool ALONG_ROWS> INLINE Left load_left(const void* tile) {
    const int lane = threadIdx.x & 31;
    Left left;
    if constexpr (ALONG_ROWS) load_matrices<false>(left.pairs, tile, lane % 16, lane / 16);
    else load_matrices<true>(left.pairs, tile, lane / 16 * 8 + lane % 8, lane / 8 % 2);
    return left;
}

// A warpgroup's products, which the printer spells, as their operands vary in number.

// The high word says that the tile is permuted as above, and that eight rows take 1,024 bytes. The low word has
// the address, and the 8,192 bytes to a tile's next 64 columns.
INLINE u64 describe(const void* tile, u32 offset) {
    u64 words;
    asm("mov.b64 %0, {%1, 0x40000040};" : "=l"(words) : "r"((shared_address(tile) >> 4 & 0x3fffu) + (0x2000000u + offset / 8)));
    return words;
}

// The compiler does not know that products run in the background, so it must be kept from moving their registers' uses.
template <int N> INLINE void pin(f32 (&registers)[N]) {
#pragma unroll
    for (int at = 0; at < N; ++at) asm volatile("" : "+f"(registers[at])::"memory");
}

template <int N> INLINE void pin(u32 (&registers)[N]) {
#pragma unroll
    for (int at = 0; at < N; ++at) asm volatile("" : "+r"(registers[at])::"memory");
}
