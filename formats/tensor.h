/* A logical tensor of a checkpoint, whose rows are read on demand. */
#pragma once

#include "base/file.h"
#include "base/scratch.h"
#include "formats/tiling.h"

typedef struct rq_extent {
    const rq_file *file;
    uint64_t offset;
} rq_extent;

struct rq_tensor {
    const char *name;
    rq_shape shape;
    rq_encoding encoding;
    rq_extent parts[RQ_MAX_PARTS];
    const uint64_t *xxh3; /* of each part; NULL in a format that has no hashes */
};

static inline uint64_t rq_tensor_bytes(const rq_tensor *tensor) {
    return rq_encoded_bytes(tensor->encoding, &tensor->shape);
}

static inline const char *rq_tensor_path(const rq_tensor *tensor) {
    return tensor->parts[0].file->path;
}

/* One matrix of a tensor of rank 3, or a matrix itself. Only the latter keeps its hashes. */
rq_tensor rq_tensor_matrix(const rq_tensor *tensor, size_t index);

/* Reads a window as it is stored. The band's parts point into `scratch`. */
bool rq_read_band(const rq_tensor *tensor, const rq_window *window, rq_scratch *scratch,
                  rq_band *band, rq_error *error);

typedef bool rq_band_visitor(void *context, const rq_window *window, const rq_band *band,
                             rq_error *error);

/* Hands over every band in order, then fails if the tensor's hashes do not match what was read. */
bool rq_stream_tensor(const rq_tensor *tensor, rq_band_visitor *visit, void *context,
                      rq_error *error);

/* Streams the whole tensor into floats. */
bool rq_decode_tensor(const rq_tensor *tensor, float *values, rq_isa isa, rq_error *error);

/* Whether two tensors have the same shape, encoding and bytes. */
bool rq_tensors_identical(const rq_tensor *a, const rq_tensor *b, bool *identical, rq_error *error);
