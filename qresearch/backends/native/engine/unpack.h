/* Reading what a file keeps small: whole numbers coded by rANS (Duda, 2013), and 16-bit floats. */
#ifndef QR_UNPACK_H
#define QR_UNPACK_H
#include "model.h"

enum { MOST_ROWS = 1 << 20, MOST_COLUMNS = 1 << 15 };

/* A matrix whose weights are `step` times their `codes`, row after row. */
typedef struct {
    int rows, columns;
    float step;
    int16_t *codes;
} Codes;

/* The file's matrix of this `index`. The caller frees its codes, which are NULL after a fault. */
Codes qr_unpack(File *file, int index);

/* An F16 array of `count` items, as floats. NULL after a fault. */
float *qr_halves(qr_model *model, const char *name, int index, int count);

#endif
