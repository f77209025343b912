/* A model's file: named arrays that are read where they lie. C99, with no heap and no library.
   It is little-endian: a Header, an Entry for each array, and then the arrays, each aligned to 4 bytes. */
#ifndef QR_FILE_H
#define QR_FILE_H
#include <stddef.h>
#include <stdint.h>

enum { FILE_MAGIC = 0x564E5251 /* "QRNV" */, FILE_VERSION = 1, NAME_BYTES = 20 };
typedef enum { U8, I8, U16, I16, F16, U32, I32, F32, TYPES } Type;

typedef struct {
    uint32_t magic, version, arrays;
} Header;

typedef struct {
    char name[NAME_BYTES]; /* Padded with NULs. */
    uint16_t index;        /* Tells apart the arrays of one name, such as each layer's. */
    uint16_t type;
    uint32_t count, offset;
} Entry;

/* The first fault is kept, so a loader may ask for all that it needs and then look once, before it reads any. */
typedef struct {
    const uint8_t *bytes;
    const Entry *entries;
    uint32_t arrays;
    const char *fault, *faulty_array;
} File;

/* Returns `holds`, and records a fault if that is false. */
static inline int require(File *file, int holds, const char *fault) {
    if (!holds && !file->fault) file->fault = fault;
    return holds;
}

/* Afterwards every entry is known to lie within the file. */
static inline File open_file(const void *bytes, size_t size) {
    static const uint8_t item_bytes[TYPES] = {1, 1, 2, 2, 2, 4, 4, 4};
    const Header *header = (const Header *)bytes;
    File file = {(const uint8_t *)bytes, NULL, 0, NULL, NULL};
    if (!require(&file, (uintptr_t)bytes % 4 == 0, "its bytes are not aligned to 4") ||
        !require(&file, size >= sizeof(Header) && header->magic == FILE_MAGIC, "it is not a model of this engine") ||
        !require(&file, header->version == FILE_VERSION, "it is for another version of the engine") ||
        !require(&file, header->arrays <= (size - sizeof(Header)) / sizeof(Entry), "it is cut short"))
        return file;
    file.entries = (const Entry *)(header + 1);
    for (const Entry *entry = file.entries; entry < file.entries + header->arrays; entry++) {
        int is_valid = entry->type < TYPES && entry->offset % 4 == 0 && !entry->name[NAME_BYTES - 1];
        if (!require(&file, is_valid, "its list of arrays is damaged")) return file;
        int fits = entry->offset <= size && entry->count <= (size - entry->offset) / item_bytes[entry->type];
        if (!require(&file, fits, "it is cut short")) return file;
    }
    file.arrays = header->arrays;
    return file;
}

static inline int same_text(const char *one, const char *other) {
    while (*one && *one == *other) one++, other++;
    return *one == *other;
}

/* NULL if there is none, which is no fault. */
static inline const Entry *find_entry(const File *file, const char *name, int index) {
    for (uint32_t i = 0; i < file->arrays; i++)
        if (file->entries[i].index == index && same_text(file->entries[i].name, name)) return file->entries + i;
    return NULL;
}

/* The number of items in an array, or 0 if there is none. */
static inline uint32_t array_count(const File *file, const char *name, int index) {
    const Entry *entry = find_entry(file, name, index);
    return entry ? entry->count : 0;
}

/* An array of exactly this type and size. Otherwise NULL, and a fault. */
static inline const void *array(File *file, const char *name, int index, Type type, uint64_t count) {
    const Entry *entry = find_entry(file, name, index);
    if (entry && entry->type == type && entry->count == count) return file->bytes + entry->offset;
    if (!file->fault) file->faulty_array = name;
    require(file, 0, entry ? "an array has the wrong type or size" : "an array is missing");
    return NULL;
}

/* A whole number from `least` to `most`. Otherwise `least`, and a fault. */
static inline int32_t setting(File *file, const char *name, int index, int32_t least, int32_t most) {
    const int32_t *value = (const int32_t *)array(file, name, index, I32, 1);
    if (value && *value >= least && *value <= most) return *value;
    if (!file->fault) file->faulty_array = name;
    require(file, 0, "a setting is out of range");
    return least;
}

#endif
