/* A block of a quantized panel in f32, from which a prompt makes its 16-bit weights. */
#include "runtime/cpu/simd/products.h"

#include "runtime/cpu/simd/unpacking.h"

INLINE void dequantize_integers(rq_panel_kind kind, rq_panel_place at, const float *globals,
                                float *columns) {
    const size_t runs = rq_panel_layouts[kind].runs, steps = RQ_BLOCK / RQ_QUAD / runs;
    prefetch(at.block, rq_panel_layouts[kind].block_bytes, false);
    for (size_t v = 0; v < VECTORS; v++)
        UNROLLED (r, runs) {
            struct grid grid = run_grid(kind, at.header, at.index * runs + r, v);
            if (rq_panel_is_fp4(kind)) {
                const vf factor = fp4_row_factor(kind, globals, v);
                grid = (struct grid){grid.scale * factor, grid.offset * factor};
            }
            UNROLLED (i, steps) {
                const size_t step = r * steps + i;
                const vi codes = step_codes(kind, at.block + v * sizeof(vi), step);
                UNROLLED (k, RQ_QUAD)
                    vf_store(columns + (step * RQ_QUAD + k) * RQ_PANEL + v * LANES,
                             column_weights(codes, k, grid));
            }
        }
}

INLINE void dequantize_floats(rq_panel_kind kind, rq_panel_place at, float *columns) {
    struct halves halves;
    prefetch(at.block, rq_panel_layouts[kind].block_bytes, false);
    fp8_to_halves(kind, &halves, at.block, 0, RQ_BLOCK);
    const uint8_t *floats = floats_of(kind, at.block, &halves);
    for (size_t v = 0; v < VECTORS; v++)
        UNROLLED (k, RQ_BLOCK)
            vf_store(columns + k * RQ_PANEL + v * LANES,
                     float_weights(kind, floats, k, v) * (is_fp8(kind) ? 256.0f : 1.0f));
}

#define INTEGERS(name, kind)                                                                \
    case RQ_PANEL_##kind:                                                                   \
        dequantize_integers(RQ_PANEL_##kind, at, rq_panel_globals(panels, panel), columns); \
        break;

void RQ_SIMD(rq_dequantize_block)(const rq_panels *panels, size_t panel, size_t block,
                                  float *columns) {
    const rq_panel_place at = rq_panels_place(panels, panel * RQ_PANEL, block);
    switch (panels->kind) {
        EACH_INTEGER_KIND(INTEGERS)
    case RQ_PANEL_FP8:
    case RQ_PANEL_FP8_ROWS:
        dequantize_floats(RQ_PANEL_FP8, at, columns);
        break;
    default:
        dequantize_floats(RQ_PANEL_UNARY, at, columns);
    }
}
