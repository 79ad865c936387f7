/* What a text tells about a projection's inputs.
 *
 * With x̃ the inputs that the quantized layers before it give, the best weights Q make Q·x̃ nearest
 * to what the source computes there. Up to a constant that is (Q − T)·H·(Q − T)ᵀ, where H = Σ x̃·x̃ᵀ
 * and the target T is the source's weights, moved so as to undo the error that has built up. */
#pragma once

#include "convert/effort.h"

/* A GPU that takes the sums, of one projection at a time. Without a device, OpenBLAS does. */
typedef struct rq_gpu_sums {
    const rq_backend *backend;
    rq_device *device;
} rq_gpu_sums;

typedef struct rq_moments {
    size_t size, count; /* of an input; of the inputs so far */
    float *gram;        /* H */
    float damping;      /* the least that H gets, as a share of each column's energy */

    /* Σ e·x̃ᵀ, for errors e of `error_size`, or NULL. They are the errors in the projection's
     * outputs or, `through_weights`, in its inputs. */
    float *drift;
    size_t error_size;
    bool through_weights;

    rq_effort *effort; /* which counts the work on them, and with them */
    rq_gpu_sums gpu;
    float *gpu_gram, *gpu_drift; /* where the sums are until they are factored */

    /* Once factored: H is damped and whole, and L·Lᵀ is H with its columns in `order`, which rises
     * by their energy. */
    float *factor;
    uint32_t *order;
} rq_moments;

/* An `error_size` of zero leaves the target at the source's weights. */
bool rq_moments_begin(rq_moments *moments, size_t size, size_t error_size, bool through_weights,
                      rq_gpu_sums gpu, rq_effort *effort, rq_arena *arena, rq_error *error);

/* `inputs` is [count, size] and `errors` is [count, error_size]. */
bool rq_moments_add(rq_moments *moments, const float *inputs, const float *errors, size_t count,
                    rq_error *error);

/* The damping grows until the factorization succeeds. */
bool rq_moments_factor(rq_moments *moments, rq_error *error);

/* The work of the two functions above. */
double rq_summing_work(size_t size, size_t error_size, size_t count);
double rq_factoring_work(size_t size);
