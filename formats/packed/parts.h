/* What the file of each format works with: it recognizes a weight by its codes, takes the other
 * parts by name, and describes them as an rq_packing. */
#pragma once

#include "formats/checkpoint.h"
#include "formats/packed/packing.h"

enum { RQ_MAX_SCHEMES = 32 };

/* Sides of blocks that the settings name. */
typedef struct rq_sides {
    size_t sides[RQ_MAX_SCHEMES];
    size_t count;
} rq_sides;

typedef struct rq_parts {
    rq_checkpoint *checkpoint; /* receives the weights */
    rq_checkpoint stored;      /* a view of it whose tensors are the stored ones */
    bool *taken;               /* by stored tensor */
    const cJSON **overrides;   /* by stored tensor: its module's own settings, or NULL */
    const cJSON *settings;     /* NULL if there are none */
    const char *method;        /* "" if there is none */
    rq_sides heights, groups;
    rq_transposer *transposer;
    rq_error *error;

    const rq_tensor *codes; /* the tensor at hand */
    int stem;               /* how much of its name its parts share */
} rq_parts;

/* Each succeeds without taking anything where `parts->codes` is not of its format. */
bool rq_take_mlx(rq_parts *parts);
bool rq_take_compressed(rq_parts *parts);
bool rq_take_gptq(rq_parts *parts);
bool rq_take_fp4(rq_parts *parts);
bool rq_take_bytes(rq_parts *parts);

/* Whether the codes' name has this ending. If so, parts are then named by what replaces it. */
bool rq_parts_named(rq_parts *parts, const char *ending);

/* NULL if there is no such part. */
const rq_tensor *rq_parts_find(const rq_parts *parts, const char *ending);
/* The same, but its absence is an error. */
const rq_tensor *rq_parts_need(const rq_parts *parts, const char *ending);

/* Each is false with a message that names the part. */
bool rq_parts_misfit(const rq_parts *parts, const rq_tensor *part);
bool rq_parts_expect(const rq_parts *parts, const rq_tensor *part, rq_dtype dtype,
                     const rq_shape *shape);

/* Sets the weight's shape, which is within bounds once this succeeds. */
bool rq_parts_shape(const rq_parts *parts, rq_packing *packing, const rq_shape *shape);

/* The weight's shape with other sides to each matrix. */
rq_shape rq_parts_matrices(const rq_packing *packing, size_t rows, size_t cols);

/* The side of the blocks, if `count` of them cover `length`; else 0. */
size_t rq_side_of(const rq_sides *named, size_t length, size_t count);

/* Sets the scales' type, and the blocks from their shape. Bytes are exponents. */
bool rq_parts_fit_blocks(const rq_parts *parts, rq_packing *packing);

/* Adds the weight, named with `ending`, and takes its parts. */
bool rq_parts_add(rq_parts *parts, rq_packing *packing, const char *ending);
