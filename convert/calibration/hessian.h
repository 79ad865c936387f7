/* What a text tells about a projection's inputs.
 *
 * With x̃ the inputs that the quantized layers before it give, the best weights Q make Q·x̃ nearest
 * to what the source computes there. Up to a constant that is (Q − T)·H·(Q − T)ᵀ, where H = Σ x̃·x̃ᵀ
 * and the target T is the source's weights, moved so as to undo the error that has built up. */
#pragma once

#include "base/dense.h"
#include "convert/calibration/spread.h"
#include "runtime/effort.h"

/* Which columns must stay together when they are put in order. Each number divides the width. */
typedef struct rq_ordering {
    size_t block; /* 0, or so many consecutive ones, in any order among themselves */
    size_t run;   /* so many consecutive ones, in their own order */
} rq_ordering;

/* A Hessian's arrays, in the memory of an algebra that has its own. */
typedef struct rq_device_hessian {
    float *values, *drift, *factor;
    uint32_t *order, *places; /* each is the other's inverse */
    float *staging;           /* for some inputs and errors, and later for the diagonal */
    float *workspace;         /* the solver's, of `workspace_size` values */
    size_t workspace_size;
} rq_device_hessian;

typedef struct rq_hessian {
    size_t size, count; /* of an input; of the inputs so far */
    float *values;      /* H */
    float damping;      /* the least that H gets, as a share of each column's energy */
    float variety;      /* the share of its inputs that are not repeats; 1 unless the caller says */
    rq_spread spread;

    /* Σ e·x̃ᵀ, which follows H in memory, for errors e of `error_size`, or NULL. They are the errors
     * in the projection's outputs or, `through_weights`, in its inputs. */
    float *drift;
    size_t error_size;
    bool through_weights;

    rq_effort *effort; /* which counts the work on it, and with it */
    rq_algebra algebra;
    /* With such an algebra H, the drift and L are here, and rq_hessian_fetch fills the host's. */
    rq_device_hessian on_device;
    bool is_fetched;

    /* Once factored: H is damped and whole, and L·Lᵀ is H with its columns in `order`, which rises
     * by their energy as far as `ordering` allows. */
    float *factor;
    uint32_t *order;
    rq_ordering ordering;
    uint32_t *places; /* of each column in the order */
    float *diagonal;  /* of H */
    float *energies;  /* for each column, of its block and of its run */
    float floor;      /* of the energy that is damped */
} rq_hessian;

/* An `error_size` of zero leaves the target at the source's weights. An algebra with memory of its
 * own serves one Hessian at a time: this releases its buffers. */
bool rq_hessian_begin(rq_hessian *hessian, size_t size, size_t error_size, bool through_weights,
                      rq_algebra algebra, rq_effort *effort, rq_arena *arena, rq_error *error);

/* Adds one window. `inputs` is [count, size] and `errors` is [count, error_size]. */
bool rq_hessian_add(rq_hessian *hessian, const float *inputs, const float *errors, size_t count,
                    rq_error *error);

/* Ends the sums. The damping grows until the factorization succeeds. A later call has work to do
 * only if it asks for another ordering. */
bool rq_hessian_factor(rq_hessian *hessian, rq_ordering ordering, rq_error *error);

/* Ends the sums, for a caller that will overwrite the factor. The host's has
 * room for a size that is padded to a trellis's streams. */
bool rq_hessian_lend_factor(rq_hessian *hessian, rq_error *error);

/* After a factorization has failed for the given time. It gives up in the end. */
bool rq_hessian_damp_more(rq_hessian *hessian, int attempt, rq_error *error);

/* Brings a factored Hessian to the host, unless it is there. */
bool rq_hessian_fetch(rq_hessian *hessian, rq_error *error);

/* Floats on the device. The matrices that read one input share them, unless a later needs more. */
float *rq_hessian_reserve(rq_hessian *hessian, size_t size, rq_error *error);

/* The work of rq_hessian_add and rq_hessian_factor. */
double rq_summing_work(size_t size, size_t error_size, size_t count);
double rq_factoring_work(size_t size);
