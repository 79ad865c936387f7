/* Products of bf16 panels, against plain loops in f64. */
#include "tests/unit.h"

#include "base/random.h"
#include "formats/view.h"
#include "runtime/cpu/device.h"

enum { ROWS = 301, COLS = 1100, COUNT = 35 }; /* two bands, and ragged in every way */

static float weights[ROWS * COLS], inputs[COUNT * COLS], outputs[COUNT * ROWS];

static void fill(float *values, size_t count) {
    static rq_random generator;
    for (size_t i = 0; i < count; i++)
        values[i] = (float)rq_random_uniform(&generator) - 0.5f;
}

static void round_to_bf16(float *values, size_t count) {
    for (size_t i = 0; i < count; i++)
        values[i] = rq_bf16_to_float(rq_float_to_bf16(values[i]));
}

static void check_backend(const rq_backend *backend, const char *encoding, bool rounds_inputs) {
    static float held[ROWS * COLS];
    rq_error error;
    fill(weights, RQ_COUNT(weights));
    fill(inputs, RQ_COUNT(inputs));
    rq_band band = new_band(encoding_named(encoding), ROWS, COLS, 0);
    rq_encode(&band, weights, RQ_RTN, rq_isa_best());
    rq_decode(&band, weights, RQ_ISA_SCALAR);
    round_to_bf16(weights, RQ_COUNT(weights));

    const rq_tensor tensor = rq_tensor_in_memory(&(rq_tensor){.name = "weight"}, &band);
    rq_device *device = backend->open(NULL, 0, NULL, &error);
    const rq_matrix *matrix = backend->load_matrix(device, &tensor, &error);
    assert_non_null(matrix);
    assert_true(backend->checks.dequantize(device, matrix, 0, ROWS, held, &error));
    assert_memory_equal(held, weights, sizeof held);
    assert_true(backend->checks.multiply(device, matrix, inputs, COUNT, outputs, &error));
    backend->close(device);
    free_band(&band);

    if (rounds_inputs)
        round_to_bf16(inputs, RQ_COUNT(inputs));
    for (size_t t = 0; t < COUNT; t++)
        for (size_t row = 0; row < ROWS; row++) {
            double sum = 0;
            for (size_t col = 0; col < COLS; col++)
                sum += (double)inputs[t * COLS + col] * weights[row * COLS + col];
            assert_true(fabs(outputs[t * ROWS + row] - sum) < 5e-5);
        }
}

static void the_bf16_back_end_rounds_both_factors(void **state) {
    (void)state;
    static const char *const encodings[] = {"bf16", "f32", "f16", "int4:g64", "int8:g32", "fp8"};
    assert_true(!rq_bf16_backend() == !rq_bf16_units());
    for (size_t i = 0; rq_bf16_backend() && i < RQ_COUNT(encodings); i++)
        check_backend(rq_bf16_backend(), encodings[i], true);
}

static void the_cpu_back_end_keeps_its_inputs(void **state) {
    (void)state;
    const rq_isa best = rq_isa_best();
    for (rq_isa isa = RQ_ISA_SCALAR; isa <= best; isa++) {
        setenv("REQUANT_ISA", rq_isa_name(isa), true);
        check_backend(&rq_cpu_backend, "bf16", false);
        assert_true(isa > RQ_ISA_SCALAR || !rq_bf16_backend());
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_bf16_back_end_rounds_both_factors),
        cmocka_unit_test(the_cpu_back_end_keeps_its_inputs),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
