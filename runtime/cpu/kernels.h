/* The CPU back end's inner loops: a plain C reference, and a variant for each instruction set. */
#pragma once

#include "base/half.h"
#include "model/architecture.h"
#include "runtime/cpu/panels.h"

/* What goes with a run of inputs that are rounded to 16 bits; see simd/shorts.c. */
typedef struct rq_shorts {
    float step;
    uint32_t cross_terms;
} rq_shorts;

/* A block of inputs, rounded for the integer kernels. */
typedef struct rq_rounded {
    int8_t codes[RQ_BLOCK];
    float scale;        /* NaN if any input is not finite */
    float sum;          /* of the rounded inputs, for the weights' offsets */
    float half_sums[2]; /* the same for runs of 16 */
    int32_t bias;       /* what undoes the bias that an instruction set gives int8 codes */
    rq_shorts shorts;   /* in the first block of their run */
} rq_rounded;

/* An input far above the others would leave its block's scale too coarse for its neighbours. So it
 * is rounded as zero, and its column is added in f32. */
typedef struct rq_outlier {
    uint32_t column;
    float value; /* zero ends a vector's list */
} rq_outlier;

enum { RQ_OUTLIERS_A_BLOCK = 2 }; /* the room that a list has, with its end */

/* Vectors, each padded with zeros to whole blocks. Only integer panels read `rounded` and
 * `outliers`, and only the others read `values`, which a trellis rotates and rounds anew. Products
 * in 16 bits read `pairs`. */
typedef struct rq_inputs {
    size_t count, stride; /* the stride is in blocks */
    float *values;
    rq_rounded *rounded;
    rq_outlier *outliers;
    uint32_t *pairs;
} rq_inputs;

/* The words from one vector's pairs to the next. An odd number of cache lines keeps them out of one
 * another's sets. */
static inline size_t rq_pitch_of_pairs(size_t blocks) {
    return (blocks | 1) * RQ_LINE_WORDS;
}

static inline rq_inputs rq_inputs_from(rq_inputs inputs, size_t first, size_t count) {
    const size_t at = first * inputs.stride;
    return (rq_inputs){count,
                       inputs.stride,
                       inputs.values + at * RQ_BLOCK,
                       inputs.rounded + at,
                       inputs.outliers + at * RQ_OUTLIERS_A_BLOCK,
                       inputs.pairs + first * rq_pitch_of_pairs(inputs.stride)};
}

/* The power of two that leaves `peak` in [2^14, 2^15), or the nearest that is a normal number. */
static inline float rq_scale_for_f16(float peak) {
    enum { TOP = 14, FRACTION_BITS = 23 };
    const uint32_t exponent = rq_float_bits(peak) >> FRACTION_BITS & 0xFF;
    return rq_bits_float((exponent > TOP ? exponent - TOP : 1) << FRACTION_BITS);
}

/* One token's update of a delta net's head. */
typedef struct rq_delta_step {
    const float *query, *key;
    size_t key_dim;
    float decay, strength;
} rq_delta_step;

/* Writes the 32 products of one panel with input i to outputs + i * stride. */
typedef void rq_product(const rq_panels *panels, size_t panel, const rq_inputs *inputs,
                        float *outputs, size_t stride);

typedef struct rq_cpu_kernels {
    rq_product *const *products; /* by kind */
    /* Fills in the rest of one input from its values. */
    void (*round)(const rq_inputs *input);
    /* The same for a rotated input, which has no outliers. */
    void (*round_evenly)(const rq_inputs *input);
    /* Writes a block of a quantized panel as [column, row], without its outer scales. Not for a
     * trellis. */
    void (*dequantize)(const rq_panels *panels, size_t panel, size_t block, float *columns);
    /* For scaled floats, adds the products with what bf16 leaves out of each outlier. NULL where
     * `round` finds none. */
    rq_product *add_outliers_rests;
    /* Rounds an input to `pairs` of 16-bit integers, and multiplies scaled floats with those.
     * Both are NULL where that is no faster than f32. */
    void (*round_to_shorts)(const rq_inputs *input);
    rq_product *multiply_shorts;
    /* One block of activation(gate) * up. `to` may be either, and a NULL `up` is all ones. */
    void (*activate)(rq_activation activation, float *to, const float *gate, const float *up);
    /* Turns each x into cap * tanh(x / cap). */
    void (*cap)(float *values, float cap, size_t blocks);
    /* Divides the values by the rq_scale_for_f16 of their largest, which it returns. */
    float (*narrow)(uint16_t *halves, const float *values, size_t blocks);
    /* Every block has the same 32 scales. */
    void (*add_scaled)(float *values, const float *addends, const float *scales, size_t blocks);
    void (*scale)(float *values, const float *factors, size_t blocks);
    /* Turns whole blocks of scores into exp(score − the largest), and returns their sum. */
    float (*exponentiate)(float *scores, size_t blocks);
    /* Updates a panel of state, [key_dim, 32], and turns its 32 values into the head's results. */
    void (*delta)(const rq_delta_step *step, float *state, float *values);
    bool rounds; /* whether integer panels read rounded inputs */
} rq_cpu_kernels;

const rq_cpu_kernels *rq_cpu_kernels_for(rq_isa isa);

RQ_DECLARE_SIMD(extern const rq_cpu_kernels, rq_cpu_kernels);
