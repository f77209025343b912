/* What the library asks of an architecture. */
#ifndef QR_MODEL_H
#define QR_MODEL_H
#include "engine.h"
#include "file.h"

/* Sequences whose tokens lie end to end. Their ids, types and lengths have been checked against the model's limits. */
typedef struct {
    const int32_t *ids, *types; /* `types` is NULL for zeros. */
    const int32_t *lengths;
    int rows;
    int longest;   /* The greatest of the lengths. */
    size_t tokens; /* Their sum. */
} Batch;

typedef struct {
    const char *name; /* As in the file's array "network". */
    /* Checks all that it will read, and sets the model's limits and its `weights`. A fault goes to the model's file. */
    void (*open)(qr_model *model);
    size_t (*scratch_bytes)(const qr_model *model, const Batch *batch);
    /* `scratch` is aligned to 64 bytes, and not cleared. */
    void (*run)(const qr_model *model, const Batch *batch, void *scratch, float *outputs);
} Network;

struct qr_model {
    File file;
    const char *path;
    const Network *network;
    const void *weights; /* The network's own. */
    int vocabulary, token_types, max_tokens;
    int outputs, is_per_token;
    int thread_tokens; /* For qr_thread_tokens, if the network is unusually fast. */
    const struct Texts *texts; /* Its tokenizer, or NULL. */
    struct Allocation *allocations;
};

/* Zeros, aligned to 64 bytes, that last until the model is closed. NULL if the file has a fault, or gets one. */
void *qr_allocate(qr_model *model, uint64_t count, size_t item_bytes);

/* Checks and opens the file's tokenizer, if it has one. */
void qr_open_texts(qr_model *model);

/* Each vector path's networks, up to a NULL. */
extern const Network *const qr_portable_networks[], *const qr_avx2_networks[], *const qr_avx512_networks[];

#endif
