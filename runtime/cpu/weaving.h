/* What weaving our own encodings and GGUF's blocks share. The kind is a constant wherever these
 * functions are inlined, and loops over the lanes are left for the compiler to vectorize. */
#pragma once

#include "base/simd/unrolling.h"
#include "runtime/cpu/panels.h"

/* A block with a byte for each code, as an int8 panel has it. */
typedef uint32_t rq_quads[RQ_BLOCK / RQ_QUAD][RQ_PANEL];

/* Deals a row's `size` bytes out to its lane, `unit` bytes at a time. */
static inline void rq_weave(void *block, size_t lane, const void *from, size_t size, size_t unit) {
    for (size_t i = 0; i < size; i += unit)
        memcpy((uint8_t *)block + i * RQ_PANEL + lane * unit, (const uint8_t *)from + i, unit);
}

INLINE void rq_weave_plane(uint32_t *restrict plane, rq_quads quads, size_t skipped, size_t bits) {
    const uint32_t mask = 0x01010101 * ((1U << bits) - 1);
    UNROLLED (i, bits)
        for (size_t lane = 0; lane < RQ_PANEL; lane++) {
            uint32_t word = 0;
            UNROLLED (k, RQ_BLOCK / RQ_QUAD / bits)
                word |= (quads[i + k * bits][lane] >> skipped & mask) << k * bits;
            plane[i * RQ_PANEL + lane] = word;
        }
}

INLINE void rq_weave_planes(rq_panel_kind kind, uint8_t *block, rq_quads quads) {
    const unsigned *planes = rq_panel_layouts[kind].planes;
    rq_weave_plane((uint32_t *)block, quads, 0, planes[0]);
    rq_weave_plane((uint32_t *)block + (size_t)planes[0] * RQ_PANEL, quads, planes[0], planes[1]);
}

/* A case of a switch on the kind, with a loop of its own. */
#define RQ_PACK(by, kind)                  \
    case RQ_PANEL_##kind:                  \
        by(RQ_PANEL_##kind, panels, band); \
        break

void rq_panels_pack_gguf(const rq_panels *panels, const rq_band *band);
