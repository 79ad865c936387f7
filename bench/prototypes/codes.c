/* Three trellis codes of four bits a weight, with windows of 14 bits and rings of 128 weights. For
 * each it prints the distortion on a Gaussian, the time of one plain search, and the rate of a
 * product in the cache. bench/trellis_codes.py compiles it for each instruction set. */
#include <stdio.h>
#include <time.h>

#include "base/random.h"
#include "base/simd/unrolling.h"
#include "base/simd/vector.h"
#include "quant/trellis/search.h"

enum code { MULTIPLIED, PAIRS, TABLES, GRID, CODES };
enum { WINDOWS = 1 << RQ_WINDOW_BITS, MAX_STATES = WINDOWS >> 4 };

static const uint32_t multiplier = 0x83DCD12D;
static const int8_t tables[][2][16] = RQ_TRELLIS_TABLES;

static double thread_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

/* With a deviation of about 1. A pair's second weight takes the product's bytes with other signs.
 */
static float weight_of(enum code code, unsigned window, size_t second) {
    if (code == TABLES)
        return (float)rq_window_level(&(rq_trellis){.tables = tables[2]}, window) / 20.3f;
    float sum = 0;
    for (size_t byte = 0; byte < 4; byte++)
        sum +=
            ((float)(window * multiplier >> 8 * byte & 255) - 127.5f) * (second & byte ? -1.0f : 1);
    return sum / 147.8f;
}

struct search {
    size_t together, bits, states, steps; /* a step has so many weights and bits */
    float weights[2][WINDOWS], costs[MAX_STATES];
    int32_t windows[RQ_STREAM][MAX_STATES]; /* the best into each state */
};

static void advance(struct search *s, size_t step, const float *values) {
    const float first = values[step * s->together],
                second = s->together > 1 ? values[2 * step + 1] : 0;
    const size_t run = rq_min((size_t)1 << s->bits, s->states);
    float next[MAX_STATES];
    for (size_t state = 0; state < s->states; state++)
        next[state] = INFINITY;
    for (size_t start = 0; start < WINDOWS; start += run) {
        const float before = s->costs[start >> s->bits];
        float *best = next + start % s->states;
        int32_t *windows = s->windows[step] + start % s->states;
#pragma omp simd
        for (size_t i = 0; i < run; i++) {
            const float a = s->weights[0][start + i] - first, b = s->weights[1][start + i] - second;
            const float cost = before + a * a + b * b;
            windows[i] = cost < best[i] ? (int32_t)start + (int32_t)i : windows[i];
            best[i] = cost < best[i] ? cost : best[i];
        }
    }
    memcpy(s->costs, next, sizeof next);
}

/* The squared error of the best ring through the state that a first pass finds at the seam. */
static float search_ring(struct search *s, const float *values) {
    const size_t lead = RQ_LEAD / s->together;
    memset(s->costs, 0, sizeof s->costs);
    for (size_t step = s->steps - lead; step < s->steps + lead; step++)
        advance(s, step % s->steps, values);
    size_t seam = 0;
    for (size_t state = 0; state < s->states; state++)
        seam = s->costs[state] < s->costs[seam] ? state : seam;
    for (size_t step = lead; step--;)
        seam = (size_t)s->windows[step][seam] >> s->bits;
    for (size_t state = 0; state < s->states; state++)
        s->costs[state] = state == seam ? 0 : INFINITY;
    for (size_t step = 0; step < s->steps; step++)
        advance(s, step, values);
    return s->costs[seam];
}

/* At the best of a few gains. */
static void print_distortion(enum code code) {
    enum { RINGS = 1024, GAINS = 4 };
    static struct search s;
    s.together = code == PAIRS ? 2 : 1;
    s.bits = 4 * s.together, s.states = WINDOWS >> s.bits, s.steps = RQ_STREAM / s.together;
    const double started = thread_seconds();
    double best = 0;
    for (size_t gain = 0; gain < GAINS; gain++) {
        for (size_t i = 0; i < 2; i++)
            for (unsigned window = 0; window < WINDOWS; window++)
                s.weights[i][window] =
                    i < s.together ? weight_of(code, window, i) * (1.05f + 0.05f * (float)gain) : 0;
        rq_random random = {1};
        double noise = 0;
        for (size_t ring = 0; ring < RINGS; ring++) {
            float values[RQ_STREAM];
            for (size_t k = 0; k < RQ_STREAM; k++)
                values[k] = rq_random_normal(&random);
            noise += search_ring(&s, values);
        }
        best = fmax(best, 10 * log10(RINGS * RQ_STREAM / noise));
    }
    printf(" %g %g", best, (thread_seconds() - started) / (GAINS * RINGS * RQ_STREAM));
}

/* A word of each lane's row holds eight weights. A product of bytes does a multiplied code's sum
 * too, given each input four times, or for a pair its sum and difference twice. */
INLINE void add_word(enum code code, const vu *words, const int32_t *inputs, vi sums[4]) {
    if (code == MULTIPLIED || code == PAIRS) {
        const size_t bits = code == PAIRS ? 8 : 4;
        UNROLLED (i, 32 / bits) {
            vu window = words[0] >> bits * i;
            if (bits * i + RQ_WINDOW_BITS > 32)
                window |= words[1] << (32 - bits * i);
            const vu product = (window & (WINDOWS - 1)) * multiplier;
            sums[i % 4] = vi_dot_u6(sums[i % 4], (vi)product, vi_splat(inputs[i]));
        }
        return;
    }
    const vu tap = vu_select(0x33333333, words[1] >> 2, words[2] << 2);
    const vu last = vu_select(0x33333333, words[2] >> 2, words[3] << 2);
    const vu first = vu_xor3(words[0], last, words[1]), second = vu_xor3(words[0], last, tap);
    UNROLLED (half, 2) {
        const vi levels = vi_look_up_bytes((vi)(first >> 4 * half & 0x0F0F0F0F), tables[2][0]) +
                          vi_look_up_bytes((vi)(second >> 4 * half & 0x0F0F0F0F), tables[2][1]);
        const vi codes = code == GRID ? (vi)(words[0] >> 4 * half & 0x0F0F0F0F) : levels;
        sums[half] = vi_dot_u6(sums[half], codes, vi_splat(inputs[half]));
    }
}

/* In weights a second, at best. */
INLINE void print_rate(enum code code) {
    enum { WORDS = 256, REPEATS = 1000, ROUNDS = 30 };
    static vu words[WORDS + 3];
    static int32_t inputs[WORDS][8];
    double least = INFINITY;
    for (size_t round = 0; round < ROUNDS; round++) {
        const double started = thread_seconds();
        vi sums[2][4] = {0};
        for (size_t repeat = 0; repeat < REPEATS; repeat++) {
            __asm__ volatile("" : : "r"(words), "r"(inputs) : "memory");
            for (size_t first = 0; first < WORDS; first += 16)
                UNROLLED (i, 16)
                    add_word(code, words + first + i, inputs[first + i], sums[i % 2]);
        }
        UNROLLED (i, 8)
            __asm__ volatile("" : : "v"(sums[i / 4][i % 4]));
        least = fmin(least, thread_seconds() - started);
    }
    printf(" %g", 8.0 * LANES * WORDS * REPEATS / least);
}

int main(int argc, char **argv) {
    (void)argv;
    UNROLLED (code, CODES) {
        print_rate((enum code)code);
        if (argc > 1 && code != GRID)
            print_distortion((enum code)code);
        putchar('\n');
    }
    return 0;
}
