/* One head's attention within one sequence. Queries lie along the vector lanes, and keys are taken a few at a time. */
#ifndef QR_ATTENTION_H
#define QR_ATTENTION_H
#include "matrix.h"

/* The sums that are kept in registers at once: of so many keys, or features of the values, for one vector of queries,
   or of half as many for two. So up to this many are read past the last, and written; and so is a vector of tokens.
   Later sequences and later heads write over those, so they must come later. */
enum { AT_ONCE = 8 };

/* Features that change nothing have been left out, so heads differ in their widths. */
typedef struct {
    uint16_t key_width, value_width;
} Head;

/* Each key gets `vectors` of scores. The queries have been scaled so that 2 to the power of a score is its weight. */
INLINE void score_keys(States queries, States keys, int width, int count, Floats *scores, const int vectors) {
    for (int first = 0; first < count; first += AT_ONCE / vectors) {
        Floats sums[AT_ONCE] = {{0}};
        _Pragma("GCC unroll 2") for (int d = 0; d < width; d++) {
            const float *key = (const float *)feature(keys, d) + first;
            UNROLLED for (int i = 0; i < AT_ONCE; i++)
                sums[i] = multiply_add(feature(queries, d)[i % vectors], splat(key[i / vectors]), sums[i]);
        }
        UNROLLED for (int i = 0; i < AT_ONCE; i++) scores[first * vectors + i] = sums[i];
    }
}

/* Turns the scores into weights, and gives what those must be multiplied by to sum to 1. */
INLINE void weigh(Floats *scores, int count, Floats *factors, const int vectors) {
    Floats most[2] = {scores[0], scores[vectors - 1]}, totals[2] = {{0}};
    for (int k = 1; k < count; k++)
        UNROLLED for (int v = 0; v < vectors; v++) most[v] = larger(most[v], scores[k * vectors + v]);
    for (int k = 0; k < count; k++) {
        UNROLLED for (int v = 0; v < vectors; v++) {
            scores[k * vectors + v] = power_of_two(scores[k * vectors + v] - most[v]);
            totals[v] += scores[k * vectors + v];
        }
    }
    UNROLLED for (int v = 0; v < vectors; v++) factors[v] = 1 / totals[v];
}

INLINE void mix_values(const Floats *weights, const Floats *factors, States values, int width, int count, States mixed,
                       const int vectors) {
    for (int first = 0; first < width; first += AT_ONCE / vectors) {
        const float *value = (const float *)feature(values, first);
        Floats sums[AT_ONCE] = {{0}};
        for (int k = 0; k < count; k++) {
            const Floats *own = weights + k * vectors;
            UNROLLED for (int i = 0; i < AT_ONCE; i++)
                sums[i] = multiply_add(own[i % vectors], splat(value[i / vectors * values.stride + k]), sums[i]);
        }
        UNROLLED for (int i = 0; i < AT_ONCE; i++)
            feature(mixed, first + i / vectors)[i % vectors] = sums[i] * factors[i % vectors];
    }
}

INLINE void attend_vectors(Head head, States queries, States keys, States values, int key_count, States mixed,
                           Floats *scores, const int vectors) {
    Floats factors[2];
    score_keys(queries, keys, head.key_width, key_count, scores, vectors);
    weigh(scores, key_count, factors, vectors);
    mix_values(scores, factors, values, head.value_width, key_count, mixed, vectors);
}

/* `scores` has room for 2 * key_count + AT_ONCE vectors. */
static void attend(Head head, States queries, int query_count, States keys, States values, int key_count, States mixed,
                   Floats *scores) {
    for (int first = 0; first < query_count; first += 2 * LANES) {
        States own = from_token(queries, first), out = from_token(mixed, first);
        if (query_count - first > LANES)
            attend_vectors(head, own, keys, values, key_count, out, scores, 2);
        else
            attend_vectors(head, own, keys, values, key_count, out, scores, 1);
    }
}

#endif
