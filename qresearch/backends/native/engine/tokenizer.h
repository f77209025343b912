/* UTF-8 in, token ids out: BERT's WordPiece, or the BPE that our tiny models learn. C99, with no heap and no library.
   It knows no rule of Unicode but Hangul's. A table says which *symbols* each character becomes, and a symbol is the
   number of a letter in the vocabulary. The includer defines the type `Token`. */
#ifndef QR_TOKENIZER_H
#define QR_TOKENIZER_H
#include <stddef.h>
#include <stdint.h>

#define DROPPED 0x7FFEu /* The symbol of an accent, or of a control character. */
#define SPACE 0x7FFFu
#define ALONE 0x8000u /* Added to the symbol of a letter that is a word by itself, as punctuation is. */
#define NO_MERGE 0xFFFFu
enum { ASCII = 128, PLANES = 17 };

typedef struct {
    /* Characters that read alike form a run. A run has a row for each symbol that it becomes, with its first
       character's place in its plane. Each ASCII character is a run of one row. */
    const uint16_t *plane_rows, *run_starts, *run_symbols;
    int splits_hangul;

    /* A list of entries: a length in one byte, an id in two, and then a spelling of that length. */
    const uint8_t *specials; /* Tokens such as [SEP], in UTF-8, the longest first. A length of 0 ends them. */
    const uint8_t *special_starts; /* A bit for each byte, which says whether a special token starts with it. */

    /* WordPiece: entries, in the order of their hash's bucket. A symbol is spelt in one byte if it is under 128, or
       else in two. A token that continues a word has the top bit of its length set. */
    const uint8_t *pieces;
    const uint32_t *bucket_starts;
    uint32_t buckets;
    int unknown, longest_piece, longest_word;

    /* BPE, whose symbols are ids. For each left token, its merges as (right token, rank), by their right token. */
    const uint16_t *merge_starts, *merges;
    const uint16_t *merged; /* The token that each rank makes. NULL if that is the rank itself. */
    unsigned left_tokens, word_start;
} Tokenizer;

/* A text, and a place between two of its words: the byte `resume_at`, which `resume_count` tokens precede. */
typedef struct {
    const uint8_t *bytes;
    size_t length, resume_at, resume_count;
} Text;

/* Most words of a batch are repeats, so BPE can remember their tokens. The key has a byte for each letter. */
enum { KNOWN_WORD_BITS = 12, KNOWN_LETTERS = 16, KNOWN_TOKENS = 7 };
typedef struct {
    uint64_t key[2];
    uint16_t count, ids[KNOWN_TOKENS];
} KnownWord;

/* Keeps `room` tokens in `ids`, from the token `skip` on. `word` has two items for each of `word_room` letters. */
typedef struct {
    const Tokenizer *tokenizer;
    uint16_t *word;
    size_t word_room;
    Token *ids;
    size_t skip, room;
    size_t count, letters, spelt; /* The tokens so far; the letters of this word, and WordPiece's bytes for them. */
    KnownWord *known;             /* NULL, or 1 << KNOWN_WORD_BITS of them, which start as zeros. */
} Reader;

static inline void emit(Reader *reader, unsigned id) {
    if (reader->count - reader->skip < reader->room) reader->ids[reader->count - reader->skip] = (Token)id;
    reader->count++;
}

enum { ENTRY_BYTES = 3, CONTINUES = 0x80 };
static inline unsigned id_of_entry(const uint8_t *entry) { return entry[1] | (unsigned)entry[2] << 8; }

static inline int entry_spells(const uint8_t *entry, const uint8_t *bytes, size_t length) {
    size_t same = 0;
    while (same < length && entry[ENTRY_BYTES + same] == bytes[same]) same++;
    return same == length;
}

/* WordPiece reads a word from its start, by the longest token that fits. */

static inline const uint8_t *find_piece(const Tokenizer *tokenizer, const uint8_t *bytes, size_t length,
                                        int continues) {
    uint32_t hash = 0;
    for (size_t i = 0; i < length; i++) hash = hash * 31 + bytes[i];
    hash *= 0x9E3779B1u; /* 2^32 over the golden ratio, which spreads it to the high bits. */
    const uint32_t *bucket = tokenizer->bucket_starts + ((hash >> 16) * tokenizer->buckets >> 16);
    const uint8_t *entry = tokenizer->pieces + bucket[0], *end = tokenizer->pieces + bucket[1];
    for (; entry < end; entry += ENTRY_BYTES + (*entry & ~CONTINUES))
        if (*entry == (continues ? length | CONTINUES : length) && entry_spells(entry, bytes, length)) return entry;
    return NULL;
}

/* Returns whether the whole word could be spelt. */
static inline int emit_pieces(Reader *reader) {
    const uint8_t *word = (const uint8_t *)reader->word;
    size_t longest = (size_t)reader->tokenizer->longest_piece;
    for (size_t from = 0; from < reader->spelt;) {
        size_t length = reader->spelt - from < longest ? reader->spelt - from : longest;
        const uint8_t *entry;
        while (!(entry = find_piece(reader->tokenizer, word + from, length, from > 0)))
            if (--length == 0) return 0;
        emit(reader, id_of_entry(entry));
        from += length;
    }
    return 1;
}

static inline void end_pieces(Reader *reader) {
    size_t before = reader->count;
    if (reader->letters > (size_t)reader->tokenizer->longest_word || !emit_pieces(reader)) {
        reader->count = before;
        emit(reader, (unsigned)reader->tokenizer->unknown);
    }
    reader->spelt = 0;
}

/* BPE merges the neighbours whose pair was learnt first, again and again. So it needs no token's spelling. */

static inline uint16_t rank_of(const Tokenizer *tokenizer, unsigned left, unsigned right) {
    if (left >= tokenizer->left_tokens) return NO_MERGE;
    size_t count = (size_t)(tokenizer->merge_starts[left + 1] - tokenizer->merge_starts[left]);
    const uint16_t *merge = tokenizer->merges + 2 * (size_t)tokenizer->merge_starts[left];
    if (!count) return NO_MERGE;
    for (; count > 1; count -= count / 2) merge += merge[count / 2 * 2] <= right ? count / 2 * 2 : 0;
    return merge[0] == right ? merge[1] : NO_MERGE;
}

/* Merges the pairs of this `rank`, from the left, until a merge makes a pair that comes earlier. ranks[i] is that of
   the tokens i and i + 1. Returns the new count. */
static inline size_t merge_all(const Tokenizer *tokenizer, uint16_t *ids, uint16_t *ranks, size_t count,
                               uint16_t rank) {
    uint16_t id = tokenizer->merged ? tokenizer->merged[rank] : rank;
    size_t kept = 0;
    int is_first = 1;
    for (size_t i = 0; i < count; i++, kept++) {
        ids[kept] = ids[i];
        ranks[kept] = ranks[i];
        if (ranks[i] != rank || !is_first) continue;
        i++;
        ids[kept] = id;
        ranks[kept] = i + 1 < count ? rank_of(tokenizer, id, ids[i + 1]) : NO_MERGE;
        if (kept) ranks[kept - 1] = rank_of(tokenizer, ids[kept - 1], id);
        is_first = ranks[kept] >= rank && (!kept || ranks[kept - 1] >= rank);
    }
    return kept;
}

/* Turns the word's letters into its tokens, and returns their count. */
static inline size_t merge_word(Reader *reader) {
    uint16_t *ids = reader->word, *ranks = ids + reader->word_room;
    size_t count = reader->letters;
    for (size_t i = 0; i + 1 < count; i++) ranks[i] = rank_of(reader->tokenizer, ids[i], ids[i + 1]);
    ranks[count - 1] = NO_MERGE;
    for (;;) {
        uint16_t first = NO_MERGE;
        for (size_t i = 0; i < count; i++) first = ranks[i] < first ? ranks[i] : first;
        if (first == NO_MERGE) return count;
        count = merge_all(reader->tokenizer, ids, ranks, count, first);
    }
}

/* The place for the word, which is emptied if it held another. NULL if the word does not fit a key. */
static inline KnownWord *known_word(const Reader *reader) {
    uint64_t low = 0, high = 0;
    unsigned all = 0;
    if (!reader->known || reader->letters > KNOWN_LETTERS) return NULL;
    for (size_t i = 0; i < reader->letters; i++) {
        unsigned letter = reader->word[i] + 1u;
        all |= letter;
        high = high << 8 | low >> 56;
        low = low << 8 | letter;
    }
    if (all > 0xFF) return NULL;
    KnownWord *known = reader->known + ((low + 31 * high) * 0x9E3779B97F4A7C15u >> (64 - KNOWN_WORD_BITS));
    if (known->key[0] != low || known->key[1] != high) *known = (KnownWord){{low, high}, 0, {0}};
    return known;
}

static inline void end_merges(Reader *reader) {
    KnownWord *known = known_word(reader);
    if (known && known->count) {
        for (int i = 0; i < known->count; i++) emit(reader, known->ids[i]);
        return;
    }
    size_t count = merge_word(reader);
    for (size_t i = 0; i < count; i++) emit(reader, reader->word[i]);
    for (size_t i = 0; known && count <= KNOWN_TOKENS && i < count; i++) known->ids[known->count++] = reader->word[i];
}

/* From characters to words. */

static inline void end_word(Reader *reader) {
    if (!reader->letters) return;
    if (reader->tokenizer->pieces) end_pieces(reader);
    else end_merges(reader);
    reader->letters = 0;
}

static inline void add_letter(Reader *reader, unsigned symbol) {
    const Tokenizer *tokenizer = reader->tokenizer;
    if (tokenizer->pieces) {
        uint8_t *word = (uint8_t *)reader->word;
        if (reader->letters > (size_t)tokenizer->longest_word) return;
        if (symbol >= 0x80) word[reader->spelt++] = (uint8_t)(0x80 | symbol >> 8);
        word[reader->spelt++] = (uint8_t)symbol;
        reader->letters++;
        return;
    }
    /* A word that outgrows its room is merged in stretches. */
    if (symbol == tokenizer->word_start || reader->letters == reader->word_room) end_word(reader);
    else if (!reader->letters) reader->word[reader->letters++] = (uint16_t)tokenizer->word_start;
    reader->word[reader->letters++] = (uint16_t)symbol;
}

static inline void add_symbol(Reader *reader, unsigned symbol) {
    if (symbol >= SPACE) end_word(reader);
    if (symbol != SPACE && symbol != DROPPED) add_letter(reader, symbol & ~ALONE);
    if (symbol >= ALONE) end_word(reader);
}

static inline void add_from_table(Reader *reader, uint32_t point) {
    const Tokenizer *tokenizer = reader->tokenizer;
    const uint16_t *starts = tokenizer->run_starts;
    unsigned first = tokenizer->plane_rows[point >> 16], low = first, high = tokenizer->plane_rows[(point >> 16) + 1];
    while (high - low > 1) {
        unsigned middle = low + (high - low) / 2;
        if (starts[middle] <= (point & 0xFFFF)) low = middle;
        else high = middle;
    }
    while (low > first && starts[low - 1] == starts[low]) low--;
    for (; low < high; low++) add_symbol(reader, tokenizer->run_symbols[low]);
}

/* A Hangul syllable is two or three letters, which follow from its number. In the table they would take 130 kB. */
static inline void add_character(Reader *reader, uint32_t point) {
    enum { SYLLABLES = 11172, VOWELS = 21, FINALS = 28 };
    uint32_t syllable = point - 0xAC00;
    if (syllable >= SYLLABLES || !reader->tokenizer->splits_hangul) {
        add_from_table(reader, point);
        return;
    }
    add_from_table(reader, 0x1100 + syllable / FINALS / VOWELS);
    add_from_table(reader, 0x1161 + syllable / FINALS % VOWELS);
    if (syllable % FINALS) add_from_table(reader, 0x11A7 + syllable % FINALS);
}

/* The character at `*at`, which is not ASCII; `*at` moves past it. What is not UTF-8 is U+FFFD, as in Python. */
static inline uint32_t next_character(const Text *text, size_t *at) {
    uint32_t point = text->bytes[(*at)++];
    int more = point >= 0xF0 ? 3 : point >= 0xE0 ? 2 : 1;
    /* These limits on the second byte rule out needlessly long forms, surrogates, and what lies beyond Unicode. */
    unsigned least = point == 0xE0 ? 0xA0 : point == 0xF0 ? 0x90 : 0x80;
    unsigned most = point == 0xED ? 0x9F : point == 0xF4 ? 0x8F : 0xBF;
    if (point < 0xC2 || point > 0xF4) return 0xFFFD;
    for (point &= 0x3Fu >> more; more--; least = 0x80, most = 0xBF) {
        if (*at == text->length || text->bytes[*at] < least || text->bytes[*at] > most) return 0xFFFD;
        point = point << 6 | (text->bytes[(*at)++] & 0x3Fu);
    }
    return point;
}

static inline const uint8_t *find_special(const Tokenizer *tokenizer, const uint8_t *bytes, size_t length) {
    if (!(tokenizer->special_starts[*bytes / 8] >> *bytes % 8 & 1)) return NULL;
    for (const uint8_t *entry = tokenizer->specials; *entry; entry += ENTRY_BYTES + *entry)
        if (*entry <= length && entry_spells(entry, bytes, *entry)) return entry;
    return NULL;
}

/* Reads until the reader's room is full, or with no room to the end, and returns the count of tokens up to there.
   Its `skip` may not be less than in the call before for this text. */
static inline size_t read_text(Reader *reader, Text *text) {
    const Tokenizer *tokenizer = reader->tokenizer;
    reader->count = text->resume_count;
    for (size_t at = text->resume_at; at < text->length;) {
        if (!reader->letters && reader->room && reader->count >= reader->skip + reader->room) break;
        if (!reader->letters && reader->count <= reader->skip) {
            text->resume_at = at;
            text->resume_count = reader->count;
        }
        const uint8_t *special = find_special(tokenizer, text->bytes + at, text->length - at);
        if (special) {
            end_word(reader);
            emit(reader, id_of_entry(special));
            at += *special;
        } else if (text->bytes[at] < ASCII) {
            add_symbol(reader, tokenizer->run_symbols[text->bytes[at++]]);
        } else {
            add_character(reader, next_character(text, &at));
        }
    }
    end_word(reader);
    return reader->count;
}

#endif
