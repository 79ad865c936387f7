/* A prompt's products in 16-bit integers, which x86 multiplies twice as fast as f32.
 *
 * Both sides have a step for each run of 128 columns. A row's largest weight becomes 8,191, and an
 * input's magnitudes add up to under 2^18, so no sum can leave 32 bits. Each side is then within
 * about 1e-4 of its values.
 *
 * AMD's adders are idle while it multiplies. So there, two words of every four go through
 * Winograd's identity, w₀x₀ + w₁x₁ = (w₀ + x₁)(w₁ + x₀) − w₀w₁ − x₀x₁. Its last two terms, the
 * cross terms, are summed once for each row and each input. The sums come out the same. */
#include "runtime/cpu/simd/products.h"

#include "quant/float/fp8.h"
#include "runtime/cpu/simd/unpacking.h"

#ifdef HAS_DOT_I16
enum {
    RUN_BLOCKS = 4,
    RUN = RUN_BLOCKS * RQ_BLOCK,
    STRETCH_RUNS = 3, /* that are rounded at once, to stay in the first cache */
    TILE = REGISTERS * 3 / 4 / STRIP,
    WINOGRAD_TILE = REGISTERS / 2 / STRIP,
    WINOGRAD_WORDS = 4,
    LARGEST_WEIGHT = (1 << 13) - 1,
    LARGEST_INPUT = INT16_MAX - LARGEST_WEIGHT,
    INPUTS_SUM = (1 << 18) - RUN, /* rounding may add half a step to each */
};

_Static_assert((int)RUN == RQ_FP8_BLOCK, "a run has one outer scale");

/* The inverse of a smaller step might overflow. */
static const float least_step = 1e-37f;

struct run {
    vi pairs[RUN / 2][VECTORS];
    vf steps[VECTORS];
    vi cross_terms[VECTORS];
    size_t words;
};

static uint32_t cross_terms_of(const uint32_t *pairs, size_t words) {
    uint32_t sum = 0;
    for (size_t word = 0; word < words; word += WINOGRAD_WORDS) {
        int16_t x[2][2];
        memcpy(x, pairs + word, sizeof x);
        sum += (uint32_t)(x[0][0] * x[1][0] + x[0][1] * x[1][1]);
    }
    return sum;
}

void RQ_SIMD(rq_round_to_shorts)(const rq_inputs *input) {
    for (size_t b = 0; b < input->stride; b += RUN_BLOCKS) {
        const size_t size = rq_min(RUN_BLOCKS, input->stride - b) * RQ_BLOCK;
        const float *values = input->values + b * RQ_BLOCK;
        vf sums = vf_splat(0), peaks = vf_splat(0);
        for (size_t k = 0; k < size; k += LANES) {
            sums += vf_abs(vf_load(values + k)) * (1.0f / INPUTS_SUM);
            peaks = vf_max(peaks, vf_abs(vf_load(values + k)));
        }
        const float by_peak = vf_largest(peaks) / LARGEST_INPUT, by_sum = vf_sum(sums);
        const float step = by_peak > by_sum ? by_peak : by_sum; /* so that a NaN stays */
        const float inverse = step > least_step ? 1 / step : 0;
        uint32_t *pairs = input->pairs + b * RQ_LINE_WORDS;
        for (size_t k = 0; k < size; k += LANES)
            vi_store_shorts(pairs + k / 2, vi_round(vf_load(values + k) * inverse));
        input->rounded[b].shorts = (rq_shorts){step, cross_terms_of(pairs, size / 2)};
    }
}

static void round_weights(struct run *run, const rq_panels *panels, size_t panel, size_t first) {
    const size_t blocks = rq_min(RUN_BLOCKS, panels->blocks - first);
    const size_t words = run->words = blocks * RQ_LINE_WORDS;
    vf columns[RUN / 2][2][VECTORS];
    for (size_t b = 0; b < blocks; b++)
        RQ_SIMD(rq_dequantize_block)(panels, panel, first + b, (float *)columns[b * RQ_LINE_WORDS]);

    vf peaks[VECTORS] = {0};
    for (size_t word = 0; word < words; word++)
        UNROLLED (v, VECTORS)
            peaks[v] =
                vf_max(peaks[v], vf_max(vf_abs(columns[word][0][v]), vf_abs(columns[word][1][v])));
    const void *header = rq_panels_place(panels, panel * RQ_PANEL, first).header;
    float scales[RQ_PANEL];
    for (size_t lane = 0; lane < RQ_PANEL; lane++)
        scales[lane] = rq_panel_outer_scale(panels->kind, header, lane);
    vf inverses[VECTORS];
    UNROLLED (v, VECTORS) {
        const vf step = peaks[v] / (float)LARGEST_WEIGHT;
        inverses[v] = vf_if_less(vf_splat(0), step, 1 / step, vf_splat(0));
        run->steps[v] = step * vf_load(scales + v * LANES);
    }

    /* Adding this leaves the nearest integer in a float's low bits. */
    const vf large = vf_splat(0x1.8p23f);
    for (size_t word = 0; word < words; word++)
        UNROLLED (v, VECTORS)
            run->pairs[word][v] =
                (vi)vu_select(0xFFFF, (vu)vf_fma(columns[word][0][v], inverses[v], large),
                              (vu)vf_fma(columns[word][1][v], inverses[v], large) << 16);
}

static void add_cross_terms(struct run *run) {
    vi sums[VECTORS] = {0};
    for (size_t word = 0; word < run->words; word += WINOGRAD_WORDS)
        UNROLLED (v, VECTORS)
            sums[v] = vi_dot_i16(sums[v], run->pairs[word][v], run->pairs[word + 1][v]);
    memcpy(run->cross_terms, sums, sizeof sums);
}

/* One word of a vector of rows, or with `winograd` four. */
INLINE vi add_words(bool winograd, vi sums, const vi *weights, const uint32_t *x) {
    if (!winograd)
        return pinned(vi_dot_i16(sums, weights[0], vi_splat((int32_t)x[0])));
    const vs first = (vs)weights[0] + (vs)vi_splat((int32_t)x[1]);
    const vs second = (vs)weights[VECTORS] + (vs)vi_splat((int32_t)x[0]);
    sums = vi_dot_i16(sums, (vi)first, (vi)second);
    UNROLLED (i, 2)
        sums = vi_dot_i16(sums, weights[(2 + i) * VECTORS], vi_splat((int32_t)x[2 + i]));
    return sums;
}

/* `x` starts at the tile's first input and the run's first column. `top` is a vector of rows. */
INLINE void add_run(bool winograd, size_t tile, size_t top, const struct run *run,
                    const rq_inputs *x, float *outputs, size_t stride) {
    const size_t pitch = rq_pitch_of_pairs(x->stride);
    vi sums[TILE][STRIP];
    UNROLLED (t, tile)
        UNROLLED (v, STRIP)
            sums[t][v] = vi_splat(0);
    for (size_t word = 0; word < run->words; word += winograd ? WINOGRAD_WORDS : 1)
        UNROLLED (t, tile)
            UNROLLED (v, STRIP)
                sums[t][v] = add_words(winograd, sums[t][v], &run->pairs[word][top + v],
                                       x->pairs + t * pitch + word);
    UNROLLED (t, tile)
        UNROLLED (v, STRIP) {
            const rq_shorts input = x->rounded[t * x->stride].shorts;
            vi sum = sums[t][v];
            if (winograd)
                sum = (vi)((vu)sum - (vu)run->cross_terms[top + v] - input.cross_terms);
            float *output = outputs + t * stride + (top + v) * LANES;
            vf_store(output, vf_fma(vf_from_int(sum) * run->steps[top + v], vf_splat(input.step),
                                    vf_load(output)));
        }
}

/* Some runs of a panel, from block `first` on. */
struct stretch {
    struct run runs[STRETCH_RUNS];
    size_t first, count;
    const uint8_t *coming; /* the panel's next bytes that have not been asked for */
};

/* Takes tiles of inputs from `done` on, for as long as they last, and returns where they ended. */
INLINE size_t add_tiles(bool winograd, size_t tile, size_t done, struct stretch *stretch,
                        const rq_inputs *inputs, float *outputs, size_t stride) {
    for (; done + tile <= inputs->count; done += tile)
        for (size_t r = 0; r < stretch->count; r++) {
            rq_inputs x = rq_inputs_from(*inputs, done, tile);
            x.pairs += (stretch->first + r * RUN_BLOCKS) * RQ_LINE_WORDS;
            x.rounded += stretch->first + r * RUN_BLOCKS;
            UNROLLED (t, tile) {
                __builtin_prefetch(stretch->coming + 64 * t, 0, 2);
                __builtin_prefetch(&x.rounded[t * x.stride].shorts);
            }
            stretch->coming += 64 * tile;
            for (size_t top = 0; top < VECTORS; top += STRIP)
                add_run(winograd, tile, top, &stretch->runs[r], &x, outputs + done * stride,
                        stride);
        }
    return done;
}

void RQ_SIMD(rq_multiply_shorts)(const rq_panels *panels, size_t panel, const rq_inputs *inputs,
                                 float *outputs, size_t stride) {
    const bool winograd = DOT_I16_ADDS && panels->tuned_for_amd;
    for (size_t t = 0; t < inputs->count; t++)
        memset(outputs + t * stride, 0, RQ_PANEL * sizeof(float));
    struct stretch stretch;
    for (size_t block = 0; block < panels->blocks;) {
        stretch.first = block;
        for (stretch.count = 0; stretch.count < STRETCH_RUNS && block < panels->blocks;
             stretch.count++, block += RUN_BLOCKS) {
            round_weights(&stretch.runs[stretch.count], panels, panel, block);
            if (winograd)
                add_cross_terms(&stretch.runs[stretch.count]);
        }
        stretch.coming =
            rq_panels_place(panels, panel * RQ_PANEL, rq_min(block, panels->blocks - 1)).block;
        size_t done = winograd
                          ? add_tiles(true, WINOGRAD_TILE, 0, &stretch, inputs, outputs, stride)
                          : add_tiles(false, TILE, 0, &stretch, inputs, outputs, stride);
        done = add_tiles(false, 4, done, &stretch, inputs, outputs, stride);
        add_tiles(false, 1, done, &stretch, inputs, outputs, stride);
    }
}
#endif
