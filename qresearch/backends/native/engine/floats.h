/* Loops that the tiny networks share. C99, with no library; an optimizing compiler makes vector code of them. */
#ifndef QR_FLOATS_H
#define QR_FLOATS_H
#include <stddef.h>
#include <stdint.h>

static inline void fill(float *x, float value, int count) {
    for (int i = 0; i < count; i++) x[i] = value;
}

static inline void add_scaled(float *restrict sum, const float *restrict x, float factor, int count) {
    for (int i = 0; i < count; i++) sum[i] += factor * x[i];
}

static inline void keep_highest(float *restrict highest, const float *restrict x, int count) {
    for (int i = 0; i < count; i++) highest[i] = x[i] > highest[i] ? x[i] : highest[i];
}

/* For x above 0: half of its exponent is the first guess, and Newton's method does the rest. */
static inline float square_root(float x) {
    union { float value; uint32_t bits; } guess;
    guess.value = x;
    guess.bits = (guess.bits >> 1) + ((uint32_t)127 << 22);
    for (int i = 0; i < 3; i++) guess.value = (guess.value + x / guess.value) / 2;
    return guess.value;
}

#endif
