/* Arithmetic on sizes. Anything computed from a file's own numbers uses the checked forms. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define RQ_COUNT(array) (sizeof(array) / sizeof((array)[0]))

static inline size_t rq_min(size_t a, size_t b) {
    return a < b ? a : b;
}

static inline size_t rq_max(size_t a, size_t b) {
    return a > b ? a : b;
}

static inline size_t rq_ceil_div(size_t n, size_t unit) {
    return n / unit + (n % unit != 0);
}

static inline size_t rq_round_up(size_t n, size_t unit) {
    return rq_ceil_div(n, unit) * unit;
}

/* total · part / whole, without overflow. */
static inline uint64_t rq_share(uint64_t total, uint64_t part, uint64_t whole) {
    return whole ? (uint64_t)((unsigned __int128)total * part / whole) : 0;
}

static inline bool rq_checked_mul(uint64_t a, uint64_t b, uint64_t *product) {
    return !__builtin_mul_overflow(a, b, product);
}
