/* The five codes, and the decoder that defines them. */
#include "quant/trellis/trellis.h"

#include "quant/trellis/rotation.h"

/* The nibble at a bit of each stretch. */
static inline uint32_t nibbles_at(const uint32_t *words, size_t bit) {
    const uint32_t kept = 0x11111111U * (15 >> bit % 4);
    return (words[bit / 4] >> bit % 4 & kept) | (words[bit / 4 + 1] << (4 - bit % 4) & ~kept);
}

void rq_stream_levels(const rq_trellis *trellis, const uint32_t *words, size_t count,
                      float *levels) {
    /* Each stretch runs on into the next, and the last into the first. */
    enum { OVERHANG = 4 };
    const size_t size = rq_stream_words(trellis->bits);
    uint32_t ring[RQ_MAX_STREAM_WORDS + OVERHANG];
    memcpy(ring, words, size * sizeof *words);
    for (size_t i = 0; i < OVERHANG; i++)
        ring[size + i] = ring[i] >> 4 | ring[i] << 28;

    int8_t all[RQ_STREAM];
    for (size_t step = 0, bit = 0; step < RQ_STREAM_STEPS; step++, bit += trellis->bits) {
        const uint32_t ends = nibbles_at(ring, bit) ^ nibbles_at(ring, bit + RQ_LAST_NIBBLE);
        const uint32_t first = ends ^ nibbles_at(ring, bit + RQ_FIRST_TAP);
        const uint32_t second = ends ^ nibbles_at(ring, bit + RQ_SECOND_TAP);
#pragma GCC unroll 8
        for (size_t stretch = 0; stretch < RQ_STRETCHES; stretch++)
            all[step * RQ_STRETCHES + rq_ring_column(stretch * RQ_STREAM_STEPS)] =
                (int8_t)(trellis->tables[0][first >> 4 * stretch & 15] +
                         trellis->tables[1][second >> 4 * stretch & 15]);
    }
    for (size_t k = 0; k < count; k++)
        levels[k] = all[k];
}

void rq_trellis_decode(const rq_band *band, float *values, rq_isa isa) {
    const size_t cols = band->cols;
    const uint16_t *column_scales = rq_trellis_column_scales(band);
    for (size_t row = 0; row < band->rows; row++, values += cols) {
        for (size_t k = 0; k < cols; k += RQ_STREAM)
            rq_stream_levels(band->encoding.codec->trellis,
                             rq_trellis_stream(band, row, k / RQ_STREAM),
                             rq_min(RQ_STREAM, cols - k), values + k);
        rq_unrotate(values, cols, isa);
        const float scale = rq_bf16_to_float(rq_trellis_row_scales(band)[row]);
        for (size_t k = 0; k < cols; k++)
            values[k] = values[k] * scale * rq_bf16_to_float(column_scales[k]);
    }
}

static const int8_t tables[][2][16] = RQ_TRELLIS_TABLES;

static const rq_trellis codes[] = {
    {2, tables[0], .deviation = 22.2f, .fineness = 3, .noise = 0.072f},
    {3, tables[1], .deviation = 20.2f, .fineness = 5, .noise = 0.0185f},
    {4, tables[2], .deviation = 18.3f, .fineness = 9, .noise = 0.0048f},
    {5, tables[3], .deviation = 17.2f, .fineness = 16, .noise = 0.00135f},
    {6, tables[4], .deviation = 32.6f, .fineness = 14, .noise = 0.00048f},
};

#define TRELLIS(bits)                                                           \
    const rq_codec rq_trellis##bits = {                                         \
        .name = "trellis" #bits,                                                \
        .offers = {[RQ_FOR_BUDGETS] = {1}},                                     \
        .parts = {{".streams", RQ_U32, RQ_PER_STREAM, RQ_STREAM / 32 * (bits)}, \
                  {".row_scales", RQ_BF16, RQ_PER_ROW, 1},                      \
                  {".column_scales", RQ_BF16, RQ_PER_COLUMN, 1}},               \
        .trellis = &codes[(bits)-2],                                            \
        .rounder = &rq_trellis_rounder,                                         \
    }

TRELLIS(2);
TRELLIS(3);
TRELLIS(4);
TRELLIS(5);
TRELLIS(6);
