/* How far decoded values lie from the originals. Every instruction set gives the same bits. */
#pragma once

#include "base/isa.h"

/* A sum along a row is kept as this many partial sums, value k going to sum k mod RQ_SUM_LANES,
 * whatever the width of the vectors. */
enum { RQ_SUM_LANES = 16, RQ_ROUGH_LANES = 32 };

/* Starts zeroed. */
typedef struct rq_stats {
    double signal; /* Σ w² */
    double noise;  /* Σ (w − ŵ)²: not finite if any value on either side is not */
    float max_abs_error;
} rq_stats;

/* Adds the rows' sums to `stats`, in order. */
void rq_measure(rq_stats *stats, const float *original, const float *decoded, size_t rows,
                size_t cols, rq_isa isa);
/* The same to about six digits, in half the time. */
void rq_measure_roughly(rq_stats *stats, const float *original, const float *decoded, size_t count,
                        rq_isa isa);
void rq_stats_add(rq_stats *stats, const rq_stats *more);

/* Rounded to 0.01. Infinite where there is no noise, and NaN where the noise is not finite. */
double rq_sqnr_db(const rq_stats *stats);
/* Rounded to six digits, so that it prints briefly. NaN where the noise is not finite. */
double rq_max_abs_error(const rq_stats *stats);

/* For two residual streams, the sum over tokens of |stream − source|² / |source|². Each token
 * counts alike, since a window's first can be hundreds of times as long as the rest. */
double rq_relative_error(const float *source, const float *stream, size_t tokens, size_t size,
                         size_t stride);

/* The largest magnitude, or NaN if there is one. */
float rq_peak(const float *values, size_t count, rq_isa isa);

/* The kernels. Their SIMD variants take a multiple of the number of sums. */
typedef struct rq_row_sums {
    double signal[RQ_SUM_LANES], noise[RQ_SUM_LANES];
    float max_abs_error;
} rq_row_sums;

typedef struct rq_rough_sums {
    float signal[RQ_ROUGH_LANES], noise[RQ_ROUGH_LANES];
    float max_abs_error;
} rq_rough_sums;

typedef void rq_sums_kernel(rq_row_sums *sums, const float *original, const float *decoded,
                            size_t count);
typedef void rq_rough_kernel(rq_rough_sums *sums, const float *original, const float *decoded,
                             size_t count);
typedef uint32_t rq_peak_kernel(const float *values, size_t count);
RQ_DECLARE_SIMD(rq_sums_kernel, rq_add_sums);
RQ_DECLARE_SIMD(rq_rough_kernel, rq_add_rough_sums);
RQ_DECLARE_SIMD(rq_peak_kernel, rq_peak_bits);
