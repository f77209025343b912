/* The architectures. Each vector path compiles this once, with its own VECTOR_BYTES and NETWORKS. */
#include "encoder.h"
#include "tiny.h"

const Network *const NETWORKS[] = {&encoder_network, &static_network, &embbert_network, &averager_network, NULL};
