/* A matmul whose time follows the non-zero weights. Tokens lie along the vector lanes, so one weight multiplies a whole
   tile of tokens, and the zeros may be anywhere. Inputs are quantized to 16 bits, and the sums are exact. */
#ifndef QR_MATRIX_H
#define QR_MATRIX_H
#include <stdlib.h>

#include "unpack.h"
#include "vectors.h"

enum {
    TILE = 32,        /* Tokens. One feature of them is a cache line of 16-bit numbers. */
    SPAN = 2 * LANES, /* The tokens in one Shorts, or two Floats. */
    SPANS = TILE / SPAN,
    BLOCK = 512,  /* The columns that are multiplied at a time, so that their inputs, 32 KB, stay in the cache. */
    DENSE_ROWS = 4 /* The rows that share each input that the dense kernel loads. */
};
#define DENSE_SHARE 0.7 /* With more non-zero weights than this, it is faster to multiply the zeros too. */

/* A feature's values for all the tokens lie side by side, and the next feature's `stride` floats further on. */
typedef struct {
    float *values;
    size_t stride;
} States;

INLINE Floats *feature(States states, int index) { return (Floats *)(states.values + (size_t)index * states.stride); }
INLINE States from_token(States states, int token) { return (States){states.values + token, states.stride}; }
INLINE States from_feature(States states, int index) {
    return (States){(float *)feature(states, index), states.stride};
}

/* Two weights of a row, and the byte offsets of their inputs. */
typedef struct {
    uint16_t offsets[2];
    Weights weights;
} Pair;

typedef struct {
    uint16_t row, pairs;
} Run;

/* Some columns of a matrix. A sparse block has a run of pairs for each row, and a dense one has all its `weights`. */
typedef struct {
    int columns;
    float levels; /* Inputs are scaled up to this, which is as far as no sum can overflow. */
    const Run *runs;
    const Pair *pairs;
    const Weights *weights;
} Block;

typedef struct {
    int rows, columns, block_count;
    float step;
    const float *bias;
    const Block *blocks;
} Matrix;

/* Loading. `codes` is the block's first, and `stride` the length of a whole row. */

static int shorter_first(const void *one, const void *other) {
    const Run *a = one, *b = other;
    return a->pairs != b->pairs ? a->pairs - b->pairs : a->row - b->row;
}

static void fill_sparse(qr_model *model, Block *block, Run *runs, const int16_t *codes, int rows, size_t stride) {
    size_t total = 0;
    for (int i = 0; i < rows; i++) total += runs[i].pairs;
    Pair *pairs = qr_allocate(model, total, sizeof(Pair));
    if (!pairs) return;
    /* With rows of one length next to each other, the CPU predicts where each ends. */
    qsort(runs, (size_t)rows, sizeof(Run), shorter_first);
    block->runs = runs;
    block->pairs = pairs;
    for (const Run *run = runs; run < runs + rows; pairs += run++->pairs) {
        const int16_t *row = codes + run->row * stride;
        uint16_t columns[BLOCK + 1];
        int count = 0;
        for (int column = 0; column < block->columns; column++) {
            columns[count] = (uint16_t)column;
            count += row[column] != 0;
        }
        for (int i = 0; i < count; i++) {
            pairs[i / 2].offsets[i % 2] = (uint16_t)(columns[i] * TILE * sizeof(int16_t));
            pairs[i / 2].weights.each[i % 2] = row[columns[i]];
        }
    }
}

static void fill_dense(qr_model *model, Block *block, const int16_t *codes, int rows, size_t stride) {
    size_t pairs = (size_t)(block->columns + 1) / 2;
    Weights *weights = qr_allocate(model, (uint64_t)(rows + DENSE_ROWS) * pairs, sizeof(Weights));
    block->weights = weights;
    for (int row = 0; weights && row < rows; row++) {
        Weights *own = weights + (size_t)(row - row % DENSE_ROWS) * pairs + row % DENSE_ROWS;
        for (int column = 0; column < block->columns; column++)
            own[column / 2 * DENSE_ROWS].each[column % 2] = codes[row * stride + column];
    }
}

static void fill_block(qr_model *model, Block *block, const int16_t *codes, int rows, size_t stride) {
    Run *runs = qr_allocate(model, (uint64_t)rows, sizeof(Run));
    if (!runs) return;
    int32_t nonzero = 0, largest_sum = 1;
    for (int row = 0; row < rows; row++) {
        int32_t count = 0, sum = 0;
        for (int column = 0; column < block->columns; column++) {
            count += codes[row * stride + column] != 0;
            sum += abs(codes[row * stride + column]);
        }
        runs[row] = (Run){(uint16_t)row, (uint16_t)((count + 1) / 2)};
        nonzero += count;
        if (sum > largest_sum) largest_sum = sum;
    }
    int32_t levels = INT32_MAX / largest_sum;
    block->levels = (float)(levels < INT16_MAX ? levels : INT16_MAX);
    if (nonzero > DENSE_SHARE * rows * block->columns)
        fill_dense(model, block, codes, rows, stride);
    else
        fill_sparse(model, block, runs, codes, rows, stride);
}

/* The file's matrix of this `index`, which must take so many `columns`, with its bias. */
static Matrix open_matrix(qr_model *model, int index, int columns) {
    Codes codes = qr_unpack(&model->file, index);
    require(&model->file, codes.columns == columns && codes.rows <= MOST_COLUMNS, "a matrix has the wrong shape");
    int block_count = columns ? (columns + BLOCK - 1) / BLOCK : 1; /* Even without columns, it adds its bias. */
    const float *bias = qr_halves(model, "bias", index, codes.rows);
    Block *blocks = qr_allocate(model, (uint64_t)block_count, sizeof(Block));
    for (int i = 0, first = 0; blocks && i < block_count; first += blocks[i++].columns) {
        blocks[i].columns = (columns - first) / (block_count - i);
        fill_block(model, blocks + i, codes.codes + first, codes.rows, (size_t)columns);
    }
    free(codes.codes);
    return (Matrix){codes.rows, columns, block_count, codes.step, bias, blocks};
}

/* Multiplying. */

typedef struct {
    Shorts codes[BLOCK + 1][SPANS]; /* The dense kernel reads columns two at a time. */
    Floats scales[2 * SPANS];       /* For each token, from a sum to its value. */
} __attribute__((aligned(64))) Inputs;

/* What becomes of a block's sums. `bias` is NULL in all but the first block. */
typedef struct {
    States states;
    const float *bias;
    int adds;
} Outputs;

INLINE void quantize_inputs(Inputs *inputs, States x, const Block *block, float step, const int spans) {
    Floats factors[2 * SPANS];
    UNROLLED for (int v = 0; v < 2 * spans; v++) factors[v] = splat(1e-20f);
    for (int column = 0; column < block->columns; column++)
        UNROLLED for (int v = 0; v < 2 * spans; v++) factors[v] = larger(factors[v], magnitude(feature(x, column)[v]));
    UNROLLED for (int v = 0; v < 2 * spans; v++) {
        inputs->scales[v] = factors[v] * (step / block->levels);
        factors[v] = block->levels / factors[v];
    }
    for (int column = 0; column < block->columns; column++) {
        const Floats *values = feature(x, column);
        UNROLLED for (int v = 0; v < 2 * spans; v += 2)
            inputs->codes[column][v / 2] = to_shorts(values[v] * factors[v], values[v + 1] * factors[v + 1]);
    }
    UNROLLED for (int s = 0; s < spans; s++) inputs->codes[block->columns][s] = (Shorts){0};
}

INLINE void write_span(Outputs outputs, int row, int span, const Ints sums[2], const Inputs *inputs) {
    Floats *y = feature(outputs.states, row) + 2 * span;
    UNROLLED for (int v = 0; v < 2; v++) {
        Floats start = splat(outputs.bias ? outputs.bias[row] : 0);
        if (outputs.adds) start += y[v];
        y[v] = multiply_add(__builtin_convertvector(sums[v], Floats), inputs->scales[2 * span + v], start);
    }
}

INLINE void multiply_sparse(const Block *block, int rows, const Inputs *inputs, Outputs outputs, const int spans) {
    const Pair *pair = block->pairs;
    for (const Run *run = block->runs; run < block->runs + rows; run++) {
        Ints sums[SPANS][2] = {{{0}}};
        _Pragma("GCC unroll 2") for (const Pair *end = pair + run->pairs; pair < end; pair++) {
            const Shorts *a = (const Shorts *)((const char *)inputs->codes + pair->offsets[0]);
            const Shorts *b = (const Shorts *)((const char *)inputs->codes + pair->offsets[1]);
            UNROLLED for (int s = 0; s < spans; s++) add_products(sums[s], a[s], b[s], pair->weights);
        }
        UNROLLED for (int s = 0; s < spans; s++) write_span(outputs, run->row, s, sums[s], inputs);
    }
}

INLINE void multiply_dense(const Block *block, int rows, const Inputs *inputs, Outputs outputs, const int spans) {
    int pairs = (block->columns + 1) / 2;
    for (int first = 0; first < rows; first += DENSE_ROWS) {
        for (int s = 0; s < spans; s++) {
            const Weights *weights = block->weights + (size_t)first * pairs;
            Ints sums[DENSE_ROWS][2] = {{{0}}};
            for (int column = 0; column < block->columns; column += 2, weights += DENSE_ROWS)
                UNROLLED for (int r = 0; r < DENSE_ROWS; r++)
                    add_products(sums[r], inputs->codes[column][s], inputs->codes[column + 1][s], weights[r]);
            UNROLLED for (int r = 0; r < DENSE_ROWS; r++)
                if (first + r < rows) write_span(outputs, first + r, s, sums[r], inputs);
        }
    }
}

INLINE void multiply_spans(const Matrix *matrix, States x, Outputs outputs, const int spans) {
    Inputs inputs;
    for (const Block *block = matrix->blocks; block < matrix->blocks + matrix->block_count; block++) {
        quantize_inputs(&inputs, x, block, matrix->step, spans);
        if (block->weights)
            multiply_dense(block, matrix->rows, &inputs, outputs, spans);
        else
            multiply_sparse(block, matrix->rows, &inputs, outputs, spans);
        x = from_feature(x, block->columns);
        outputs.bias = NULL;
        outputs.adds = 1;
    }
}

enum { OVERWRITE, ADD };

/* Puts matrix * x + bias into y, or adds it, for the first `tokens`; the rest of the last tile may be written too. */
static void multiply(const Matrix *matrix, States x, States y, int tokens, int adds) {
    for (int first = 0; first < tokens; first += TILE) {
        Outputs outputs = {from_token(y, first), matrix->bias, adds};
        if (SPANS > 1 && tokens - first <= TILE / 2)
            multiply_spans(matrix, from_token(x, first), outputs, SPANS / 2);
        else
            multiply_spans(matrix, from_token(x, first), outputs, SPANS);
    }
}

#endif
