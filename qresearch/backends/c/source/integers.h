/* The kernels of a model.c. They read the integer weights where they lie, and take one token at a time. A product
   quantizes its inputs as the ONNX graph does, and multiplies integers. All else is in floats. */
#include "floats.h"

typedef uint16_t Token;
enum { TILE_TOKENS = 1 };

/* A matrix in 32, 8 or 4 bits. Each `group` of inputs in a row shares a scale. Unless it `takes_floats`, inputs are
   multiplied by `smoothing`, and quantized to bytes whose `zero` stands for 0: on a fixed `step` or, if that is 0, on
   the token's own. With a `least` step, that follows the token's largest value, and not its largest magnitude. */
typedef struct {
    int outputs, inputs, group;
    uint8_t bits, zero, takes_floats;
    float step, least;
    const void *codes, *scales;
    const float *bias, *smoothing;
} Linear;

static int16_t quantized[WIDEST_GROUP];

static inline float from_bits(uint32_t bits) {
    union { uint32_t bits; float value; } both;
    both.bits = bits;
    return both.value;
}

static inline float larger(float a, float b) { return a > b ? a : b; }
static inline float magnitude(float x) { return x < 0 ? -x : x; }

static inline int nearest(float x, int low, int high) {
    return x <= (float)low ? low : x >= (float)high ? high : (int)(x + (x < 0 ? -0.5f : 0.5f));
}

static inline float exponential(float x) {
    float bounded = -larger(-larger(x, -87), -87), sum = 1;
    int twos = nearest(bounded * 1.44269504f, -126, 126);
    float rest = bounded - (float)twos * 0.693359375f + (float)twos * 2.12194440e-4f;
    for (int term = 7; term > 0; term--) sum = 1 + sum * rest / (float)term;
    return sum * from_bits((uint32_t)(twos + 127) << 23);
}

static inline void sigmoids(float *x, int count) {
    for (int i = 0; i < count; i++) x[i] = 1 / (1 + exponential(-x[i]));
}

static inline void silus(float *x, int count) {
    for (int i = 0; i < count; i++) x[i] /= 1 + exponential(-x[i]);
}

static inline void softmax(float *x, int count) {
    float most = x[0], sum = 0;
    for (int i = 0; i < count; i++) most = larger(most, x[i]);
    for (int i = 0; i < count; i++) sum += x[i] = exponential(x[i] - most);
    for (int i = 0; i < count; i++) x[i] /= sum;
}

static inline float dot(const float *a, const float *b, int count) {
    float sum = 0;
    for (int i = 0; i < count; i++) sum += a[i] * b[i];
    return sum;
}

static inline int code_at(const Linear *layer, long at) {
    if (layer->bits == 8) return ((const int8_t *)layer->codes)[at];
    return (((const uint8_t *)layer->codes)[at / 2] >> (at & 1) * 4 & 15) - 8;
}

/* Those of 4-bit weights are floats of 16 bits. */
static inline float scale_at(const Linear *layer, long row, int column) {
    if (layer->bits == 8) return ((const float *)layer->scales)[row];
    uint32_t half =
        ((const uint16_t *)layer->scales)[row * ((layer->inputs - 1) / layer->group + 1) + column / layer->group];
    if (half & 0x7C00) return from_bits((half & 0x8000) << 16 | ((half & 0x7FFF) + (112L << 10)) << 13);
    return (float)(half & 0x3FF) / (half & 0x8000 ? -16777216.0f : 16777216.0f);
}

static inline float weight_at(const Linear *layer, long row, int column) {
    long at = row * layer->inputs + column;
    if (layer->bits == 32) return ((const float *)layer->codes)[at];
    return (float)code_at(layer, at) * scale_at(layer, row, column);
}

static inline void add_row(float *sum, const Linear *table, long row) {
    for (int i = 0; i < table->inputs; i++) sum[i] += weight_at(table, row, i);
}

/* One tap of a convolution in which each channel reads one dimension. */
static inline void add_tap(float *channels, const Linear *taps, int tap, const float *state, int width) {
    for (int i = 0; i < taps->outputs; i++) channels[i] += weight_at(taps, i, tap) * state[i / (taps->outputs / width)];
}

static inline float smoothed(const Linear *layer, const float *x, int i) {
    return layer->smoothing ? x[i] * layer->smoothing[i] : x[i];
}

/* Fills `quantized`, and returns the step. */
static inline float quantize(const Linear *layer, const float *x, int count) {
    float step = layer->step, reach = 0;
    if (step == 0) {
        for (int i = 0; i < count; i++)
            reach = larger(reach, layer->least > 0 ? smoothed(layer, x, i) : magnitude(smoothed(layer, x, i)));
        step = larger(reach / (float)(255 - layer->zero), larger(layer->least, 1e-12f));
    }
    for (int i = 0; i < count; i++)
        quantized[i] = (int16_t)nearest(smoothed(layer, x, i) / step, -layer->zero, 255 - layer->zero);
    return step;
}

static inline void product(const Linear *layer, const float *x, float *y) {
    for (int row = 0; row < layer->outputs; row++) {
        y[row] = layer->bias ? layer->bias[row] : 0;
        for (int i = 0; layer->takes_floats && i < layer->inputs; i++) y[row] += weight_at(layer, row, i) * x[i];
    }
    for (int first = 0; !layer->takes_floats && first < layer->inputs; first += layer->group) {
        int count = layer->inputs - first < layer->group ? layer->inputs - first : layer->group;
        float step = quantize(layer, x + first, count);
        for (int row = 0; row < layer->outputs; row++) {
            long at = (long)row * layer->inputs + first;
            int32_t sum = 0;
            for (int i = 0; i < count; i++) sum += (int32_t)quantized[i] * code_at(layer, at + i);
            y[row] += (float)sum * step * scale_at(layer, row, first);
        }
    }
}

/* For `count` inputs that lie `stride` apart. Their outputs lie end to end. */
static inline void apply(const Linear *layer, const float *x, int stride, int count, float *y) {
    for (int i = 0; i < count; i++) product(layer, x + i * stride, y + i * layer->outputs);
}

#define ATTENTION_FLOATS(tokens, width) (tokens)

/* One head, for one query. A token's key and value are `width` floats, and the next token's lie `stride` further on. */
static inline void attend(const float *query, const float *keys, const float *values, int count, int width, int stride,
                          float *scores, float *mixed) {
    float scale = 1 / square_root((float)width);
    for (int token = 0; token < count; token++) scores[token] = scale * dot(query, keys + (long)token * stride, width);
    softmax(scores, count);
    fill(mixed, 0, width);
    for (int token = 0; token < count; token++) add_scaled(mixed, values + (long)token * stride, scores[token], width);
}

/* One head, whose keys and values are the `states`. */
static inline void attend_to(const float *queries, int size, const float *states, int count, int width, float *scratch,
                             float *mixed) {
    for (int i = 0; i < size; i++)
        attend(queries + i * width, states, states, count, width, width, scratch, mixed + i * width);
}
