// The running sums or products along the rows of a matrix, a warp to a row.
// Before this come `Element`, `IDENTITY` and `COMBINE`. The words are the source, the result, the rows and their length.

extern "C" __global__ void fused(const Parameters<4> parameters) {
    const u64 rows = parameters.words[2], length = parameters.words[3];
    const u64 row = (u64)blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
    const u32 lane = threadIdx.x % 32;
    if (row >= rows) return;
    const Element* source = global<Element>(parameters.words[0]) + row * length;
    Element* result = global<Element>(parameters.words[1]) + row * length;

    Element carry = IDENTITY, next = lane < length ? source[lane] : (Element)IDENTITY;
    for (u64 start = 0; start < length; start += 32) {
        const u64 at = start + lane;
        Element total = next;
        // Loaded a turn early, so that the shuffles hide its latency.
        next = at + 32 < length ? source[at + 32] : (Element)IDENTITY;
#pragma unroll
        for (u32 reach = 1; reach < 32; reach *= 2) {
            const Element earlier = __shfl_up_sync(0xffffffffu, total, reach);
            if (lane >= reach) total = earlier COMBINE total;
        }
        total = carry COMBINE total;
        if (at < length) result[at] = total;
        carry = __shfl_sync(0xffffffffu, total, 31);
    }
}
