/* llama.cpp's importance matrix, as a GGUF or in its older .dat form: for each matrix of a model,
 * the sums of its squared inputs by column. They stay in the file until they are needed. */
#pragma once

#include "formats/checkpoint.h"

typedef struct rq_imatrix_entry {
    const char *name;        /* llama.cpp's, of the weight */
    uint64_t offset, values; /* of its floats, which are a row for each expert */
    size_t cols;             /* the older form does not say, so matching fills it in */
    const uint32_t *order;   /* NULL, or where the file has each of our columns */
    size_t heads;            /* 0, or the rows that are added up for the one matrix */
} rq_imatrix_entry;

typedef struct rq_imatrix {
    rq_file file;
    uint64_t xxh3; /* of the file */
    rq_imatrix_entry *entries;
    size_t count;
    const char *dataset; /* NULL, or the path of the first text that it was measured on */
    size_t chunks;       /* of those texts; zero if it does not say */

    /* Once it is matched. */
    const rq_checkpoint *source;
    const rq_imatrix_entry **by_tensor;
} rq_imatrix;

/* Checks all of it: every sum is finite, and none is negative. */
bool rq_imatrix_open(rq_imatrix *imatrix, const char *path, rq_arena *arena, rq_error *error);

/* Finds each entry's tensors. It fails at one that has none, or whose size differs. */
bool rq_imatrix_match(rq_imatrix *imatrix, const rq_checkpoint *source, const rq_observer *observer,
                      rq_arena *arena, rq_error *error);

/* NULL where it lacks the tensor, or is NULL itself. */
const rq_imatrix_entry *rq_imatrix_find(const rq_imatrix *imatrix, const rq_tensor *tensor);

/* The sums of one matrix, in the tensor's order. Only their ratios mean anything. They are all
 * alike for an expert that the text never reached. */
bool rq_imatrix_read(const rq_imatrix *imatrix, const rq_imatrix_entry *entry, size_t matrix,
                     float *sums, rq_error *error);
