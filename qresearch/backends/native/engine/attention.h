/* One head's attention within one sequence. Queries lie along the vector lanes, and keys are taken a few at a time. */
#ifndef QR_ATTENTION_H
#define QR_ATTENTION_H
#include "matrix.h"

/* The keys, or the features of the values, that are summed at once. So up to this many are read past the last, and
   written; and so is a vector of tokens. Later sequences and later heads write over those, so they must come later. */
enum { AT_ONCE = 8 };

/* Features that change nothing have been left out, so heads differ in their widths. */
typedef struct {
    uint16_t key_width, value_width;
} Head;

/* The queries have been scaled so that 2 to the power of a score is its weight. */
INLINE void score_keys(States query, States keys, int width, int count, Floats *scores) {
    for (int first = 0; first < count; first += AT_ONCE) {
        Floats sums[AT_ONCE] = {{0}};
        for (int d = 0; d < width; d++) {
            const float *key = (const float *)feature(keys, d) + first;
            UNROLLED for (int k = 0; k < AT_ONCE; k++) sums[k] += *feature(query, d) * key[k];
        }
        UNROLLED for (int k = 0; k < AT_ONCE; k++) scores[first + k] = sums[k];
    }
}

/* Turns the scores into weights, and returns their sum. */
INLINE Floats weigh(Floats *scores, int count) {
    Floats most = scores[0], total = {0};
    for (int k = 1; k < count; k++) most = larger(most, scores[k]);
    for (int k = 0; k < count; k++) {
        scores[k] = power_of_two(scores[k] - most);
        total += scores[k];
    }
    return total;
}

INLINE void mix_values(const Floats *weights, Floats factor, States values, int width, int count, States mixed) {
    for (int first = 0; first < width; first += AT_ONCE) {
        const float *value = (const float *)feature(values, first);
        Floats sums[AT_ONCE] = {{0}};
        for (int k = 0; k < count; k++)
            UNROLLED for (int d = 0; d < AT_ONCE; d++) sums[d] += weights[k] * value[d * values.stride + k];
        UNROLLED for (int d = 0; d < AT_ONCE; d++) *feature(mixed, first + d) = sums[d] * factor;
    }
}

/* `scores` has room for key_count + AT_ONCE vectors. */
static void attend(Head head, States queries, int query_count, States keys, States values, int key_count, States mixed,
                   Floats *scores) {
    for (int first = 0; first < query_count; first += LANES) {
        score_keys(from_token(queries, first), keys, head.key_width, key_count, scores);
        Floats total = weigh(scores, key_count);
        mix_values(scores, 1 / total, values, head.value_width, key_count, from_token(mixed, first));
    }
}

#endif
