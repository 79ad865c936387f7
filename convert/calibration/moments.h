/* GOING: all of it is in hessian.h. */
#pragma once

#include "convert/calibration/hessian.h"

typedef struct rq_gpu_sums {
    const rq_backend *backend;
    rq_device *device;
} rq_gpu_sums;

typedef rq_hessian rq_moments;
#define rq_moments_add rq_hessian_add

static inline bool rq_moments_begin(rq_moments *moments, size_t size, size_t error_size,
                                    bool through_weights, rq_gpu_sums gpu, rq_effort *effort,
                                    rq_arena *arena, rq_error *error) {
    return rq_hessian_begin(moments, size, error_size, through_weights,
                            rq_algebra_of(gpu.backend, gpu.device), effort, arena, error);
}
