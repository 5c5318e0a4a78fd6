//! Compiles a loop once for each width of vector, and runs the widest that the processor has.

/// All widths give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Width {
    /// What the target always has: NEON on 64-bit ARM.
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

#[cfg(test)]
thread_local! {
    pub(super) static FORCED_WIDTH: std::cell::Cell<Option<Width>> = const { std::cell::Cell::new(None) };
}

impl Width {
    /// Those that this processor can run, the narrowest first.
    pub fn available() -> Vec<Width> {
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::is_x86_feature_detected as has;
            let avx2 = has!("avx2") && has!("fma") && has!("f16c");
            let is_held_back = cfg!(feature = "test-switches") && std::env::var_os("SUITE_AVX2").is_some();
            let avx512 = avx2 && !is_held_back && has!("avx512vl") && has!("avx512bw") && has!("avx512dq");
            let all = [(Width::Portable, true), (Width::Avx2, avx2), (Width::Avx512, avx512)];
            all.into_iter().filter_map(|(width, has)| has.then_some(width)).collect()
        }
        #[cfg(not(target_arch = "x86_64"))]
        vec![Width::Portable]
    }

    #[inline]
    pub fn current() -> Width {
        static WIDEST: std::sync::LazyLock<Width> =
            std::sync::LazyLock::new(|| Width::available().pop().unwrap_or(Width::Portable));
        #[cfg(test)]
        if let Some(forced) = FORCED_WIDTH.get() {
            return forced;
        }
        *WIDEST
    }
}

/// Runs `body`, which must be `#[inline(always)]` to be compiled for each width.
#[inline(always)]
pub(super) fn widest(body: impl FnOnce()) {
    match Width::current() {
        Width::Portable => body(),
        // SAFETY: the processor has the features of the current width.
        #[cfg(target_arch = "x86_64")]
        Width::Avx2 => unsafe { avx2(body) },
        // SAFETY: as above.
        #[cfg(target_arch = "x86_64")]
        Width::Avx512 => unsafe { avx512(body) },
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma,f16c")]
pub(super) fn avx2(body: impl FnOnce()) {
    body();
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,fma")]
pub(super) fn avx512(body: impl FnOnce()) {
    body();
}

/// Ends a turn of a loop whose body is one vector. Without it the compiler vectorises across the turns, with gathers.
#[inline(always)]
pub(super) fn next_vector() {
    std::hint::black_box(());
}

/// Asks for the cache line at any address.
#[inline(always)]
pub(super) fn prefetch(#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))] address: *const f32) {
    // SAFETY: every x86-64 processor has the instruction, and it never faults.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
}

/// The same for a line that is needed much later, and so stays out of the nearest cache.
#[inline(always)]
pub(super) fn prefetch_far(#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))] address: *const u8) {
    // SAFETY: as above.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
}

/// The `f32` lanes of one register, for loops whose sums must stay in registers.
///
/// Each method needs the width's features, and a pointer needs `LANES` elements behind it.
pub(super) trait Vector: Copy {
    const LANES: usize;
    unsafe fn splat(x: f32) -> Self;
    unsafe fn mul_add(self, factor: Self, term: Self) -> Self;

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        // SAFETY: the caller vouches for the pointer.
        unsafe { from.cast::<Self>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: the caller vouches for the pointer.
        unsafe { to.cast::<Self>().write_unaligned(self) }
    }
}

macro_rules! vector {
    ($vector:ty: $splat:expr, $mul_add:expr) => {
        #[allow(unused_unsafe, reason = "the portable vector needs no features")]
        impl Vector for $vector {
            const LANES: usize = size_of::<Self>() / size_of::<f32>();

            #[inline(always)]
            unsafe fn splat(x: f32) -> Self {
                // SAFETY: the caller vouches for the features.
                unsafe { $splat(x) }
            }

            #[inline(always)]
            unsafe fn mul_add(self, factor: Self, term: Self) -> Self {
                // SAFETY: as above.
                unsafe { $mul_add(self, factor, term) }
            }
        }
    };
}

vector!([f32; 4]: |x| [x; 4], |a: Self, b: Self, c: Self| std::array::from_fn(|at| a[at].mul_add(b[at], c[at])));
#[cfg(target_arch = "x86_64")]
vector!(std::arch::x86_64::__m256: std::arch::x86_64::_mm256_set1_ps, std::arch::x86_64::_mm256_fmadd_ps);
#[cfg(target_arch = "x86_64")]
vector!(std::arch::x86_64::__m512: std::arch::x86_64::_mm512_set1_ps, std::arch::x86_64::_mm512_fmadd_ps);
