/* A trellis's rotation and search, and its panels, on each instruction set. */
#include "tests/unit.h"

#include "base/random.h"
#include "quant/trellis/rotation.h"
#include "quant/trellis/search.h"
#include "runtime/cpu/device.h"

static const rq_codec *const codecs[] = {&rq_trellis2, &rq_trellis3, &rq_trellis4, &rq_trellis5,
                                         &rq_trellis6};

static float *normal_values(rq_arena *arena, size_t count) {
    rq_random random = {count};
    float *values = rq_arena_buffer(arena, count, sizeof *values, &(rq_error){0});
    for (size_t i = 0; i < count; i++)
        values[i] = rq_random_normal(&random);
    return values;
}

static void rotations_have_the_same_bits_and_are_undone(void **state) {
    (void)state;
    static const size_t widths[] = {1, 3, 255, 256, 257, 512, 1023, 1024, 2049, 4096, 11008};
    for (size_t i = 0; i < RQ_COUNT(widths); i++) {
        const size_t width = widths[i];
        rq_arena arena = {0};
        float *row = normal_values(&arena, 6 * width), *factors = row + width;
        float *expected = row + 2 * width, *actual = row + 4 * width;
        for (rq_isa isa = RQ_ISA_SCALAR; isa <= rq_isa_best(); isa++) {
            float *results = isa == RQ_ISA_SCALAR ? expected : actual;
            rq_rotate(results, row, factors, width, isa);
            rq_unrotate(memcpy(results + width, results, width * sizeof(float)), width, isa);
            assert_memory_equal(results, expected, 2 * width * sizeof(float));
        }
        for (size_t k = 0; k < width; k++)
            assert_true(fabsf(expected[width + k] - row[k] * factors[k]) < 1e-5f);
        rq_arena_free(&arena);
    }
}

static void draw_words(uint32_t *words, size_t count, rq_random *random) {
    for (size_t i = 0; i < count; i++)
        words[i] = (uint32_t)rq_random_bits(random);
}

/* Only a search that closes the ring gets the levels on both sides of the seam. */
static void a_ring_is_found_again_from_its_levels(void **state) {
    (void)state;
    for (size_t c = 0; c < RQ_COUNT(codecs); c++) {
        const rq_trellis *trellis = codecs[c]->trellis;
        rq_arena arena = {0};
        rq_search *search = rq_arena_buffer(&arena, 1, rq_search_bytes(trellis), &(rq_error){0});
        rq_random random = {c};
        uint32_t words[RQ_MAX_STREAM_WORDS];
        float levels[RQ_SEARCHED][RQ_STREAM], found[RQ_STREAM];
        for (size_t i = 0; i < RQ_SEARCHED; i++) {
            draw_words(words, RQ_MAX_STREAM_WORDS, &random);
            rq_stream_levels(trellis, words, RQ_STREAM, levels[i]);
            for (size_t place = 0; place < RQ_STREAM; place++)
                search->targets[place][i] =
                    rq_search_target(trellis, levels[i][rq_ring_column(place)]);
        }
        rq_search_rings(trellis, search, RQ_SEARCHED, rq_isa_best());
        for (size_t i = 0; i < RQ_SEARCHED; i++) {
            rq_store_ring(trellis, search, i, words);
            rq_stream_levels(trellis, words, RQ_STREAM, found);
            float squares = 0;
            for (size_t k = 0; k < RQ_STREAM; k++)
                squares += (found[k] - levels[i][k]) * (found[k] - levels[i][k]);
            /* At six bits, several paths can have the same levels all through the first pass. */
            assert_true(squares <= (trellis->bits < 6 ? 0 : 4));
        }
        rq_arena_free(&arena);
    }
}

/* Costs come nearest to their limit where no path can follow the targets. */
static void searches_agree_on_the_wildest_targets(void **state) {
    (void)state;
    enum { COUNT = 3 };
    for (size_t c = 0; c < RQ_COUNT(codecs); c++) {
        const rq_trellis *trellis = codecs[c]->trellis;
        rq_arena arena = {0};
        rq_search *search = rq_arena_buffer(&arena, 1, rq_search_bytes(trellis), &(rq_error){0});
        rq_random random = {c};
        for (size_t place = 0; place < RQ_STREAM; place++) {
            const float wild[COUNT] = {INFINITY, place % 2 ? NAN : 1e9f,
                                       80 * rq_random_normal(&random)};
            for (size_t i = 0; i < COUNT; i++)
                search->targets[place][i] = rq_search_target(trellis, wild[i]);
        }
        uint32_t expected[COUNT][RQ_MAX_STREAM_WORDS] = {0}, actual[RQ_MAX_STREAM_WORDS] = {0};
        for (rq_isa isa = RQ_ISA_SCALAR; isa <= rq_isa_best(); isa++) {
            rq_search_rings(trellis, search, COUNT, isa);
            for (size_t i = 0; i < COUNT; i++) {
                rq_store_ring(trellis, search, i, actual);
                if (isa == RQ_ISA_SCALAR)
                    memcpy(expected[i], actual, sizeof actual);
                assert_memory_equal(actual, expected[i], sizeof actual);
            }
        }
        rq_arena_free(&arena);
    }
}

enum { ROWS = RQ_PANEL + 5, COLS = 5 * RQ_STREAM, INPUTS = 15 };

/* The inputs are whole numbers that reach 127 in each block, so rounding leaves them as they are.
 */
static void assert_products(const rq_cpu_kernels *kernels, const rq_band *band,
                            const rq_panels *panels, rq_inputs inputs) {
    for (size_t t = 0; t < inputs.count; t++) {
        const rq_inputs input = rq_inputs_from(inputs, t, 1);
        kernels->round_evenly(&input);
    }
    float outputs[INPUTS][2 * RQ_PANEL], levels[COLS];
    for (size_t panel = 0; panel < panels->count; panel++)
        kernels->products[panels->kind](panels, panel, &inputs, &outputs[0][panel * RQ_PANEL],
                                        2 * RQ_PANEL);
    for (size_t row = 0; row < ROWS; row++) {
        for (size_t k = 0; k < COLS; k += RQ_STREAM)
            rq_stream_levels(panels->trellis, rq_trellis_stream(band, row, k / RQ_STREAM),
                             RQ_STREAM, levels + k);
        for (size_t t = 0; t < inputs.count; t++) {
            float sum = 0;
            for (size_t k = 0; k < COLS; k++)
                sum += levels[k] * inputs.values[t * COLS + k];
            assert_true(outputs[t][row] ==
                        sum * rq_bf16_to_float(rq_trellis_row_scales(band)[row]));
        }
    }
}

static void products_are_those_of_the_levels(void **state) {
    (void)state;
    static const rq_cpu_kernels *const without[RQ_ISA_COUNT] = RQ_VARIANTS(NULL, &rq_cpu_kernels);
    for (size_t c = 0; c < RQ_COUNT(codecs); c++) {
        rq_arena arena = {0};
        rq_error error;
        rq_random random = {c};
        rq_band band = {{codecs[c], 0}, 0, ROWS, COLS, {0}};
        rq_band_place(&band, rq_arena_buffer(&arena, 1, rq_band_bytes(&band), &error));
        draw_words(band.parts[0], rq_band_part_bytes(&band, 0) / sizeof(uint32_t), &random);
        for (size_t row = 0; row < ROWS; row++)
            rq_trellis_row_scales(&band)[row] = rq_float_to_bf16(ldexpf(1, (int)row % 5 - 2));
        rq_panels panels = rq_panels_for(band.encoding, ROWS, COLS);
        panels.data = rq_arena_buffer(&arena, 1, rq_panels_bytes(&panels), &error);
        rq_panels_pack(&panels, &band);

        rq_inputs inputs;
        assert_true(rq_cpu_allocate_inputs(&inputs, INPUTS, COLS, &arena, &error));
        for (size_t i = 0; i < (size_t)INPUTS * COLS; i++)
            inputs.values[i] =
                i < COLS || i % RQ_BLOCK == 7 ? 127 : (float)(rq_random_bits(&random) % 255) - 127;
        for (rq_isa isa = RQ_ISA_SCALAR; isa < RQ_ISA_COUNT && isa <= rq_isa_best(); isa++)
            for (size_t count = 1; count <= INPUTS; count += INPUTS - 1) {
                const rq_inputs some = rq_inputs_from(inputs, 0, count);
                assert_products(rq_cpu_kernels_for(isa), &band, &panels, some);
                if (rq_isa_has_byte_dot(isa))
                    assert_products(without[isa], &band, &panels, some);
            }
        rq_arena_free(&arena);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(rotations_have_the_same_bits_and_are_undone),
        cmocka_unit_test(a_ring_is_found_again_from_its_levels),
        cmocka_unit_test(searches_agree_on_the_wildest_targets),
        cmocka_unit_test(products_are_those_of_the_levels),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
