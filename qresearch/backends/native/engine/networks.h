/* The architectures. Each vector path compiles this once, with its own VECTOR_BYTES and NETWORKS. */
#include "vectors.h"

const Network *const NETWORKS[] = {NULL};
