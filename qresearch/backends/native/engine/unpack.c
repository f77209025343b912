#include "unpack.h"

#include <stdlib.h>
#include <string.h>

/* Each symbol owns as many of the slots as its frequency says. A state stays between 2^16 and 2^32. */
enum { SLOT_BITS = 15, SLOTS = 1 << SLOT_BITS, WORD_BITS = 16, MOST_STATES = 4096, MOST_WEIGHTS = 1 << 28 };

typedef struct {
    uint16_t owners[SLOTS], first_slots[SLOTS];
    uint32_t states[MOST_STATES];
} Decoder;

/* Several states take turns, so the CPU can work on one while it waits for another. */
static void decode(File *file, int index, Decoder *decoder, int16_t *codes, size_t count) {
    uint32_t kinds = array_count(file, "symbols", index), turns = array_count(file, "states", index);
    uint32_t word_count = array_count(file, "words", index);
    const int16_t *symbols = array(file, "symbols", index, I16, kinds);
    const uint16_t *frequencies = array(file, "frequencies", index, U16, kinds);
    const uint32_t *states = array(file, "states", index, U32, turns);
    const uint16_t *words = array(file, "words", index, U16, word_count);
    const char *damaged = "a matrix is damaged";
    if (file->fault || !require(file, kinds <= SLOTS && turns >= 1 && turns <= MOST_STATES, damaged)) return;

    uint32_t slot = 0;
    for (uint32_t kind = 0; kind < kinds; kind++) {
        if (!require(file, frequencies[kind] <= SLOTS - slot, damaged)) return;
        decoder->first_slots[kind] = (uint16_t)slot;
        for (int i = 0; i < frequencies[kind]; i++) decoder->owners[slot++] = (uint16_t)kind;
    }
    if (!require(file, slot == SLOTS && word_count > 0, damaged)) return;

    /* The last word is padding, so that a word can be read without a branch, whether or not it is needed. */
    uint32_t next = 0, last = word_count - 1;
    memcpy(decoder->states, states, turns * sizeof *states);
    for (size_t start = 0; start < count; start += turns) {
        size_t active = count - start < turns ? count - start : turns;
        for (size_t turn = 0; turn < active; turn++) {
            uint32_t state = decoder->states[turn], kind = decoder->owners[state % SLOTS];
            codes[start + turn] = symbols[kind];
            state = frequencies[kind] * (state >> SLOT_BITS) + state % SLOTS - decoder->first_slots[kind];
            uint32_t is_low = state < 1u << WORD_BITS, word = words[next < last ? next : last];
            decoder->states[turn] = state << is_low * WORD_BITS | (word & -is_low);
            next += is_low;
        }
    }
    /* Decoding retraces the encoder's steps, back to its first states. So this notices nearly any damage. */
    require(file, next == last, damaged);
    for (uint32_t turn = 0; turn < turns; turn++) require(file, decoder->states[turn] == 1u << WORD_BITS, damaged);
}

Codes qr_unpack(File *file, int index) {
    Codes matrix = {setting(file, "rows", index, 0, MOST_ROWS), setting(file, "columns", index, 0, MOST_COLUMNS), 0,
                    NULL};
    const float *step = array(file, "step", index, F32, 1);
    uint64_t count = (uint64_t)matrix.rows * (uint64_t)matrix.columns;
    if (file->fault || !require(file, count <= MOST_WEIGHTS, "a matrix is too large")) return matrix;

    Decoder *decoder = malloc(sizeof *decoder);
    matrix.step = *step;
    matrix.codes = malloc(((size_t)count + 1) * sizeof *matrix.codes);
    if (require(file, decoder && matrix.codes, "there is not enough memory"))
        decode(file, index, decoder, matrix.codes, (size_t)count);
    free(decoder);
    if (file->fault) {
        free(matrix.codes);
        matrix.codes = NULL;
    }
    return matrix;
}

float *qr_halves(qr_model *model, const char *name, int index, int count) {
    const uint16_t *halves = array(&model->file, name, index, F16, (uint64_t)count);
    float *floats = qr_allocate(model, (uint64_t)count, sizeof(float));
    for (int i = 0; floats && i < count; i++) {
        uint32_t bits = (uint32_t)(halves[i] & 0x8000) << 16 | (uint32_t)(halves[i] & 0x7FFF) << 13;
        memcpy(floats + i, &bits, sizeof bits);
        floats[i] *= 0x1p112f; /* The difference between the two formats' exponent biases. */
    }
    return floats;
}
