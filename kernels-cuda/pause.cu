// Keeps the stream busy for as many nanoseconds as its one word says.

INLINE u64 now() {
    u64 nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
}

extern "C" __global__ void fused(const Parameters<1> p) {
    for (const u64 start = now(); now() - start < p.words[0];) {}
}
