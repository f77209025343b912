/* EmbBERT, and without blocks the NanoEmbedder. C99, with no heap and no library.
   The includer brings the kernels: dense.h in the engine, and integers.h in a model.c. */
#ifndef QR_EMBBERT_H
#define QR_EMBBERT_H
#include "floats.h"

typedef struct {
    const float *norm;
    Linear query, attention_output, taps, convolution_output;
    float attended, local; /* The weights of its two paths. */
} EmbBertBlock;

/* `taps` is the one convolution of a model without blocks, if it has a `kernel`. */
typedef struct {
    int narrow, width, depth, kernel, expansion, separator;
    Linear tokens, positions, segments, widen_tokens, widen_positions, taps, head;
    const EmbBertBlock *blocks;
} EmbBert;

/* Its scratch memory: one tile's, and the states. A block reads all the normalized states and writes new ones, so it
   needs both. Without blocks only the last few are kept, for the convolution. */
#define EMBBERT_FLOATS(narrow, width, depth, kernel, expansion, tokens)                                               \
    (TILE_TOKENS * ((narrow) + (2 + (expansion)) * (size_t)(width)) +                                                \
     ((depth) ? 2 * (size_t)(tokens) * (width) + ATTENTION_FLOATS(tokens, width) : (size_t)(kernel) * (width)))

/* A row for each token of a tile. */
typedef struct {
    float *narrow, *one, *other, *channels;
} EmbBertTile;

static inline int tile_size(int first, int count) { return count - first < TILE_TOKENS ? count - first : TILE_TOKENS; }

/* Of the tokens `first` to `first + count`. The second segment starts at the first separator. */
static inline void widen(const EmbBert *model, const Token *ids, int first, int count, int separator_at,
                         EmbBertTile tile, float *states) {
    int narrow = model->narrow;
    fill(tile.narrow, 0, count * narrow);
    for (int i = 0; i < count; i++) add_row(tile.narrow + i * narrow, &model->tokens, ids[first + i]);
    apply(&model->widen_tokens, tile.narrow, narrow, count, states);
    fill(tile.narrow, 0, count * narrow);
    for (int i = 0; i < count; i++) add_row(tile.narrow + i * narrow, &model->positions, first + i);
    apply(&model->widen_positions, tile.narrow, narrow, count, tile.other);
    add_scaled(states, tile.other, 1, count * model->width);
    for (int i = 0; i < count; i++)
        add_row(states + i * model->width, &model->segments, first + i < separator_at ? 1 : 2);
}

/* Of a token and those before it. Token t's state is row t % rows of `states`. */
static inline void convolve(const Linear *taps, const float *states, int rows, int width, int token, float *channels) {
    for (int i = 0; i < taps->outputs; i++) channels[i] = taps->bias[i];
    for (int back = 0, row = token % rows; back < taps->inputs && back <= token; back++, row = (row ? row : rows) - 1)
        add_tap(channels, taps, taps->inputs - 1 - back, states + (size_t)row * width, width);
}

/* The root mean square of each dimension, over the tokens, into tile.channels. */
static inline void pool_squares(const EmbBert *model, const Token *ids, int count, int separator_at, EmbBertTile tile,
                                float *last) {
    int width = model->width;
    fill(tile.channels, 0, width);
    for (int token = 0; token < count; token++) {
        const float *state = tile.one + token % TILE_TOKENS * width;
        if (state == tile.one) widen(model, ids, token, tile_size(token, count), separator_at, tile, tile.one);
        if (model->kernel) {
            float *kept = last + (size_t)(token % model->kernel) * width;
            for (int i = 0; i < width; i++) kept[i] = state[i];
            convolve(&model->taps, last, model->kernel, width, token, tile.other);
            state = tile.other;
        }
        for (int i = 0; i < width; i++) tile.channels[i] += state[i] * state[i];
    }
    for (int i = 0; i < width; i++) tile.channels[i] = square_root(tile.channels[i] / (float)count + 1e-12f);
}

/* Replaces the first `wanted` of the `count` states. */
static inline void run_embbert_block(const EmbBertBlock *block, int width, int count, int wanted, EmbBertTile tile,
                                     float *states) {
    float *normed = states + (size_t)count * width, *scores = normed + (size_t)count * width;
    int channels = block->taps.outputs;
    for (size_t at = 0; at < (size_t)count * width; at += width) {
        float factor = 1 / square_root(dot(states + at, states + at, width) / (float)width + 1e-6f);
        for (int i = 0; i < width; i++) normed[at + i] = states[at + i] * factor * block->norm[i];
    }
    for (int first = 0; first < wanted; first += TILE_TOKENS) {
        int size = tile_size(first, wanted);
        float *own = states + (size_t)first * width;
        apply(&block->query, normed + (size_t)first * width, width, size, tile.one);
        attend_to(tile.one, size, normed, count, width, scores, tile.other);
        apply(&block->attention_output, tile.other, width, size, own);
        for (int i = 0; i < size; i++)
            convolve(&block->taps, normed, count, width, first + i, tile.channels + i * channels);
        silus(tile.channels, size * channels);
        apply(&block->convolution_output, tile.channels, channels, size, tile.one);
        for (int i = 0; i < size * width; i++) own[i] = block->attended * own[i] - block->local * tile.one[i];
    }
}

/* It finds the `second` text by itself, from the separator. */
static inline void embbert_logits(const EmbBert *model, const Token *ids, int count, int second, float *scratch,
                                  float *logits) {
    int width = model->width, separator_at = 0;
    EmbBertTile tile;
    tile.narrow = scratch;
    tile.one = tile.narrow + TILE_TOKENS * model->narrow;
    tile.other = tile.one + TILE_TOKENS * width;
    tile.channels = tile.other + TILE_TOKENS * width;
    float *states = tile.channels + TILE_TOKENS * width * model->expansion;
    (void)second;
    while (separator_at < count && (long)ids[separator_at] != model->separator) separator_at++;
    if (!model->depth) {
        pool_squares(model, ids, count, separator_at, tile, states);
        apply(&model->head, tile.channels, 0, 1, logits);
        return;
    }
    for (int first = 0; first < count; first += TILE_TOKENS)
        widen(model, ids, first, tile_size(first, count), separator_at, tile, states + (size_t)first * width);
    for (int index = 0; index < model->depth; index++) {
        int wanted = index == model->depth - 1 ? 1 : count; /* The head reads only the first token. */
        run_embbert_block(model->blocks + index, width, count, wanted, tile, states);
    }
    apply(&model->head, states, 0, 1, logits);
}

#endif
