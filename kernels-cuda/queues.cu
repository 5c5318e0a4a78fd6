// What the crews of a block need to pass tiles to each other, on sm_90. It follows `tiles.cu`.

struct alignas(64) TensorMap { u64 opaque[16]; };

template <int FROM, int TO> INLINE void set_registers() {
    if constexpr (TO > FROM) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(TO));
    if constexpr (TO < FROM) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(TO));
}

// One thread arrives for its warp.
INLINE void arrive(u32 barrier) {
    __syncwarp();
    if ((threadIdx.x & 31) == 0) asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Until the phase of this parity has ended. For a new barrier, the odd one has.
INLINE void wait_for_phase(u32 barrier, u32 phase) {
    u32 has_ended;
    do {
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                     : "=r"(has_ended) : "r"(barrier), "r"(phase & 1) : "memory");
    } while (!has_ended);
}

// From this byte of shared memory on, each slot has a barrier that says it is full, and one that says it is free.
template <u32 SLOTS, int OFFSET> struct Queue {
    INLINE u32 full(u32 turn) { return shared_address(shared<u64>(OFFSET)) + 16 * (turn % SLOTS); }
    INLINE u32 free(u32 turn) { return full(turn) + 8; }

    INLINE void open(u32 producers, u32 consumers) {
        if (threadIdx.x < SLOTS) {
            asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(full(threadIdx.x)), "r"(producers / 32) : "memory");
            asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(free(threadIdx.x)), "r"(consumers / 32) : "memory");
            asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        }
    }

    INLINE void acquire(u32 turn) { wait_for_phase(free(turn), turn / SLOTS + 1); }
    INLINE void commit(u32 turn) { arrive(full(turn)); }
    INLINE void wait(u32 turn) { wait_for_phase(full(turn), turn / SLOTS); }
    INLINE void release(u32 turn) { arrive(free(turn)); }

    INLINE void copy_panel(u32 turn, void* to, const TensorMap& map, i32 column, i32 row, i32 batch) {
        asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], 8192;" ::"r"(full(turn)) : "memory");
        asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5}], [%2];"
                     ::"r"(shared_address(to)), "l"(&map), "r"(full(turn)), "r"(column), "r"(row), "r"(batch) : "memory");
    }
};
