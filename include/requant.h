/* requant's public interface: open any checkpoint and read its tensors as floats.
 *
 * No function prints, exits or keeps global state. An open checkpoint may be read from any
 * number of threads at once. */
#ifndef REQUANT_H
#define REQUANT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The values are also the tools' exit codes. */
typedef enum rq_status {
    RQ_OK = 0,
    RQ_CHECK_FAILED = 1,
    RQ_BAD_USAGE = 2,
    RQ_BAD_INPUT = 3, /* or an I/O, memory or device error */
} rq_status;

/* Filled in by a function that returns false or NULL. The message names the file, the tensor and
 * the cause. It may quote a checkpoint, so escape it before it reaches a terminal or a page. */
typedef struct rq_error {
    rq_status status;
    char message[1020];
} rq_error;

typedef struct rq_checkpoint rq_checkpoint;
typedef struct rq_tensor rq_tensor; /* owned by its checkpoint */

const char *rq_version(void);

/* Opens a directory, a file, one shard of a set, or "org/name" in the local Hugging Face cache.
 * No weights are read. */
rq_checkpoint *rq_checkpoint_open(const char *path, rq_error *error);
void rq_checkpoint_close(rq_checkpoint *checkpoint);

size_t rq_checkpoint_tensor_count(const rq_checkpoint *checkpoint);
/* Both return NULL where there is no such tensor. */
const rq_tensor *rq_checkpoint_tensor(const rq_checkpoint *checkpoint, size_t index);
const rq_tensor *rq_checkpoint_find(const rq_checkpoint *checkpoint, const char *name);

/* The same with an error, which suggests the nearest names. */
const rq_tensor *rq_checkpoint_require(const rq_checkpoint *checkpoint, const char *name,
                                       rq_error *error);

const char *rq_tensor_name(const rq_tensor *tensor);
/* Returns the rank, and points `dims` at that many sizes. */
int rq_tensor_shape(const rq_tensor *tensor, const uint64_t **dims);

/* The reads below touch only the bytes that they need, so they check no hashes.
 *
 * A row is the last axis, and rows are numbered through all the axes before it: expert e of a
 * stack [E, N, K] is the N rows from e · N. */
bool rq_tensor_read(const rq_tensor *tensor, uint64_t first_row, uint64_t count, float *values,
                    rq_error *error);
bool rq_tensor_gather(const rq_tensor *tensor, const uint64_t *rows, size_t count, float *values,
                      rq_error *error);

enum { RQ_TILE_ROWS = 512, RQ_TILE_COLS = 256 };

/* The tile that starts at a row and column of a matrix (`expert` is 0 unless it is a stack),
 * padded with zeros. Both are multiples of the tile's size. */
bool rq_tensor_read_tile(const rq_tensor *tensor, uint64_t expert, uint64_t row, uint64_t col,
                         float *values, rq_error *error);

/* Rounds to IEEE half precision. A finite value that is too large is an error. */
bool rq_to_f16(const float *values, size_t count, uint16_t *halves, rq_error *error);

/* Starts zeroed. All but the first two fields cover only finite values. */
typedef struct rq_summary {
    uint64_t count, not_finite, zeros;
    double min, max, mean, deviation;
} rq_summary;

/* Adds values to a summary. */
void rq_summarize(rq_summary *summary, const float *values, size_t count);

#ifdef __cplusplus
}
#endif

#endif
