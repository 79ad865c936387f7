/* A panel times a tile of inputs, with all its sums in registers. The kind and the tile's size are
 * constants wherever these functions are inlined, so each pair becomes its own unrolled loop. */
#include "runtime/cpu/simd/products.h"

#include "base/arith.h"

/* With a sanitizer's checks, the unrolled loops take minutes to compile. */
#ifdef __SANITIZE_ADDRESS__
#define INLINE static __attribute__((noinline))
#define UNROLLED(i, count) for (size_t i = 0; i < (count); i++)
#else
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED(i, count) _Pragma("GCC unroll 32") for (size_t i = 0; i < (count); i++)
#endif

enum {
    VECTORS = RQ_PANEL / LANES,
    STRIP = 2, /* the vectors of a panel that a batch takes at once */
    INTEGER_TILE = REGISTERS / 2 / STRIP,
    FLOAT_TILE = REGISTERS * 3 / 4 / STRIP,
    STEP_BYTES = 4 * RQ_PANEL, /* four bytes of each row */
    PREFETCH_BYTES = 4096,
};

/* A lone input takes the whole panel at once, so that memory is read in order. */
INLINE size_t strip(size_t tile) {
    return tile == 1 ? VECTORS : STRIP;
}

/* The hardware's own prefetching stops at each page, and a lone input leaves little to wait on. */
INLINE void prefetch(const uint8_t *next, size_t bytes, size_t tile) {
    if (tile == 1)
        UNROLLED (line, bytes / 64)
            __builtin_prefetch(next + PREFETCH_BYTES + 64 * line);
}

INLINE vi four_codes(const rq_rounded *x, size_t step) {
    int32_t word;
    memcpy(&word, x->codes + 4 * step, sizeof word);
    return vi_splat(word);
}

/* One step's codes from a plane, moved up by `skipped` bits. */
INLINE vi plane_codes(const uint8_t *plane, size_t step, int bits, int skipped) {
    const vi word = vi_load(plane + step % (size_t)bits * STEP_BYTES);
    const int shift = (int)step / bits * bits - skipped;
    typedef uint32_t vu __attribute__((vector_size(sizeof word)));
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
    return codes;
}

INLINE vi add_products(rq_panel_kind kind, vi sums, vi codes, vi inputs) {
    if (kind <= RQ_PANEL_INT4)
        return vi_dot_u4(sums, codes, inputs);
    return kind == RQ_PANEL_INT8 ? vi_dot_i8(sums, codes, inputs) : vi_dot_u6(sums, codes, inputs);
}

/* Here and below, `top` is the strip's first vector. */
INLINE void integer_block(rq_panel_kind kind, size_t tile, size_t top, const uint8_t *header,
                          const uint8_t *block, const rq_rounded *x, size_t stride,
                          vf totals[][VECTORS]) {
    const bool has_offset = kind != RQ_PANEL_INT8;
    vi sums[INTEGER_TILE][VECTORS];
    UNROLLED (t, tile)
        UNROLLED (v, strip(tile))
            sums[t][v] = vi_splat(!has_offset && DOT_I8_BIAS != 0 ? x[t * stride].bias : 0);

    UNROLLED (step, RQ_BLOCK / 4) {
        vi codes[VECTORS];
        UNROLLED (v, strip(tile))
            codes[v] = step_codes(kind, block + (top + v) * sizeof(vi), step);
        UNROLLED (t, tile) {
            const vi inputs = four_codes(&x[t * stride], step);
            UNROLLED (v, strip(tile))
                sums[t][v] = add_products(kind, sums[t][v], codes[v], inputs);
        }
    }

    UNROLLED (v, strip(tile)) {
        const vf scale = vf_load_f16(header + (top + v) * sizeof(vh));
        const vf offset =
            has_offset ? vf_load_f16(header + (VECTORS + top + v) * sizeof(vh)) : scale;
        UNROLLED (t, tile) {
            const vi sum = kind <= RQ_PANEL_INT4 ? vi_finish_u4(sums[t][v]) : sums[t][v];
            vf total = vf_fma(vf_from_int(sum), scale * x[t * stride].scale, totals[t][v]);
            totals[t][v] = has_offset ? vf_fma(offset, vf_splat(x[t * stride].sum), total) : total;
        }
    }
}

INLINE vf float_weights(rq_panel_kind kind, const uint8_t *block, size_t k, size_t v) {
    const size_t i = k * RQ_PANEL + v * LANES;
    switch (kind) {
    case RQ_PANEL_FP8:
        return vf_load_fp8_over_256(block + i);
    case RQ_PANEL_UNARY:
        return vf_negate_lanes(vf_from_int(vi_load_u8(block + i)),
                               ((const uint32_t *)(block + RQ_BLOCK_VALUES))[k] >> v * LANES);
    case RQ_PANEL_F16:
        return vf_load_f16(block + 2 * i);
    case RQ_PANEL_BF16:
        return vf_load_bf16(block + 2 * i);
    default:
        return vf_load((const float *)block + i);
    }
}

INLINE vf float_scale(rq_panel_kind kind, const uint8_t *header, size_t v) {
    if (kind == RQ_PANEL_UNARY)
        return vf_load((const float *)header + v * LANES);
    return vf_splat(kind == RQ_PANEL_FP8 ? 256 * *(const float *)header : 1);
}

/* A lone input has too few sums to hide their latency, so it keeps even and odd columns apart. */
INLINE void float_group(rq_panel_kind kind, size_t tile, size_t top, const uint8_t *header,
                        size_t blocks, const float *x, size_t stride, vf totals[][VECTORS]) {
    const size_t block_bytes = rq_panel_layouts[kind].block_bytes;
    const uint8_t *block = header + rq_panel_layouts[kind].header_bytes;
    vf sums[FLOAT_TILE][VECTORS];
    UNROLLED (t, FLOAT_TILE)
        UNROLLED (v, strip(tile))
            sums[t][v] = vf_splat(0);

    for (size_t b = 0; b < blocks; b++, block += block_bytes, x += RQ_BLOCK)
        for (size_t first = 0; first < RQ_BLOCK; first += 4) {
            prefetch(block + first * block_bytes / RQ_BLOCK, 4 * block_bytes / RQ_BLOCK, tile);
            UNROLLED (k, 4)
                UNROLLED (v, strip(tile)) {
                    const vf weights = float_weights(kind, block, first + k, top + v);
                    UNROLLED (t, tile) {
                        vf *sum = &sums[tile == 1 ? k % 2 : t][v];
                        *sum = vf_fma(weights, vf_splat(x[t * stride + first + k]), *sum);
                    }
                }
        }

    if (tile == 1)
        UNROLLED (v, strip(tile))
            sums[0][v] += sums[1][v];
    UNROLLED (t, tile)
        UNROLLED (v, strip(tile))
            totals[t][v] = vf_fma(sums[t][v], float_scale(kind, header, top + v), totals[t][v]);
}

INLINE void multiply_strip(rq_panel_kind kind, size_t tile, size_t top, const rq_panels *panels,
                           size_t panel, const rq_inputs *inputs, size_t first, float *outputs,
                           size_t stride) {
    const size_t block_bytes = rq_panel_layouts[kind].block_bytes;
    vf totals[FLOAT_TILE][VECTORS];
    UNROLLED (t, tile)
        UNROLLED (v, strip(tile))
            totals[t][v] = vf_splat(0);

    const uint8_t *header = panels->data + panel * panels->panel_bytes;
    for (size_t done = 0; done < panels->blocks; done += panels->group_blocks) {
        const size_t blocks = rq_min(panels->group_blocks, panels->blocks - done);
        const size_t at = first * inputs->stride + done;
        const uint8_t *block = header + rq_panel_layouts[kind].header_bytes;
        prefetch(header, rq_panel_layouts[kind].header_bytes, tile);
        if (rq_panel_is_integer(kind))
            for (size_t b = 0; b < blocks; b++) {
                prefetch(block + b * block_bytes, block_bytes, tile);
                integer_block(kind, tile, top, header, block + b * block_bytes,
                              inputs->rounded + at + b, inputs->stride, totals);
            }
        else
            float_group(kind, tile, top, header, blocks, inputs->values + at * RQ_BLOCK,
                        inputs->stride * RQ_BLOCK, totals);
        header = block + blocks * block_bytes;
    }

    UNROLLED (t, tile)
        UNROLLED (v, strip(tile))
            vf_store(outputs + (first + t) * stride + (top + v) * LANES, totals[t][v]);
}

INLINE void multiply_tile(rq_panel_kind kind, size_t tile, const rq_panels *panels, size_t panel,
                          const rq_inputs *inputs, size_t first, float *outputs, size_t stride) {
    for (size_t top = 0; top < VECTORS; top += strip(tile))
        multiply_strip(kind, tile, top, panels, panel, inputs, first, outputs, stride);
}

INLINE void multiply(rq_panel_kind kind, const rq_panels *panels, size_t panel,
                     const rq_inputs *inputs, float *outputs, size_t stride) {
    const size_t widest = rq_panel_is_integer(kind) ? INTEGER_TILE : FLOAT_TILE;
    size_t done = 0;
    for (; done + widest <= inputs->count; done += widest)
        multiply_tile(kind, widest, panels, panel, inputs, done, outputs, stride);
    for (; widest > 4 && done + 4 <= inputs->count; done += 4)
        multiply_tile(kind, 4, panels, panel, inputs, done, outputs, stride);
    for (; widest > 2 && done + 2 <= inputs->count; done += 2)
        multiply_tile(kind, 2, panels, panel, inputs, done, outputs, stride);
    if (done < inputs->count)
        multiply_tile(kind, 1, panels, panel, inputs, done, outputs, stride);
}

#define PRODUCT(name, kind)                                                          \
    static void name(const rq_panels *panels, size_t panel, const rq_inputs *inputs, \
                     float *outputs, size_t stride) {                                \
        multiply(kind, panels, panel, inputs, outputs, stride);                      \
    }

PRODUCT(int3, RQ_PANEL_INT3)
PRODUCT(int4, RQ_PANEL_INT4)
PRODUCT(int5, RQ_PANEL_INT5)
PRODUCT(int6, RQ_PANEL_INT6)
PRODUCT(int8, RQ_PANEL_INT8)
PRODUCT(fp8, RQ_PANEL_FP8)
PRODUCT(unary, RQ_PANEL_UNARY)
PRODUCT(f16, RQ_PANEL_F16)
PRODUCT(bf16, RQ_PANEL_BF16)
PRODUCT(f32, RQ_PANEL_F32)

rq_product *const RQ_SIMD(rq_products)[RQ_PANEL_KINDS] = {int3, int4,  int5, int6, int8,
                                                          fp8,  unary, f16,  bf16, f32};
