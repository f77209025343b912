/* The architectures. Each vector path compiles this once, with its own VECTOR_BYTES and NETWORKS. */
#include "encoder.h"

const Network *const NETWORKS[] = {&encoder_network, NULL};
