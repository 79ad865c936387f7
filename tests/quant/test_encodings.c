/* Each instruction set's encoders, decoders and statistics against the plain C reference. */
#include "tests/quant/cases.h"

#include "quant/grid/affine.h"
#include "quant/grid/offset.h"
#include "quant/stats.h"

static void skip_without_simd(void) {
    if (rq_isa_best() == RQ_ISA_SCALAR) {
        print_message("this CPU runs no SIMD variant\n");
        skip();
    }
}

static void check_encoders(rq_encoding encoding, size_t rows, size_t cols) {
    float *values = awkward_matrix(rows, cols);
    for (rq_method method = RQ_SEARCH; method <= RQ_RTN; method++)
        for (rq_isa isa = RQ_ISA_SCALAR + 1; isa <= rq_isa_best(); isa++) {
            /* Different fills, so that a byte that neither writes shows. */
            rq_band expected = new_band(encoding, rows, cols, 0x00);
            rq_band actual = new_band(encoding, rows, cols, 0xFF);
            rq_encode(&expected, values, method, RQ_ISA_SCALAR);
            rq_encode(&actual, values, method, isa);
            for (int part = 0; part < rq_part_count(actual.encoding); part++)
                if (memcmp(expected.parts[part], actual.parts[part],
                           rq_band_part_bytes(&actual, part)) != 0)
                    fail_msg("%s %s [%zu, %zu]: part %d", rq_isa_name(isa),
                             rq_encoding_label(encoding).text, rows, cols, part);
            free_band(&expected);
            free_band(&actual);
        }
    free(values);
}

static void encoders_give_the_same_bytes(void **state) {
    (void)state;
    skip_without_simd();
    for_each_case(check_encoders);
}

/* Random bytes reach codes and scales that no encoder of ours writes. */
static void check_decoders(rq_encoding encoding, size_t rows, size_t cols) {
    rq_random random = {cols};
    rq_band band = new_band(encoding, rows, cols, 0);
    for (int part = 0; part < rq_part_count(band.encoding); part++)
        for (size_t i = 0; i < rq_band_part_bytes(&band, part); i++)
            ((uint8_t *)band.parts[part])[i] = (uint8_t)rq_random_bits(&random);

    float *expected = calloc(rows * cols, sizeof(float));
    float *actual = calloc(rows * cols, sizeof(float));
    rq_decode(&band, expected, RQ_ISA_SCALAR);
    for (rq_isa isa = RQ_ISA_SCALAR + 1; isa <= rq_isa_best(); isa++) {
        memset(actual, 0x55, rows * cols * sizeof(float));
        for (size_t row = 0; row < rows; row += 5) {
            const rq_band slice = rq_band_slice(&band, row, 5);
            rq_decode(&slice, actual + row * cols, isa);
        }
        for (size_t i = 0; i < rows * cols; i++)
            if (isnan(expected[i]) ? !isnan(actual[i])
                                   : rq_float_bits(expected[i]) != rq_float_bits(actual[i]))
                fail_msg("%s %s [%zu, %zu]: value %zu", rq_isa_name(isa),
                         rq_encoding_label(encoding).text, rows, cols, i);
    }
    free(expected);
    free(actual);
    free_band(&band);
}

static void decoders_give_the_same_bits(void **state) {
    (void)state;
    skip_without_simd();
    for_each_case(check_decoders);
    static const size_t groups[] = {1, 5, 16, 24, 64, 384};
    for (size_t i = 0; i < RQ_COUNT(groups); i++)
        check_decoders(rq_affine_encoding((rq_lattice){.group = groups[i], .bits = 8}), 7, 257);
}

static void check_methods(rq_encoding encoding, size_t rows, size_t cols) {
    float *values = awkward_matrix(rows, cols);
    float *searched = round_trip(encoding, values, rows, cols, RQ_SEARCH);
    float *plain = round_trip(encoding, values, rows, cols, RQ_RTN);
    for (size_t at = 0; at < rows * cols; at += cols) {
        rq_stats search = {0}, rtn = {0};
        rq_measure(&search, values + at, searched + at, 1, cols, RQ_ISA_SCALAR);
        rq_measure(&rtn, values + at, plain + at, 1, cols, RQ_ISA_SCALAR);
        assert_true(search.noise <= rtn.noise * 1.0001);
        /* Four levels from one extreme to the other can all lie far from a row's bulk. */
        assert_true((rq_lattice_of(encoding).bits == 2 ? search : rtn).noise <= rtn.signal);
    }
    free(values);
    free(searched);
    free(plain);
}

static void search_is_never_worse_than_rtn_nor_rtn_than_zeros(void **state) {
    (void)state;
    for_each_case(check_methods);
}

static void a_scale_past_f16_decodes_to_no_number(void **state) {
    (void)state;
    static const char *const narrow[] = {"int8", "int4", "unary", "f16"};
    const float values[64] = {1, 3e38f, -3e38f, [40] = 2};
    for (size_t i = 0; i < RQ_COUNT(narrow); i++) {
        float *decoded = round_trip(encoding_named(narrow[i]), values, 1, 64, RQ_SEARCH);
        assert_false(isfinite(rq_peak(decoded, 64, RQ_ISA_SCALAR)));
        free(decoded);
    }
}

/* On the way up, each of the sums that a search takes overflows in turn. */
static void check_large_values(rq_encoding encoding, void *context) {
    (void)context;
    if (!encoding.codec->gguf)
        return;
    enum { COLS = 256 };
    for (int exponent = 10; exponent < 128; exponent += 3)
        for (int sign = -1; sign <= 1; sign += 2) {
            const float peak = ldexpf((float)sign, exponent);
            const float values[COLS] = {1, peak, peak / 2, [40] = 2};
            float *decoded = round_trip(encoding, values, 1, COLS, RQ_SEARCH);
            if (isfinite(rq_peak(decoded, COLS, RQ_ISA_SCALAR)))
                assert_true(exponent < 30 && fabsf(decoded[1] / peak - 1) < 0.15f);
            else
                assert_true(exponent > 15);
            free(decoded);
        }
}

static void blocks_never_clip_a_value_past_f16(void **state) {
    (void)state;
    for_each_encoding(check_large_values, NULL);
}

static void statistics_have_the_same_bits(void **state) {
    (void)state;
    skip_without_simd();
    enum { ROWS = 24, COLS = 203 };
    float *values = awkward_matrix(ROWS, COLS);
    float *decoded = round_trip(encoding_named("int4"), values, ROWS, COLS, RQ_SEARCH);
    for (rq_isa isa = RQ_ISA_SCALAR + 1; isa <= rq_isa_best(); isa++)
        for (size_t at = 0; at < (size_t)ROWS * COLS; at += COLS) {
            rq_stats expected = {0}, actual = {0};
            rq_measure(&expected, values + at, decoded + at, 1, COLS, RQ_ISA_SCALAR);
            rq_measure(&actual, values + at, decoded + at, 1, COLS, isa);
            assert_true(expected.signal == actual.signal && expected.noise == actual.noise);
            assert_true(expected.max_abs_error == actual.max_abs_error);
            assert_true(rq_peak(values + at, COLS, RQ_ISA_SCALAR) ==
                        rq_peak(values + at, COLS, isa));
        }
    free(values);
    free(decoded);
}

/* The sizes reach past both ends of what f32 can square. */
static void rough_statistics_are_close_at_any_size(void **state) {
    (void)state;
    enum { COUNT = 1003 };
    rq_random random = {1};
    float values[COUNT], decoded[COUNT];
    for (int exponent = -140; exponent < 125; exponent += 5) {
        for (size_t k = 0; k < COUNT; k++) {
            values[k] = ldexpf(rq_random_normal(&random), exponent);
            decoded[k] = exponent % 2 ? values[k] : values[k] * 1.01f;
        }
        rq_stats exact = {0}, plain = {0};
        rq_measure(&exact, values, decoded, 1, COUNT, RQ_ISA_SCALAR);
        rq_measure_roughly(&plain, values, decoded, COUNT, RQ_ISA_SCALAR);
        assert_true(fabs(plain.signal - exact.signal) <= 1e-6 * exact.signal);
        assert_true(fabs(plain.noise - exact.noise) <= 1e-6 * exact.noise);
        for (rq_isa isa = RQ_ISA_SCALAR; isa <= rq_isa_best(); isa++) {
            rq_stats actual = {0};
            rq_measure_roughly(&actual, values, decoded, COUNT, isa);
            assert_true(actual.signal == plain.signal && actual.noise == plain.noise);
            assert_true(actual.max_abs_error == exact.max_abs_error);
        }
    }
}

static void a_nan_anywhere_reaches_the_statistics(void **state) {
    (void)state;
    for (rq_isa isa = RQ_ISA_SCALAR; isa <= rq_isa_best(); isa++)
        for (size_t at = 0; at < 40; at++) {
            float clean[40] = {1}, spoilt[40] = {1};
            spoilt[at] = NAN;
            rq_stats stats = {0};
            rq_measure(&stats, clean, spoilt, 1, 40, isa);
            assert_true(isnan(rq_sqnr_db(&stats)) && isnan(rq_max_abs_error(&stats)));
            rq_stats rough = {0};
            rq_measure_roughly(&rough, clean, spoilt, 40, isa);
            assert_true(isnan(rq_sqnr_db(&rough)));
            assert_true(isnan(rq_peak(spoilt, 40, isa)));
        }
}

static void streams_of_every_width_are_spread_and_gathered(void **state) {
    (void)state;
    rq_random random = {1};
    for (unsigned bits = 2; bits <= 8; bits++) {
        uint8_t codes[32], spread[32], *stream = calloc(4, bits);
        for (size_t k = 0; k < 32; k++) {
            codes[k] = (uint8_t)(rq_random_bits(&random) % (1U << bits));
            for (size_t bit = 0, at = k * bits; bit < bits; bit++, at++)
                stream[at / 8] |= (uint8_t)((codes[k] >> bit & 1) << at % 8);
        }
        rq_spread_block(spread, stream, bits);
        assert_memory_equal(spread, codes, sizeof codes);
        for (size_t i = 0; i < 4; i++) {
            uint64_t word;
            memcpy(&word, codes + 8 * i, sizeof word);
            word = rq_gather_codes(word, bits);
            assert_memory_equal(&word, stream + i * bits, bits);
        }
        free(stream);
    }
}

static void check_names(rq_encoding encoding, void *context) {
    (void)context;
    assert_true(rq_encoding_equal(encoding_named(rq_encoding_label(encoding).text), encoding));
    assert_true(
        rq_encoding_equal(encoding_named(rq_encoding_short_label(encoding).text), encoding));
    const bool is_plain = encoding.codec == &rq_plain;
    assert_non_null(strstr(rq_writable_names().text,
                           is_plain ? rq_encoding_label(encoding).text : encoding.codec->name));
}

static void names_are_exact(void **state) {
    (void)state;
    assert_string_equal(rq_encoding_label(encoding_named("int8")).text, "int8:g128");
    assert_string_equal(rq_encoding_label(encoding_named("int4")).text, "int4:g64");
    assert_string_equal(rq_encoding_label(encoding_named("unary")).text, "unary:15");
    assert_string_equal(rq_encoding_label(encoding_named("INT4:SYM")).text, "int4:g128:sym");
    assert_string_equal(rq_encoding_label(encoding_named("gguf:q4_k")).text, "gguf:Q4_K");
    assert_string_equal(rq_encoding_short_label(encoding_named("int4:g64")).text, "int4");
    assert_string_equal(rq_encoding_label(encoding_named("int4:bf16")).text, "int4:g64:bf16");
    assert_string_equal(rq_encoding_label(encoding_named("int8:offset")).text, "int8:g64:offset");
    for_each_encoding(check_names, NULL);

    static const char *const wrong[] = {"",
                                        "int4:",
                                        "int4:64",
                                        "int4:g48",
                                        "int4:g64x",
                                        "int8:g4294967328",
                                        "unary:0",
                                        "unary:256",
                                        "fp8:1",
                                        "f8_e4m3",
                                        "unary:4294967297",
                                        "plain",
                                        "gguf",
                                        "gguf:F16",
                                        "affine",
                                        "int8:sym",
                                        "nvfp4:g16",
                                        "fp8:bf16",
                                        "int4:asym:bf16",
                                        "int4:bf16:sym"};
    rq_encoding encoding;
    rq_error error;
    for (size_t i = 0; i < RQ_COUNT(wrong); i++)
        assert_false(rq_encoding_parse(wrong[i], &encoding, &error));
    /* Neither the list nor the message that holds it is cut short. */
    assert_non_null(strstr(error.message, "M is 1 to 255)"));
}

static void candidates_are_all_listed_and_writable(void **state) {
    (void)state;
    for (rq_purpose purpose = 0; purpose < RQ_PURPOSES; purpose++) {
        const rq_candidates candidates = rq_candidates_for(purpose);
        assert_in_range(candidates.count, 1, RQ_MAX_CANDIDATES - 1);
        for (size_t i = 0; i < candidates.count; i++) {
            const rq_encoding encoding = candidates.encodings[i];
            check_names(encoding, NULL);
            assert_true(rq_encoding_is_writable(encoding));
            assert_true(purpose != RQ_FOR_CARRYING ||
                        (encoding.codec->set_grid && encoding.codec->read_codes));
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(encoders_give_the_same_bytes),
        cmocka_unit_test(decoders_give_the_same_bits),
        cmocka_unit_test(search_is_never_worse_than_rtn_nor_rtn_than_zeros),
        cmocka_unit_test(a_scale_past_f16_decodes_to_no_number),
        cmocka_unit_test(blocks_never_clip_a_value_past_f16),
        cmocka_unit_test(statistics_have_the_same_bits),
        cmocka_unit_test(rough_statistics_are_close_at_any_size),
        cmocka_unit_test(a_nan_anywhere_reaches_the_statistics),
        cmocka_unit_test(streams_of_every_width_are_spread_and_gathered),
        cmocka_unit_test(names_are_exact),
        cmocka_unit_test(candidates_are_all_listed_and_writable),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
