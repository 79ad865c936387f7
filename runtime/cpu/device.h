/* The CPU back end's state. The caller's thread takes a batch through the forward pass, and the
 * others help with the loops inside its operations. */
#pragma once

#include "base/parallel.h"
#include "runtime/cpu/kernels.h"
#include "runtime/host.h"

enum { RQ_CPU_BATCH = 192, RQ_QUERY_TILE = 24 };

struct rq_matrix {
    rq_panels panels;
};

/* Room for one expert of a stack. */
typedef struct rq_place {
    uint32_t expert;
    bool stale; /* its bytes are still another expert's */
    uint64_t used;
} rq_place;

struct rq_stack {
    const rq_tensor *tensor;
    rq_panels layout; /* of the first place, which the others follow */
    size_t places;
    rq_place *place;
    uint32_t *place_of; /* by expert: right only if that place agrees */
};

static inline rq_matrix rq_cpu_expert(const rq_stack *stack, size_t expert) {
    rq_matrix matrix = {stack->layout};
    matrix.panels.data += stack->place_of[expert] * rq_panels_bytes(&stack->layout);
    return matrix;
}

/* A batch's routes get a row each, in the order of their experts. */
typedef struct rq_cpu_routing {
    float *logits, *shares, *shared; /* by token */
    float *weights;                  /* by row */
    rq_route *routes;
    uint32_t *order, *row_of; /* the route in each row, and the reverse */
    uint32_t starts[RQ_MAX_EXPERTS + 1], active[RQ_MAX_EXPERTS];
    size_t active_count;
    rq_inputs gathered, gated;
    float *results;
    uint64_t clock;
} rq_cpu_routing;

typedef struct rq_cpu_delta_buffers {
    float *channels, *gates, *rates, *strengths; /* by token */
    rq_inputs mixed;
} rq_cpu_delta_buffers;

typedef struct rq_cpu_latent_buffers {
    float *projected, *heads; /* by token: to either latent, and outside the latent's space */
    rq_inputs queries, results;
    rq_inputs plain_head, latent_head; /* a batch for each thread */
} rq_cpu_latent_buffers;

/* For each shared head of a layer, panels of f16. Each position's vector is divided by a power of
 * two that brings it to the top of f16's range, so that none is too large or too small. An 8-bit
 * cache has panels of bytes. */
typedef struct rq_head_cache {
    rq_panels panels;
    float *scales;    /* by position */
    size_t positions; /* in whole blocks */
} rq_head_cache;

/* Keys have a row for each position, and values a column, so both halves of attention are products
 * of panels. */
struct rq_cache {
    rq_arena arena;
    rq_head_cache *keys, *values; /* by layer */
    float *history;               /* [layer, block of channels, tap, 32] */
    float *states;                /* [layer, value head, panel of its values, key element, 32] */
};

/* Weights lie side by side in large slabs, which the system can back with huge pages. */
typedef struct rq_store {
    rq_arena arena;
    uint8_t *next;
    size_t left;
    bool warned;
    bool takes_pairs, takes_bytes; /* whether some matrix reads inputs in that form */
} rq_store;

typedef struct rq_rotator rq_rotator;

struct rq_device {
    rq_arena arena;
    rq_store store;
    rq_rotator *rotator; /* in the store; NULL until that holds a trellis */
    const rq_observer *observer;
    const rq_cpu_kernels *kernels;
    const rq_units *bf16; /* NULL, or takes every product of weights, which are then all bf16 */
    const rq_units *prefill_units; /* NULL, or takes a prompt's products with quantized weights */
    bool makes_pairs;              /* whether inputs are rounded to those, and products read them */
    const rq_architecture *architecture;
    size_t context, threads;
    const rq_batch *batch;
    rq_error *error;
    bool failed, ended; /* the second: by the batch's watcher */

    /* A row for each token. */
    rq_token_site *sites;
    float *stream, *carried, *turns[RQ_MAX_ROPES], *queries, *keys, *values, *results;
    float *layer_inputs; /* a projection to all layers' inputs, or to the gate of one */
    rq_inputs normed, mixed, gated;

    float *scores;     /* for each thread, a tile of queries by the context */
    rq_scratch logits; /* a row for each sequence that samples */
    rq_cpu_routing routing;
    rq_cpu_delta_buffers delta;
    rq_cpu_latent_buffers latent;
};

/* The rows that the batch has in one of the device's inputs. */
static inline rq_inputs rq_cpu_batch_of(const rq_device *device, rq_inputs inputs) {
    return rq_inputs_from(inputs, 0, device->batch->count);
}

/* The same for a buffer that serves several widths. It zeroes their padding. */
rq_inputs rq_cpu_batch_with(const rq_device *device, rq_inputs inputs, size_t cols);

bool rq_cpu_allocate(rq_device *device, rq_error *error);
rq_cache *rq_cpu_open_cache(rq_device *device, rq_error *error);
void rq_cpu_close_cache(rq_device *device, rq_cache *cache);
bool rq_cpu_allocate_inputs(rq_inputs *inputs, size_t count, size_t cols, rq_arena *arena,
                            rq_error *error);

/* Reads a matrix into zeroed panels. */
bool rq_cpu_pack(const rq_device *device, const rq_panels *panels, const rq_tensor *matrix,
                 rq_error *error);
const rq_stack *rq_cpu_load_stack(rq_device *device, const rq_tensor *tensor, size_t resident,
                                  rq_error *error);
const rq_matrix *rq_cpu_load_matrix(rq_device *device, const rq_tensor *tensor, rq_error *error);
const float *rq_cpu_load_vector(rq_device *device, const rq_tensor *tensor, rq_error *error);

/* Makes these experts resident in each stack, which has places for them all. */
void rq_cpu_page_in(rq_device *device, const rq_stack *const *stacks, size_t stack_count,
                    const uint32_t *experts, size_t count);

/* The context of a loop over the weights of one block. */
typedef struct rq_cpu_block {
    rq_device *device;
    const void *weights;
} rq_cpu_block;

/* Norms a token of the stream into a row of `normed`. */
void rq_cpu_norm_token(const rq_device *device, const rq_norm *norm, size_t token, size_t row);
void rq_cpu_norm_stream(rq_device *device, const rq_norm *norm);
/* Shows inputs to the batch's watcher, and says whether the pass goes on. */
bool rq_cpu_show(rq_device *device, rq_projection readers, rq_inputs inputs);
/* Norms the stream's rows into `normed`, and shows them as the inputs of these readers. */
bool rq_cpu_begin_block(rq_device *device, const rq_norm *norm, rq_projection readers);
/* Shows a block's last inputs, and adds their projection to the stream, through a norm if that has
 * weights. */
void rq_cpu_end_block(rq_device *device, const rq_linear *last, rq_inputs inputs,
                      const rq_norm *post_norm);
/* Rounds inputs whose values are complete. */
void rq_cpu_round(const rq_device *device, rq_inputs inputs);
void rq_cpu_round_one(const rq_device *device, rq_inputs input);

/* Sets `prefill_units`, by the processor and by REQUANT_PREFILL. */
bool rq_cpu_choose_prefill(rq_device *device, rq_error *error);
/* Whether a prompt multiplies this kind in 16-bit pairs. */
bool rq_cpu_takes_pairs(const rq_device *device, rq_panel_kind kind);
void rq_cpu_make_pairs(const rq_device *device, const rq_inputs *input);
/* `outputs` is [count, 32]. */
void rq_cpu_multiply_pairs(const rq_device *device, const rq_panels *panels, size_t panel,
                           const rq_inputs *inputs, float *outputs);

/* A linear layer, and where its outputs go: [count, rows]. */
typedef struct rq_cpu_target {
    rq_linear linear;
    float *outputs;
    bool add;
    float cap;
} rq_cpu_target;

void rq_cpu_apply(const rq_device *device, const rq_cpu_target *targets, size_t target_count,
                  rq_inputs inputs);

/* Makes room for rotated inputs of this width. Not for two threads at once. */
bool rq_cpu_reserve_rotation(rq_device *device, size_t cols, rq_error *error);
/* The inputs as a trellis's panels take them, until this thread's next call. */
const rq_inputs *rq_cpu_rotated(const rq_device *device, const rq_panels *panels,
                                const rq_inputs *inputs);
/* Outside a loop, has all threads do that for the products that come next. */
void rq_cpu_rotate_ahead(const rq_device *device, const rq_cpu_target *targets, size_t count,
                         const rq_inputs *inputs);
/* Follows every change to an input, as rounding it does. */
void rq_cpu_forget_rotations(const rq_device *device);

/* The inputs of a dense block's last projection, from `normed`, and not yet rounded. */
rq_inputs rq_cpu_activate(rq_device *device, const rq_feed_forward *weights);

/* One thread's steps of the two functions above. */
void rq_cpu_apply_panel(const rq_device *device, const rq_cpu_target *target, size_t panel,
                        rq_inputs inputs);
/* Some rows of a matrix alone. `outputs` is [count, stride]. */
void rq_cpu_apply_rows(const rq_device *device, const rq_matrix *matrix, size_t first, size_t rows,
                       rq_inputs inputs, float *outputs, size_t stride);
void rq_cpu_activate_panel(const rq_device *device, const rq_feed_forward *weights, size_t panel,
                           rq_inputs inputs, rq_inputs gated);

/* Fills `queries` and `keys` from `normed`, and says whether the pass goes on. */
bool rq_cpu_enter_latent(rq_device *device, const rq_attention *attention);
/* The output projection's inputs, from `mixed`. */
rq_inputs rq_cpu_leave_latent(rq_device *device, const rq_attention *attention);

void rq_cpu_end_layer(rq_device *device, const rq_layer_end *weights);
void rq_cpu_delta(rq_device *device, const rq_delta *weights);
void rq_cpu_mixture(rq_device *device, const rq_mixture *weights);
void rq_cpu_project(rq_device *device, const rq_attention *attention);
void rq_cpu_attend(rq_device *device, const rq_attention *attention);
void rq_cpu_feed_forward(rq_device *device, const rq_feed_forward *weights);
