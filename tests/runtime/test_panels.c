/* Encodings in the CPU's panels, against their reference decoder. The blocks are random bytes,
 * so every code and multiple is met, and the inputs are ones that rounding leaves as they are. */
#include "tests/unit.h"

#include "base/random.h"
#include "quant/fp4/fp4.h"
#include "quant/gguf/gguf.h"
#include "quant/grid/unary.h"
#include "runtime/cpu/device.h"

enum { ROWS = RQ_PANEL + 5, COLS = 1280, COUNT = 31 }; /* ragged in panels, stretches and tiles */

static const char *const encodings[] = {
    "gguf:Q2_K",   "gguf:Q3_K", "gguf:Q4_K",   "gguf:Q5_K",   "gguf:Q6_K", "gguf:IQ4_NL",
    "gguf:IQ4_XS", "gguf:Q4_0", "gguf:Q4_1",   "gguf:Q5_0",   "gguf:Q5_1", "gguf:Q8_0",
    "nvfp4",       "mxfp4",     "fp8:channel", "int8:offset", "int3",      "int4",
    "int5",        "int6",      "unary",       "unary:255"};

struct bench {
    const char *name;
    rq_arena arena;
    rq_random random;
    size_t cols; /* that the matrix has; inputs and weights are zeros from there to COLS */
    rq_band band;
    rq_panels panels;
    rq_inputs inputs;
    float (*weights)[COLS];
    double tolerance; /* over the sum of the terms' sizes */
    bool in_shorts;
};

/* Row 0 has the highest codes that finite scales allow, which must not saturate a sum. */
static void draw_block(struct bench *bench, const rq_band *band, size_t row, size_t col) {
    const rq_gguf_type *type = band->encoding.codec->gguf;
    const rq_band block = {band->encoding, 0, 1, type->values, {rq_gguf_block_at(band, row, col)}};
    uint8_t *bytes = block.parts[0];
    for (bool finite = false; !finite;) {
        for (size_t i = 0; i < type->bytes; i++) {
            const uint64_t bits = rq_random_bits(&bench->random);
            bytes[i] = row == 0 && bits % 8 ? 0xFF : (uint8_t)(bits >> 8);
        }
        rq_decode(&block, &bench->weights[row][col], RQ_ISA_SCALAR);
        finite = true;
        for (size_t k = 0; k < type->values; k++)
            finite &= isfinite(bench->weights[row][col + k]);
    }
}

/* As the encoder writes it: within the limit, and with no sign on a zero. */
static void keep_unary_valid(const rq_band *row) {
    uint8_t *magnitudes = rq_unary_magnitudes(row, 0);
    for (size_t k = 0; k < row->cols; k++)
        if (!(magnitudes[k] &= (uint8_t)row->encoding.option))
            rq_unary_signs(row, 0)[k / 8] &= (uint8_t) ~(1 << k % 8);
}

/* Scales stay far enough from f32's limits that sums are finite. */
static void draw_row(struct bench *bench, const rq_band *band, size_t row) {
    const rq_band own = rq_band_slice(band, row, 1);
    const bool saturating = row == 0 && rq_panel_is_integer(bench->panels.kind);
    for (int part = 0; part < rq_part_count(own.encoding); part++) {
        const rq_dtype dtype = rq_part_of(own.encoding, part, own.cols).dtype;
        for (size_t i = 0; i < 8 * rq_band_part_bytes(&own, part) / rq_dtype_bits(dtype); i++) {
            const uint8_t byte = (uint8_t)rq_random_bits(&bench->random);
            uint8_t *bytes = own.parts[part];
            if (dtype == RQ_F32)
                ((float *)own.parts[part])[i] = rq_random_normal(&bench->random);
            else if (dtype == RQ_F16)
                ((uint16_t *)own.parts[part])[i] =
                    rq_float_to_f16(rq_random_normal(&bench->random));
            else if (dtype == RQ_F8_E4M3)
                bytes[i] = (byte & 0x7F) == 0x7F ? 0 : byte;
            else
                bytes[i] = part ? byte % 160 : saturating && byte % 8 ? 0x77 : byte;
        }
    }
    if (own.encoding.codec == &rq_unary)
        keep_unary_valid(&own);
    rq_decode(&own, bench->weights[row], RQ_ISA_SCALAR);
}

/* Whole numbers that reach 127 in each block, times a power of two. Input 0 is all 127. */
static void draw_inputs(struct bench *bench) {
    for (size_t i = 0; i < COUNT * COLS; i++) {
        const int code = (int)(rq_random_bits(&bench->random) % 255) - 127;
        bench->inputs.values[i] =
            ldexpf(i < COLS || i % RQ_BLOCK == 7 ? 127 : (float)code, (int)(i / RQ_BLOCK % 3));
        if (i % COLS >= bench->cols)
            bench->inputs.values[i] = 0;
    }
}

static struct bench open_bench(const char *name) {
    const rq_encoding encoding = encoding_named(name);
    /* Ours end inside a group of the panel, and inside a block where they can. */
    const size_t cols = encoding.codec->gguf          ? COLS
                        : encoding.codec == &rq_mxfp4 ? COLS - 32
                                                      : COLS - 48;
    struct bench bench = {name, .cols = cols, .tolerance = 2e-6,
                          .panels = rq_panels_for(encoding, ROWS, cols)};
    rq_error error;
    assert_true(rq_encoding_equal(rq_panel_storage(encoding), encoding));
    bench.weights = rq_arena_buffer(&bench.arena, ROWS, sizeof *bench.weights, &error);
    rq_band band = {.encoding = encoding, .rows = ROWS, .cols = cols};
    rq_band_place(&band, rq_arena_buffer(&bench.arena, 1, rq_band_bytes(&band), &error));
    for (size_t row = 0; row < ROWS; row++)
        if (encoding.codec->gguf)
            for (size_t col = 0; col < COLS; col += encoding.codec->block)
                draw_block(&bench, &band, row, col);
        else
            draw_row(&bench, &band, row);
    bench.band = band;
    bench.panels.data =
        rq_arena_buffer(&bench.arena, bench.panels.count, bench.panels.panel_bytes, &error);
    rq_panels_pack(&bench.panels, &band);
    assert_true(rq_cpu_allocate_inputs(&bench.inputs, COUNT, COLS, &bench.arena, &error));
    draw_inputs(&bench);
    return bench;
}

/* What a product can lose when each side is half a step of 16 bits from its values. */
static double half_steps(const float *weights, const float *x) {
    double bound = 0;
    for (size_t run = 0; run < COLS; run += 128) {
        double weights_peak = 0, weights_sum = 0, x_peak = 0, x_sum = 0;
        for (size_t col = run; col < run + 128; col++) {
            weights_peak = fmax(weights_peak, fabsf(weights[col]));
            weights_sum += fabsf(weights[col]);
            x_peak = fmax(x_peak, fabsf(x[col]));
            x_sum += fabsf(x[col]);
        }
        bound +=
            (weights_peak / 8191 * x_sum + fmax(x_peak / 24576, x_sum / 262016) * weights_sum) / 2;
    }
    return bound;
}

/* The error of summing in f32 grows with the terms, however they cancel. */
static void assert_product(const struct bench *bench, size_t t, size_t row, float actual) {
    const float *weights = bench->weights[row], *x = bench->inputs.values + t * COLS;
    double expected = 0, size = 0;
    for (size_t col = 0; col < COLS; col++) {
        expected += (double)weights[col] * x[col];
        size += fabs((double)weights[col] * x[col]);
    }
    const double bound = bench->tolerance * size + (bench->in_shorts ? half_steps(weights, x) : 0);
    if (isnan(expected) ? !isnan(actual) : !(fabs(actual - expected) <= bound))
        fail_msg("%s: input %zu, row %zu: %g for %g", bench->name, t, row, actual, expected);
}

static void assert_outputs(const struct bench *bench, float outputs[][2 * RQ_PANEL], size_t count) {
    for (size_t t = 0; t < count; t++)
        for (size_t row = 0; row < RQ_COUNT(outputs[t]); row++)
            if (row < ROWS)
                assert_product(bench, t, row, outputs[t][row]);
            else /* the padding goes on to the next product */
                assert_true(outputs[t][row] == 0);
}

static void assert_products_with(const struct bench *bench, const rq_cpu_kernels *kernels) {
    for (size_t t = 0; t < COUNT; t++) {
        const rq_inputs input = rq_inputs_from(bench->inputs, t, 1);
        kernels->round(&input);
    }
    static const size_t counts[] = {1, COUNT};
    for (size_t i = 0; i < RQ_COUNT(counts); i++) {
        const rq_inputs inputs = rq_inputs_from(bench->inputs, 0, counts[i]);
        float outputs[COUNT][2 * RQ_PANEL] = {0};
        for (size_t panel = 0; panel < bench->panels.count; panel++)
            kernels->products[bench->panels.kind](&bench->panels, panel, &inputs,
                                                  &outputs[0][panel * RQ_PANEL], 2 * RQ_PANEL);
        assert_outputs(bench, outputs, inputs.count);
    }
}

/* With a dot product of bytes where the processor has one, and without. NULL ends them. */
static const rq_cpu_kernels *const *all_kernels(void) {
    static const rq_cpu_kernels *const without[RQ_ISA_COUNT] = RQ_VARIANTS(NULL, &rq_cpu_kernels);
    static const rq_cpu_kernels *all[RQ_ISA_COUNT + 2];
    size_t count = 0;
    for (rq_isa isa = RQ_ISA_SCALAR; isa < RQ_ISA_COUNT && isa <= rq_isa_best(); isa++) {
        all[count++] = rq_cpu_kernels_for(isa);
        if (rq_isa_has_byte_dot(isa))
            all[count++] = without[isa];
    }
    return all;
}

/* As a prompt is multiplied, with these units or else in integers. */
static void multiply_pairs(const struct bench *bench, const rq_cpu_kernels *kernels,
                           const rq_units *units, float outputs[COUNT][2 * RQ_PANEL]) {
    const rq_device device = {.kernels = kernels, .prefill_units = units};
    for (size_t t = 0; t < COUNT; t++) {
        const rq_inputs input = rq_inputs_from(bench->inputs, t, 1);
        kernels->round(&input);
        rq_cpu_make_pairs(&device, &input);
    }
    for (size_t panel = 0; panel < bench->panels.count; panel++) {
        float results[COUNT][RQ_PANEL];
        rq_cpu_multiply_pairs(&device, &bench->panels, panel, &bench->inputs, results[0]);
        for (size_t t = 0; t < COUNT; t++)
            memcpy(&outputs[t][panel * RQ_PANEL], results[t], sizeof results[t]);
    }
}

/* AMD's tuning must change no bit. */
static void assert_products_in_shorts(struct bench bench, const rq_cpu_kernels *kernels) {
    float outputs[2][COUNT][2 * RQ_PANEL];
    for (size_t amd = 0; amd < 2; amd++) {
        bench.panels.tuned_for_amd = amd;
        multiply_pairs(&bench, kernels, NULL, outputs[amd]);
    }
    bench.in_shorts = true;
    assert_outputs(&bench, outputs[0], COUNT);
    for (size_t t = 0; t < COUNT; t++)
        for (size_t row = 0; row < ROWS; row++)
            assert_true(outputs[0][t][row] == outputs[1][t][row] ||
                        (isnan(outputs[0][t][row]) && isnan(outputs[1][t][row])));
}

static void assert_products_in_bf16(struct bench bench, const rq_cpu_kernels *kernels) {
    float outputs[COUNT][2 * RQ_PANEL];
    multiply_pairs(&bench, kernels, rq_bf16_units(), outputs);
    /* bf16 holds scaled floats and all inputs but the outliers. Other weights lose half a step. */
    if (rq_panel_is_integer(bench.panels.kind) || !kernels->add_outliers_rests)
        bench.tolerance = 0x1p-7;
    assert_outputs(&bench, outputs, COUNT);
}

static void assert_products(struct bench *bench) {
    for (const rq_cpu_kernels *const *kernels = all_kernels(); *kernels; kernels++) {
        for (size_t amd = 0; amd < 2; amd++) {
            bench->panels.tuned_for_amd = amd;
            assert_products_with(bench, *kernels);
        }
        if ((*kernels)->multiply_shorts && !rq_panel_is_integer(bench->panels.kind))
            assert_products_in_shorts(*bench, *kernels);
        if (rq_bf16_units())
            assert_products_in_bf16(*bench, *kernels);
    }
}

static void panels_hold_the_same_bits_in_as_many_bytes(void **state) {
    (void)state;
    for (size_t i = 0; i < RQ_COUNT(encodings); i++) {
        struct bench bench = open_bench(encodings[i]);
        const rq_band panel = rq_band_slice(&bench.band, 0, RQ_PANEL);
        if (panel.encoding.codec->gguf)
            assert_int_equal(bench.panels.panel_bytes, rq_band_part_bytes(&panel, 0));
        else
            assert_true(bench.panels.panel_bytes < rq_band_bytes(&panel) * 102 / 100);
        for (size_t row = 0; row < ROWS; row++) {
            float values[COLS];
            rq_panels_unpack_row(&bench.panels, row, values);
            assert_memory_equal(values, bench.weights[row], bench.cols * sizeof(float));
        }
        rq_arena_free(&bench.arena);
    }
}

/* FP4's two scales are multiplied in another order, so the last bit may differ. */
static void assert_dequantized(const struct bench *bench, const rq_cpu_kernels *kernels) {
    for (size_t block = 0; block < bench->cols / RQ_BLOCK; block++) {
        float columns[RQ_BLOCK][RQ_PANEL];
        kernels->dequantize(&bench->panels, 0, block, columns[0]);
        for (size_t row = 0; row < RQ_PANEL; row++) {
            const float *expected = &bench->weights[row][block * RQ_BLOCK];
            const float scale = rq_panel_outer_scale(
                bench->panels.kind, rq_panels_place(&bench->panels, row, block).header, row);
            float peak = 0;
            for (size_t k = 0; k < RQ_BLOCK; k++)
                peak = fmaxf(peak, fabsf(expected[k]));
            for (size_t k = 0; k < RQ_BLOCK; k++)
                if (!(fabsf(columns[k][row] * scale - expected[k]) <= 1e-6f * peak + 1e-36f))
                    fail_msg("%s: %g for %g", bench->name, columns[k][row] * scale, expected[k]);
        }
    }
}

static void blocks_dequantize_to_the_decoded_weights(void **state) {
    (void)state;
    for (size_t i = 0; i < RQ_COUNT(encodings); i++) {
        struct bench bench = open_bench(encodings[i]);
        for (const rq_cpu_kernels *const *kernels = all_kernels(); *kernels; kernels++)
            assert_dequantized(&bench, *kernels);
        rq_arena_free(&bench.arena);
    }
}

static void products_are_those_of_the_decoded_weights(void **state) {
    (void)state;
    for (size_t i = 0; i < RQ_COUNT(encodings); i++) {
        struct bench bench = open_bench(encodings[i]);
        assert_products(&bench);
        rq_arena_free(&bench.arena);
    }
}

/* Left in its block, an outlier would round its neighbours to nothing. */
static void outliers_take_their_own_columns(void **state) {
    (void)state;
    for (size_t i = 0; i < RQ_COUNT(encodings); i++) {
        struct bench bench = open_bench(encodings[i]);
        for (size_t at = 8; at < COUNT * COLS; at += 211)
            if (at % RQ_BLOCK != 7 && at % COLS < bench.cols)
                bench.inputs.values[at] = at % 2 ? 30001.5f : -70000.25f;
        assert_products(&bench);
        rq_arena_free(&bench.arena);
    }
}

static void a_nan_code_spoils_its_own_row(void **state) {
    (void)state;
    static const struct {
        const char *name;
        int part;
    } cases[] = {{"nvfp4", 1}, {"mxfp4", 1}, {"fp8:channel", 0}};
    for (size_t i = 0; i < RQ_COUNT(cases); i++) {
        struct bench bench = open_bench(cases[i].name);
        const rq_band row = rq_band_slice(&bench.band, 3, 1);
        ((uint8_t *)row.parts[cases[i].part])[5] = 0xFF;
        rq_decode(&row, bench.weights[3], RQ_ISA_SCALAR);
        memset(bench.panels.data, 0, bench.panels.count * bench.panels.panel_bytes);
        rq_panels_pack(&bench.panels, &bench.band);
        assert_products(&bench);
        rq_arena_free(&bench.arena);
    }
}

/* Every weight is the largest, or as small as an unscaled cast leaves it. The inputs are level, or
 * have all their size in one or three columns. */
static void sums_of_shorts_neither_overflow_nor_vanish(void **state) {
    (void)state;
    struct bench bench = open_bench("fp8:channel");
    for (size_t row = 0; row < ROWS; row++) {
        const rq_band own = rq_band_slice(&bench.band, row, 1);
        memset(own.parts[0], (const int[]){0x7E, 0xFE, 0x01}[row % 3], bench.cols);
        rq_decode(&own, bench.weights[row], RQ_ISA_SCALAR);
    }
    memset(bench.panels.data, 0, rq_panels_bytes(&bench.panels));
    rq_panels_pack(&bench.panels, &bench.band);
    for (size_t t = 0; t < COUNT; t++)
        for (size_t col = 0; col < bench.cols; col++)
            bench.inputs.values[t * COLS + col] =
                t % 3 && col % 128 >= t % 3 * 2 - 1 ? 0 : ldexpf(t % 2 ? -1 : 1, 4 * (int)t - 60);
    for (const rq_cpu_kernels *const *kernels = all_kernels(); *kernels; kernels++)
        if ((*kernels)->multiply_shorts)
            assert_products_in_shorts(bench, *kernels);
    rq_arena_free(&bench.arena);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(panels_hold_the_same_bits_in_as_many_bytes),
        cmocka_unit_test(blocks_dequantize_to_the_decoded_weights),
        cmocka_unit_test(sums_of_shorts_neither_overflow_nor_vanish),
        cmocka_unit_test(products_are_those_of_the_decoded_weights),
        cmocka_unit_test(outliers_take_their_own_columns),
        cmocka_unit_test(a_nan_code_spoils_its_own_row),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
