/* The rule of a model that was made with min_precision, as in serving/abstention.py. */

typedef struct {
    float threshold, min_familiarity, lead_weight;
    const uint8_t *levels; /* Two buckets in a byte, the first in its low half. */
} Abstention;

typedef struct {
    uint8_t last[NGRAM_BYTES];
    size_t bytes;
    size_t level_sum;
} Ngrams;

static void add_byte(Ngrams *ngrams, const uint8_t *levels, uint8_t byte) {
    uint32_t hash = 0;
    for (int i = 0; i < NGRAM_BYTES; i++) {
        ngrams->last[i] = i + 1 < NGRAM_BYTES ? ngrams->last[i + 1] : byte;
        hash = (hash + ngrams->last[i]) * HASH_FACTOR;
    }
    uint32_t bucket = hash >> (32 - BUCKET_BITS);
    if (++ngrams->bytes >= NGRAM_BYTES) ngrams->level_sum += (levels[bucket / 2] >> (bucket % 2 * 4)) & 15;
}

static uint8_t plain_byte(uint8_t byte) {
    if (byte >= '0' && byte <= '9') return '0';
    if (byte >= 'A' && byte <= 'Z') return (uint8_t)(byte - 'A' + 'a');
    return (byte >= 'a' && byte <= 'z') || byte >= 128 ? byte : ' ';
}

/* Adds the words of a text, with one space after each. */
static void add_words(Ngrams *ngrams, const uint8_t *levels, const char *text, size_t length) {
    for (size_t i = 0; i <= length; i++) {
        uint8_t byte = i < length ? plain_byte((uint8_t)text[i]) : ' ';
        if (byte != ' ' || ngrams->last[NGRAM_BYTES - 1] != ' ') add_byte(ngrams, levels, byte);
    }
}

static float mean_level(const uint8_t *levels, const char *text, size_t length, const char *pair, size_t pair_length) {
    Ngrams ngrams = {{0}, 0, 0};
    add_byte(&ngrams, levels, ' ');
    add_words(&ngrams, levels, text, length);
    add_words(&ngrams, levels, pair, pair_length);
    while (ngrams.bytes < NGRAM_BYTES) add_byte(&ngrams, levels, ' ');
    return (float)ngrams.level_sum / (float)(ngrams.bytes - NGRAM_BYTES + 1);
}

static float logit_lead(const float *logits, int count, int best) {
    float sum = 0;
    for (int i = 0; i < count; i++) sum += logits[i];
    return logits[best] - sum / (float)count;
}
