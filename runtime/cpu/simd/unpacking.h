/* Reading the codes and the scales of integer panels, for one vector of rows. The kind is a
 * constant wherever these functions are inlined. */
#pragma once

#include "base/simd/unrolling.h"
#include "base/simd/vector.h"
#include "quant/gguf/bits.h"
#include "runtime/cpu/kernels.h"

enum {
    VECTORS = RQ_PANEL / LANES,
    STEP_BYTES = RQ_QUAD * RQ_PANEL, /* a step is four columns of each row */
    PREFETCH_BYTES = 4096,
    STRETCH = 16, /* the blocks unpacked at once, to stay in the first cache */
};

/* Twice each E2M1 value, raised to be unsigned: such products are cheaper, and take runs of 16. */
enum { FP4_ZERO = 12 };
static const int8_t raised_fp4[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

/* Whether step_codes gives signed bytes. */
INLINE bool is_signed(rq_panel_kind kind) {
    return !rq_panel_layouts[kind].planes[0] || rq_panel_layouts[kind].levels == RQ_LEVELS_IQ4;
}

/* Whether run_grid's offset is always zero. */
INLINE bool is_proportional(rq_panel_kind kind) {
    return is_signed(kind) && !rq_panel_has_offset(kind);
}

/* Whether it gives codes below 16. */
INLINE bool is_narrow(rq_panel_kind kind) {
    return !is_signed(kind) && !rq_panel_is_fp4(kind) &&
           rq_panel_layouts[kind].planes[0] + rq_panel_layouts[kind].planes[1] <= 4;
}

/* One step's codes from a plane, moved up by `skipped` bits. */
INLINE vi plane_codes(const uint8_t *plane, size_t step, int bits, int skipped) {
    const vi word = vi_load(plane + step % (size_t)bits * STEP_BYTES);
    const int shift = (int)step / bits * bits - skipped;
    const vu moved = shift < 0 ? (vu)word << -shift : (vu)word >> shift;
    return (vi)moved & 0x01010101 * (((1 << bits) - 1) << skipped);
}

INLINE vi step_codes(rq_panel_kind kind, const uint8_t *block, size_t step) {
    const int low = (int)rq_panel_layouts[kind].planes[0],
              high = (int)rq_panel_layouts[kind].planes[1];
    if (!low)
        return vi_load(block + step * STEP_BYTES);
    vi codes = plane_codes(block, step, low, 0);
    if (high)
        codes |= plane_codes(block + (size_t)low * STEP_BYTES, step, high, low);
    if (rq_panel_is_fp4(kind))
        return vi_look_up_bytes(codes, raised_fp4);
    return is_signed(kind) ? vi_look_up_bytes(codes, rq_iq4_levels) : codes;
}

INLINE vi field_of(const uint8_t *header, rq_panel_field field, size_t v) {
    const vi bytes = vi_load_u8(header + field.at + v * LANES);
    return field.bits == 8 ? bytes : bytes >> (int)field.shift & ((1 << field.bits) - 1);
}

/* A run's scale (0) or offset (1), as the header has it. */
INLINE vf header_value(rq_panel_kind kind, const uint8_t *header, size_t run, size_t which,
                       size_t v) {
    const unsigned *planes = rq_panel_layouts[kind].multiple_planes;
    const vf unit = vf_load_f16(header + (which * RQ_PANEL + v * LANES) * sizeof(uint16_t));
    if (!planes[0])
        return unit;
    vi multiples = field_of(header, rq_panel_multiple(kind, 0, run, which), v);
    if (planes[1])
        multiples |= field_of(header, rq_panel_multiple(kind, 1, run, which), v) << (int)planes[0];
    return unit * vf_from_int(multiples + rq_panel_lowest_multiple(kind));
}

/* It lacks fp4_row_factor. The exponent 0 counts as a scale of zero, rather than of 2^−127. */
INLINE vf fp4_scale(rq_panel_kind kind, const uint8_t *header, size_t run, size_t v) {
    const uint8_t *codes = header + run * RQ_PANEL + v * LANES;
    return kind == RQ_PANEL_NVFP4 ? vf_load_fp8_over_256(codes) : (vf)(vi_load_u8(codes) << 23);
}

/* What a row's finished products are multiplied by. */
INLINE vf fp4_row_factor(rq_panel_kind kind, const float *globals, size_t v) {
    return (kind == RQ_PANEL_NVFP4 ? 256.0f : 1.0f) / 2 / vf_load(globals + v * LANES);
}

/* A weight is what step_codes gives, times the scale, plus the offset. */
struct grid {
    vf scale, offset;
};

INLINE struct grid run_grid(rq_panel_kind kind, const uint8_t *header, size_t run, size_t v) {
    if (rq_panel_is_fp4(kind)) {
        const vf scale = fp4_scale(kind, header, run, v);
        return (struct grid){scale, scale * (float)-FP4_ZERO};
    }
    const vf scale = header_value(kind, header, run, 0, v);
    if (is_proportional(kind))
        return (struct grid){scale, vf_splat(0)};
    if (kind == RQ_PANEL_UINT8)
        return (struct grid){scale,
                             vf_fma(scale, vf_splat(128), header_value(kind, header, run, 1, v))};
    if (rq_panel_has_offset(kind))
        return (struct grid){scale, header_value(kind, header, run, 1, v)};
    return (struct grid){scale, scale * (float)-rq_panel_middle_code(kind)};
}

INLINE size_t unpacked_bytes(size_t runs) {
    return RQ_BLOCK_VALUES + runs * VECTORS * sizeof(struct grid);
}

/* The hardware's own prefetching stops at each page. The second cache can await more lines at once
 * than the first. */
INLINE void prefetch(const uint8_t *next, size_t bytes) {
    UNROLLED (line, bytes / 64)
        __builtin_prefetch(next + PREFETCH_BYTES + 64 * line, 0, 2);
}

INLINE vi four_codes(const rq_rounded *x, size_t step) {
    int32_t word;
    memcpy(&word, x->codes + 4 * step, sizeof word);
    return vi_splat(word);
}

INLINE vi pinned(vi sums) {
#if defined(__x86_64__) && !defined(__AVX512VNNI__)
    /* Otherwise GCC puts off the additions, and keeps a block's products on the stack. */
    __asm__("" : "+v"(sums));
#endif
    return sums;
}
