/* A panel of floats times a tile of inputs, in f32. As in products.c, the kind and the tile's size
 * are constants wherever these functions are inlined. */
#include "runtime/cpu/simd/products.h"

#include "runtime/cpu/simd/unpacking.h"

enum { TILE = REGISTERS * 3 / 4 / STRIP };
enum { LEAD = 8 };  /* the columns between storing a lone input's halves and loading them */
enum { TURNS = 8 }; /* of a batch's loop over a block, which would be too long unrolled */

/* A lone input has too few sums to hide their latency, so it keeps even and odd columns apart. */
INLINE void add_column(rq_panel_kind kind, size_t tile, size_t top, const uint8_t *floats, size_t k,
                       const float *x, size_t stride, vf sums[][VECTORS]) {
    vf weights[VECTORS];
    UNROLLED (v, strip(tile))
        weights[v] = float_weights(kind, floats, k, top + v);
    UNROLLED (t, tile) {
        const vf input = vf_splat(x[t * stride + k]);
        vf *row = sums[tile == 1 ? k % 2 : t];
        UNROLLED (v, strip(tile))
            row[v] = vf_fma(weights[v], input, row[v]);
    }
}

INLINE void add_block(rq_panel_kind kind, size_t tile, bool once, size_t top, const uint8_t *block,
                      const float *x, size_t stride, vf sums[][VECTORS]) {
    struct halves halves;
    const uint8_t *floats = floats_of(kind, block, &halves);
    fp8_to_halves(kind, &halves, block, 0, LEAD);
    if (tile == 1) {
        UNROLLED (k, RQ_BLOCK) {
            fp8_to_halves(kind, &halves, block, k + LEAD, k + LEAD < RQ_BLOCK);
            prefetch_part(kind, block, k, RQ_BLOCK, once);
            add_column(kind, tile, top, floats, k, x, stride, sums);
        }
        return;
    }
    fp8_to_halves(kind, &halves, block, LEAD, RQ_BLOCK - LEAD);
    const size_t turn_bytes = rq_panel_layouts[kind].block_bytes / TURNS;
    for (size_t turn = 0; turn < TURNS; turn++) {
        prefetch(block + turn * turn_bytes, turn_bytes, false);
        UNROLLED (k, RQ_BLOCK / TURNS)
            add_column(kind, tile, top, floats, turn * (RQ_BLOCK / TURNS) + k, x, stride, sums);
    }
}

/* `top` is the strip's first vector. */
INLINE void multiply_strip(rq_panel_kind kind, size_t tile, bool once, size_t top,
                           const rq_panels *panels, size_t panel, const float *x, size_t x_stride,
                           float *outputs, size_t stride) {
    const uint8_t *block = panels->data + panel * panels->panel_bytes;
    vf totals[TILE][VECTORS], sums[TILE][VECTORS];
    UNROLLED (t, tile)
        UNROLLED (v, strip(tile))
            totals[t][v] = vf_splat(0);

    for (size_t done = 0; done < panels->blocks;) {
        const uint8_t *header = block;
        prefetch(header, rq_panel_layouts[kind].header_bytes, once);
        block += rq_panel_layouts[kind].header_bytes;
        UNROLLED (t, TILE)
            UNROLLED (v, strip(tile))
                sums[t][v] = vf_splat(0);
        for (const size_t end = rq_min(done + panels->group_blocks, panels->blocks); done < end;
             done++, block += rq_panel_layouts[kind].block_bytes)
            add_block(kind, tile, once, top, block, x + done * RQ_BLOCK, x_stride, sums);
        if (tile == 1)
            UNROLLED (v, strip(tile))
                sums[0][v] += sums[1][v];
        UNROLLED (t, tile)
            UNROLLED (v, strip(tile))
                totals[t][v] = vf_fma(sums[t][v], float_scale(kind, header, top + v), totals[t][v]);
    }

    UNROLLED (t, tile)
        UNROLLED (v, strip(tile))
            vf_store(outputs + t * stride + (top + v) * LANES, totals[t][v]);
}

/* Takes tiles of inputs from `done` on, for as long as they last, and returns where they ended. */
INLINE size_t multiply_tiles(rq_panel_kind kind, size_t tile, size_t done, const rq_panels *panels,
                             size_t panel, const rq_inputs *inputs, float *outputs, size_t stride) {
    const size_t x_stride = inputs->stride * RQ_BLOCK;
    for (; done + tile <= inputs->count; done += tile)
        for (size_t top = 0; top < VECTORS; top += strip(tile))
            multiply_strip(kind, tile, false, top, panels, panel, inputs->values + done * x_stride,
                           x_stride, outputs + done * stride, stride);
    return done;
}

INLINE void multiply(rq_panel_kind kind, const rq_panels *panels, size_t panel,
                     const rq_inputs *inputs, float *outputs, size_t stride) {
    if (inputs->count == 1 && panels->tuned_for_amd) {
        multiply_strip(kind, 1, true, 0, panels, panel, inputs->values, 0, outputs, stride);
        return;
    }
    size_t done = multiply_tiles(kind, TILE, 0, panels, panel, inputs, outputs, stride);
    done = multiply_tiles(kind, 4, done, panels, panel, inputs, outputs, stride);
    done = multiply_tiles(kind, 2, done, panels, panel, inputs, outputs, stride);
    multiply_tiles(kind, 1, done, panels, panel, inputs, outputs, stride);
}

#define MULTIPLY(kind)                                          \
    case kind:                                                  \
        multiply(kind, panels, panel, inputs, outputs, stride); \
        break

void RQ_SIMD(rq_multiply_floats)(const rq_panels *panels, size_t panel, const rq_inputs *inputs,
                                 float *outputs, size_t stride) {
    switch (panels->kind) {
        MULTIPLY(RQ_PANEL_FP8);
        MULTIPLY(RQ_PANEL_FP8_ROWS);
        MULTIPLY(RQ_PANEL_UNARY);
        MULTIPLY(RQ_PANEL_BYTES);
        MULTIPLY(RQ_PANEL_F16);
        MULTIPLY(RQ_PANEL_BF16);
    default:
        multiply(RQ_PANEL_F32, panels, panel, inputs, outputs, stride);
    }
}

void RQ_SIMD(rq_add_outliers_rests)(const rq_panels *panels, size_t panel, const rq_inputs *inputs,
                                    float *outputs, size_t stride) {
    for (size_t t = 0; t < inputs->count; t++, outputs += stride)
        for (const rq_outlier *next = rq_inputs_from(*inputs, t, 1).outliers; next->value != 0;
             next++) {
            const vf rest = vf_splat(next->value - rq_bf16_to_float(rq_float_to_bf16(next->value)));
            const rq_panel_place at =
                rq_panels_place(panels, panel * RQ_PANEL, next->column / RQ_BLOCK);
            const size_t k = next->column % RQ_BLOCK;
            UNROLLED (v, VECTORS) {
                vf weights = vf_load_fp8_over_256(at.block + k * RQ_PANEL + v * LANES);
                if (panels->kind == RQ_PANEL_UNARY)
                    weights = float_weights(RQ_PANEL_UNARY, at.block, k, v);
                vf_store(outputs + v * LANES,
                         vf_fma(weights * float_scale(panels->kind, at.header, v), rest,
                                vf_load(outputs + v * LANES)));
            }
        }
}
