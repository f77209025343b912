/* How a text or a pair is cut to fit a model, as `qresearch.serving.windows` does it. C99, with no library. */
#ifndef QR_WINDOWS_H
#define QR_WINDOWS_H
#include <stddef.h>
#include <stdint.h>

/* A sequence's layout is a list of slots. Each is a special token, or the place of the next text. */
#define TEXT_SLOT 0xFFFFu
typedef struct {
    uint16_t id, type;
} Slot;

/* `size` of a text's `tokens` stand in each window. */
typedef struct {
    size_t tokens, size;
} Part;

enum { OVERLAP = 32 };

static inline size_t lesser(size_t one, size_t other) { return one < other ? one : other; }
static inline size_t room_within(size_t length, size_t special) { return length > special ? length - special : 1; }

/* Sets the size of each part, and returns the number of windows. A single text has an empty second part. With a
   `window` of 0, a row that is too long is truncated. */
static inline size_t plan_windows(Part parts[2], size_t special, size_t max_length, size_t window) {
    size_t room = room_within(max_length, special), windows = 1;
    if (window && parts[0].tokens + parts[1].tokens > room) room = room_within(lesser(window, max_length), special);
    size_t shorter = lesser(lesser(parts[0].tokens, parts[1].tokens), room / 2);
    parts[0].size = parts[0].tokens > parts[1].tokens ? room - shorter : shorter;
    parts[1].size = room - parts[0].size;
    for (Part *part = parts; part < parts + 2; part++) {
        if (window && !part->size) part->size = 1;
        part->size = lesser(part->size, part->tokens);
        if (!window || part->size == part->tokens) continue;
        size_t overlap = lesser(part->size / 2, OVERLAP);
        size_t count = (part->tokens - overlap - 1) / (part->size - overlap) + 1;
        part->size = (part->tokens + (count - 1) * overlap - 1) / count + 1;
        if (count > windows) windows = count;
    }
    return windows;
}

/* The windows are evenly spaced, from the first token to the last. */
static inline size_t window_start(const Part *part, size_t window, size_t windows) {
    size_t spare = part->tokens - part->size, steps = windows - 1;
    return window ? spare / steps * window + spare % steps * window / steps : 0;
}

/* Adds a window's logits to the row's: each output takes their mean, or else its highest. */
static inline void pool_window(float *pooled, const float *logits, int outputs, size_t window, size_t windows,
                               int mean) {
    for (int i = 0; i < outputs; i++) {
        if (mean) pooled[i] = (window ? pooled[i] : 0) + logits[i] / (float)windows;
        else pooled[i] = window && pooled[i] > logits[i] ? pooled[i] : logits[i];
    }
}

#endif
