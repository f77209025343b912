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

/* Runs `rows` sequences, whose tokens lie end to end in `ids`. `types` has their token types, or is NULL for zeros.
   It returns NULL, or what is wrong with the input. */
const char *qr_run(const qr_model *model, const int32_t *ids, const int32_t *types, const int32_t *lengths, int rows,
                   float *outputs);

#ifdef __cplusplus
}
#endif
#endif
