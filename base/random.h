/* A seeded generator (SplitMix64), for sampling and for the inputs of checks. */
#pragma once

#include <math.h>
#include <stdint.h>

typedef struct rq_random {
    uint64_t state; /* any seed will do */
} rq_random;

static inline uint64_t rq_random_bits(rq_random *random) {
    uint64_t bits = random->state += 0x9E3779B97F4A7C15;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return bits ^ bits >> 31;
}

/* In [0, 1). */
static inline double rq_random_uniform(rq_random *random) {
    return (double)(rq_random_bits(random) >> 11) * 0x1p-53;
}

static inline float rq_random_normal(rq_random *random) {
    const double radius = sqrt(-2 * log(1 - rq_random_uniform(random)));
    return (float)(radius * cos(2 * M_PI * rq_random_uniform(random)));
}
