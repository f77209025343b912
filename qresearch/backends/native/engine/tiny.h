/* The static-embedding models and EmbBERT as networks of the engine: reading their files, and running a batch. */
#ifndef QR_TINY_H
#define QR_TINY_H
#include <stdlib.h>

#include "dense.h"
#include "embbert.h"
#include "static.h"
#include "unpack.h"

enum { ANY_ROWS = -1, MOST_TINY_WIDTH = 1 << 14, MOST_TINY_TOKENS = 1 << 24 };
typedef enum { AS_TABLE, TRANSPOSED } Order;

/* The setting `name` has the index of its matrix, which must have this shape. */
static Linear open_linear(qr_model *model, const char *name, int block, int outputs, int inputs, Order order) {
    File *file = &model->file;
    int index = setting(file, name, block, 0, 0xFFFF);
    Codes matrix = qr_unpack(file, index);
    int fits = matrix.rows > 0 && (outputs == ANY_ROWS || matrix.rows == outputs) && matrix.columns == inputs;
    require(file, fits, "a matrix has the wrong shape");
    /* With an even number of panels, a panel's rows would compete for a few sets of the cache. */
    int stride = ((matrix.rows + PANEL - 1) / PANEL | 1) * PANEL;
    size_t row_step = order == AS_TABLE ? (size_t)inputs : 1, column_step = order == AS_TABLE ? 1 : (size_t)stride;
    float *weights = qr_allocate(model, (uint64_t)stride * (uint64_t)inputs, sizeof(float));
    for (size_t row = 0; weights && row < (size_t)matrix.rows; row++)
        for (size_t i = 0; i < (size_t)inputs; i++)
            weights[row * row_step + i * column_step] = matrix.step * matrix.codes[row * inputs + i];
    free(matrix.codes);

    float *bias = order == AS_TABLE ? NULL : qr_allocate(model, (uint64_t)stride, sizeof(float));
    const float *stored =
        find_entry(file, "bias", index) ? array(file, "bias", index, F32, (uint64_t)matrix.rows) : NULL;
    if (bias && stored) memcpy(bias, stored, (size_t)matrix.rows * sizeof *bias);
    return (Linear){matrix.rows, inputs, stride, weights, bias};
}

static int width_setting(qr_model *model, const char *name, int least) {
    return setting(&model->file, name, 0, least, MOST_TINY_WIDTH);
}

static void open_static(qr_model *model) {
    Static *own = qr_allocate(model, 1, sizeof *own);
    if (!own) return;
    int narrow = own->narrow = width_setting(model, "narrow", 1);
    int hidden = own->hidden = width_setting(model, "hidden", 1);
    int wide = own->wide = width_setting(model, "wide", 0);
    own->recurrent = setting(&model->file, "recurrent", 0, 0, 1);
    own->paired = setting(&model->file, "paired", 0, 0, 1);
    require(&model->file, own->recurrent ? wide == 2 * hidden : wide == hidden || !wide,
            "its sizes do not fit together");

    int features = STATIC_FEATURES(narrow, wide, own->paired);
    own->tokens = open_linear(model, "tokens", 0, ANY_ROWS, narrow, AS_TABLE);
    if (own->recurrent) {
        own->forwards = open_linear(model, "forwards", 0, 4 * hidden, narrow + hidden, TRANSPOSED);
        own->backwards = open_linear(model, "backwards", 0, 4 * hidden, narrow + hidden, TRANSPOSED);
    } else if (wide) {
        own->mix = open_linear(model, "mix", 0, wide, 3 * narrow, TRANSPOSED);
    }
    if (own->paired) {
        own->marks = open_linear(model, "marks", 0, 2, narrow, AS_TABLE);
        own->compare = open_linear(model, "compare", 0, hidden, features, TRANSPOSED);
    }
    own->head = open_linear(model, "head", 0, ANY_ROWS, own->paired ? hidden : features, TRANSPOSED);
    model->weights = own;
    model->vocabulary = own->tokens.outputs;
    model->token_types = own->paired ? 2 : 0;
    model->max_tokens = MOST_TINY_TOKENS;
    model->thread_tokens = wide ? 1024 : 8192;
    model->outputs = own->head.outputs;
}

static size_t static_scratch_bytes(const qr_model *model, const Batch *batch) {
    const Static *own = model->weights;
    return sizeof(float) *
           STATIC_FLOATS(own->narrow, own->hidden, own->wide, own->recurrent, own->paired, (size_t)batch->longest);
}

static void run_static(const qr_model *model, const Batch *batch, void *scratch, float *outputs) {
    size_t start = 0;
    for (int row = 0; row < batch->rows; start += (size_t)batch->lengths[row++], outputs += model->outputs) {
        int count = batch->lengths[row], second = batch->types ? 0 : count;
        while (second < count && !batch->types[start + second]) second++;
        static_logits(model->weights, batch->ids + start, count, second, scratch, outputs);
    }
}

static EmbBertBlock open_embbert_block(qr_model *model, const EmbBert *own, int index) {
    int width = own->width, channels = width * own->expansion;
    const float *attended = array(&model->file, "attended", index, F32, 1);
    const float *local = array(&model->file, "local", index, F32, 1);
    return (EmbBertBlock){
        .norm = array(&model->file, "norm", index, F32, (uint64_t)width),
        .query = open_linear(model, "query", index, width, width, TRANSPOSED),
        .attention_output = open_linear(model, "attention_output", index, width, width, TRANSPOSED),
        .taps = open_linear(model, "taps", index, channels, own->kernel, TRANSPOSED),
        .convolution_output = open_linear(model, "convolution_output", index, width, channels, TRANSPOSED),
        .attended = attended ? *attended : 0,
        .local = local ? *local : 0,
    };
}

static void open_embbert(qr_model *model) {
    EmbBert *own = qr_allocate(model, 1, sizeof *own);
    if (!own) return;
    int narrow = own->narrow = width_setting(model, "narrow", 1);
    int width = own->width = width_setting(model, "width", 1);
    own->depth = setting(&model->file, "depth", 0, 0, 1024);
    own->kernel = width_setting(model, "kernel", 0);
    own->expansion = setting(&model->file, "expansion", 0, 1, 64);
    own->separator = setting(&model->file, "separator", 0, 0, INT32_MAX);

    own->tokens = open_linear(model, "tokens", 0, ANY_ROWS, narrow, AS_TABLE);
    own->positions = open_linear(model, "positions", 0, ANY_ROWS, narrow, AS_TABLE);
    own->segments = open_linear(model, "segments", 0, 3, width, AS_TABLE);
    own->widen_tokens = open_linear(model, "widen_tokens", 0, width, narrow, TRANSPOSED);
    own->widen_positions = open_linear(model, "widen_positions", 0, width, narrow, TRANSPOSED);
    if (own->kernel && !own->depth) own->taps = open_linear(model, "taps", 0, width, own->kernel, TRANSPOSED);
    own->head = open_linear(model, "head", 0, ANY_ROWS, width, TRANSPOSED);
    EmbBertBlock *blocks = qr_allocate(model, (uint64_t)own->depth, sizeof *blocks);
    for (int index = 0; blocks && index < own->depth; index++) blocks[index] = open_embbert_block(model, own, index);
    own->blocks = blocks;
    model->weights = own;
    model->vocabulary = own->tokens.outputs;
    model->max_tokens = own->positions.outputs;
    model->outputs = own->head.outputs;
    require(&model->file, (uint64_t)model->max_tokens * (uint64_t)width <= 1 << 26, "it is too large");
}

static size_t embbert_scratch_bytes(const qr_model *model, const Batch *batch) {
    const EmbBert *own = model->weights;
    return sizeof(float) *
           EMBBERT_FLOATS(own->narrow, own->width, own->depth, own->kernel, own->expansion, batch->longest);
}

static void run_embbert(const qr_model *model, const Batch *batch, void *scratch, float *outputs) {
    const Token *ids = batch->ids;
    for (int row = 0; row < batch->rows; ids += batch->lengths[row++], outputs += model->outputs)
        embbert_logits(model->weights, ids, batch->lengths[row], 0, scratch, outputs);
}

/* A static embedder gives the mean of its tokens' vectors. Its table is large, and so stays in bytes. */
typedef struct {
    const int8_t *codes;
    const float *scales;
    int normalizes;
} Averager;

static void open_averager(qr_model *model) {
    Averager *own = qr_allocate(model, 1, sizeof *own);
    Codes table = qr_unpack(&model->file, 0);
    size_t count = (size_t)table.rows * (size_t)table.columns;
    require(&model->file, count > 0, "a matrix has the wrong shape");
    int8_t *codes = qr_allocate(model, count, 1);
    for (size_t i = 0; codes && i < count; i++) codes[i] = (int8_t)table.codes[i];
    free(table.codes);
    if (!codes) return;
    own->codes = codes;
    own->scales = array(&model->file, "scales", 0, F32, (uint64_t)table.rows);
    own->normalizes = setting(&model->file, "normalizes", 0, 0, 1);
    model->weights = own;
    model->vocabulary = table.rows;
    model->max_tokens = MOST_TINY_TOKENS;
    model->thread_tokens = 8192;
    model->outputs = table.columns;
}

static size_t no_scratch_bytes(const qr_model *model, const Batch *batch) {
    (void)model, (void)batch;
    return 0;
}

static void run_averager(const qr_model *model, const Batch *batch, void *scratch, float *restrict mean) {
    const Averager *own = model->weights;
    const Token *id = batch->ids;
    int width = model->outputs;
    (void)scratch;
    for (int row = 0; row < batch->rows; row++, mean += width) {
        fill(mean, 0, width);
        for (const Token *end = id + batch->lengths[row]; id < end; id++) {
            const int8_t *codes = own->codes + (size_t)*id * width;
            float scale = own->scales[*id];
            for (int i = 0; i < width; i++) mean[i] += scale * codes[i];
        }
        float factor =
            1 / (own->normalizes ? square_root(dot(mean, mean, width) + 1e-24f) : (float)batch->lengths[row]);
        for (int i = 0; i < width; i++) mean[i] *= factor;
    }
}

static const Network averager_network = {"averager", open_averager, no_scratch_bytes, run_averager};
static const Network static_network = {"static", open_static, static_scratch_bytes, run_static};
static const Network embbert_network = {"embbert", open_embbert, embbert_scratch_bytes, run_embbert};

#endif
