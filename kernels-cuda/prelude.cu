// What every kernel starts with. NVRTC has no headers, so the half types are spelled out here.

#define INLINE static __device__ __forceinline__

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;
struct f16 { u16 bits; };
struct bf16 { u16 bits; };

template <int WORDS> struct Parameters { u64 words[WORDS]; };

// Without the hint, a pointer made from an integer gets the slower generic loads.
template <class T> INLINE T* global(u64 address) {
    T* pointer = (T*)address;
    __builtin_assume(__isGlobal(pointer));
    return pointer;
}

// Between memory and registers. A register of a half type is an f32 that is already rounded.

template <class T> INLINE T widen(T x) { return x; }
INLINE f32 widen(bf16 x) { return __uint_as_float((u32)x.bits << 16); }
INLINE f32 widen(f16 x) {
    f32 wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
}

template <class T, class R> INLINE void put(T& to, R x) { to = (T)x; }
INLINE void put(bf16& to, f32 x) { to.bits = __float_as_uint(x) >> 16; }
INLINE void put(f16& to, f32 x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to.bits) : "f"(x)); }

INLINE f32 round_f16(f32 x) {
    f16 narrow;
    put(narrow, x);
    return widen(narrow);
}

INLINE f32 round_bf16(f32 x) {
#if __CUDA_ARCH__ >= 800
    // The paired form runs at the ALU's rate and leaves the result in place; the single one shares the slow unit of exp.
    u32 bits;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(x), "f"(0.0f));
    return __uint_as_float(bits);
#else
    u32 bits = __float_as_uint(x);
    return __uint_as_float(x != x ? 0x7fc00000u : (bits + 0x7fffu + (bits >> 16 & 1)) & 0xffff0000u);
#endif
}

#if __CUDA_ARCH__ >= 890
INLINE u8 encode_e4m3(f32 x) {
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(0.0f), "f"(x));
    return pair;
}

INLINE u8 encode_e5m2(f32 x) {
    u16 pair;
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(0.0f), "f"(x));
    return pair;
}
#endif

template <int BYTES> struct Word;
template <> struct Word<1> { typedef u8 Type; };
template <> struct Word<2> { typedef u16 Type; };
template <> struct Word<4> { typedef u32 Type; };
template <> struct Word<8> { typedef uint2 Type; };
template <> struct Word<16> { typedef uint4 Type; };

// As it lies in memory, in pieces of up to 16 bytes.
template <class T, int LANES> union Vector {
    static constexpr int BYTES = sizeof(T) * LANES, PIECES = (BYTES + 15) / 16;
    typedef typename Word<BYTES / PIECES>::Type Piece;
    Piece pieces[PIECES];
    T lanes[LANES];
};

template <class T, class... R> INLINE Vector<T, sizeof...(R)> vector_of(R... lanes) {
    Vector<T, sizeof...(R)> vector;
    int lane = 0;
    (put(vector.lanes[lane++], lanes), ...);
    return vector;
}

// A streamed line is the first to leave the caches. Words under 8 bytes are always kept.
enum Caching { KEPT, STREAMED };

template <class W> INLINE void load_streamed(W& to, const W* from) { to = *from; }
INLINE void load_streamed(uint2& to, const uint2* from) {
    asm volatile("ld.global.cs.v2.u32 {%0, %1}, [%2];" : "=r"(to.x), "=r"(to.y) : "l"(from));
}
INLINE void load_streamed(uint4& to, const uint4* from) {
    asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(to.x), "=r"(to.y), "=r"(to.z), "=r"(to.w) : "l"(from));
}

template <class W> INLINE void store_streamed(W* to, W x) { *to = x; }
INLINE void store_streamed(uint2* to, uint2 x) {
    asm volatile("st.global.cs.v2.u32 [%0], {%1, %2};" ::"l"(to), "r"(x.x), "r"(x.y) : "memory");
}
INLINE void store_streamed(uint4* to, uint4 x) {
    asm volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w) : "memory");
}

template <Caching CACHING, int LANES, class T> INLINE Vector<T, LANES> load_vector(const T* from) {
    Vector<T, LANES> vector;
    auto* pieces = (const typename Vector<T, LANES>::Piece*)from;
#pragma unroll
    for (int piece = 0; piece < vector.PIECES; ++piece) {
        if constexpr (CACHING == STREAMED) load_streamed(vector.pieces[piece], pieces + piece);
        else vector.pieces[piece] = pieces[piece];
    }
    return vector;
}

template <Caching CACHING, class T, int LANES> INLINE void store_vector(T* to, const Vector<T, LANES>& vector) {
    auto* piece = (typename Vector<T, LANES>::Piece*)to;
    if constexpr (CACHING == STREAMED) store_streamed(piece, vector.pieces[0]);
    else *piece = vector.pieces[0];
}

// The shared memory that the launch asked for, from a byte offset.
template <class T> INLINE T* shared(int offset) {
    extern __shared__ __align__(1024) uint4 shared_vectors[];
    return (T*)((u8*)shared_vectors + offset);
}

// From sm_90 on, a kernel may be launched while the one before it still runs. It must then wait before its first access.

INLINE void let_next_kernel_launch() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INLINE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Into L2, which is coherent, so this may come before that wait.
INLINE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

template <class T> INLINE void add_atomically(T* to, T x) { atomicAdd(to, x); }
INLINE void add_atomically(i64* to, i64 x) { atomicAdd((u64*)to, (u64)x); }
#if __CUDA_ARCH__ >= 900
INLINE void add_atomically(f32* to, Vector<f32, 4> x) {
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
                 ::"l"(to), "f"(x.lanes[0]), "f"(x.lanes[1]), "f"(x.lanes[2]), "f"(x.lanes[3]) : "memory");
}
#endif

// As integers, positive floats are in their order and negative ones in the reverse. A NaN is stored as the greatest.
// Most terms raise nothing, which a load tells more cheaply. A stale one is only too low.
INLINE void raise_atomically(f32* to, f32 x) {
    if (x < *to) return;
    const i32 bits = x != x ? 0x7fffffff : __float_as_int(x);
    if (bits >= 0) atomicMax((i32*)to, bits);
    else atomicMin((u32*)to, (u32)bits);
}

// Maps whose meaning differs from C's.

template <class T> INLINE T greater(T a, T b) { return a > b || a != a ? a : b; }
template <class T> INLINE T lesser(T a, T b) { return a < b || a != a ? a : b; }
#if __CUDA_ARCH__ >= 800
INLINE f32 greater(f32 a, f32 b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
INLINE f32 lesser(f32 a, f32 b) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
#endif

// Four instructions. Each is within two ulps, and the product errs as a change in the last bit of `x` would.
INLINE f32 sigmoidf(f32 x) {
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * -1.44269504f));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x + 1.0f));
    return x;
}
INLINE f64 sigmoid(f64 x) { return 1.0 / (1.0 + exp(-x)); }

INLINE f32 quick_exp2(f32 x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Three instructions in place of eight. The square reaches the subnormal numbers that the first flushes.
INLINE f32 quickexpf(f32 x) {
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 0.72134752f));
    return x * x;
}
INLINE f64 quickexp(f64 x) { return exp(x); }

// Eleven instructions in place of over twenty. The polynomial is a minimax fit of log2(erfc(x)) / x, for an error of 5e-8.
INLINE f32 quickerff(f32 x) {
    const f32 a = fabsf(x);
    f32 p = fmaf(fmaf(fmaf(-4.53608372e-5f, a, 4.45523503e-4f), a, -1.48948561e-3f), a, -7.74568762e-4f);
    p = fmaf(fmaf(fmaf(fmaf(p, a, 2.82536373e-2f), a, -0.148481593f), a, -0.918416381f), a, -1.62790859f);
    return copysignf(1.0f - quick_exp2(p * a), x);
}
INLINE f64 quickerf(f64 x) { return erf(x); }

template <class T> INLINE bool is_minus_one(T x) { return (T)-1 < (T)0 && x == (T)-1; }
template <class T> INLINE T quotient(T a, T b) { return b == 0 ? 0 : is_minus_one(b) ? (T)(0 - (u64)a) : a / b; }
template <class T> INLINE T rest(T a, T b) { return b == 0 || is_minus_one(b) ? 0 : a % b; }
template <class T> INLINE T shift_left(T a, T b) { return (u64)b >= 8 * sizeof(T) ? 0 : (T)((u64)a << b); }
template <class T> INLINE T shift_right(T a, T b) { return (u64)b >= 8 * sizeof(T) ? a >> (8 * sizeof(T) - 1) >> 1 : a >> b; }

template <class T> INLINE T power(T base, T exponent) {
    const bool inverse = (T)-1 < (T)0 && (i64)exponent < 0;
    if (inverse && base != 1 && !is_minus_one(base)) return 0;
    u64 result = 1, square = (u64)base;
    for (u64 bits = inverse ? 0 - (u64)exponent : (u64)exponent; bits; bits >>= 1, square *= square) {
        if (bits & 1) result *= square;
    }
    return (T)result;
}

// Indices.

template <class I> INLINE I guard(I index, I size) { return index >= 0 && index < size ? index : 0; }

// The table is in host memory. The ticket's high half chooses the entry, and its low half is never zero.
static __device__ __noinline__ void report_index(u64 table, u64 ticket, i64 index) {
    volatile u64* entry = (volatile u64*)table + 2 * (ticket >> 32);
    entry[1] = (u64)index;
    __threadfence_system();
    entry[0] = ticket & 0xffffffffu;
}

// Philox-4x32-10.
INLINE Vector<u32, 4> random_block(u64 key, u64 counter) {
    u32 a = (u32)counter, b = (u32)(counter >> 32), c = 0, d = 0, low = (u32)key, high = (u32)(key >> 32);
#pragma unroll
    for (int round = 0; round < 10; ++round) {
        const u64 p = (u64)a * 0xD2511F53u, q = (u64)c * 0xCD9E8D57u;
        a = (u32)(q >> 32) ^ b ^ low, b = (u32)q, c = (u32)(p >> 32) ^ d ^ high, d = (u32)p;
        low += 0x9E3779B9u, high += 0xBB67AE85u;
    }
    return vector_of<u32>(a, b, c, d);
}

// Lanes that ask for words of one block share its rounds once this is inlined.
INLINE u32 random_word(u64 key, u64 counter, int word) {
    const Vector<u32, 4> block = random_block(key, counter);
    const u32 a = block.lanes[0], b = block.lanes[1], c = block.lanes[2], d = block.lanes[3];
    return word == 0 ? a : word == 1 ? b : word == 2 ? c : d;
}
