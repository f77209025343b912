/* From a row's texts to its scores, one window at a time, so that the memory does not grow with a text.
   Before this stand the model's sizes, its `text_tables`, its `layout` and its `network`. */

const char *const model_labels[] = LABELS;

static Token window_ids[MOST_IDS];

/* The tokenizer is done with a window before the network starts on it. */
static union {
    uint16_t word[2 * WORD_ROOM];
    float floats[SCRATCH_FLOATS];
} memory;

typedef struct {
    Text texts[2];
    Part parts[2];
    size_t windows;
} Row;

static size_t read_tokens(Text *text, Token *ids, size_t skip, size_t room) {
    Reader reader = {&text_tables, memory.word, WORD_ROOM, ids, skip, room, 0, 0, 0, NULL};
    return read_text(&reader, text);
}

static void plan_row(Row *row) {
    for (int i = 0; i < 2; i++) row->parts[i].tokens = read_tokens(row->texts + i, NULL, 0, 0);
    row->windows = plan_windows(row->parts, SLOTS - 1 - PAIRED, MODEL_MAX_TOKENS, WINDOW_TOKENS);
}

/* Fills window_ids, and returns how many there are. Those of the second token type start at `*second`. */
static int read_window(Row *row, size_t window, int *second) {
    int count = 0, side = 0;
    *second = 0;
    for (const Slot *slot = layout; slot < layout + SLOTS; slot++) {
        if (slot->id == TEXT_SLOT) {
            const Part *part = row->parts + side;
            size_t start = window_start(part, window, row->windows);
            if (part->size) read_tokens(row->texts + side, window_ids + count, start, part->size);
            count += (int)part->size;
            side++;
        } else {
            window_ids[count++] = slot->id;
        }
        if (!slot->type) *second = count;
    }
    if (count) return count;
    window_ids[0] = EMPTY_ID;
    return *second = 1;
}

#if PAIRED
int model_predict(const char *text, size_t length, const char *pair, size_t pair_length, float scores[MODEL_OUTPUTS]) {
#else
int model_predict(const char *text, size_t length, float scores[MODEL_OUTPUTS]) {
    const char *pair = NULL;
    size_t pair_length = 0;
#endif
    Row row = {.texts = {{(const uint8_t *)text, length, 0, 0}, {(const uint8_t *)pair, pair_length, 0, 0}}};
    plan_row(&row);
    for (size_t window = 0; window < row.windows; window++) {
        float logits[MODEL_OUTPUTS];
        int second, count = read_window(&row, window, &second);
        LOGITS(&network, window_ids, count, second, memory.floats, logits);
        pool_window(scores, logits, MODEL_OUTPUTS, window, row.windows, TAKES_MEAN);
    }
    int best = 0;
    for (int i = 1; i < MODEL_OUTPUTS; i++) best = scores[i] > scores[best] ? i : best;
#ifdef ABSTAINS
    float familiarity = mean_level(abstention.levels, text, length, pair, pair_length);
    familiarity += abstention.lead_weight * logit_lead(scores, MODEL_OUTPUTS, best);
#endif
    if (HAS_CLASSES) softmax(scores, MODEL_OUTPUTS);
#ifdef ABSTAINS
    if (familiarity < abstention.min_familiarity || scores[best] < abstention.threshold) return -1;
#endif
    return best;
}
