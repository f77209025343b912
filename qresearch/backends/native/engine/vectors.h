/* Vectors of VECTOR_BYTES, as GCC and Clang have them on every CPU, and the functions of them that networks need. */
#ifndef QR_VECTORS_H
#define QR_VECTORS_H
#include "model.h"

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

enum { LANES = VECTOR_BYTES / 4 };
/* These may lie anywhere in an array of their items. */
typedef float Floats __attribute__((vector_size(VECTOR_BYTES), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(VECTOR_BYTES), aligned(4), may_alias));
typedef int16_t Shorts __attribute__((vector_size(VECTOR_BYTES), aligned(2), may_alias));

INLINE Floats splat(float x) { return x - (Floats){0}; }
INLINE Floats pick(Ints mask, Floats yes, Floats no) { return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no)); }

#endif
