/* The networks once more, for AVX2. Only this file is compiled for it, so the library still loads on any x86 CPU. */
#include "model.h"
#ifdef __x86_64__
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#else
#pragma GCC target("avx2,fma")
#endif

#define VECTOR_BYTES 32
#define NETWORKS qr_avx2_networks
#include "networks.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
