/* A logical tensor of a checkpoint, whose rows are read on demand. */
#pragma once

#include "base/file.h"
#include "base/scratch.h"
#include "formats/stored.h"
#include "formats/tiling.h"
#include "model/modules.h"

typedef struct rq_extent {
    const rq_file *file;
    uint64_t offset;
} rq_extent;

/* Fills a band, whose parts are placed, with rows of one matrix of a tensor. */
typedef bool rq_reader(const void *state, size_t matrix, const rq_band *band, rq_error *error);

/* Its last two axes are a matrix, and those before them number the matrices. */
struct rq_tensor {
    const char *name;
    rq_shape shape;
    rq_encoding encoding;          /* of its bands */
    rq_extent parts[RQ_MAX_PARTS]; /* with a reader, only the first's file counts, for messages */
    const uint64_t *xxh3;          /* of each part; NULL in a format that has no hashes */

    /* In a stack or a transposition of tensors that have hashes: those, to be checked in its place.
     */
    const rq_tensor *hashed;
    size_t hashed_count;

    /* Set where the parts do not lie in a file as the encoding has them. */
    rq_reader *read;
    const void *state;
    bool reads_any_cut; /* the reader can serve all the values as one matrix of any width */
    uint64_t stored_bytes;
    const char *stored_as; /* "mlx:4:g64"; NULL unless it is quantized, and not as `encoding` */

    size_t first_matrix; /* not 0 only in one matrix that rq_tensor_matrix took from a stack */

    rq_module module;  /* RQ_NO_MODULE unless a family claims it */
    const char *whole; /* NULL, or the name of the tensor that rq_gguf_part took it from */
    rq_stored stored;
    const rq_tensor *unturned; /* NULL, or what this view transposes */

    const struct rq_rounding *rounding; /* NULL unless the caller wants it run so */
};

static inline size_t rq_tensor_cols(const rq_tensor *tensor) {
    return tensor->shape.rank ? tensor->shape.dims[tensor->shape.rank - 1] : 1;
}

/* Of one matrix. */
static inline size_t rq_tensor_rows(const rq_tensor *tensor) {
    return tensor->shape.rank > 1 ? tensor->shape.dims[tensor->shape.rank - 2] : 1;
}

/* In the source's files. */
static inline uint64_t rq_tensor_bytes(const rq_tensor *tensor) {
    return tensor->read ? tensor->stored_bytes : rq_encoded_bytes(tensor->encoding, &tensor->shape);
}

static inline bool rq_tensor_is_quantized(const rq_tensor *tensor) {
    return tensor->stored_as || tensor->encoding.codec != &rq_plain;
}

static inline const char *rq_tensor_path(const rq_tensor *tensor) {
    return tensor->parts[0].file->path;
}

/* How it is stored, for people. */
rq_label rq_tensor_label(const rq_tensor *tensor);

/* Fails unless it holds real numbers, in the shape that a config calls for. */
bool rq_require_weights(const rq_tensor *tensor, const rq_shape *shape, rq_error *error);

/* One matrix of a tensor of rank 3, or a matrix itself. Only the latter keeps its hashes. */
rq_tensor rq_tensor_matrix(const rq_tensor *tensor, size_t index);

/* The tensor's own rq_reader. */
bool rq_fill_band(const rq_tensor *tensor, size_t matrix, const rq_band *band, rq_error *error);

/* Reads a window as it is stored. The band's parts point into `scratch`. */
bool rq_read_band(const rq_tensor *tensor, const rq_window *window, rq_scratch *scratch,
                  rq_band *band, rq_error *error);

/* Fills a band with some columns of a tensor that has no reader and no rotation. Where it is
 * quantized, they start on a multiple of RQ_COLUMN_STEP, and end on one or with the row. */
enum { RQ_COLUMN_STEP = 256 };
bool rq_fill_columns(const rq_tensor *tensor, size_t matrix, size_t first_col, const rq_band *band,
                     rq_error *error);

typedef bool rq_band_visitor(void *context, const rq_window *window, const rq_band *band,
                             rq_error *error);

/* Hands over every band in order, then fails if the tensor's hashes do not match what was read. */
bool rq_stream_tensor(const rq_tensor *tensor, rq_band_visitor *visit, void *context,
                      rq_error *error);

/* Streams it for nothing but its hashes, if it has any. */
bool rq_check_tensor(const rq_tensor *tensor, rq_error *error);

static inline void rq_drop_hashes(rq_tensor *tensor) {
    tensor->xxh3 = NULL;
    tensor->hashed_count = 0;
}

/* Streams the whole tensor into floats. */
bool rq_decode_tensor(const rq_tensor *tensor, float *values, rq_isa isa, rq_error *error);

/* Whether two tensors have the same shape, encoding and bytes. */
bool rq_tensors_identical(const rq_tensor *a, const rq_tensor *b, bool *identical, rq_error *error);
