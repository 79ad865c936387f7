/* What other engines need of the scales that we choose, and how far those scales reach. */
#include "tests/quant/cases.h"

#include "convert/evidence/weighted.h"
#include "quant/fp4/fp4.h"
#include "quant/stats.h"

typedef void band_check(const rq_band *band, const float *values);

static void encode_weighted(const rq_band *band, const float *values) {
    float *importance = malloc(band->cols * sizeof *importance);
    for (size_t k = 0; k < band->cols; k++)
        importance[k] = (float)(1 + k * k % 37);
    rq_scratch scratch = {0};
    rq_error error;
    assert_true(rq_encode_weighted(band, values, importance, 0, &scratch, &error));
    rq_scratch_free(&scratch);
    free(importance);
}

/* By both methods, and then by the rounder that calibration uses. */
static void check_each_way(rq_encoding encoding, size_t rows, size_t cols, band_check *check) {
    float *values = awkward_matrix(rows, cols);
    rq_band band = new_band(encoding, rows, cols, 0);
    for (rq_method method = RQ_SEARCH; method <= RQ_RTN; method++) {
        rq_encode(&band, values, method, rq_isa_best());
        check(&band, values);
    }
    encode_weighted(&band, values);
    check(&band, values);
    free_band(&band);
    free(values);
}

static bool bf16_holds(float x) {
    return isfinite(x) && rq_bf16_to_float(rq_float_to_bf16(x)) == x;
}

static void assert_both_halves_hold_the_scales(const rq_band *band, const float *values) {
    (void)values;
    const bool is_f32 = band->encoding.codec == &rq_fp8_channel;
    for (size_t i = 0; i < rq_band_part_bytes(band, 1) / (is_f32 ? 4 : 2); i++) {
        const float x =
            is_f32 ? *rq_fp8_row_scale(band, i) : rq_f16_to_float(((uint16_t *)band->parts[1])[i]);
        assert_true(bf16_holds(x) && rq_round_to_f16(x) == x);
    }
}

static void check_twin(rq_encoding encoding, size_t rows, size_t cols) {
    const rq_codec *twin =
        encoding.codec == &rq_fp8_channel ? encoding.codec : encoding.codec->for_bf16;
    if (twin)
        check_each_way((rq_encoding){twin, encoding.option}, rows, cols,
                       assert_both_halves_hold_the_scales);
}

static void bf16_and_f16_hold_the_scales_of_twins_and_of_fp8_rows(void **state) {
    (void)state;
    for_each_case(check_twin);
}

static void assert_zero_points_are_whole(const rq_band *band, const float *values) {
    (void)values;
    for (size_t row = 0; row < band->rows; row++)
        for (size_t col = 0; col < band->cols; col += band->encoding.option) {
            const rq_grid grid = band->encoding.codec->grid(band, row, col);
            const float zero = grid.scale > 0 ? rintf(-grid.lowest / grid.scale) : 0;
            assert_true(bf16_holds(grid.scale) && grid.scale >= 0);
            assert_true(zero >= 0 && zero <= 15 && -(double)zero * grid.scale == grid.lowest);
        }
}

static void check_zero_points(rq_encoding encoding, size_t rows, size_t cols) {
    if (encoding.codec == &rq_int4_asymmetric)
        check_each_way(encoding, rows, cols, assert_zero_points_are_whole);
}

static void an_asymmetric_offset_is_a_whole_zero_point_times_the_scale(void **state) {
    (void)state;
    for_each_case(check_zero_points);
}

static void assert_fp4_suits_engines(const rq_band *band, const float *values) {
    (void)values;
    float *decoded = malloc(band->rows * band->cols * sizeof *decoded);
    rq_decode(band, decoded, RQ_ISA_SCALAR);
    for (size_t i = 0; i < band->rows * band->cols; i++)
        assert_true(bf16_holds(decoded[i]));
    free(decoded);
    const bool has_global = rq_fp4_has_global(band);
    for (size_t i = 0; i < rq_band_part_bytes(band, 1); i++) /* normal, positive numbers */
        assert_in_range(rq_fp4_scale_codes(band, 0)[i], has_global ? 8 : 1, has_global ? 126 : 254);
    for (size_t row = 0; has_global && row < band->rows; row++)
        assert_true(*rq_fp4_global(band, row) == *rq_fp4_global(band, 0));
}

static void check_fp4(rq_encoding encoding, size_t rows, size_t cols) {
    if (encoding.codec == &rq_nvfp4 || encoding.codec == &rq_mxfp4)
        check_each_way(encoding, rows, cols, assert_fp4_suits_engines);
}

static void fp4_has_normal_scales_and_values_that_bf16_holds(void **state) {
    (void)state;
    for_each_case(check_fp4);
}

/* Rounding what was decoded, under the same scales, changes no value. */
static void check_rounding_again(rq_encoding encoding, size_t rows, size_t cols) {
    if (encoding.codec->gguf || encoding.codec->trellis)
        return;
    float *values = awkward_matrix(rows, cols), *again = malloc(rows * cols * sizeof *again);
    rq_band band = new_band(encoding, rows, cols, 0);
    rq_encode(&band, values, RQ_SEARCH, rq_isa_best());
    rq_decode(&band, values, rq_isa_best());
    rq_round(&band, values, rq_isa_best());
    rq_decode(&band, again, rq_isa_best());
    for (size_t i = 0; i < rows * cols; i++)
        if (again[i] != values[i])
            fail_msg("%s: %a became %a", rq_encoding_label(encoding).text, values[i], again[i]);
    free_band(&band);
    free(values);
    free(again);
}

static void decoded_values_round_to_themselves(void **state) {
    (void)state;
    for_each_case(check_rounding_again);
}

/* Within its range an encoding is as good at any size. Beyond it, it must not clip unnoticed. */
static void every_size_is_kept_or_decodes_to_no_number(void **state) {
    (void)state;
    static const struct {
        const char *name;
        int least, most; /* exponents */
        double db;
    } ranges[] = {
        {"nvfp4", -120, 125, 21},       {"mxfp4", -122, 124, 18},
        {"fp8:channel", -26, 125, 31},  {"int4:asym", -18, 13, 19},
        {"int2", -18, 13, 9},           {"int8:offset", -14, 13, 43},
        {"int4:bf16", -18, 13, 21},     {"int8:bf16", -14, 20, 43},
        {"int4:sym:bf16", -18, 13, 19}, {"int8:offset:bf16", -14, 13, 43},
    };
    enum { ROWS = 4, COLS = 256, COUNT = ROWS * COLS };
    for (size_t i = 0; i < RQ_COUNT(ranges); i++)
        for (int exponent = -160; exponent <= 126; exponent++) {
            rq_random random = {1};
            float values[COUNT];
            for (size_t k = 0; k < COUNT; k++)
                values[k] = ldexpf(fmaxf(fminf(rq_random_normal(&random), 3.9f), -3.9f), exponent);
            float *decoded =
                round_trip(encoding_named(ranges[i].name), values, ROWS, COLS, RQ_SEARCH);
            double signal = 0, noise = 0;
            for (size_t k = 0; k < COUNT; k++) {
                signal += pow(values[k], 2);
                noise += pow((double)values[k] - decoded[k], 2);
            }
            const bool is_close = noise <= signal * pow(10, -ranges[i].db / 10);
            if (exponent < ranges[i].least  ? !(noise <= signal)
                : exponent > ranges[i].most ? !is_close && isfinite(noise)
                                            : !is_close)
                fail_msg("%s at 2^%d: %.1f dB", ranges[i].name, exponent,
                         10 * log10(signal / noise));
            free(decoded);
        }
}

static void a_shared_peak_sets_the_global_scale_of_every_band(void **state) {
    (void)state;
    const float values[RQ_NVFP4_BLOCK] = {0.01f, -0.02f};
    rq_band band = new_band(encoding_named("nvfp4"), 1, RQ_NVFP4_BLOCK, 0);
    rq_encode_under(&band, values, 7, RQ_SEARCH, rq_isa_best());
    assert_true(*rq_fp4_global(&band, 0) == 256); /* 7 is 4 · 448 / 256 */
    rq_encode_under(&band, values, 7.01f, RQ_SEARCH, rq_isa_best());
    assert_true(*rq_fp4_global(&band, 0) == 128);
    free_band(&band);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bf16_and_f16_hold_the_scales_of_twins_and_of_fp8_rows),
        cmocka_unit_test(an_asymmetric_offset_is_a_whole_zero_point_times_the_scale),
        cmocka_unit_test(fp4_has_normal_scales_and_values_that_bf16_holds),
        cmocka_unit_test(decoded_values_round_to_themselves),
        cmocka_unit_test(every_size_is_kept_or_decodes_to_no_number),
        cmocka_unit_test(a_shared_peak_sets_the_global_scale_of_every_band),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
