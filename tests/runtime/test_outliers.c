/* The integer products on inputs with outliers, against the plain C product, which rounds none. */
#include "tests/unit.h"

#include "base/random.h"
#include "runtime/cpu/device.h"

enum { COLS = 1100, COUNT = 15 }; /* ragged in groups, in unpacked runs, and in tiles */

static const char *const encodings[] = {"int8:g32", "int8:g128", "int4:g64", "int4:g32:sym",
                                        "int3:g32", "int5:g64",  "int6:g128"};

struct bench {
    rq_arena arena;
    rq_random random;
    rq_panels panels;
    rq_inputs inputs;
};

static float *input_of(const struct bench *bench, size_t t) {
    return rq_inputs_from(bench->inputs, t, 1).values;
}

static struct bench open_bench(const char *encoding) {
    struct bench bench = {.panels = rq_panels_for(encoding_named(encoding), RQ_PANEL, COLS)};
    rq_error error;
    float *weights = rq_arena_buffer(&bench.arena, RQ_PANEL, COLS * sizeof(float), &error);
    for (size_t row = 0; row < RQ_PANEL; row++)
        for (size_t col = 0; col < COLS; col++)
            weights[row * COLS + col] = rq_random_normal(&bench.random);
    rq_band band = new_band(encoding_named(encoding), RQ_PANEL, COLS, 0);
    rq_encode(&band, weights, RQ_RTN, RQ_ISA_SCALAR);
    bench.panels.data = rq_arena_buffer(&bench.arena, 1, bench.panels.panel_bytes, &error);
    rq_panels_pack(&bench.panels, &band);
    free_band(&band);
    assert_true(rq_cpu_allocate_inputs(&bench.inputs, COUNT, COLS, &bench.arena, &error));
    for (size_t t = 0; t < COUNT; t++)
        for (size_t col = 0; col < COLS; col++)
            input_of(&bench, t)[col] = rq_random_normal(&bench.random);
    return bench;
}

static void multiply(const struct bench *bench, rq_isa isa, float outputs[COUNT][RQ_PANEL]) {
    const rq_cpu_kernels *kernels = rq_cpu_kernels_for(isa);
    for (size_t t = 0; t < COUNT; t++) {
        const rq_inputs input = rq_inputs_from(bench->inputs, t, 1);
        kernels->round(&input);
    }
    kernels->products[bench->panels.kind](&bench->panels, 0, &bench->inputs, outputs[0], RQ_PANEL);
}

/* `share` is of the deviation of the outputs that ordinary inputs give. */
static void assert_error_below(const struct bench *bench, double share) {
    float expected[COUNT][RQ_PANEL], actual[COUNT][RQ_PANEL];
    multiply(bench, RQ_ISA_SCALAR, expected);
    for (rq_isa isa = RQ_ISA_SCALAR + 1; isa <= rq_isa_best(); isa++) {
        multiply(bench, isa, actual);
        for (size_t t = 0; t < COUNT; t++)
            for (size_t row = 0; row < RQ_PANEL; row++)
                if (!(fabsf(actual[t][row] - expected[t][row]) < share * sqrt(COLS)))
                    fail_msg("%s: input %zu, row %zu: %g for %g", rq_isa_name(isa), t, row,
                             actual[t][row], expected[t][row]);
    }
}

/* Input t gets t + 1 of them, of unlike sizes, and some side by side. */
static void outliers_leave_the_error_of_ordinary_inputs(void **state) {
    (void)state;
    static const float sizes[] = {1000, -30000, 150, -1000};
    for (size_t i = 0; i < RQ_COUNT(encodings); i++) {
        struct bench bench = open_bench(encodings[i]);
        for (size_t t = 0; t < COUNT; t++)
            for (size_t k = 0, col = COLS - 1; k <= t; k++) {
                input_of(&bench, t)[col] = sizes[k % RQ_COUNT(sizes)];
                col = k % 3 || !col ? rq_random_bits(&bench.random) % COLS : col - 1;
            }
        assert_error_below(&bench, 0.025);
        rq_arena_free(&bench.arena);
    }
}

static void ordinary_inputs_have_none(void **state) {
    (void)state;
    struct bench bench = open_bench("int8:g32");
    assert_error_below(&bench, 0.025);
    for (size_t t = 0; t < COUNT; t++)
        assert_true(rq_inputs_from(bench.inputs, t, 1).outliers->value == 0);
    rq_arena_free(&bench.arena);
}

/* Each limit here uncovers more of them, until the list is full. */
static void a_list_never_outgrows_its_room(void **state) {
    (void)state;
    struct bench bench = open_bench("int4:g64");
    for (size_t t = 0; t < COUNT; t++)
        for (size_t col = 0; col < COLS; col++)
            input_of(&bench, t)[col] = exp2f(-(float)(col * 37 % COLS) / (float)(t + 1));
    assert_error_below(&bench, 0.002);
    for (size_t t = 0; t < COUNT; t++) {
        size_t length = 0;
        while (rq_inputs_from(bench.inputs, t, 1).outliers[length].value != 0)
            length++;
        assert_true(length < bench.inputs.stride * RQ_OUTLIERS_A_BLOCK);
    }
    rq_arena_free(&bench.arena);
}

static void what_is_not_finite_still_shows(void **state) {
    (void)state;
    struct bench bench = open_bench("int8:g32");
    for (size_t t = 0; t < COUNT; t++) {
        input_of(&bench, t)[70] = 1000;
        input_of(&bench, t)[10 * t + 1] = t % 2 ? NAN : INFINITY;
    }
    for (rq_isa isa = RQ_ISA_SCALAR; isa <= rq_isa_best(); isa++) {
        float outputs[COUNT][RQ_PANEL];
        multiply(&bench, isa, outputs);
        for (size_t t = 0; t < COUNT; t++)
            assert_false(isfinite(outputs[t][0]));
    }
    rq_arena_free(&bench.arena);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(outliers_leave_the_error_of_ordinary_inputs),
        cmocka_unit_test(ordinary_inputs_have_none),
        cmocka_unit_test(a_list_never_outgrows_its_room),
        cmocka_unit_test(what_is_not_finite_still_shows),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
