//! Compiles a loop once for each width of vector, and runs the widest that the processor has.

/// Runs `body`, which must be `#[inline(always)]` to be compiled for each width. All widths give the same bits.
#[inline(always)]
pub(super) fn widest(body: impl FnOnce()) {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,fma")]
        fn avx512(body: impl FnOnce()) {
            body();
        }
        #[target_feature(enable = "avx2,fma")]
        fn avx2(body: impl FnOnce()) {
            body();
        }
        use std::arch::is_x86_feature_detected as has;
        if has!("avx512vl") && has!("avx512bw") && has!("avx512dq") {
            // SAFETY: the processor has these features, and they imply the other two.
            return unsafe { avx512(body) };
        }
        if has!("avx2") && has!("fma") {
            // SAFETY: the processor has these features.
            return unsafe { avx2(body) };
        }
    }
    body();
}
