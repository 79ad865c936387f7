/* Prints how many bytes a second all threads can read from memory: the limit of decoding. It is the
 * best of several reading loops, since no one loop is the fastest on every processor. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include <omp.h>

typedef uint64_t line __attribute__((vector_size(64)));

enum { BYTES = 1 << 30, LINES = BYTES / sizeof(line), MOST_STREAMS = 16, TRIALS = 3 };
enum { TURN = 4 };    /* lines of one stream that are read together */
enum { AHEAD = 64 };  /* lines */
enum { SKEW = 1237 }; /* lines left out of each stream, so that streams share no cache sets */
enum prefetching { NO_PREFETCH, FIRST_CACHE, SECOND_CACHE, NO_CACHE, PREFETCHINGS };

/* Reads `count` lines as `streams` runs side by side. */
static inline __attribute__((always_inline)) uint64_t
read_lines(const line *lines, size_t count, size_t streams, enum prefetching prefetching) {
    const size_t run = count / streams - SKEW;
    line sum = {0};
    for (size_t first = 0; first < run; first += TURN)
        for (const line *at = lines + first; at < lines + streams * run; at += run)
#pragma GCC unroll 4
            for (size_t i = 0; i < TURN; i++) {
                if (prefetching == FIRST_CACHE)
                    __builtin_prefetch(at + i + AHEAD, 0, 3);
                else if (prefetching == SECOND_CACHE)
                    __builtin_prefetch(at + i + AHEAD, 0, 2);
                else if (prefetching == NO_CACHE)
                    __builtin_prefetch(at + i + AHEAD, 0, 0);
                sum ^= at[i];
            }
    return sum[0] ^ sum[1] ^ sum[2] ^ sum[3] ^ sum[4] ^ sum[5] ^ sum[6] ^ sum[7];
}

/* Each way to prefetch has a loop of its own. */
static uint64_t read_share(const line *lines, size_t count, size_t streams,
                           enum prefetching prefetching) {
    switch (prefetching) {
    case FIRST_CACHE:
        return read_lines(lines, count, streams, FIRST_CACHE);
    case SECOND_CACHE:
        return read_lines(lines, count, streams, SECOND_CACHE);
    case NO_CACHE:
        return read_lines(lines, count, streams, NO_CACHE);
    default:
        return read_lines(lines, count, streams, NO_PREFETCH);
    }
}

/* The mean of some trials, in bytes a second. */
static double rate_of(const line *memory, size_t streams, enum prefetching prefetching) {
    const size_t threads = (size_t)omp_get_max_threads(), share = LINES / threads;
    const double started = omp_get_wtime();
    for (int trial = 0; trial < TRIALS; trial++)
#pragma omp parallel for
        for (size_t thread = 0; thread < threads; thread++) {
            const uint64_t sum = read_share(memory + thread * share, share, streams, prefetching);
            __asm__ volatile("" : : "r"(sum));
        }
    const size_t bytes = TRIALS * threads * (share - streams * SKEW) * sizeof(line);
    return (double)bytes / (omp_get_wtime() - started);
}

int main(void) {
    line *memory = aligned_alloc(2 << 20, BYTES);
    if (!memory)
        return 1;
    madvise(memory, BYTES, MADV_HUGEPAGE);
#pragma omp parallel for
    for (size_t i = 0; i < LINES; i++)
        memory[i] = (line){i};

    double best = 0;
    for (enum prefetching prefetching = 0; prefetching < PREFETCHINGS; prefetching++)
        for (size_t streams = 1; streams <= MOST_STREAMS; streams *= 2) {
            const double rate = rate_of(memory, streams, prefetching);
            best = rate > best ? rate : best;
        }
    printf("%.0f\n", best);
    free(memory);
}
