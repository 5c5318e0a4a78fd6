// Writes a 32-bit value to the host's mailbox, with the next number above it. The words are their two addresses.

extern "C" __global__ void fused(const Parameters<2> p) {
    volatile u64* mailbox = (volatile u64*)p.words[1];
    *mailbox = ((*mailbox >> 32) + 1) << 32 | *(const u32*)p.words[0];
}
