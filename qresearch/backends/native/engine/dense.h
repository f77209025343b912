/* The tiny networks' kernels, in floats. Their rows are short and their matrices small, so here the outputs lie along
   the vector lanes, and not the tokens. Each sum has one order, so a row's answer does not depend on its batch. */
#ifndef QR_DENSE_H
#define QR_DENSE_H
#include <string.h>

#include "floats.h"
#include "vectors.h"

typedef int32_t Token;
enum { PANEL = 2 * LANES, TILE_TOKENS = PANEL < 16 ? 16 : PANEL };

/* A table has a row of `inputs` weights for each of its `outputs`. Any other layer is transposed: it has a row for
   each input, of `stride` weights. That, and the bias, are padded to whole panels. */
typedef struct {
    int outputs, inputs, stride;
    const float *weights, *bias;
} Linear;

/* y[row][column] = bias[column] + the sum over k of x[row * x_row + k * x_inner] * w[k][column].
   It reads whole panels of `w` and of the `bias`, which may be NULL. */
typedef struct {
    const float *x, *w, *bias;
    float *y;
    size_t x_row, x_inner, w_stride, y_stride;
    int inner, columns;
} Product;

/* The sums stay in registers. */
INLINE void multiply_tile(const Product *p, int first_row, int column, const int rows, const int vectors) {
    Floats sums[12];
    const float *x = p->x + first_row * p->x_row, *w = p->w + column;
    UNROLLED for (int i = 0; i < rows * vectors; i++) {
        sums[i] = p->bias ? ((const Floats *)(p->bias + column))[i % vectors] : splat(0);
    }
    for (int k = 0; k < p->inner; k++, x += p->x_inner, w += p->w_stride) {
        UNROLLED for (int row = 0; row < rows; row++) {
            Floats input = splat(x[row * p->x_row]);
            UNROLLED for (int v = 0; v < vectors; v++) sums[row * vectors + v] += input * ((const Floats *)w)[v];
        }
    }
    UNROLLED for (int i = 0; i < rows * vectors; i++) {
        int at = column + i % vectors * LANES;
        float *y = p->y + (first_row + i / vectors) * p->y_stride;
        Floats sum = sums[i];
        if (at + LANES <= p->columns) *(Floats *)(y + at) = sum;
        else if (at < p->columns) memcpy(y + at, &sum, (size_t)(p->columns - at) * sizeof *y);
    }
}

static void multiply_rows(const Product *p, int rows) {
    int column = 0;
    /* One row needs more sums at once, or each would wait for its own last step. */
    for (; rows == 1 && column + 3 * PANEL < p->columns; column += 4 * PANEL) multiply_tile(p, 0, column, 1, 8);
    for (; column < p->columns; column += PANEL) {
        for (int row = 0; row < rows;) {
            int left = rows - row, tiles = (left + 5) / 6, size = (left + tiles - 1) / tiles; /* Even, up to 6. */
            switch (size) {
            case 1: multiply_tile(p, row, column, 1, 2); break;
            case 2: multiply_tile(p, row, column, 2, 2); break;
            case 3: multiply_tile(p, row, column, 3, 2); break;
            case 4: multiply_tile(p, row, column, 4, 2); break;
            case 5: multiply_tile(p, row, column, 5, 2); break;
            default: multiply_tile(p, row, column, 6, 2);
            }
            row += size;
        }
    }
}

/* For `count` inputs that lie `stride` apart. Their outputs lie end to end. */
static void apply(const Linear *layer, const float *x, int stride, int count, float *y) {
    Product product = {.x = x, .w = layer->weights, .bias = layer->bias, .y = y,
                       .x_row = (size_t)stride, .x_inner = 1, .w_stride = (size_t)layer->stride,
                       .y_stride = (size_t)layer->outputs, .inner = layer->inputs, .columns = layer->outputs};
    multiply_rows(&product, count);
}

INLINE void add_row(float *sum, const Linear *table, int row) {
    add_scaled(sum, table->weights + (size_t)row * table->inputs, 1, table->inputs);
}

INLINE void add_repeated(float *restrict sums, const float *restrict weights, const float *restrict x, int width,
                         int times) {
    for (int i = 0; i < width; i++)
        for (int time = 0; time < times; time++) sums[i * times + time] += weights[i * times + time] * x[i];
}

/* One tap of a convolution in which each channel reads one dimension. Only a constant number of times is vectorized. */
INLINE void add_tap(float *channels, const Linear *taps, int tap, const float *state, int width) {
    const float *weights = taps->weights + (size_t)tap * taps->stride;
    if (taps->outputs == width) add_repeated(channels, weights, state, width, 1);
    else if (taps->outputs == 2 * width) add_repeated(channels, weights, state, width, 2);
    else add_repeated(channels, weights, state, width, taps->outputs / width);
}

INLINE float dot(const float *a, const float *b, int count) {
    Floats sums = splat(0);
    float sum = 0;
    int i = 0;
    for (; i + LANES <= count; i += LANES) sums += *(const Floats *)(a + i) * *(const Floats *)(b + i);
    for (; i < count; i++) sum += a[i] * b[i];
    for (i = 0; i < LANES; i++) sum += sums[i];
    return sum;
}

INLINE void gate(float *x, int count, const int by_itself) {
    int i = 0;
    for (; i + LANES <= count; i += LANES) {
        Floats *own = (Floats *)(x + i);
        if (by_itself) *own *= sigmoid(*own);
        else *own = sigmoid(*own);
    }
    for (; i < count; i++) x[i] = (by_itself ? x[i] : 1) * sigmoid(splat(x[i]))[0];
}

static void sigmoids(float *x, int count) { gate(x, count, 0); }
static void silus(float *x, int count) { gate(x, count, 1); }

#define ATTENTION_FLOATS(tokens, width) (((size_t)(tokens) + (width)) * TILE_TOKENS)

/* One head, whose keys and values are the `states`, for a tile of queries. The queries lie along the lanes, so the
   softmax never looks across one. `scratch` must follow the states, since their last panel may reach into it. */
static void attend_to(const float *queries, int size, const float *states, int count, int width, float *scratch,
                      float *mixed) {
    enum { VECTORS = TILE_TOKENS / LANES };
    float *turned = scratch, *scores = turned + width * TILE_TOKENS, factor = 1.44269504f / square_root((float)width);
    fill(turned, 0, width * TILE_TOKENS);
    for (int query = 0; query < size; query++)
        for (int i = 0; i < width; i++) turned[i * TILE_TOKENS + query] = queries[query * width + i] * factor;
    Product scoring = {states, turned, NULL, scores, (size_t)width, 1, TILE_TOKENS, TILE_TOKENS, width, TILE_TOKENS};
    multiply_rows(&scoring, count);
    for (int lane = 0; lane < size; lane += LANES) {
        Floats *own = (Floats *)(scores + lane), most = own[0], sum = splat(0);
        for (int key = 0; key < count; key++) most = larger(most, own[key * VECTORS]);
        for (int key = 0; key < count; key++) sum += own[key * VECTORS] = power_of_two(own[key * VECTORS] - most);
        sum = 1 / sum;
        for (int key = 0; key < count; key++) own[key * VECTORS] *= sum;
    }
    Product mixing = {scores, states, NULL, mixed, 1, TILE_TOKENS, (size_t)width, (size_t)width, count, width};
    multiply_rows(&mixing, size);
}

#endif
