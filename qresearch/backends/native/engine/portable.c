/* The path for any CPU. Its 16-byte vectors are NEON on ARM and SSE2 on x86, and plain C where there are none. */
#if defined(__SSE2__)
#include <emmintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define VECTOR_BYTES 16
#define NETWORKS qr_portable_networks
#include "networks.h"
