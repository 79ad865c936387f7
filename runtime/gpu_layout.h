/* What the CUDA back end allocates. It is apart from the plug-in, which takes every size from here,
 * so that a placement can be planned on a machine that has no GPU. */
#pragma once

#include "runtime/backend.h"

enum {
    RQ_GPU_BATCH = 2048,
    RQ_GPU_LOGIT_ROWS = 128, /* a batch's logits are found this many rows at a time */
    RQ_GPU_SPLITS = 32,      /* of one head's positions, at most */
    RQ_GPU_SLICE = 8192,     /* the logits that a block samples from, where several share a row */
    RQ_GPU_SLICED_ROWS = 8,  /* with more rows than this, each has one block */
    RQ_GPU_SLICE_MEETING_BYTES = (88 << 10) + 8,
    RQ_GPU_CHOICE_BYTES = sizeof(rq_sampling) + sizeof(uint64_t),
    RQ_GPU_BATCH_STATE_BYTES = RQ_GPU_CHOICE_BYTES + 2 * sizeof(int32_t) * RQ_GPU_BATCH,
    RQ_GPU_MAX_DEQUANTIZED = 64 << 20, /* values: any layer's matrix of an 8B model */
    RQ_GPU_MAX_PARTS = 3,
    RQ_GPU_MAX_ROWS = 1 << 30,
    RQ_GPU_MAX_HIDDEN = 16384,
    RQ_GPU_MAX_BOUNDED_DIM = 256,
    RQ_GPU_MAX_DELTA_DIM = 256,
    RQ_GPU_MAX_CONTEXT = 1 << 23,
    RQ_GPU_MAX_VOCABULARY = 1 << 23,
};

/* Fails with the name of a size that the kernels do not take. */
bool rq_gpu_accepts(const rq_architecture *architecture, size_t context, rq_error *error);

/* Whether attention takes the tuned kernels. They need heads that are alike in all layers, and that
 * each layer projects from a normed stream, so that its weights bound them. */
bool rq_gpu_bounds_heads(const rq_architecture *architecture);

/* In their cache, a head is padded with zeros to one of three widths. */
static inline int rq_gpu_head_width(size_t head_dim) {
    return head_dim <= 64 ? 64 : head_dim <= 128 ? 128 : RQ_GPU_MAX_BOUNDED_DIM;
}

/* Where a layer's keys and values start among a sequence's f16s. Each is [kv_heads, context,
 * width], and latent attention has one for both. */
typedef struct rq_gpu_cache {
    uint64_t keys, values;
} rq_gpu_cache;

/* Fills in one for each of the attention_layers, and returns the bytes of them all. */
uint64_t rq_gpu_place_caches(const rq_architecture *architecture, size_t context,
                             rq_gpu_cache *caches);

static inline size_t rq_gpu_seen_bytes(size_t candidates) {
    return rq_ceil_div(candidates, 32) * sizeof(uint32_t);
}

static inline size_t rq_gpu_meetings_bytes(size_t candidates) {
    return candidates > RQ_GPU_SLICE ? RQ_GPU_SLICED_ROWS * RQ_GPU_SLICE_MEETING_BYTES : 0;
}

/* The bytes of all but the weights. runtime/cuda/device.h says what each holds. */
typedef struct rq_gpu_buffers {
    uint64_t cache, history, states; /* of each sequence */
    uint64_t bounds, turns[RQ_MAX_ROPES], partials, arrivals, batch_state, dequantized;
    uint64_t stream, queries, keys, values, normed, unnormed, inner, narrow, gate, up, turned;
    uint64_t carried, looked_up, query_latents, plain_heads;
    uint64_t logits, choices, seen, next, meetings;
    uint64_t gates, rates, strengths, convolved, factors, recalled;
    uint64_t router_logits, shares, routes, loads, members, results, shared_results;
} rq_gpu_buffers;

rq_gpu_buffers rq_gpu_buffers_for(const rq_architecture *architecture, size_t context);

/* The GPU keeps an encoding that has kernels packed, and any other as f32. */
rq_storage rq_gpu_encoding_for;

/* GGUF's blocks are not aligned, so they are parted into planes. A chunk of 32 codes takes `bits`
 * words, as a stream of bits or in lanes: there byte b of every word, in turn, makes a stream of
 * the codes b, b + 4, b + 8 and so on, so that a shift and a mask give four neighbours.
 *
 *   part 0   the first `head_words` of each chunk
 *   part 1   each block's d and any dmin, and then any multiples, each followed by any min
 *   part 2   the other words of each chunk */
typedef struct rq_gpu_blocks {
    const char *kernel; /* its name in runtime/cuda/kernels/encodings.cuh; NULL if it has none */
    bool in_lanes;
    unsigned bits, head_words;
    unsigned factor_bytes, group_bytes; /* in part 1: of d and dmin, and of a multiple and a min */
} rq_gpu_blocks;

typedef struct rq_gpu_part {
    size_t rows, rows_shared; /* stored rows, and the rows of weights that each serves */
    size_t row_bytes, pitch;  /* without and with its padding */
} rq_gpu_part;

/* Any other matrix keeps the parts that it is stored in. Each row is padded by zeros. Each part is
 * one allocation, in which a stack's experts follow one another. */
typedef struct rq_gpu_matrix {
    rq_encoding encoding; /* by rq_gpu_encoding_for */
    const char *kernel;   /* its name in runtime/cuda/kernels/encodings.cuh */
    int group_shift;      /* the columns of a group or a block, as a power of two */
    rq_gpu_blocks blocks;
    rq_gpu_part parts[RQ_GPU_MAX_PARTS]; /* zeros for a part that it lacks */
    uint64_t bytes;
} rq_gpu_matrix;

rq_gpu_matrix rq_gpu_matrix_for(rq_encoding encoding, size_t rows, size_t cols);
uint64_t rq_gpu_vector_bytes(size_t count);

/* What the driver gives up for an allocation. */
uint64_t rq_gpu_footprint(uint64_t bytes);
