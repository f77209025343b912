/* `static`, `static-conv` and `static-lstm`. C99, with no heap and no library.
   The includer brings the kernels: dense.h in the engine, and integers.h in a model.c. Only sums and highest values
   are kept, so the memory hardly grows with the text. */
#ifndef QR_STATIC_H
#define QR_STATIC_H
#include "floats.h"

/* A token's vector is `narrow`, and it has `wide` channels from its context, if any. */
typedef struct {
    int narrow, hidden, wide, recurrent, paired;
    Linear tokens, marks, mix, forwards, backwards, compare, head;
} Static;

#define STATIC_FEATURES(narrow, wide, paired) ((paired) ? 6 * (narrow) + 2 * (wide) : (narrow) + (wide))

/* Its scratch memory: the features, what the context or the comparison needs, and a pair's mark for each token. */
#define STATIC_FLOATS(narrow, hidden, wide, recurrent, paired, tokens)                      \
    (STATIC_FEATURES(narrow, wide, paired) + STATIC_WORK(narrow, hidden, wide, recurrent) + \
     ((paired) ? (tokens) / 4 + 1 : 0))
#define STATIC_WORK(narrow, hidden, wide, recurrent) \
    ((recurrent) ? (narrow) + 6 * (hidden) : (wide) ? (TILE_TOKENS + 2) * (narrow) + TILE_TOKENS * (wide) : (hidden))

/* The second text of a pair starts at `second`. `shared` says of each token whether the other text has it too. */
typedef struct {
    const Token *ids;
    uint8_t *shared;
    int count, second;
} StaticRow;

static inline void add_vector(float *sum, const Static *model, const StaticRow *row, int token) {
    add_row(sum, &model->tokens, row->ids[token]);
    if (model->paired) add_row(sum, &model->marks, row->shared[token]);
}

/* The vectors lie side by side, so a token and its two neighbours are one input. */
static inline void read_neighbours(const Static *model, const StaticRow *row, float *work, float *highest) {
    int narrow = model->narrow, wide = model->wide;
    float *vectors = work, *channels = work + (TILE_TOKENS + 2) * narrow;
    for (int first = 0; first < row->count; first += TILE_TOKENS) {
        int count = row->count - first < TILE_TOKENS ? row->count - first : TILE_TOKENS;
        fill(vectors, 0, (count + 2) * narrow);
        for (int token = first ? first - 1 : 0; token <= first + count && token < row->count; token++)
            add_vector(vectors + (token - first + 1) * narrow, model, row, token);
        apply(&model->mix, vectors, narrow, count, channels);
        for (int i = 0; i < count; i++)
            keep_highest(highest + (first + i >= row->second ? wide : 0), channels + i * wide, wide);
    }
}

/* One LSTM. tanh(x) is 2 sigmoid(2x) - 1. */
static inline void read_in_turn(const Static *model, const StaticRow *row, int backwards, float *work, float *highest) {
    int hidden = model->hidden;
    float *vector = work, *state = vector + model->narrow, *cell = state + hidden;
    float *input = cell + hidden, *forget = input + hidden, *news = forget + hidden, *output = news + hidden;
    fill(state, 0, 2 * hidden);
    for (int step = 0; step < row->count; step++) {
        int token = backwards ? row->count - 1 - step : step;
        fill(vector, 0, model->narrow);
        add_vector(vector, model, row, token);
        apply(backwards ? &model->backwards : &model->forwards, vector, 0, 1, input);
        for (int i = 0; i < hidden; i++) news[i] *= 2;
        sigmoids(input, 4 * hidden);
        for (int i = 0; i < hidden; i++) {
            cell[i] = forget[i] * cell[i] + input[i] * (2 * news[i] - 1);
            state[i] = 2 * cell[i];
        }
        sigmoids(state, hidden);
        for (int i = 0; i < hidden; i++) state[i] = output[i] * (2 * state[i] - 1);
        keep_highest(highest + (token >= row->second ? model->wide : 0), state, hidden);
    }
}

/* Keeps each channel's highest value in each text. `highest` starts as zeros, which does the work of a ReLU. */
static inline void read_context(const Static *model, const StaticRow *row, float *work, float *highest) {
    if (model->recurrent) {
        for (int backwards = 0; backwards < 2; backwards++)
            read_in_turn(model, row, backwards, work, highest + backwards * model->hidden);
    } else if (model->wide) {
        read_neighbours(model, row, work, highest);
    }
}

static inline float length_factor(int count) { return 1 / square_root(count ? (float)count : 1); }

/* The product and the distance of the two texts' sums, and then each text's shared and unshared tokens. */
static inline void sum_pair(const Static *model, const StaticRow *row, float *features) {
    int narrow = model->narrow;
    for (int token = 0; token < row->count; token++) {
        int side = token >= row->second, end = side ? row->second : row->count, is_shared = 0;
        for (int other = side ? 0 : row->second; other < end; other++) is_shared |= row->ids[other] == row->ids[token];
        row->shared[token] = (uint8_t)is_shared;
        add_row(features + side * narrow, &model->tokens, row->ids[token]);
        add_vector(features + (3 + 2 * side - is_shared) * narrow, model, row, token);
    }
    float factors[] = {length_factor(row->second), length_factor(row->count - row->second)};
    for (int i = 0; i < narrow; i++) {
        float one = features[i] * factors[0], other = features[narrow + i] * factors[1];
        features[i] = one * other;
        features[narrow + i] = one > other ? one - other : other - one;
    }
    for (int part = 2; part < 6; part++)
        for (int i = 0; i < narrow; i++) features[part * narrow + i] *= factors[part / 4];
}

static inline void static_logits(const Static *model, const Token *ids, int count, int second, float *scratch,
                                 float *logits) {
    int narrow = model->narrow, width = STATIC_FEATURES(narrow, model->wide, model->paired);
    float *features = scratch, *work = features + width;
    uint8_t *shared = (uint8_t *)(work + STATIC_WORK(narrow, model->hidden, model->wide, model->recurrent));
    StaticRow row = {ids, shared, count, model->paired ? second : count};
    fill(features, 0, width);
    if (model->paired) {
        sum_pair(model, &row, features);
        read_context(model, &row, work, features + 6 * narrow);
        apply(&model->compare, features, 0, 1, work);
        for (int i = 0; i < model->hidden; i++) work[i] = work[i] > 0 ? work[i] : 0;
        apply(&model->head, work, 0, 1, logits);
        return;
    }
    float factor = length_factor(count);
    for (int token = 0; token < count; token++) add_row(features, &model->tokens, ids[token]);
    for (int i = 0; i < narrow; i++) features[i] *= factor;
    read_context(model, &row, work, features + narrow);
    apply(&model->head, features, 0, 1, logits);
}

#endif
