/* Each function here queues a kernel. Pointers are to device memory. */
#pragma once

#include "runtime/cuda/gpu.h"

extern "C" {
#include "quant/trellis/rotation.h"
#include "quant/trellis/trellis.h"
#include "runtime/gpu_layout.h"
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

/* A token, and where it stands in its sequence. */
struct token_site {
    int32_t token;
    int position;
};

/* How to choose a token from a row of logits. */
struct choice {
    rq_sampling sampling;
    float draw;
};

/* What changes from batch to batch. Kernels read it from memory, so that one graph serves all. */
struct batch_state {
    static constexpr int max_tokens = RQ_GPU_BATCH;
    choice lone; /* a recorded token's, which so crosses the bus in one copy with its site */
    token_site sites[max_tokens];
};

/* Where a step leaves the inputs of the next product, in padded rows: as floats for a lone token
 * or a watcher, and in bf16 for a batch. Either may be NULL. */
struct destination {
    float *wide;
    bf16 *narrow;

    destination from_row(int row, int cols) const {
        const size_t skipped = row * padded(cols);
        return {wide ? wide + skipped : nullptr, narrow ? narrow + skipped : nullptr};
    }
};

/* x · sigmoid(linear · x + cubic · x³), which is SiLU or GELU without a branch. */
struct activation_terms {
    float linear, cubic;
    float limit; /* 0, or the architecture's swiglu_limit */
};

/* The position of an encoding's traits in encodings.cuh, by rq_gpu_matrix's `kernel`. */
int find_encoding(const char *name);

/* A matrix, or a stack of them, as rq_gpu_matrix lays it out. */
struct matrix {
    static constexpr int max_parts = RQ_GPU_MAX_PARTS;
    struct part {
        uint8_t *data;
        int rows, pitch; /* of one matrix */
        int row_shift;   /* log2 of the rows of weights that share one stored row */
    } parts[max_parts];
    int rows, cols;
    int encoding;
    int group_shift; /* log2 of the group or of GGUF's block, where the encoding has one */
    bool trellis;

    size_t bytes() const {
        size_t total = 0;
        for (const part &each : parts)
            total += size_t(each.rows) * each.pitch;
        return total;
    }
};

/* Rows of dequantized weights are this far apart. */
constexpr int dequantized_pitch(int cols) {
    return ceil_div(cols, 32) * 32;
}

/* A trellis's rows stay rotated, so they need inputs from rotate_inputs. */
void dequantize(gpu &gpu, const matrix &weights, int first_row, int rows, bf16 *out);
/* The same to padded rows of f32, which is exact, unrotated and not tuned. */
void decode_rows(gpu &gpu, const char *name, const matrix &weights, int first_row, int rows,
                 float *out);
/* `positions` is added to the scaled rows of `tokens`, unless it is NULL. */
void embed(gpu &gpu, const matrix &tokens, float scale, const matrix *positions,
           const token_site *sites, int count, float *stream);

/* The widest input that one launch holds in shared memory. A wider one takes several launches,
 * which rules out a norm and a gate. */
constexpr int max_staged_cols = RQ_GPU_MAX_HIDDEN;

/* Repeats a product for each of a token's experts, into a padded row of its output for each. */
struct fan_out {
    int count = 1;
    const rq_route *routes = nullptr;
    int input_pitch = 0;  /* 0 where they share one input */
    bool fetched = false; /* an earlier kernel wrote the weights, in the order of the routes */
};

struct matvec_job {
    enum ending {
        store,
        add,
        activate,  /* output = activation(product) */
        gate,      /* output = activation(output) * product */
        gated_pair /* the first output = activation(first product) * second product */
    };
    struct product {
        matrix weights;
        const float *bias; /* NULL, or [experts, rows] */
        float *output;
    };

    const float *input;
    const float *norm; /* an RMS norm's weights, or NULL */
    float epsilon;
    ending end;
    int count;
    product products[3]; /* of one encoding, though their groups may differ */
    fan_out experts;
    activation_terms activation;
};

void matvec(gpu &gpu, const char *name, const matvec_job &job);
/* Where that takes a job on trellises. */
void trellis_matvec(gpu &gpu, const char *name, const matvec_job &job);

constexpr int max_small_batch = 64;

/* Up to that many tokens' products, straight from packed weights. Both sides have padded rows. */
struct small_batch_job {
    matrix weights;
    const bf16 *inputs; /* from rotate_inputs, for a trellis */
    int count;
    destination outputs;
    bool adds;      /* to the wide outputs */
    float *scratch; /* of any size, though with too little fewer processors work */
    size_t scratch_values;
};

void multiply_small_batch(gpu &gpu, const small_batch_job &job);

/* The widest row that is rotated in shared memory. Wider ones use the GPU's `spill`. */
constexpr int max_shared_row = 24576;

/* Both sides have padded rows. */
void rotate_inputs(gpu &gpu, const matrix &weights, const bf16 *inputs, int count, bf16 *out);

/* These take [count, padded(cols)]. A norm with a bias is a LayerNorm, and one with no weights
 * changes nothing. */
void normalize(gpu &gpu, const float *rows, rq_norm norm, float epsilon, int count, int cols,
               destination out);
void add_normed(gpu &gpu, const float *rows, rq_norm norm, float epsilon, int count, int cols,
                float *stream);
template <class T> void add_bias(gpu &gpu, T *rows, const float *bias, int count, int cols);
/* activation(gate) * up, or activation(up) where `gate` is NULL. */
void activate(gpu &gpu, activation_terms activation, const bf16 *gate, const bf16 *up, int count,
              int cols, destination out);
void apply_cap(gpu &gpu, float *rows, float cap, int count, int cols);
void scale_rows(gpu &gpu, float *rows, const float *scale, int count, int cols);

/* Each layer's own input, at the start of what each token carries. */
struct layer_inputs {
    float *carried;
    size_t pitch;
    int layers, size;

    __host__ __device__ float *of(int token, int layer) const {
        return carried + token * pitch + size_t(layer) * size;
    }
};

/* (norm(projected) + looked_up) / √2, from padded rows for all layers. */
void mix_layer_inputs(gpu &gpu, layer_inputs inputs, const float *looked_up, const float *projected,
                      const float *norm, float epsilon, int count);
/* activation(gates) * that layer's input. */
void gate_layer_input(gpu &gpu, layer_inputs inputs, int layer, activation_terms activation,
                      const float *gates, int count, destination out);

/* What no element of a layer's heads can pass, whatever the text. Heads are held in f16 times the
 * power of two that takes their bound to the top of its range, so none overflows. */
struct head_bounds {
    float query, key, value;
};

/* One layer's attention for one segment, with its head norms, its rope and its cache's new rows. */
struct attention_job {
    int heads, kv_heads, head_dim, rotary_dim, context;
    int pair_step, pair_gap; /* from a turning pair to the next, and between its elements */
    int query_stride;        /* twice head_dim where a gate follows each query head */
    int window;              /* the context, where a query sees all positions */
    float scale, cap;        /* of scores; a cap of 0 leaves them */
    const token_site *sites;
    const float *queries, *keys, *values; /* a padded row for each token */
    const float *query_norm, *key_norm;   /* or NULL */
    const float *sinks;                   /* by head, or NULL */
    float epsilon;
    const float *turns;           /* rq_rope_turns of every position */
    f16 *key_cache, *value_cache; /* [kv_heads, context, width] */
    head_bounds *bounds;
    bool int8_cache; /* the plain kernels then keep bytes there */
    bool prefetches;
};

/* Fills in the job's bounds. `rope_gain` is what rope multiplies by, besides turning. The scratch
 * has room for `scratch_rows` padded rows of a projection. */
void bound_heads(gpu &gpu, const attention_job &job, rq_norm norm,
                 const matvec_job::product (&projections)[3], float rope_gain, float *scratch,
                 int scratch_rows);

/* Where the blocks that share a head's positions meet. */
struct split_scratch {
    void *partials;
    unsigned *arrivals; /* one for each KV head, zero between launches */
};

void attend_token(gpu &gpu, const attention_job &job, split_scratch scratch, destination out);
/* `turned` is scratch for [heads, count, width]. */
void attend_batch(gpu &gpu, const attention_job &job, int count, f16 *turned, destination out);

/* A job with no keys fills its cache from `carried`, and any other also writes there. */
struct cache_source {
    float *carried; /* NULL, or each token's keys and then its values */
    size_t carried_pitch;
    bool norms_values;
};

/* These two take the place of the three above, unless rq_gpu_bounds_heads. The job's two caches may
 * be one, of keys that are also the values, and the results may replace the queries. */
void fill_plain_cache(gpu &gpu, const attention_job &job, cache_source source, int count);
void attend_plain(gpu &gpu, const attention_job &job, int count, split_scratch scratch,
                  destination out);

/* Each has a padded row for each token. */
struct latent_job {
    int heads, rank, plain_dim, rope_dim;
    const float *plain_heads, *projected; /* the results of the query's and the key's projections */
    const float *norm;
    float *queries, *keys;
};

/* rq_latent_key, and the start of each query, which is the part that rope turns. */
void arrange_latent(gpu &gpu, const latent_job &job, int count);

/* The elements from `first` on, in each head of a token's padded row. */
struct head_span {
    int head_dim, first;

    __host__ __device__ size_t start(int token, int heads, int head) const {
        return token * padded(heads * head_dim) + size_t(head) * head_dim + first;
    }
};

/* Each head's outputs from its own inputs, through its own rows. */
void multiply_heads(gpu &gpu, const matrix &weights, int heads, int count, const float *inputs,
                    head_span from, destination out, head_span to);

/* One layer's gated delta net for one segment, between its projections. */
struct delta_job {
    int key_heads, value_heads, key_dim, value_dim, tap_count, channel_count;
    const token_site *sites;
    const float *channels, *gates, *rates, *strengths; /* projected: a padded row for each token */
    const float *taps, *log_rate, *step_bias, *head_norm;
    float epsilon;
    float *history; /* [position mod taps, channel]: the convolution's latest inputs */
    float *state;   /* [value head, value element, padded key element] */
    bool prefetches;

    /* Scratch. Heads are numbered through the queries, the keys and the values. */
    float *convolved; /* [token, head, padded element] */
    float2 *factors;  /* [token, head]: what gives it its length, or a value's decay and strength */
    float *recalled;  /* a padded row for each token */
};

void delta_net(gpu &gpu, const delta_job &job, int count, destination out);

/* Which tokens of a batch go to which experts. A route's number is token · per_token + its rank. */
struct routing {
    int experts, per_token;
    rq_route *routes;
    int *loads;   /* how many routes each expert has; NULL for a lone token */
    int *members; /* [expert, tokens]: their numbers, in any order */
};

struct routing_rule {
    rq_mixture_sizes sizes;
    const float *choice_bias, *expert_scales; /* as in rq_mixture */
};

/* rq_route_token, for each padded row of logits. */
void route(gpu &gpu, const routing &routing, const routing_rule &rule, const float *logits,
           int count);

struct expert_range {
    int first, count;
};

/* Copies experts from a stack in host memory to the start of one on the device. For a lone token,
 * the range is of its routes. For a batch, it is of experts, and those with no load are skipped. */
void fetch_experts(gpu &gpu, const matrix &from, const matrix &to, const routing &routing,
                   expert_range range);

/* Each route's product with its expert. `stack` starts with the range's first. */
struct experts_job {
    matrix stack;
    expert_range range;
    const bf16 *inputs;
    int routes_per_input; /* there is a row for each token, or for each route */
    bf16 *outputs;        /* a row for each route */
};

void multiply_experts(gpu &gpu, const experts_job &job, const routing &routing, int count);
/* Gives a trellis's job a row of `out` for each route of its range, rotated for that expert. */
void rotate_routes(gpu &gpu, const experts_job &job, const routing &routing, int count, bf16 *out);

/* Adds its expert's row of `bias` to each route's padded row. */
void add_expert_bias(gpu &gpu, const routing &routing, bf16 *rows, const float *bias, int count,
                     int cols);

/* Any but the first may be NULL. */
template <class T> struct expert_terms {
    const T *results, *shared; /* a row for each route, and for each token */
    const float *shares;       /* their sigmoids weigh `shared` */
    const float *stream;
};

/* Adds up each token's terms: the stream, the results by rank, and the shared expert's. */
template <class T>
void add_experts(gpu &gpu, const routing &routing, expert_terms<T> terms, int count, int cols,
                 float *sums);

struct sampling_job {
    const float *logits; /* padded rows */
    int vocabulary;
    const choice *choices;
    int32_t *next;
    struct slice_meeting *meetings; /* scratch, of rq_gpu_meetings_bytes */
};

/* rq_sample of each row, but it leaves the logits as they are. */
void sample(gpu &gpu, const sampling_job &job, int count);

} // namespace rq
