/* A BERT-family encoder and its head. backends/native/encoder writes the arrays that this reads. */
#ifndef QR_ENCODER_H
#define QR_ENCODER_H
#include <string.h>

#include "attention.h"

enum { MOST_WIDTH = 4096, MOST_POSITIONS = 16384, MOST_LAYERS = 256, MOST_STEPS = 16, MOST_TIERS = 8 };
typedef enum { IDENTITY, GELU, RELU, TANH, SIGMOID, SILU, ACTIVATIONS } Activation;
typedef enum { EACH_TOKEN, FIRST_TOKEN, LAST_TOKEN, MEAN, MAXIMUM, POOLINGS } Pooling;

typedef struct {
    const float *gain, *shift;
} Norm;

typedef struct {
    Matrix query, key, value, output, up, down;
    Norm attention_norm, final_norm;
    const Head *heads;
    int head_count;
} EncoderLayer;

/* A layer of the head: activation(matrix * x) + residual * x, perhaps scaled to length 1. */
typedef struct {
    Matrix matrix, residual;
    Activation activation;
    int has_residual, normalizes;
} Step;

typedef struct {
    const int8_t *words;
    const float *word_steps, *positions, *types;
    int embedding_width, width;
    Norm embedding_norm;
    int widens;
    Matrix widening;
    const EncoderLayer *layers;
    int depth, layer_count; /* ALBERT runs each of its layers several times. */
    Activation activation;
    float epsilon;
    Pooling pooling;
    int normalizes, step_count;
    Step steps[MOST_STEPS];
    int widest, widest_inner; /* The most features in the states, and inside a feed-forward part or the head. */
} Encoder;

INLINE int greater(int a, int b) { return a > b ? a : b; }
INLINE int lesser(int a, int b) { return a < b ? a : b; }

/* Loading. Matrices are numbered in the order in which they are read, and so are norms. */

typedef struct {
    qr_model *model;
    File *file;
    int matrices, norms;
} Reader;

static Matrix next_matrix(Reader *reader, int columns) {
    return open_matrix(reader->model, reader->matrices++, columns);
}

static Norm next_norm(Reader *reader, int width) {
    int index = reader->norms++;
    return (Norm){qr_halves(reader->model, "gain", index, width), qr_halves(reader->model, "shift", index, width)};
}

static Codes next_table(Reader *reader, int width) {
    Codes table = qr_unpack(reader->file, reader->matrices++);
    require(reader->file, table.columns == width, "an embedding table has the wrong width");
    return table;
}

static const float *next_float_table(Reader *reader, int width, int *rows) {
    Codes table = next_table(reader, width);
    require(reader->file, table.rows <= MOST_POSITIONS, "an embedding table is too long");
    float *values = qr_allocate(reader->model, (uint64_t)table.rows * (uint64_t)width, sizeof(float));
    for (int i = 0; values && i < table.rows * width; i++) values[i] = table.codes[i] * table.step;
    free(table.codes);
    *rows = table.rows;
    return values;
}

/* Words come in tiers, each with its own step. A first table has the tier of each word. */
static void open_words(Reader *reader, Encoder *encoder) {
    size_t width = (size_t)encoder->embedding_width;
    Codes tiers = next_table(reader, 1);
    int8_t *words = qr_allocate(reader->model, (uint64_t)tiers.rows * width, 1);
    float *steps = qr_allocate(reader->model, (uint64_t)tiers.rows, sizeof(float));
    int tier_count = setting(reader->file, "tiers", 0, 1, MOST_TIERS);
    for (int tier = 0; tier < tier_count; tier++) {
        Codes table = next_table(reader, (int)width);
        for (int word = 0, row = 0; !reader->file->fault && word < tiers.rows; word++) {
            if (tiers.codes[word] != tier || !require(reader->file, row < table.rows, "a word has no embedding"))
                continue;
            for (size_t i = 0; i < width; i++) words[word * width + i] = (int8_t)table.codes[row * width + i];
            steps[word] = table.step;
            row++;
        }
        free(table.codes);
    }
    free(tiers.codes);
    encoder->words = words;
    encoder->word_steps = steps;
    reader->model->vocabulary = tiers.rows;
}

static EncoderLayer next_layer(Reader *reader, int index, int width) {
    EncoderLayer layer;
    layer.query = next_matrix(reader, width);
    layer.key = next_matrix(reader, width);
    layer.value = next_matrix(reader, width);
    layer.output = next_matrix(reader, layer.value.rows);
    layer.attention_norm = next_norm(reader, width);
    layer.up = next_matrix(reader, width);
    layer.down = next_matrix(reader, layer.up.rows);
    layer.final_norm = next_norm(reader, width);
    layer.head_count = (int)(array_count(reader->file, "heads", index) / 2 % MOST_WIDTH);
    layer.heads = array(reader->file, "heads", index, U16, 2 * (uint64_t)layer.head_count);

    int key_width = 0, value_width = 0;
    for (int i = 0; layer.heads && i < layer.head_count; i++) {
        key_width += layer.heads[i].key_width;
        value_width += layer.heads[i].value_width;
    }
    int heads_fit = layer.query.rows == key_width && layer.key.rows == key_width && layer.value.rows == value_width;
    require(reader->file, heads_fit && greater(key_width, value_width) <= MOST_WIDTH, "a layer's heads do not fit it");
    require(reader->file, layer.output.rows == width && layer.down.rows == width, "a matrix has the wrong shape");
    return layer;
}

static void open_head(Reader *reader, Encoder *encoder) {
    File *file = reader->file;
    int width = encoder->width;
    encoder->pooling = (Pooling)setting(file, "pooling", 0, 0, POOLINGS - 1);
    encoder->normalizes = setting(file, "normalizes", 0, 0, 1);
    encoder->step_count = setting(file, "steps", 0, 0, MOST_STEPS);
    for (int i = 0; i < encoder->step_count && !file->fault; i++) {
        Step *step = encoder->steps + i;
        step->activation = (Activation)setting(file, "step_activation", i, 0, ACTIVATIONS - 1);
        step->has_residual = setting(file, "step_has_residual", i, 0, 1);
        step->normalizes = setting(file, "step_normalizes", i, 0, 1);
        step->matrix = next_matrix(reader, width);
        if (step->has_residual) {
            step->residual = next_matrix(reader, width);
            require(file, step->residual.rows == step->matrix.rows, "a matrix has the wrong shape");
        }
        width = step->matrix.rows;
        encoder->widest_inner = greater(encoder->widest_inner, width);
    }
    reader->model->outputs = width;
    reader->model->is_per_token = encoder->pooling == EACH_TOKEN;
}

static void open_encoder(qr_model *model) {
    File *file = &model->file;
    Reader reader = {model, file, 0, 0};
    Encoder *encoder = qr_allocate(model, 1, sizeof(Encoder));
    const float *epsilon = array(file, "epsilon", 0, F32, 1);
    if (file->fault) return;
    model->weights = encoder;
    encoder->epsilon = *epsilon;
    encoder->activation = (Activation)setting(file, "activation", 0, 0, ACTIVATIONS - 1);

    encoder->width = encoder->embedding_width = setting(file, "embedding_width", 0, 1, MOST_WIDTH);
    open_words(&reader, encoder);
    encoder->positions = next_float_table(&reader, encoder->embedding_width, &model->max_tokens);
    encoder->types = next_float_table(&reader, encoder->embedding_width, &model->token_types);
    encoder->embedding_norm = next_norm(&reader, encoder->embedding_width);
    encoder->widens = setting(file, "widens", 0, 0, 1);
    if (encoder->widens) {
        encoder->widening = next_matrix(&reader, encoder->embedding_width);
        encoder->width = encoder->widening.rows;
        require(file, encoder->width >= 1 && encoder->width <= MOST_WIDTH, "a matrix has the wrong shape");
    }
    encoder->widest = greater(encoder->width, encoder->embedding_width);

    encoder->depth = setting(file, "depth", 0, 1, MOST_LAYERS);
    encoder->layer_count = setting(file, "layers", 0, 1, encoder->depth);
    EncoderLayer *layers = qr_allocate(model, (uint64_t)encoder->layer_count, sizeof(EncoderLayer));
    for (int i = 0; i < encoder->layer_count && !file->fault; i++) {
        layers[i] = next_layer(&reader, i, encoder->width);
        encoder->widest = greater(encoder->widest, greater(layers[i].key.rows, layers[i].value.rows));
        encoder->widest_inner = greater(encoder->widest_inner, layers[i].up.rows);
    }
    encoder->layers = layers;
    if (!file->fault) open_head(&reader, encoder);
}

/* Running. Rows are taken a group at a time, with their tokens end to end, so no padding is computed between them. */

enum { GROUP_TOKENS = 256 };

typedef struct {
    const int32_t *ids, *types, *lengths;
    int rows, tokens;
} Group;

typedef struct {
    States x, queries, keys, values, mixed; /* For a whole group. */
    States inner[2];                        /* For one tile. */
    Floats *scores;
    size_t floats;
} Scratch;

/* Lays the buffers out from `start`. With NULL, it only counts their floats. */
static Scratch scratch_at(float *start, const Encoder *encoder, const Batch *batch) {
    int tokens = greater(batch->longest, batch->tokens < GROUP_TOKENS ? (int)batch->tokens : GROUP_TOKENS);
    /* Half a tile more leaves room for what attention writes past the end. And with an odd number of cache lines in the
       stride, the features of a token do not compete for the same few places in the cache. */
    size_t stride = (size_t)(tokens + TILE - 1) / TILE * TILE + TILE / 2;
    Scratch scratch = {0};
    States *buffers[] = {&scratch.x,     &scratch.queries,  &scratch.keys,    &scratch.values,
                         &scratch.mixed, &scratch.inner[0], &scratch.inner[1]};
    scratch.scores = (Floats *)start;
    scratch.floats = 2 * stride * LANES;
    for (size_t i = 0; i < sizeof buffers / sizeof *buffers; i++) {
        int is_inner = buffers[i] == &scratch.inner[0] || buffers[i] == &scratch.inner[1];
        *buffers[i] = (States){start ? start + scratch.floats : NULL, is_inner ? TILE : stride};
        scratch.floats += buffers[i]->stride * (size_t)(is_inner ? encoder->widest_inner : encoder->widest + AT_ONCE);
    }
    return scratch;
}

static size_t encoder_scratch_bytes(const qr_model *model, const Batch *batch) {
    return scratch_at(NULL, model->weights, batch).floats * sizeof(float);
}

static void layer_norm(States states, int width, int tokens, Norm norm, float epsilon) {
    for (int first = 0; first < tokens; first += SPAN) {
        States x = from_token(states, first);
        Floats means[2] = {{0}}, squares[2] = {{0}}, factors[2];
        for (int i = 0; i < width; i++) UNROLLED for (int v = 0; v < 2; v++) {
            means[v] += feature(x, i)[v];
            squares[v] += feature(x, i)[v] * feature(x, i)[v];
        }
        UNROLLED for (int v = 0; v < 2; v++) {
            means[v] /= (float)width;
            factors[v] = inverse_root(larger(squares[v] / (float)width - means[v] * means[v], splat(0)) + epsilon);
        }
        for (int i = 0; i < width; i++) {
            float gain = norm.gain[i], shift = norm.shift[i];
            UNROLLED for (int v = 0; v < 2; v++)
                feature(x, i)[v] = (feature(x, i)[v] - means[v]) * factors[v] * gain + shift;
        }
    }
}

static void scale_to_unit_length(States states, int width, int tokens) {
    for (int first = 0; first < tokens; first += LANES) {
        States x = from_token(states, first);
        Floats squares = splat(1e-24f);
        for (int i = 0; i < width; i++) squares += *feature(x, i) * *feature(x, i);
        Floats factor = inverse_root(squares);
        for (int i = 0; i < width; i++) *feature(x, i) *= factor;
    }
}

INLINE Floats activated(Floats x, Activation activation) {
    switch (activation) {
        case GELU: return gelu(x);
        case RELU: return larger(x, splat(0));
        case TANH: return hyperbolic_tangent(x);
        case SIGMOID: return sigmoid(x);
        case SILU: return x * sigmoid(x);
        default: return x;
    }
}

INLINE void activate_each(Activation activation, States x, int width, int tokens) {
    for (int i = 0; i < width; i++) {
        for (int first = 0; first < tokens; first += SPAN) {
            Floats *values = feature(from_token(x, first), i);
            Floats one = activated(values[0], activation), other = activated(values[1], activation);
            values[0] = one;
            values[1] = other;
        }
    }
}

static void activate(States x, int width, int tokens, Activation activation) {
    if (activation == GELU) /* The usual one gets a loop of its own, with its constants in registers. */
        activate_each(GELU, x, width, tokens);
    else
        activate_each(activation, x, width, tokens);
}

static void embed(const Encoder *encoder, Group group, int has_types, const Scratch *scratch) {
    States x = encoder->widens ? scratch->mixed : scratch->x;
    size_t width = (size_t)encoder->embedding_width;
    float sums[MOST_WIDTH];
    for (int row = 0, token = 0; row < group.rows; row++) {
        for (int position = 0; position < group.lengths[row]; position++, token++) {
            const int8_t *word = encoder->words + group.ids[token] * width;
            const float *place = encoder->positions + position * width;
            const float *type = encoder->types + (group.types ? group.types[token] * width : 0);
            float step = encoder->word_steps[group.ids[token]];
            for (size_t i = 0; i < width; i++) sums[i] = word[i] * step + place[i] + (has_types ? type[i] : 0);
            for (size_t i = 0; i < width; i++) x.values[i * x.stride + token] = sums[i];
        }
    }
    layer_norm(x, (int)width, group.tokens, encoder->embedding_norm, encoder->epsilon);
    if (encoder->widens) multiply(&encoder->widening, x, scratch->x, group.tokens, OVERWRITE);
}

/* Leaves one vector for each row, in the place of the group's first tokens. */
static void pool(States x, int width, Group group, Pooling pooling) {
    for (int i = 0; i < width; i++) {
        float *pooled = (float *)feature(x, i);
        const float *tokens = pooled;
        for (int row = 0; row < group.rows; tokens += group.lengths[row++]) {
            int length = group.lengths[row];
            float value = tokens[pooling == LAST_TOKEN ? length - 1 : 0];
            if (pooling == MEAN) {
                for (int t = 1; t < length; t++) value += tokens[t];
                value /= (float)length;
            } else if (pooling == MAXIMUM) {
                for (int t = 1; t < length; t++) value = tokens[t] > value ? tokens[t] : value;
            }
            pooled[row] = value;
        }
    }
}

static void attend_all(const EncoderLayer *layer, Group group, int one_query, Scratch s) {
    for (const Head *head = layer->heads; head < layer->heads + layer->head_count; head++) {
        for (int row = 0, start = 0; row < group.rows; start += group.lengths[row++]) {
            int length = group.lengths[row], first_query = one_query ? row : start;
            attend(*head, from_token(s.queries, first_query), one_query ? 1 : length, from_token(s.keys, start),
                   from_token(s.values, start), length, from_token(s.mixed, first_query), s.scores);
        }
        s.queries = from_feature(s.queries, head->key_width);
        s.keys = from_feature(s.keys, head->key_width);
        s.values = from_feature(s.values, head->value_width);
        s.mixed = from_feature(s.mixed, head->value_width);
    }
}

/* If the head reads one token of each row, the last layer `pools` early: the others only give keys and values. */
static void run_layer(const Encoder *encoder, const EncoderLayer *layer, Group group, int pools, const Scratch *s) {
    int tokens = pools ? group.rows : group.tokens;
    multiply(&layer->key, s->x, s->keys, group.tokens, OVERWRITE);
    multiply(&layer->value, s->x, s->values, group.tokens, OVERWRITE);
    if (pools) pool(s->x, encoder->width, group, encoder->pooling);
    multiply(&layer->query, s->x, s->queries, tokens, OVERWRITE);
    attend_all(layer, group, pools, *s);

    for (int first = 0; first < tokens; first += TILE) {
        int count = lesser(tokens - first, TILE);
        States x = from_token(s->x, first);
        multiply(&layer->output, from_token(s->mixed, first), x, count, ADD);
        layer_norm(x, encoder->width, count, layer->attention_norm, encoder->epsilon);
        multiply(&layer->up, x, s->inner[0], count, OVERWRITE);
        activate(s->inner[0], layer->up.rows, count, encoder->activation);
        multiply(&layer->down, s->inner[0], x, count, ADD);
        layer_norm(x, encoder->width, count, layer->final_norm, encoder->epsilon);
    }
}

/* For at most a tile of tokens, or of pooled rows. */
static void run_head(const Encoder *encoder, States x, int count, const Scratch *scratch, float *outputs) {
    int width = encoder->width;
    if (encoder->normalizes) scale_to_unit_length(x, width, count);
    for (int i = 0; i < encoder->step_count; i++) {
        const Step *step = encoder->steps + i;
        States y = scratch->inner[i % 2];
        width = step->matrix.rows;
        multiply(&step->matrix, x, y, count, OVERWRITE);
        activate(y, width, count, step->activation);
        if (step->has_residual) multiply(&step->residual, x, y, count, ADD);
        if (step->normalizes) scale_to_unit_length(y, width, count);
        x = y;
    }
    for (int token = 0; token < count; token++)
        for (int i = 0; i < width; i++) *outputs++ = x.values[i * x.stride + token];
}

static void run_encoder(const qr_model *model, const Batch *batch, void *memory, float *outputs) {
    const Encoder *encoder = model->weights;
    Scratch scratch = scratch_at(memory, encoder, batch);
    int reads_one_token = encoder->pooling == FIRST_TOKEN || encoder->pooling == LAST_TOKEN;
    memset(memory, 0, scratch.floats * sizeof(float)); /* Lanes without a token are computed too. */

    const int32_t *end = batch->lengths + batch->rows;
    for (Group group = {batch->ids, batch->types, batch->lengths, 0, 0}; group.lengths < end;) {
        group.rows = 1;
        group.tokens = group.lengths[0];
        while (group.lengths + group.rows < end && group.tokens + group.lengths[group.rows] <= GROUP_TOKENS)
            group.tokens += group.lengths[group.rows++];

        embed(encoder, group, model->token_types > 0, &scratch);
        for (int i = 0; i < encoder->depth; i++) {
            const EncoderLayer *layer = encoder->layers + i * encoder->layer_count / encoder->depth;
            run_layer(encoder, layer, group, reads_one_token && i == encoder->depth - 1, &scratch);
        }
        if (encoder->pooling == MEAN || encoder->pooling == MAXIMUM)
            pool(scratch.x, encoder->width, group, encoder->pooling);

        int count = model->is_per_token ? group.tokens : group.rows;
        for (int first = 0; first < count; first += TILE)
            run_head(encoder, from_token(scratch.x, first), lesser(count - first, TILE), &scratch,
                     outputs + (size_t)first * model->outputs);

        outputs += (size_t)count * model->outputs;
        group.ids += group.tokens;
        if (group.types) group.types += group.tokens;
        group.lengths += group.rows;
    }
}

static const Network encoder_network = {"encoder", open_encoder, encoder_scratch_bytes, run_encoder};

#endif
