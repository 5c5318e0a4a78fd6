// The position that a stable sort of each row would put at one rank, by the digits of its key. A block of 256 takes a row.
// Before this come `key_of` and `Element`. The words are the source, the result, the rows' length and the rank.

extern "C" __global__ void __launch_bounds__(256) fused(const Parameters<4> parameters) {
    const u64 length = parameters.words[2];
    const Element* row = global<Element>(parameters.words[0]) + blockIdx.x * length;
    __shared__ u32 counts[256], chosen[2];
    // The digits that are known, and the rank among the keys that have them.
    u64 known = 0, mask = 0;
    u32 rank = (u32)parameters.words[3];
    for (int shift = 8 * sizeof(Element) - 8; shift >= 0; shift -= 8) {
        counts[threadIdx.x] = 0;
        __syncthreads();
#pragma unroll 4
        for (u64 at = threadIdx.x; at < length; at += 256) {
            const u64 key = key_of(row[at]);
            if ((key & mask) == known) atomicAdd(&counts[key >> shift & 255], 1u);
        }
        __syncthreads();
        const u32 own = counts[threadIdx.x];
        u32 before = 0;
        for (u32 digit = 0; own > 0 && digit < threadIdx.x; digit++) before += counts[digit];
        if (before <= rank && rank - before < own) chosen[0] = threadIdx.x, chosen[1] = rank - before;
        __syncthreads();
        known |= (u64)chosen[0] << shift, mask |= 255ull << shift, rank = chosen[1];
    }

    for (u64 at = threadIdx.x;; at += 256) {
        const bool is_equal = at < length && key_of(row[at]) == known;
        counts[threadIdx.x] = is_equal;
        const u32 equals = __syncthreads_count(is_equal);
        if (rank < equals) {
            for (u32 earlier = 0; is_equal && earlier < threadIdx.x; earlier++) rank -= counts[earlier];
            if (is_equal && rank == 0) global<i64>(parameters.words[1])[blockIdx.x] = at;
            return;
        }
        rank -= equals;
    }
}
