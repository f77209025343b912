/* Runs the engine as a program, for the builds that Python cannot load. Its input is a model's file and then texts,
   each as "size:bytes". It prints each text's outputs. Given a number of rounds and a seed, it damages both instead. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine.h"
#include "file.h"

/* Each has a block of just its size, so that a sanitizer catches a read past its end. */
typedef struct {
    char *bytes;
    size_t size;
} Bytes;

static int read_bytes(Bytes *out) {
    if (scanf("%zu:", &out->size) != 1) return 0;
    out->bytes = malloc(out->size);
    return fread(out->bytes, 1, out->size, stdin) == out->size;
}

static uint64_t state;
static uint32_t below(size_t limit) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)((state >> 32) % limit);
}

static uint32_t telling_number(uint32_t old) {
    uint32_t flipped = old ^ 1u << below(32);
    uint32_t numbers[] = {0, 1, old + 1, old - 1, old * 2, old / 2, flipped, below(300), 0xFFFF, 0x7FFFFFFF, ~0u};
    return numbers[below(sizeof numbers / sizeof *numbers)];
}

/* Every array is as likely to be hit, so the settings are not lost among the weights. */
static Bytes damaged_model(Bytes whole) {
    File file = open_file(whole.bytes, whole.size);
    Bytes copy = {malloc(whole.size), whole.size};
    memcpy(copy.bytes, whole.bytes, whole.size);
    for (int changes = 1 + (int)below(3); changes--;) {
        const Entry *entry = file.entries + below(file.arrays);
        size_t at = entry->offset + below(entry->count + 1) * (entry->type >= U32 ? 4 : entry->type >= U16 ? 2 : 1);
        if (entry->count == 1) at = entry->offset;
        if (!below(4)) at = (size_t)((const char *)entry - whole.bytes) + 4 * below(sizeof *entry / 4);
        uint32_t number;
        if (at + sizeof number > whole.size) continue;
        memcpy(&number, copy.bytes + at, sizeof number);
        number = telling_number(number);
        memcpy(copy.bytes + at, &number, below(2) ? sizeof number : 1);
    }
    if (!below(50)) copy.bytes = realloc(copy.bytes, copy.size = 1 + below(whole.size));
    return copy;
}

static Bytes damaged_text(Bytes whole) {
    Bytes copy = {NULL, below(whole.size + 1)};
    copy.bytes = malloc(copy.size);
    memcpy(copy.bytes, whole.bytes + below(whole.size - copy.size + 1), copy.size);
    for (int changes = (int)below(4); changes-- && copy.size;) copy.bytes[below(copy.size)] = (char)below(256);
    return copy;
}

static void use_model(const qr_model *model, const Bytes *texts, size_t count) {
    Bytes text = damaged_text(texts[below(count)]);
    enum { MANY = 32 };
    float *outputs = malloc(sizeof(float) * (size_t)qr_outputs(model) * MANY);
    qr_reading reading = {below(40), below(2) ? 8 + below(32) : 0, (int)below(2), (int)below(2)};
    int rows = below(20) ? 1 : MANY, last = rows * (1 + reading.paired) - 1;
    size_t sizes[2 * MANY], left = text.size;
    for (int i = 0; i <= last; left -= sizes[i++]) sizes[i] = i < last ? below(left / 2 + 1) : left;
    qr_predict(model, &reading, text.bytes, sizes, rows, outputs);
    int32_t ids[] = {2, (int32_t)below(200), 3}, types[] = {0, (int32_t)below(2), 1}, length = 3;
    qr_run(model, ids, below(2) ? types : NULL, &length, 1, outputs);
    free(outputs);
    free(text.bytes);
}

/* Prints how many of the damaged files were opened all the same. */
static void fuzz(Bytes file, const qr_model *intact, const Bytes *texts, size_t count, int rounds) {
    int opened = 0;
    while (rounds--) {
        char error[128];
        Bytes copy = damaged_model(file);
        qr_model *model = qr_open(copy.bytes, copy.size, below(2) ? "portable" : NULL, error);
        if (model) use_model(model, texts, count);
        opened += model != NULL;
        qr_close(model);
        free(copy.bytes);
        use_model(intact, texts, count);
    }
    printf("%d\n", opened);
}

int main(int arguments, char **argument) {
    static Bytes file, texts[1000];
    size_t count = 0;
    char error[128] = "there is no input";
    qr_model *model = read_bytes(&file) ? qr_open(file.bytes, file.size, NULL, error) : NULL;
    if (!model) return fputs(error, stderr), 1;
    while (count < sizeof texts / sizeof *texts && read_bytes(texts + count)) count++;
    if (arguments == 3) {
        state = strtoul(argument[2], NULL, 10);
        fuzz(file, model, texts, count, atoi(argument[1]));
        count = 0;
    }
    float *outputs = malloc(sizeof(float) * (size_t)qr_outputs(model));
    for (const Bytes *text = texts; text < texts + count; text++) {
        qr_reading reading = {24, 24, 0, 0};
        const char *fault = qr_predict(model, &reading, text->bytes, &text->size, 1, outputs);
        if (fault) return fputs(fault, stderr), 1;
        for (int i = 0; i < qr_outputs(model); i++) printf("%.7g ", outputs[i]);
        printf("\n");
    }
    free(outputs);
    qr_close(model);
    return 0;
}
