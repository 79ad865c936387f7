#include "base/stripes.h"

#include "base/arith.h"
#include "base/simd/unrolling.h"
#include "base/simd/vector.h"

typedef uint64_t words __attribute__((vector_size(sizeof(vi))));
enum { WORDS = LANES / 2, VECTORS = RQ_STRIPE_WORDS / WORDS };

static inline words load(const void *from, size_t vector) {
    return (words)vi_load((const uint8_t *)from + vector * sizeof(words));
}

/* Each word's low half times its high half. */
static inline words multiply_halves(words x) {
#if defined(__AVX512F__)
    return (words)_mm512_mul_epu32((__m512i)x, (__m512i)(x >> 32));
#elif defined(__AVX2__)
    return (words)_mm256_mul_epu32((__m256i)x, (__m256i)(x >> 32));
#else
    return (words)vmull_u32(vmovn_u64((uint64x2_t)x), vshrn_n_u64((uint64x2_t)x, 32));
#endif
}

/* Within one block. Its stripes are summed apart first, so that they wait for no earlier block. */
INLINE void add_run(words sums[VECTORS], const uint8_t *data, size_t first, size_t count) {
    UNROLLED (v, VECTORS) {
        words products = {0}, plain = {0}, swapped;
#pragma GCC unroll 16
        for (size_t i = 0; i < count; i++) {
            const words x = load(data + i * RQ_STRIPE_BYTES, v);
            products += multiply_halves(x ^ load(rq_xxh3_secret + 8 * (first + i), v));
            plain += x;
        }
        UNROLLED (i, WORDS)
            swapped[i] = plain[i ^ 1];
        sums[v] += products + swapped;
        if (first + count == RQ_BLOCK_STRIPES)
            sums[v] = (sums[v] ^ sums[v] >> 47 ^ load(rq_xxh3_secret + RQ_SCRAMBLE_KEY, v)) *
                      RQ_SCRAMBLE_FACTOR;
    }
}

void RQ_SIMD(rq_add_stripes)(uint64_t sums[RQ_STRIPE_WORDS], const uint8_t *data, uint64_t first,
                             size_t count) {
    words own[VECTORS];
    UNROLLED (v, VECTORS)
        own[v] = load(sums, v);
    for (size_t done = 0, run; done < count; done += run) {
        const size_t place = (first + done) % RQ_BLOCK_STRIPES;
        run = rq_min(RQ_BLOCK_STRIPES - place, count - done);
        if (run == RQ_BLOCK_STRIPES)
            add_run(own, data + done * RQ_STRIPE_BYTES, 0, RQ_BLOCK_STRIPES);
        else
            add_run(own, data + done * RQ_STRIPE_BYTES, place, run);
    }
    memcpy(sums, own, sizeof own);
}
