/* The library's side of the tokenizer: it checks the tables, and takes texts all the way to their outputs. */
#include <stdlib.h>
#include <string.h>

#include "model.h"

typedef int32_t Token;
#include "tokenizer.h"
#include "windows.h"

enum { MOST_WORD_LETTERS = 1000, MOST_SLOTS = 64 };

struct Texts {
    Tokenizer tokenizer;
    const Slot *layouts[2]; /* Of a text, and of a pair. */
    uint32_t slots[2];
    Token empty; /* What stands for a sequence with no token at all. */
};

static const void *whole_array(File *file, const char *name, Type type, uint32_t *count) {
    *count = array_count(file, name, 0);
    return array(file, name, 0, type, *count);
}

static void open_characters(File *file, Tokenizer *tokenizer) {
    uint32_t rows, bytes, at = 0;
    tokenizer->run_starts = whole_array(file, "tok_run_starts", U16, &rows);
    tokenizer->run_symbols = array(file, "tok_run_symbols", 0, U16, rows);
    tokenizer->plane_rows = array(file, "tok_plane_rows", 0, U16, PLANES + 1);
    tokenizer->splits_hangul = setting(file, "tok_splits_hangul", 0, 0, 1);
    tokenizer->specials = whole_array(file, "tok_specials", U8, &bytes);
    tokenizer->special_starts = array(file, "tok_special_starts", 0, U8, 256 / 8);
    if (file->fault) return;
    int holds = rows >= ASCII && tokenizer->plane_rows[PLANES] == rows;
    for (int plane = 0; plane < PLANES; plane++)
        holds &= tokenizer->plane_rows[plane] < tokenizer->plane_rows[plane + 1];
    while (at < bytes && tokenizer->specials[at]) at += ENTRY_BYTES + tokenizer->specials[at];
    require(file, holds && at < bytes, "its tokenizer's characters are damaged");
}

static void open_pieces(File *file, Tokenizer *tokenizer) {
    uint32_t bytes, at = 0;
    tokenizer->pieces = whole_array(file, "tok_pieces", U8, &bytes);
    tokenizer->buckets = (uint32_t)setting(file, "tok_buckets", 0, 1, 0xFFFF);
    tokenizer->bucket_starts = array(file, "tok_bucket_starts", 0, U32, tokenizer->buckets + 1);
    tokenizer->unknown = setting(file, "tok_unknown", 0, 0, 0xFFFF);
    tokenizer->longest_piece = setting(file, "tok_longest_piece", 0, 1, CONTINUES - 1);
    tokenizer->longest_word = setting(file, "tok_longest_word", 0, 1, MOST_WORD_LETTERS);
    for (uint32_t bucket = 0; !file->fault && bucket <= tokenizer->buckets; bucket++) {
        uint32_t start = tokenizer->bucket_starts[bucket];
        while (at < start && at < bytes) at += ENTRY_BYTES + (tokenizer->pieces[at] & ~CONTINUES);
        require(file, at == start && at <= bytes, "its vocabulary is damaged");
    }
}

static void open_merges(File *file, Tokenizer *tokenizer) {
    uint32_t items, ranks = NO_MERGE;
    tokenizer->left_tokens = (unsigned)setting(file, "tok_left_tokens", 0, 0, 0xFFFF);
    tokenizer->word_start = (unsigned)setting(file, "tok_word_start", 0, 0, 0xFFFF);
    tokenizer->merge_starts = array(file, "tok_merge_starts", 0, U16, tokenizer->left_tokens + 1);
    tokenizer->merges = whole_array(file, "tok_merges", U16, &items);
    if (find_entry(file, "tok_merged", 0)) tokenizer->merged = whole_array(file, "tok_merged", U16, &ranks);
    if (file->fault) return;
    const uint16_t *starts = tokenizer->merge_starts;
    int holds = 2u * starts[tokenizer->left_tokens] == items;
    for (unsigned left = 0; left < tokenizer->left_tokens; left++) holds &= starts[left] <= starts[left + 1];
    for (uint32_t i = 1; i < items; i += 2) holds &= tokenizer->merges[i] < ranks;
    require(file, holds, "its merges are damaged");
}

void qr_open_texts(qr_model *model) {
    File *file = &model->file;
    if (!find_entry(file, "tok_run_starts", 0)) return;
    struct Texts *texts = qr_allocate(model, 1, sizeof *texts);
    if (!texts) return;
    model->texts = texts;
    open_characters(file, &texts->tokenizer);
    if (find_entry(file, "tok_pieces", 0)) open_pieces(file, &texts->tokenizer);
    else open_merges(file, &texts->tokenizer);
    texts->empty = setting(file, "tok_empty", 0, 0, 0xFFFF);
    for (int paired = 0; paired < 2; paired++) {
        uint32_t slots = texts->slots[paired] = array_count(file, "tok_layout", paired) / 2;
        const Slot *layout = texts->layouts[paired] = array(file, "tok_layout", paired, U16, 2 * slots);
        int places = 0;
        for (uint32_t i = 0; layout && i < slots; i++) places += layout[i].id == TEXT_SLOT;
        require(file, places == 1 + paired && slots <= MOST_SLOTS, "its special tokens are damaged");
    }
}

int qr_has_tokenizer(const qr_model *model) { return model->texts != NULL; }

/* No character becomes more letters than it has bytes, so a word always has room and is merged as a whole. */
static size_t word_room_for(size_t bytes) { return bytes + MOST_WORD_LETTERS; }

static size_t tokens_of(const qr_model *model, const char *bytes, size_t size, uint16_t *word, KnownWord *known,
                        Token *ids) {
    Text text = {(const uint8_t *)bytes, size, 0, 0};
    Reader reader = {&model->texts->tokenizer, word, word_room_for(size), ids, 0, QR_MOST_TOKENS(size), 0, 0, 0, known};
    return lesser(read_text(&reader, &text), reader.room);
}

static const char NO_MEMORY[] = "there is not enough memory", NO_TOKENIZER[] = "the model holds no tokenizer";

const char *qr_tokenize(const qr_model *model, const char *text, size_t size, int32_t *ids, size_t *count) {
    if (!model->texts) return NO_TOKENIZER;
    uint16_t *word = malloc(2 * word_room_for(size) * sizeof *word);
    if (!word) return NO_MEMORY;
    *count = tokens_of(model, text, size, word, NULL, ids);
    free(word);
    return NULL;
}

/* A list that grows. */
typedef struct {
    int32_t *items;
    size_t count, room;
} List;

/* Whether it now has room for `more`. */
static int reserve(List *list, size_t more) {
    if (list->items && more <= list->room - list->count) return 1;
    size_t room = 2 * list->room + more + 64;
    int32_t *items = room < SIZE_MAX / sizeof *items ? realloc(list->items, room * sizeof *items) : NULL;
    if (items) *list = (List){items, list->count, room};
    return items != NULL;
}

/* The sequences of many rows, the number of each row's, and the tokenizer's scratch memory. */
typedef struct {
    List ids, types, lengths, windows, tokens, word;
    KnownWord *known;
} Sequences;

static void add_token(Sequences *all, Token id, int type) {
    all->ids.items[all->ids.count++] = id;
    all->types.items[all->types.count++] = type;
}

/* Returns whether there was memory for it. */
static int add_sequences(const qr_model *model, const qr_reading *reading, const char *bytes, const size_t *sizes,
                         Sequences *all) {
    int paired = reading->paired != 0;
    size_t size = sizes[0] + (paired ? sizes[1] : 0), slots = model->texts->slots[paired];
    if (!reserve(&all->tokens, QR_MOST_TOKENS(size)) || !reserve(&all->word, word_room_for(size))) return 0;
    Part parts[2] = {{0, 0}, {0, 0}};
    uint16_t *word = (uint16_t *)all->word.items;
    Token *ids = all->tokens.items;
    parts[0].tokens = tokens_of(model, bytes, sizes[0], word, all->known, ids);
    if (paired) parts[1].tokens = tokens_of(model, bytes + sizes[0], sizes[1], word, all->known, ids + parts[0].tokens);

    size_t windows = plan_windows(parts, slots - 1 - (size_t)paired, reading->max_length, reading->window);
    size_t most = windows * (slots + parts[0].size + parts[1].size);
    if (!reserve(&all->ids, most) || !reserve(&all->types, most) || !reserve(&all->lengths, windows)) return 0;
    const Slot *layout = model->texts->layouts[paired];
    for (size_t window = 0; window < windows; window++) {
        const Token *tokens = ids;
        const Part *part = parts;
        size_t before = all->ids.count;
        for (const Slot *slot = layout; slot < layout + slots; slot++) {
            if (slot->id != TEXT_SLOT) {
                add_token(all, slot->id, slot->type);
                continue;
            }
            const Token *first = tokens + window_start(part, window, windows);
            for (size_t i = 0; i < part->size; i++) add_token(all, first[i], slot->type);
            tokens += part++->tokens;
        }
        if (all->ids.count == before) add_token(all, model->texts->empty, 0);
        all->lengths.items[all->lengths.count++] = (int32_t)(all->ids.count - before);
    }
    all->windows.items[all->windows.count++] = (int32_t)windows;
    return 1;
}

static const char *run_and_pool(const qr_model *model, const Sequences *all, int takes_mean, float *outputs) {
    int has_windows = all->lengths.count > all->windows.count;
    float *logits = has_windows ? calloc(all->lengths.count, (size_t)model->outputs * sizeof *logits) : outputs;
    if (!logits) return NO_MEMORY;
    const char *fault =
        qr_run(model, all->ids.items, all->types.items, all->lengths.items, (int)all->lengths.count, logits);
    if (!has_windows) return fault;
    const float *next = logits;
    for (size_t row = 0; row < all->windows.count; row++, outputs += model->outputs) {
        size_t windows = (size_t)all->windows.items[row];
        for (size_t window = 0; window < windows; window++, next += model->outputs)
            pool_window(outputs, next, model->outputs, window, windows, takes_mean);
    }
    free(logits);
    return fault;
}

const char *qr_predict(const qr_model *model, const qr_reading *reading, const char *texts, const size_t *sizes,
                       int rows, float *outputs) {
    if (!model->texts) return NO_TOKENIZER;
    if (model->is_per_token) return "the model has an output for each token, and not for each row";
    if (rows <= 0) return NULL;
    Sequences all;
    memset(&all, 0, sizeof all);
    /* For a few rows, clearing it would cost more than it saves. It is optional, so it may fail. */
    if (rows >= 32 && !model->texts->tokenizer.pieces) all.known = calloc(1 << KNOWN_WORD_BITS, sizeof *all.known);
    int has_memory = reserve(&all.windows, (size_t)rows);
    for (int row = 0; has_memory && row < rows; row++) {
        has_memory = add_sequences(model, reading, texts, sizes, &all);
        texts += *sizes++;
        if (reading->paired) texts += *sizes++;
    }
    const char *fault = has_memory ? run_and_pool(model, &all, reading->takes_mean, outputs) : NO_MEMORY;
    List *lists[] = {&all.ids, &all.types, &all.lengths, &all.windows, &all.tokens, &all.word};
    for (size_t i = 0; i < sizeof lists / sizeof *lists; i++) free(lists[i]->items);
    free(all.known);
    return fault;
}
