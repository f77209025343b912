/* `small-bert`. A block first makes every token's key and value. After that a token needs no other's state, so its
   own can change in place. */
typedef struct {
    Linear query, key, value, attention_output, up, down;
    const float *first_weight, *first_bias, *second_weight, *second_bias;
} BertBlock;

typedef struct {
    int width, neurons, depth, head_width;
    float epsilon;
    Linear tokens, positions, segments, pooler, head;
    const float *norm_weight, *norm_bias;
    const BertBlock *blocks;
} Bert;

#define BERT_FLOATS(width, neurons, tokens) ((3L * (width) + 1) * (tokens) + 2 * (width) + (neurons))

/* With the error function of Abramowitz and Stegun, 7.1.26. */
static inline float gelu(float x) {
    float t = 1 / (1 + 0.3275911f * 0.70710678f * magnitude(x));
    float series = 0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f)));
    return (x + magnitude(x) * (1 - t * series * exponential(-x * x / 2))) / 2;
}

static inline void normalize(const Bert *model, float *state, const float *weight, const float *bias) {
    int width = model->width;
    float mean = 0;
    for (int i = 0; i < width; i++) mean += state[i] / (float)width;
    for (int i = 0; i < width; i++) state[i] -= mean;
    float size = square_root(dot(state, state, width) / (float)width + model->epsilon);
    for (int i = 0; i < width; i++) state[i] = state[i] / size * weight[i] + bias[i];
}

/* Replaces the first `wanted` of the `count` states. The rest of the scratch memory follows them. */
static inline void run_bert_block(const Bert *model, const BertBlock *block, int count, int wanted, float *states) {
    int width = model->width;
    long all = (long)count * width;
    float *keys = states + all, *values = keys + all, *scores = values + all;
    float *change = scores + count, *mixed = change + width, *neurons = mixed + width;
    for (long at = 0; at < all; at += width) {
        product(&block->key, states + at, keys + at);
        product(&block->value, states + at, values + at);
    }
    for (float *state = states; wanted--; state += width) {
        product(&block->query, state, change);
        for (int at = 0; at < width; at += model->head_width)
            attend(change + at, keys + at, values + at, count, model->head_width, width, scores, mixed + at);
        product(&block->attention_output, mixed, change);
        add_scaled(state, change, 1, width);
        normalize(model, state, block->first_weight, block->first_bias);
        product(&block->up, state, neurons);
        for (int i = 0; i < model->neurons; i++) neurons[i] = gelu(neurons[i]);
        product(&block->down, neurons, change);
        add_scaled(state, change, 1, width);
        normalize(model, state, block->second_weight, block->second_bias);
    }
}

static inline void bert_logits(const Bert *model, const Token *ids, int count, int second, float *scratch,
                               float *logits) {
    int width = model->width;
    for (int token = 0; token < count; token++) {
        float *state = scratch + (long)token * width;
        fill(state, 0, width);
        add_row(state, &model->tokens, ids[token]);
        add_row(state, &model->positions, token);
        add_row(state, &model->segments, token >= second);
        normalize(model, state, model->norm_weight, model->norm_bias);
    }
    for (int index = 0; index < model->depth; index++) {
        int wanted = index == model->depth - 1 ? 1 : count; /* The head reads only the first token. */
        run_bert_block(model, model->blocks + index, count, wanted, scratch);
    }
    float *pooled = scratch + width;
    product(&model->pooler, scratch, pooled);
    for (int i = 0; i < width; i++) pooled[i] = 2 / (1 + exponential(-2 * pooled[i])) - 1;
    product(&model->head, pooled, logits);
}
