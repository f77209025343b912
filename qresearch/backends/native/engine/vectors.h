/* Vectors of VECTOR_BYTES, as GCC and Clang have them on every CPU, and the functions of them that networks need.
   Only this file has instructions of one CPU. With QR_PLAIN_C defined, it uses none. */
#ifndef QR_VECTORS_H
#define QR_VECTORS_H
#include "model.h"

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

enum { LANES = VECTOR_BYTES / 4 };
/* These may lie anywhere in an array of their items. */
typedef float Floats __attribute__((vector_size(VECTOR_BYTES), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(VECTOR_BYTES), aligned(4), may_alias));
typedef uint32_t Bits __attribute__((vector_size(VECTOR_BYTES), aligned(4), may_alias));
typedef int16_t Shorts __attribute__((vector_size(VECTOR_BYTES), aligned(2), may_alias));

/* Two 16-bit weights, which one load can copy to every lane. */
typedef union {
    int16_t each[2];
    int32_t both;
} Weights;

INLINE Floats splat(float x) { return x - (Floats){0}; }
INLINE Floats pick(Ints mask, Floats yes, Floats no) { return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no)); }
INLINE Floats magnitude(Floats x) { return (Floats)((Ints)x & 0x7FFFFFFF); }

/* Adding this to a float below 2^22 leaves the nearest whole number in the low bits of the sum. */
#define ROUNDER 12582912.0f

/* Each CPU has these four:
     larger, smaller    lane by lane
     to_shorts          rounds two vectors into one, in an order of lanes that only add_products knows
     add_products       adds a * weights.each[0] + b * weights.each[1], exactly, to the sums for those two vectors */
#if defined(__SSE2__) && !defined(QR_PLAIN_C)
#if VECTOR_BYTES == 64
#define X86(name) _mm512_##name
typedef __m512i Register;
#elif VECTOR_BYTES == 32
#define X86(name) _mm256_##name
typedef __m256i Register;
#else
#define X86(name) _mm_##name
typedef __m128i Register;
#endif

INLINE Floats larger(Floats a, Floats b) { return X86(max_ps)(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return X86(min_ps)(a, b); }
INLINE Shorts to_shorts(Floats a, Floats b) {
    return (Shorts)X86(packs_epi32)(X86(cvtps_epi32)(a), X86(cvtps_epi32)(b));
}

INLINE void add_products(Ints sums[2], Shorts a, Shorts b, Weights weights) {
    Register both = X86(set1_epi32)(weights.both);
    __asm__("" : "+v"(a), "+v"(b)); /* Keeps them in registers. GCC would load each twice, and loads are the limit. */
    Register low = X86(unpacklo_epi16)((Register)a, (Register)b), high = X86(unpackhi_epi16)((Register)a, (Register)b);
    sums[0] = (Ints)X86(add_epi32)((Register)sums[0], X86(madd_epi16)(low, both));
    sums[1] = (Ints)X86(add_epi32)((Register)sums[1], X86(madd_epi16)(high, both));
}

#elif defined(__aarch64__) && !defined(QR_PLAIN_C)

INLINE Floats larger(Floats a, Floats b) { return vmaxq_f32(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return vminq_f32(a, b); }
INLINE Shorts to_shorts(Floats a, Floats b) {
    return vqmovn_high_s32(vqmovn_s32(vcvtnq_s32_f32(a)), vcvtnq_s32_f32(b));
}

INLINE void add_products(Ints sums[2], Shorts a, Shorts b, Weights weights) {
    int16x4_t both = vreinterpret_s16_s32(vdup_n_s32(weights.both));
    sums[0] = vmlal_lane_s16(vmlal_lane_s16(sums[0], vget_low_s16(a), both, 0), vget_low_s16(b), both, 1);
    sums[1] = vmlal_high_lane_s16(vmlal_high_lane_s16(sums[1], a, both, 0), b, both, 1);
}

#else

INLINE Floats larger(Floats a, Floats b) { return pick(a > b, a, b); }
INLINE Floats smaller(Floats a, Floats b) { return pick(a < b, a, b); }
INLINE Shorts to_shorts(Floats a, Floats b) {
    return (Shorts)(((Bits)(a + ROUNDER) & 0xFFFF) | (Bits)(b + ROUNDER) << 16);
}

/* Unsigned, so that the NaNs of a damaged model cannot cause an overflow that C leaves undefined. */
INLINE Bits low_shorts(Shorts x) { return (Bits)((Ints)((Bits)x << 16) >> 16); }
INLINE Bits high_shorts(Shorts x) { return (Bits)((Ints)x >> 16); }

INLINE void add_products(Ints sums[2], Shorts a, Shorts b, Weights weights) {
    uint32_t first = (uint32_t)weights.each[0], second = (uint32_t)weights.each[1];
    sums[0] = (Ints)((Bits)sums[0] + low_shorts(a) * first + low_shorts(b) * second);
    sums[1] = (Ints)((Bits)sums[1] + high_shorts(a) * first + high_shorts(b) * second);
}

#endif

/* a * b + c. GCC alone would fuse the two in only some copies of a loop, so an answer would depend on its batch. */
INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(X86) && VECTOR_BYTES > 16
    return X86(fmadd_ps)(a, b, c);
#elif defined(__aarch64__)
    return vfmaq_f32(c, a, b);
#else
    return a * b + c;
#endif
}

INLINE Floats clamped(Floats x, float reach) { return smaller(larger(x, splat(-reach)), splat(reach)); }

/* For x up to 126, within 1e-5 of its size. Results stay above 2^-60, since denormal floats are slow on many CPUs. */
INLINE Floats power_of_two(Floats x) {
    x = larger(x, splat(-60));
    Floats rounded = x + ROUNDER, rest = x - (rounded - ROUNDER);
    Floats power = 1 + rest * (0.69312766f + rest * (0.24024736f + rest * (0.05587396f + rest * 0.00955353f)));
    return (Floats)((Bits)power + ((Bits)rounded << 23));
}

INLINE Floats sigmoid(Floats x) { return 1 / (1 + power_of_two(clamped(x * -1.44269504f, 60))); }
INLINE Floats hyperbolic_tangent(Floats x) { return 2 * sigmoid(2 * x) - 1; }

/* Within 2e-4. The polynomial is fitted to the normal distribution function, and reaches 0 and 1 at -4 and 4. */
INLINE Floats gelu(Floats x) {
    Floats near = clamped(x, 4), s = near * near;
    Floats low = 0.397870287f + s * -0.0645544324f, middle = 0.00876369886f + s * -8.12188959e-4f;
    Floats high = 4.77640314e-5f + s * (-1.58883413e-6f + s * 2.25883408e-8f);
    Floats fourth = s * s; /* In parts, so that fewer of the steps wait for each other. */
    return x * (0.5f + near * (low + fourth * (middle + fourth * high)));
}

/* For x above 0. Halving the exponent gives a first guess, and Newton's method does the rest. */
INLINE Floats inverse_root(Floats x) {
    Floats y = (Floats)(0x5F3759DF - ((Bits)x >> 1));
    for (int i = 0; i < 3; i++) y *= 1.5f - 0.5f * x * y * y;
    return y;
}

#endif
