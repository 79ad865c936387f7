/* Encodings in the CPU's panels, against their reference decoder. The blocks are random bytes,
 * so every code and multiple is met, and the inputs are ones that rounding leaves as they are. */
#include "tests/unit.h"

#include "base/random.h"
#include "quant/fp4/fp4.h"
#include "quant/gguf/gguf.h"
#include "runtime/cpu/device.h"

enum { ROWS = RQ_PANEL + 5, COLS = 1280, COUNT = 15 }; /* ragged in panels, stretches and tiles */

static const char *const encodings[] = {"gguf:Q2_K", "gguf:Q3_K",   "gguf:Q4_K",   "gguf:Q5_K",
                                        "gguf:Q6_K", "gguf:IQ4_NL", "gguf:IQ4_XS", "gguf:Q4_0",
                                        "gguf:Q4_1", "gguf:Q5_0",   "gguf:Q5_1",   "gguf:Q8_0",
                                        "nvfp4",     "mxfp4",       "fp8:channel", "int8:offset"};

struct bench {
    const char *name;
    rq_arena arena;
    rq_random random;
    size_t cols; /* that the matrix has; inputs and weights are zeros from there to COLS */
    rq_band band;
    rq_panels panels;
    rq_inputs inputs;
    float (*weights)[COLS];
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

/* Scales stay far enough from f32's limits that sums are finite. */
static void draw_row(struct bench *bench, const rq_band *band, size_t row) {
    const rq_band own = rq_band_slice(band, row, 1);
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
                bytes[i] = part ? byte % 160 : row == 0 && byte % 8 ? 0x77 : byte;
        }
    }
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
    struct bench bench = {name, .cols = cols, .panels = rq_panels_for(encoding, ROWS, cols)};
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

/* The error of summing in f32 grows with the terms, however they cancel. */
static void assert_product(const struct bench *bench, size_t t, size_t row, float actual) {
    const float *weights = bench->weights[row], *x = bench->inputs.values + t * COLS;
    double expected = 0, size = 0;
    for (size_t col = 0; col < COLS; col++) {
        expected += (double)weights[col] * x[col];
        size += fabs((double)weights[col] * x[col]);
    }
    if (isnan(expected) ? !isnan(actual) : !(fabs(actual - expected) <= 2e-6 * size))
        fail_msg("%s: input %zu, row %zu: %g for %g", bench->name, t, row, actual, expected);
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
        for (size_t t = 0; t < inputs.count; t++)
            for (size_t row = 0; row < RQ_COUNT(outputs[t]); row++)
                if (row < ROWS)
                    assert_product(bench, t, row, outputs[t][row]);
                else /* the padding goes on to the next product */
                    assert_true(outputs[t][row] == 0);
    }
}

/* With a dot product of bytes where the processor has one, and without. */
static void assert_products(const struct bench *bench) {
    static const rq_cpu_kernels *const without[RQ_ISA_COUNT] = RQ_VARIANTS(NULL, &rq_cpu_kernels);
    for (rq_isa isa = RQ_ISA_SCALAR; isa < RQ_ISA_COUNT && isa <= rq_isa_best(); isa++) {
        assert_products_with(bench, rq_cpu_kernels_for(isa));
        if (rq_isa_has_byte_dot(isa))
            assert_products_with(bench, without[isa]);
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

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(panels_hold_the_same_bits_in_as_many_bytes),
        cmocka_unit_test(products_are_those_of_the_decoded_weights),
        cmocka_unit_test(outliers_take_their_own_columns),
        cmocka_unit_test(a_nan_code_spoils_its_own_row),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
