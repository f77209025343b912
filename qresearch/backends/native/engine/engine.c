/* The library: it chooses a vector path, owns the memory, and checks every input before a network sees it. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

#ifdef __x86_64__
#include <cpuid.h>

/* Whether the CPU has these `features` of cpuid's leaf 7, and the system saves these `registers`. */
static int cpu_has(unsigned features, unsigned registers) {
    unsigned a, b, c, d;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !(c & bit_OSXSAVE) || !(c & bit_FMA)) return 0;
    __asm__("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
    if ((a & registers) != registers) return 0;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (b & features) == features;
}

static int has_avx2(void) { return cpu_has(bit_AVX2, 0x06); }
static int has_avx512(void) {
    return cpu_has(bit_AVX2 | bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL, 0xE6);
}
#endif

static int always(void) { return 1; }

/* The best first. */
static const struct Path {
    const char *name;
    int (*is_usable)(void);
    const Network *const *networks;
} paths[] = {
#ifdef __x86_64__
    {"avx512", has_avx512, qr_avx512_networks},
    {"avx2", has_avx2, qr_avx2_networks},
#endif
    {"portable", always, qr_portable_networks},
};

enum { ALIGNMENT = 64 }; /* A cache line, and the widest vector. */
static void *aligned(void *memory) { return (char *)memory + -(uintptr_t)memory % ALIGNMENT; }

struct Allocation {
    struct Allocation *next;
};

void *qr_allocate(qr_model *model, uint64_t count, size_t item_bytes) {
    const uint64_t most_bytes = (uint64_t)1 << 31;
    if (model->file.fault || !require(&model->file, count < most_bytes / item_bytes, "it is too large")) return NULL;
    struct Allocation *allocation = calloc(1, sizeof *allocation + ALIGNMENT + (size_t)count * item_bytes);
    if (!require(&model->file, allocation != NULL, "there is not enough memory")) return NULL;
    allocation->next = model->allocations;
    model->allocations = allocation;
    return aligned(allocation + 1);
}

static void choose_network(qr_model *model, const char *wanted_path) {
    File *file = &model->file;
    const struct Path *path = paths, *end = paths + sizeof paths / sizeof *paths;
    while (path < end && !(path->is_usable() && (!wanted_path || same_text(path->name, wanted_path)))) path++;
    if (!require(file, path < end, "this CPU has no such vector path")) return;
    model->path = path->name;

    uint32_t length = array_count(file, "network", 0);
    const char *name = array(file, "network", 0, U8, length);
    for (const Network *const *network = path->networks; name && *network; network++)
        if (strlen((*network)->name) == length && !memcmp((*network)->name, name, length)) model->network = *network;
    require(file, model->network != NULL, "its architecture is unknown");
}

qr_model *qr_open(const void *bytes, size_t size, const char *path, char error[128]) {
    qr_model *model = calloc(1, sizeof *model);
    if (!model) {
        strcpy(error, "there is not enough memory");
        return NULL;
    }
    model->file = open_file(bytes, size);
    const File *file = &model->file;
    if (!file->fault) choose_network(model, path);
    if (!file->fault) model->network->open(model);
    if (!file->fault) qr_open_texts(model);
    if (!file->fault) return model;
    snprintf(error, 128, file->faulty_array ? "%s: %s" : "%s", file->fault, file->faulty_array);
    qr_close(model);
    return NULL;
}

void qr_close(qr_model *model) {
    while (model && model->allocations) {
        struct Allocation *first = model->allocations;
        model->allocations = first->next;
        free(first);
    }
    free(model);
}

const char *qr_path(const qr_model *model) { return model->path; }
int qr_outputs(const qr_model *model) { return model->outputs; }
int qr_thread_tokens(const qr_model *model) { return model->thread_tokens ? model->thread_tokens : 256; }
int qr_is_per_token(const qr_model *model) { return model->is_per_token; }

static int all_below(const int32_t *values, size_t count, int limit) {
    int holds = 1;
    for (size_t i = 0; i < count; i++) holds &= (uint32_t)values[i] < (uint32_t)limit;
    return holds;
}

const char *qr_run(const qr_model *model, const int32_t *ids, const int32_t *types, const int32_t *lengths, int rows,
                   float *outputs) {
    Batch batch = {ids, model->token_types ? types : NULL, lengths, rows, 0, 0};
    if (rows <= 0) return NULL;
    for (int row = 0; row < rows; row++) {
        if (lengths[row] < 1) return "a sequence has no token";
        if (lengths[row] > model->max_tokens) return "a sequence has more tokens than the model has positions";
        if (lengths[row] > batch.longest) batch.longest = lengths[row];
        batch.tokens += (size_t)lengths[row];
    }
    if (!all_below(ids, batch.tokens, model->vocabulary)) return "a token is not in the model's vocabulary";
    if (batch.types && !all_below(types, batch.tokens, model->token_types))
        return "a token's type is unknown to the model";

    void *scratch = malloc(model->network->scratch_bytes(model, &batch) + ALIGNMENT);
    if (!scratch) return "there is not enough memory";
    model->network->run(model, &batch, aligned(scratch), outputs);
    free(scratch);
    return NULL;
}
