/* Prints how many bytes a second all threads can read from memory: the limit of decoding. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include <omp.h>

typedef uint64_t line __attribute__((vector_size(64)));

enum { BYTES = 1 << 30, LINES = BYTES / sizeof(line), AHEAD = 64, TRIALS = 12 };

/* Each thread reads its share as `streams` runs side by side. */
static double seconds_to_read(const line *memory, size_t streams, uint64_t *checksum) {
    const size_t run = LINES / streams - AHEAD;
    uint64_t total = 0;
    const double started = omp_get_wtime();
#pragma omp parallel reduction(^ : total)
    {
        line sum = {0};
#pragma omp for
        for (size_t i = 0; i < run; i++)
            for (size_t at = i; at < streams * run; at += run) {
                __builtin_prefetch(memory + at + AHEAD, 0, 2);
                sum ^= memory[at];
            }
        for (size_t lane = 0; lane < sizeof sum / sizeof total; lane++)
            total ^= sum[lane];
    }
    *checksum ^= total;
    return omp_get_wtime() - started;
}

int main(void) {
    line *memory = aligned_alloc(2 << 20, BYTES);
    if (!memory)
        return 1;
    madvise(memory, BYTES, MADV_HUGEPAGE);
#pragma omp parallel for
    for (size_t i = 0; i < LINES; i++)
        memory[i] = (line){i};

    /* The mean rate of each way to read, and the best of those. */
    double best = 0;
    uint64_t checksum = 0;
    for (size_t streams = 1; streams <= 4; streams *= 2) {
        double total = 0;
        for (int trial = 0; trial < TRIALS; trial++)
            total += seconds_to_read(memory, streams, &checksum);
        const double rate = (double)BYTES * TRIALS / total;
        best = rate > best ? rate : best;
    }
    printf("%.0f\n", best);
    free(memory);
    return checksum != 0; /* every line was read an even number of times */
}
