/* Fitting a model to a budget: what goes on the GPU and what stays in pinned host memory, or how
 * many experts the CPU keeps. It needs only the headers of a checkpoint. */
#pragma once

#include "runtime/weights.h"

/* Sizes are bytes as the GPU would hold them. */
struct rq_placement {
    uint64_t budget;
    uint64_t dense;        /* all weights but the routed experts and `embedding` */
    uint64_t embedding;    /* the layers' table, and the tokens' unless it is also the head */
    uint64_t cache, state; /* of one sequence; any others take what is left of the budget */
    uint64_t scratch;
    uint64_t landing; /* where host experts are fetched to; 0 if there are none */
    bool embedding_on_host;
    struct {
        uint64_t experts; /* 0 in a dense layer */
        bool on_host;
    } layers[RQ_MAX_LAYERS];
    size_t host_layers;
    uint64_t device, pinned; /* the totals. Where nothing fits, `device` is the least that would. */
};

/* The embedding leaves the GPU first, since a token reads one row of it. Then layers' experts do.
 * Marks the slots that stay on the host. */
bool rq_placement_make(rq_placement *placement, rq_weights *weights,
                       const rq_architecture *architecture, size_t context, uint64_t budget,
                       rq_error *error);

static inline bool rq_placement_fits(const rq_placement *placement) {
    return placement->device <= placement->budget;
}

/* Fails with the bytes needed and free, on the GPU or on the host. */
bool rq_placement_check(const rq_placement *placement, rq_error *error);

/* Lowers how many experts of each stack are resident, so that the CPU back end fits `budget`. */
void rq_budget_experts(rq_weights *weights, const rq_architecture *architecture, size_t context,
                       uint64_t budget, const rq_observer *observer);

/* Of one sequence on the CPU back end, when its context is full. */
uint64_t rq_host_cache_bytes(const rq_architecture *a, size_t context);
