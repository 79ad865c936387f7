/* Reading the codes and the scales of panels, for one vector of rows. The kind is a
 * constant wherever these functions are inlined. */
#pragma once

#include "base/simd/unrolling.h"
#include "base/simd/vector.h"
#include "quant/gguf/bits.h"
#include "runtime/cpu/kernels.h"

enum {
    VECTORS = RQ_PANEL / LANES,
    STEP_BYTES = RQ_QUAD * RQ_PANEL, /* a step is four columns of each row */
    STRIP = 2,                       /* the vectors of a panel that a batch takes at once */
    PREFETCH_BYTES = 4096,
    STRETCH = 16, /* the blocks unpacked at once, to stay in the first cache */
};

/* clang-format off */
#define EACH_INTEGER_KIND(X)                                                        \
    X(int3, INT3) X(int4, INT4) X(int5, INT5) X(int6, INT6) X(int8, INT8)           \
    X(uint8, UINT8) X(unary5, UNARY5) X(q4_0, Q4_0) X(q5_0, Q5_0) X(iq4_nl, IQ4_NL) \
    X(iq4_xs, IQ4_XS) X(q2_k, Q2_K) X(q3_k, Q3_K) X(q4_k, Q4_K) X(q5_k, Q5_K)       \
    X(q6_k, Q6_K) X(nvfp4, NVFP4) X(mxfp4, MXFP4)
/* clang-format on */

/* A lone input takes the whole panel at once, so that memory is read in order. */
INLINE size_t strip(size_t tile) {
    return tile == 1 ? VECTORS : STRIP;
}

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
    if (kind == RQ_PANEL_UNARY5)
        return vf_load((const float *)header + v * LANES);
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

/* The weights in one of the four columns of a step. */
INLINE vf column_weights(vi codes, size_t column, struct grid grid) {
    const vi levels = (vi)((vu)codes << (24 - 8 * (int)(column % RQ_QUAD))) >> 24;
    return vf_fma(vf_from_int(levels), grid.scale, grid.offset);
}

INLINE bool is_fp8(rq_panel_kind kind) {
    return kind == RQ_PANEL_FP8 || kind == RQ_PANEL_FP8_ROWS;
}

/* A block of fp8 is first turned into one of f16, since processors widen that faster from memory
 * than from a register. */
struct halves {
    vs columns[RQ_BLOCK][RQ_PANEL / SHORT_LANES];
};

/* E4M3 is f16 with one exponent bit less, so moving its bits gives its value over 256. */
INLINE void fp8_to_halves(rq_panel_kind kind, struct halves *halves, const uint8_t *block,
                          size_t first, size_t count) {
    if (!is_fp8(kind))
        return;
    UNROLLED (k, count) {
        vs *column = halves->columns[first + k];
        UNROLLED (i, RQ_PANEL / SHORT_LANES)
            column[i] = vs_load_i8(block + (first + k) * RQ_PANEL + i * SHORT_LANES) << 7 & 0xBFFF;
        __asm__("" : "+m"(halves->columns[first + k])); /* or they would stay in registers */
    }
}

INLINE const uint8_t *floats_of(rq_panel_kind kind, const uint8_t *block,
                                const struct halves *halves) {
    return is_fp8(kind) ? (const uint8_t *)halves : block;
}

/* Column `k` of what floats_of gave, without its float_scale. */
INLINE vf float_weights(rq_panel_kind kind, const uint8_t *block, size_t k, size_t v) {
    const size_t i = k * RQ_PANEL + v * LANES;
    switch (kind) {
    case RQ_PANEL_UNARY:
        return vf_negate_lanes(vf_from_int(vi_load_u8(block + i)),
                               ((const uint32_t *)(block + RQ_BLOCK_VALUES))[k] >> v * LANES);
    case RQ_PANEL_BYTES:
        return vf_from_int(vi_load_i8(block + i));
    case RQ_PANEL_BF16: {
        const vu pairs = (vu)vi_load(block + k / 2 * STEP_BYTES + v * sizeof(vi));
        return (vf)(k % 2 ? pairs & 0xFFFF0000 : pairs << 16);
    }
    case RQ_PANEL_F32:
        return vf_load((const float *)block + i);
    default:
        return vf_load_f16(block + 2 * i);
    }
}

INLINE vf float_scale(rq_panel_kind kind, const uint8_t *header, size_t v) {
    if (kind == RQ_PANEL_UNARY)
        return vf_load((const float *)header + v * LANES);
    if (kind == RQ_PANEL_FP8_ROWS)
        return vf_load((const float *)header + v * LANES) * 256.0f;
    return vf_splat(kind == RQ_PANEL_FP8 ? 256 * *(const float *)header : 1);
}

INLINE size_t unpacked_bytes(size_t runs) {
    return RQ_BLOCK_VALUES + runs * VECTORS * sizeof(struct grid);
}

/* The hardware's own prefetching stops at each page. The second cache can await more lines at once
 * than the first. What is read only `once` is asked not to stay in any, which leaves them to the
 * activations. That is for AMD alone, since Intel awaits such lines in the first cache. */
INLINE void prefetch(const uint8_t *next, size_t bytes, bool once) {
    UNROLLED (line, bytes / 64)
        if (once)
            __builtin_prefetch(next + 2 * (size_t)PREFETCH_BYTES + 64 * line, 0, 0);
        else
            __builtin_prefetch(next + PREFETCH_BYTES + 64 * line, 0, 2);
}

/* One of a block's `parts`. Requests go faster when they are spread among the loads. */
INLINE void prefetch_part(rq_panel_kind kind, const uint8_t *block, size_t part, size_t parts,
                          bool once) {
    const size_t lines = rq_panel_layouts[kind].block_bytes / 64, first = part * lines / parts;
    prefetch(block + 64 * first, 64 * ((part + 1) * lines / parts - first), once);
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
