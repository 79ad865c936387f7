/* The AMX kernel, on a model of the tile instructions as Intel's manual describes them. Where the
 * processor has AMX, test_dense.c runs the real ones. */
#include "tests/unit.h"

#if defined(__x86_64__)
#include <immintrin.h>
#include <stdlib.h>

#include "base/half.h"
#include "base/random.h"

enum { TILES = 8, MOST_ROWS = 16, ROW_WORDS = 16 };

static struct tile {
    size_t rows, bytes; /* zeros until it is configured */
    uint32_t words[MOST_ROWS][ROW_WORDS];
} tiles[TILES];

static void configure(const uint8_t *config) {
    assert_int_equal(config[0], 1);
    for (size_t i = 1; i < 64; i++)
        if (i < 16 || (i >= 16 + 2 * TILES && i < 48) || i >= 48 + TILES)
            assert_int_equal(config[i], 0);
    for (size_t i = 0; i < TILES; i++) {
        tiles[i] =
            (struct tile){config[48 + i], config[16 + 2 * i] + 256U * config[17 + 2 * i], {{0}}};
        assert_in_range(tiles[i].rows, 1, MOST_ROWS);
        assert_in_range(tiles[i].bytes, 4, 4 * ROW_WORDS);
    }
}

static void load(struct tile *tile, const void *from, size_t stride) {
    for (size_t row = 0; row < tile->rows; row++)
        memcpy(tile->words[row], (const char *)from + row * stride, tile->bytes);
}

static void store(const struct tile *tile, void *to, size_t stride) {
    for (size_t row = 0; row < tile->rows; row++)
        memcpy((char *)to + row * stride, tile->words[row], tile->bytes);
}

static float dot(uint32_t a, uint32_t b) {
    return rq_bits_float(a << 16) * rq_bits_float(b << 16) +
           rq_bits_float(a >> 16 << 16) * rq_bits_float(b >> 16 << 16);
}

static void add_dots(struct tile *sums, const struct tile *a, const struct tile *b) {
    assert_true(sums->rows == a->rows && sums->bytes == b->bytes && a->bytes == 4 * b->rows);
    for (size_t m = 0; m < sums->rows; m++)
        for (size_t k = 0; k < b->rows; k++)
            for (size_t n = 0; n < sums->bytes / 4; n++)
                sums->words[m][n] = rq_float_bits(rq_bits_float(sums->words[m][n]) +
                                                  dot(a->words[m][k], b->words[k][n]));
}

#undef _tile_zero
#undef _tile_loadd
#undef _tile_stored
#undef _tile_dpbf16ps
#define _tile_loadconfig(config) configure((const uint8_t *)(config))
#define _tile_release() memset(tiles, 0, sizeof tiles)
#define _tile_zero(tile) memset(tiles[tile].words, 0, sizeof tiles[tile].words)
#define _tile_loadd(tile, from, stride) load(&tiles[tile], from, stride)
#define _tile_stored(tile, to, stride) store(&tiles[tile], to, stride)
#define _tile_dpbf16ps(sums, a, b) add_dots(&tiles[sums], &tiles[a], &tiles[b])
#define rq_amx_multiply emulated_multiply
#include "base/x86/amx.c"

/* Of small integers, whose sums are exact in any order. */
static uint32_t *random_words(size_t count) {
    static rq_random generator;
    uint16_t *halves = malloc(2 * count * sizeof *halves);
    for (size_t i = 0; i < 2 * count; i++)
        halves[i] = rq_float_to_bf16(floorf((float)rq_random_uniform(&generator) * 31) - 15);
    return (uint32_t *)halves;
}

static void any_number_of_inputs(void **state) {
    (void)state;
    enum { WORDS = 48, PITCH = 64, STRIDE = 35, MOST = 70 };
    for (size_t count = 1; count < MOST; count++) {
        uint32_t *panel = random_words((size_t)WORDS * RQ_WOVEN_ROWS);
        uint32_t *inputs = random_words(count * PITCH);
        float outputs[MOST][STRIDE] = {0};
        emulated_multiply(panel, WORDS, inputs, PITCH, count, (float *)outputs, STRIDE);
        for (size_t i = 0; i < MOST; i++)
            for (size_t lane = 0; lane < STRIDE; lane++) {
                float sum = 0;
                for (size_t k = 0; i < count && lane < RQ_WOVEN_ROWS && k < WORDS; k++)
                    sum += dot(inputs[i * PITCH + k], panel[k * RQ_WOVEN_ROWS + lane]);
                assert_true(outputs[i][lane] == sum);
            }
        assert_int_equal(tiles[0].rows, 0);
        free(panel);
        free(inputs);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(any_number_of_inputs)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
#else
int main(void) {
    return 0;
}
#endif
