/* Each function here queues a kernel. Pointers are to device memory. */
#pragma once

#include "runtime/cuda/gpu.h"

extern "C" {
#include "runtime/sampler.h"
}

namespace rq {

/* Distinct types for the bits of 16-bit floats. */
enum class f16 : uint16_t {};
enum class bf16 : uint16_t {};

/* Vectors and rows of activations are padded to whole octets, the eight values that a thread
 * loads at once. The padding may hold anything. */
constexpr int octet = 8;

__host__ __device__ constexpr int ceil_div(int n, int unit) {
    return (n + unit - 1) / unit;
}

__host__ __device__ constexpr size_t padded(int cols) {
    return size_t(ceil_div(cols, octet)) * octet;
}

/* What changes from batch to batch. Kernels read it from memory, so that one graph serves all. */
struct batch_state {
    static constexpr int max_tokens = 2048;
    int position;
    rq_sampling sampling;
    float draw;
    int32_t tokens[max_tokens];
};

/* The position of an encoding's traits in encodings.cuh, by its codec's or its dtype's name. */
int find_encoding(const char *name);

/* A matrix keeps the parts that it is stored in, with each row padded by zeros. */
struct matrix {
    static constexpr int max_parts = 3, row_alignment = 32;
    struct part {
        uint8_t *data;
        int pitch;
        int row_shift; /* log2 of the rows of weights that share one stored row */
    } parts[max_parts];
    int rows, cols;
    int encoding;
    int group_shift; /* log2 of the group, where the encoding has one */
};

/* Rows of dequantized weights are this far apart. */
constexpr int dequantized_pitch(int cols) {
    return ceil_div(cols, 32) * 32;
}

/* T is float or bf16. */
template <class T>
void dequantize(gpu &gpu, const matrix &weights, int first_row, int rows, T *out);
void embed(gpu &gpu, const matrix &table, const batch_state *batch, int count, float *stream);

/* The widest input that one launch holds in shared memory. A wider one takes several launches,
 * which rules out a norm and a gate. */
constexpr int max_staged_cols = 16384;

struct matvec_job {
    enum ending {
        store,
        add,
        gate,      /* output = silu(output) * product */
        gated_pair /* the first output = silu(first product) * second product */
    };
    struct product {
        matrix weights;
        const float *bias; /* or NULL */
        float *output;
    };

    const float *input;
    const float *norm; /* or NULL */
    float epsilon;
    ending end;
    int count;
    product products[3]; /* of one encoding, though their groups may differ */
};

void matvec(gpu &gpu, const char *name, const matvec_job &job);

/* These take [count, padded(cols)]. Without a norm, `normalize` only rounds. */
void normalize(gpu &gpu, const float *rows, const float *norm, float epsilon, int count, int cols,
               bf16 *out);
template <class T> void add_bias(gpu &gpu, T *rows, const float *bias, int count, int cols);
void apply_gate(gpu &gpu, bf16 *gate, const bf16 *up, int count, int cols);

constexpr int max_head_dim = 256, max_context = 1 << 23;

/* In the cache, a head is padded with zeros to one of three widths. */
constexpr int head_width(int head_dim) {
    return head_dim <= 64 ? 64 : head_dim <= 128 ? 128 : max_head_dim;
}

/* One layer's attention. Both kinds apply head norms and rope, and add to the cache. */
struct attention_job {
    int heads, kv_heads, head_dim, context;
    const batch_state *batch;
    const float *queries, *keys, *values; /* a padded row for each token */
    const float *query_norm, *key_norm;   /* or NULL */
    float epsilon;
    const float *turns;           /* rq_rope_turns of every position */
    f16 *key_cache, *value_cache; /* [kv_heads, context, width] */
};

/* Where the blocks that share a head's positions meet. */
struct split_scratch {
    void *partials;
    unsigned *arrivals; /* one for each KV head, zero between launches */
};

size_t split_partials_bytes(const gpu &gpu, int heads, int kv_heads, int head_dim);
void attend_token(gpu &gpu, const attention_job &job, split_scratch scratch, float *out);
/* `turned` is scratch for [heads, count, width]. */
void attend_batch(gpu &gpu, const attention_job &job, int count, f16 *turned, bf16 *out);

constexpr int max_vocabulary = 1 << 23;

/* rq_sample, but it leaves the logits as they are. */
void sample(gpu &gpu, const float *logits, int vocabulary, const batch_state *batch, int32_t *next);

} // namespace rq
