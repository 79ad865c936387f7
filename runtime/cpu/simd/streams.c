/* Products with a trellis's panels. A lane holds a word of its row's stream, so one step of the
 * ring's eight stretches gives two quads of levels for every row of a vector. */
#include "runtime/cpu/simd/products.h"

#include "runtime/cpu/simd/unpacking.h"

enum { STREAM_BLOCKS = RQ_STREAM / RQ_BLOCK, BLOCK_STEPS = RQ_BLOCK / RQ_STRETCHES };

_Static_assert(STRETCH % STREAM_BLOCKS == 0, "what is unpacked at once is whole streams");

/* Levels of seven bits are raised to be unsigned, since such products are cheaper. */
INLINE int raised_by(unsigned bits) {
    return bits < RQ_MAX_TRELLIS_BITS ? 64 : 0;
}

struct tables {
    int8_t first[16], second[16];
};

INLINE struct tables tables_of(unsigned bits, const rq_trellis *trellis) {
    struct tables tables;
    for (size_t i = 0; i < 16; i++) {
        tables.first[i] = (int8_t)(trellis->tables[0][i] + raised_by(bits));
        tables.second[i] = trellis->tables[1][i];
    }
    return tables;
}

/* Past the last word, each stretch runs on into the next. */
INLINE vu ring_word(unsigned bits, const uint8_t *stream, size_t index) {
    const vu word = (vu)vi_load(stream + index % rq_stream_words(bits) * STEP_BYTES);
    return index < rq_stream_words(bits) ? word : word >> 4 | word << 28;
}

INLINE vu nibbles_at(unsigned bits, const uint8_t *stream, size_t bit) {
    const uint32_t shift = bit % 4, kept = 0x11111111U * (15 >> shift);
    const vu low = ring_word(bits, stream, bit / 4);
    if (!shift)
        return low;
    return vu_select(kept, low >> shift, ring_word(bits, stream, bit / 4 + 1) << (4 - shift));
}

INLINE void step_levels(unsigned bits, const struct tables *tables, const uint8_t *stream,
                        size_t step, vi quads[2]) {
    typedef uint8_t bytes __attribute__((vector_size(sizeof(vi))));
    const size_t bit = step * bits;
    const vu head = nibbles_at(bits, stream, bit),
             tail = nibbles_at(bits, stream, bit + RQ_LAST_NIBBLE);
    const vu first = vu_xor3(head, tail, nibbles_at(bits, stream, bit + RQ_FIRST_TAP));
    const vu second = vu_xor3(head, tail, nibbles_at(bits, stream, bit + RQ_SECOND_TAP));
    UNROLLED (half, 2)
        quads[half] =
            (vi)((bytes)vi_look_up_bytes((vi)(first >> 4 * half & 0x0F0F0F0F), tables->first) +
                 (bytes)vi_look_up_bytes((vi)(second >> 4 * half & 0x0F0F0F0F), tables->second));
}

INLINE struct grid row_grid(unsigned bits, const uint8_t *panel, size_t v) {
    const vf scale = vf_load((const float *)panel + v * LANES);
    return (struct grid){scale, scale * (float)-raised_by(bits)};
}

INLINE size_t stream_bytes(unsigned bits) {
    return rq_stream_words(bits) * STEP_BYTES;
}

/* A vector's share of a stream is asked for evenly over its steps, and into the first cache: there
 * is too much work between two loads for the processor to look past it. */
INLINE void prefetch_step(unsigned bits, const uint8_t *stream, size_t v, size_t step) {
    const size_t lines = stream_bytes(bits) / VECTORS / 64;
    const size_t first = step * lines / RQ_STREAM_STEPS, end = (step + 1) * lines / RQ_STREAM_STEPS;
    UNROLLED (line, end - first)
        __builtin_prefetch(stream + 2 * PREFETCH_BYTES + (v * lines + first + line) * 64);
}

INLINE vf add_stream(unsigned bits, const struct tables *tables, const uint8_t *stream, size_t v,
                     struct grid grid, const rq_rounded *x, vf total) {
    UNROLLED (b, STREAM_BLOCKS) {
        vi sums[2] = {vi_splat(raised_by(bits) ? 0 : x[b].bias), vi_splat(0)};
        UNROLLED (step, BLOCK_STEPS) {
            vi quads[2];
            prefetch_step(bits, stream, v, b * BLOCK_STEPS + step);
            step_levels(bits, tables, stream + v * sizeof(vi), b * BLOCK_STEPS + step, quads);
            UNROLLED (half, 2) {
                const vi inputs = four_codes(&x[b], 2 * step + half);
                sums[half] = pinned(raised_by(bits) ? vi_dot_u6(sums[half], quads[half], inputs)
                                                    : vi_dot_i8(sums[half], quads[half], inputs));
            }
        }
        total = vf_fma(vf_from_int(sums[0] + sums[1]), grid.scale * x[b].scale, total);
        if (raised_by(bits))
            total = vf_fma(grid.offset, vf_splat(x[b].sum), total);
    }
    return total;
}

INLINE void multiply_one(unsigned bits, const struct tables *tables, const uint8_t *panel,
                         size_t blocks, const rq_rounded *x, float *outputs) {
    const uint8_t *stream = panel + RQ_PANEL * sizeof(float);
    vf totals[VECTORS] = {0};
    for (size_t b = 0; b < blocks; b += STREAM_BLOCKS, stream += stream_bytes(bits))
#pragma GCC unroll 1
        for (size_t v = 0; v < VECTORS; v++)
            totals[v] =
                add_stream(bits, tables, stream, v, row_grid(bits, panel, v), x + b, totals[v]);
    memcpy(outputs, totals, sizeof totals);
}

INLINE void unpack_stream(unsigned bits, const struct tables *tables, const uint8_t *panel,
                          const uint8_t *restrict stream, uint8_t *restrict to) {
#pragma GCC unroll 1
    for (size_t v = 0; v < VECTORS; v++) {
        UNROLLED (step, RQ_STREAM_STEPS) {
            vi quads[2];
            prefetch_step(bits, stream, v, step);
            step_levels(bits, tables, stream + v * sizeof(vi), step, quads);
            uint8_t *block = to + step / BLOCK_STEPS * unpacked_bytes(1) + v * sizeof(vi);
            UNROLLED (half, 2)
                vf_store((float *)(block + (step % BLOCK_STEPS * 2 + half) * STEP_BYTES),
                         (vf)quads[half]);
        }
        UNROLLED (b, STREAM_BLOCKS)
            ((struct grid *)(to + b * unpacked_bytes(1) + RQ_BLOCK_VALUES))[v] =
                row_grid(bits, panel, v);
    }
}

INLINE void multiply_batch(unsigned bits, const struct tables *tables, const uint8_t *panel,
                           size_t blocks, const rq_inputs *inputs, float *outputs, size_t stride) {
    for (size_t t = 0; t < inputs->count; t++)
        memset(outputs + t * stride, 0, RQ_PANEL * sizeof(float));
    _Alignas(64) uint8_t bytes[STRETCH * (RQ_BLOCK_VALUES + sizeof(struct grid[VECTORS]))];
    rq_panels stretch = {raised_by(bits) ? RQ_PANEL_INT6 : RQ_PANEL_IQ4_NL, .group_blocks = STRETCH,
                         .data = bytes};
    rq_inputs part = *inputs;
    const uint8_t *stream = panel + RQ_PANEL * sizeof(float);
    for (size_t done = 0; done < blocks; done += STRETCH) {
        stretch.blocks = rq_min(STRETCH, blocks - done);
        part.rounded = inputs->rounded + done;
        for (size_t b = 0; b < stretch.blocks; b += STREAM_BLOCKS, stream += stream_bytes(bits))
            unpack_stream(bits, tables, panel, stream, bytes + b * unpacked_bytes(1));
        RQ_SIMD(rq_multiply_stretch)(&stretch, &part, outputs, stride);
    }
}

INLINE void multiply(unsigned bits, const rq_panels *panels, size_t index, const rq_inputs *inputs,
                     float *outputs, size_t stride) {
    const struct tables tables = tables_of(bits, panels->trellis);
    const uint8_t *panel = panels->data + index * panels->panel_bytes;
    const size_t last = inputs->count - 1;
    if (inputs->count > 1)
        multiply_batch(bits, &tables, panel, panels->blocks, inputs, outputs, stride);
    if (inputs->count % 2)
        multiply_one(bits, &tables, panel, panels->blocks, inputs->rounded + last * inputs->stride,
                     outputs + last * stride);
}

void RQ_SIMD(rq_multiply_streams)(const rq_panels *panels, size_t panel, const rq_inputs *inputs,
                                  float *outputs, size_t stride) {
    switch (panels->trellis->bits) {
    case 2:
        multiply(2, panels, panel, inputs, outputs, stride);
        break;
    case 3:
        multiply(3, panels, panel, inputs, outputs, stride);
        break;
    case 4:
        multiply(4, panels, panel, inputs, outputs, stride);
        break;
    case 5:
        multiply(5, panels, panel, inputs, outputs, stride);
        break;
    default:
        multiply(6, panels, panel, inputs, outputs, stride);
    }
}
