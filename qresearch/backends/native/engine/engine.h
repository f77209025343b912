/* qresearch's engine: token ids in, logits out. To build it:  cc -O3 -shared -fPIC -o libengine.so *.c
   An opened model is never changed, so any number of threads may run it at once. */
#ifndef QR_ENGINE_H
#define QR_ENGINE_H
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct qr_model qr_model;

/* Opens the bytes of a model.native file, which must be aligned to 4 and outlive the model. `path` is "avx512", "avx2"
   or "portable", or NULL for the best that this CPU has. On failure it returns NULL, and the reason is in `error`. */
qr_model *qr_open(const void *bytes, size_t size, const char *path, char error[128]);
void qr_close(qr_model *model);

const char *qr_path(const qr_model *model);
int qr_outputs(const qr_model *model);      /* The floats that it gives for a row, or for a token. */
int qr_is_per_token(const qr_model *model); /* Whether it gives them for each token, as a tagger does. */
int qr_thread_tokens(const qr_model *model); /* Fewer tokens than this are not worth a thread of their own. */

/* Runs `rows` sequences, whose tokens lie end to end in `ids`. `types` has their token types, or is NULL for zeros.
   It returns NULL, or what is wrong with the input. */
const char *qr_run(const qr_model *model, const int32_t *ids, const int32_t *types, const int32_t *lengths, int rows,
                   float *outputs);

/* A file holds its tokenizer if that is one that the engine can reproduce exactly. A text is UTF-8 of `size` bytes, and
   needs no final NUL. These functions return NULL or a fault, as qr_run does. */
int qr_has_tokenizer(const qr_model *model);

/* A whole text's tokens, without special ones. `ids` needs room for QR_MOST_TOKENS(size). */
#define QR_MOST_TOKENS(size) (2 * (size))
const char *qr_tokenize(const qr_model *model, const char *text, size_t size, int32_t *ids, size_t *count);

/* These are in qresearch.json. A row of over `max_length` tokens is read in windows of `window`, or truncated if that
   is 0. Each output takes the mean of its windows, or else their highest. */
typedef struct {
    size_t max_length, window;
    int takes_mean, paired;
} qr_reading;

/* From texts, which lie end to end, to each row's outputs. A row is one text, or two if it is paired. */
const char *qr_predict(const qr_model *model, const qr_reading *reading, const char *texts, const size_t *sizes,
                       int rows, float *outputs);

#ifdef __cplusplus
}
#endif
#endif
