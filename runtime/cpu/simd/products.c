/* A panel times a tile of inputs, with all its sums in registers. The kind and the tile's size are
 * constants wherever these functions are inlined, so each pair becomes its own unrolled loop. */
#include "runtime/cpu/simd/products.h"

#include "base/arith.h"
#include "runtime/cpu/simd/unpacking.h"

enum {
    STRIP = 2, /* the vectors of a panel that a batch takes at once */
    INTEGER_TILE = REGISTERS / 2 / STRIP,
    PACKED_BLOCK_BYTES = 576, /* of four bits and their scales */
    FLOAT_TILE = REGISTERS * 3 / 4 / STRIP,
};

_Static_assert(STRETCH *RQ_BLOCK % RQ_SUPER_BLOCK == 0, "a stretch is whole groups");

/* A lone input takes the whole panel at once, so that memory is read in order. */
INLINE size_t strip(size_t tile) {
    return tile == 1 ? VECTORS : STRIP;
}

/* A batch unpacks its planes once, and then all its tiles read blocks that have a byte for each
 * code, and then a grid for each run and vector. They need no header. */
INLINE bool is_unpacked(rq_panel_kind kind, size_t tile) {
    return tile > 1 && rq_panel_layouts[kind].planes[0];
}

INLINE vi add_products(rq_panel_kind kind, vi sums, vi codes, vi inputs) {
    if (is_narrow(kind))
        sums = vi_dot_u4(sums, codes, inputs);
    else
        sums = is_signed(kind) ? vi_dot_i8(sums, codes, inputs) : vi_dot_u6(sums, codes, inputs);
    return pinned(sums);
}

/* Run `r` of a group's block `b`. Here and below, `top` is the strip's first vector. */
INLINE void integer_run(rq_panel_kind kind, size_t tile, size_t top, const uint8_t *header,
                        const uint8_t *block, size_t b, size_t r, const rq_rounded *x,
                        size_t stride, vf totals[][VECTORS]) {
    const size_t runs = rq_panel_layouts[kind].runs, steps = RQ_BLOCK / RQ_QUAD / runs;
    const bool unpacked = is_unpacked(kind, tile);
    vi sums[INTEGER_TILE][VECTORS];
    UNROLLED (t, tile)
        UNROLLED (v, strip(tile))
            sums[t][v] = vi_splat(is_signed(kind) && DOT_I8_BIAS != 0 ? x[t * stride].bias : 0);

    UNROLLED (step, steps) {
        vi codes[VECTORS];
        UNROLLED (v, strip(tile))
            codes[v] = step_codes(unpacked ? RQ_PANEL_INT8 : kind, block + (top + v) * sizeof(vi),
                                  r * steps + step);
        UNROLLED (t, tile) {
            const vi inputs = four_codes(&x[t * stride], r * steps + step);
            UNROLLED (v, strip(tile))
                sums[t][v] = add_products(kind, sums[t][v], codes[v], inputs);
        }
    }

    UNROLLED (v, strip(tile)) {
        const struct grid grid =
            unpacked ? ((const struct grid *)(block + RQ_BLOCK_VALUES))[r * VECTORS + top + v]
                     : run_grid(kind, header, b * runs + r, top + v);
        UNROLLED (t, tile) {
            const rq_rounded *input = &x[t * stride];
            const vi sum = is_narrow(kind) ? vi_finish_u4(sums[t][v]) : sums[t][v];
            const vf total = vf_fma(vf_from_int(sum), grid.scale * input->scale, totals[t][v]);
            const float inputs_sum = runs == 1 ? input->sum : input->half_sums[r];
            totals[t][v] =
                is_proportional(kind) ? total : vf_fma(grid.offset, vf_splat(inputs_sum), total);
        }
    }
}

INLINE vf float_weights(rq_panel_kind kind, const uint8_t *block, size_t k, size_t v) {
    const size_t i = k * RQ_PANEL + v * LANES;
    switch (kind) {
    case RQ_PANEL_FP8:
    case RQ_PANEL_FP8_ROWS:
        return vf_load_fp8_over_256(block + i);
    case RQ_PANEL_UNARY:
        return vf_negate_lanes(vf_from_int(vi_load_u8(block + i)),
                               ((const uint32_t *)(block + RQ_BLOCK_VALUES))[k] >> v * LANES);
    case RQ_PANEL_BYTES:
        return vf_from_int(vi_load_i8(block + i));
    case RQ_PANEL_F16:
        return vf_load_f16(block + 2 * i);
    case RQ_PANEL_BF16: {
        const vu pairs = (vu)vi_load(block + k / 2 * STEP_BYTES + v * sizeof(vi));
        return (vf)(k % 2 ? pairs & 0xFFFF0000 : pairs << 16);
    }
    default:
        return vf_load((const float *)block + i);
    }
}

INLINE vf float_scale(rq_panel_kind kind, const uint8_t *header, size_t v) {
    if (kind == RQ_PANEL_UNARY)
        return vf_load((const float *)header + v * LANES);
    if (kind == RQ_PANEL_FP8_ROWS)
        return vf_load((const float *)header + v * LANES) * 256.0f;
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
            prefetch(block + first * block_bytes / RQ_BLOCK, 4 * block_bytes / RQ_BLOCK);
            UNROLLED (k, 4) {
                vf weights[VECTORS];
                UNROLLED (v, strip(tile))
                    weights[v] = float_weights(kind, block, first + k, top + v);
                UNROLLED (t, tile) {
                    const vf input = vf_splat(x[t * stride + first + k]);
                    vf *row = sums[tile == 1 ? k % 2 : t];
                    UNROLLED (v, strip(tile))
                        row[v] = vf_fma(weights[v], input, row[v]);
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
    const bool unpacked = is_unpacked(kind, tile);
    const size_t runs = rq_panel_layouts[kind].runs;
    const size_t header_bytes = unpacked ? 0 : rq_panel_layouts[kind].header_bytes;
    const size_t block_bytes = unpacked ? unpacked_bytes(runs) : rq_panel_layouts[kind].block_bytes;
    outputs += first * stride + top * LANES;
    vf totals[FLOAT_TILE][VECTORS];
    UNROLLED (t, tile)
        UNROLLED (v, strip(tile))
            totals[t][v] = unpacked ? vf_load(outputs + t * stride + v * LANES) : vf_splat(0);

    const uint8_t *header = panels->data + panel * panels->panel_bytes;
    for (size_t done = 0; done < panels->blocks; done += panels->group_blocks) {
        const size_t blocks = rq_min(panels->group_blocks, panels->blocks - done);
        const size_t at = first * inputs->stride + done;
        const uint8_t *block = header + header_bytes;
        prefetch(header, header_bytes);
        if (rq_panel_is_integer(kind))
            for (size_t b = 0; b < blocks; b++) {
                prefetch(block + b * block_bytes, unpacked ? 0 : block_bytes);
                /* Or memory would idle while a small batch is multiplied, and then hold it up. */
                if (unpacked && panels->coming && !first && !top)
                    prefetch(panels->coming + (done + b) * PACKED_BLOCK_BYTES, PACKED_BLOCK_BYTES);
                UNROLLED (r, runs)
                    integer_run(kind, tile, top, header, block + b * block_bytes, b, r,
                                inputs->rounded + at + b, inputs->stride, totals);
            }
        else
            float_group(kind, tile, top, header, blocks, inputs->values + at * RQ_BLOCK,
                        inputs->stride * RQ_BLOCK, totals);
        header = block + blocks * block_bytes;
    }

    UNROLLED (t, tile)
        UNROLLED (v, strip(tile))
            vf_store(outputs + t * stride + v * LANES, totals[t][v]);
}

INLINE void multiply_tile(rq_panel_kind kind, size_t tile, const rq_panels *panels, size_t panel,
                          const rq_inputs *inputs, size_t first, float *outputs, size_t stride) {
    for (size_t top = 0; top < VECTORS; top += strip(tile))
        multiply_strip(kind, tile, top, panels, panel, inputs, first, outputs, stride);
}

/* Leaves out the last of an odd number of inputs. */
INLINE void multiply_batch(rq_panel_kind kind, const rq_panels *panels, size_t panel,
                           const rq_inputs *inputs, float *outputs, size_t stride) {
    const size_t widest = rq_panel_is_integer(kind) ? INTEGER_TILE : FLOAT_TILE;
    size_t done = 0;
    for (; done + widest <= inputs->count; done += widest)
        multiply_tile(kind, widest, panels, panel, inputs, done, outputs, stride);
    for (; widest > 4 && done + 4 <= inputs->count; done += 4)
        multiply_tile(kind, 4, panels, panel, inputs, done, outputs, stride);
    for (; widest > 2 && done + 2 <= inputs->count; done += 2)
        multiply_tile(kind, 2, panels, panel, inputs, done, outputs, stride);
}

/* Fills `stretch` from the groups at `header`, and returns their end. */
INLINE const uint8_t *unpack(rq_panel_kind kind, const rq_panels *stretch, const uint8_t *header,
                             size_t group_blocks) {
    const size_t header_bytes = rq_panel_layouts[kind].header_bytes,
                 block_bytes = rq_panel_layouts[kind].block_bytes,
                 runs = rq_panel_layouts[kind].runs;
    uint8_t *to = stretch->data;
    for (size_t done = 0; done < stretch->blocks; done += group_blocks) {
        const uint8_t *from = header + header_bytes;
        prefetch(header, header_bytes);
        for (size_t b = 0; b < rq_min(group_blocks, stretch->blocks - done); b++) {
            struct grid *grids = (struct grid *)(to + RQ_BLOCK_VALUES);
            prefetch(from, block_bytes);
            UNROLLED (step, RQ_BLOCK / RQ_QUAD)
                UNROLLED (v, VECTORS)
                    vf_store((float *)(to + step * STEP_BYTES + v * sizeof(vi)),
                             (vf)step_codes(kind, from + v * sizeof(vi), step));
            UNROLLED (r, runs)
                UNROLLED (v, VECTORS)
                    grids[r * VECTORS + v] = run_grid(kind, header, b * runs + r, v);
            from += block_bytes, to += unpacked_bytes(runs);
        }
        header = from;
    }
    return header;
}

/* Unpacked, kinds differ only in their codes' range and their runs, so five stand for them all. */
__attribute__((noinline)) void RQ_SIMD(rq_multiply_stretch)(const rq_panels *stretch,
                                                            const rq_inputs *inputs, float *outputs,
                                                            size_t stride) {
    const rq_panel_kind kind = stretch->kind;
    const bool in_halves = rq_panel_layouts[kind].runs == 2;
    if (is_signed(kind))
        multiply_batch(RQ_PANEL_IQ4_NL, stretch, 0, inputs, outputs, stride);
    else if (is_narrow(kind) && in_halves)
        multiply_batch(RQ_PANEL_Q2_K, stretch, 0, inputs, outputs, stride);
    else if (is_narrow(kind))
        multiply_batch(RQ_PANEL_INT4, stretch, 0, inputs, outputs, stride);
    else if (in_halves)
        multiply_batch(RQ_PANEL_Q6_K, stretch, 0, inputs, outputs, stride);
    else
        multiply_batch(RQ_PANEL_INT6, stretch, 0, inputs, outputs, stride);
}

INLINE void multiply_unpacked(rq_panel_kind kind, const rq_panels *panels, size_t panel,
                              const rq_inputs *inputs, float *outputs, size_t stride) {
    for (size_t t = 0; t < inputs->count; t++)
        memset(outputs + t * stride, 0, RQ_PANEL * sizeof(float));
    _Alignas(64) uint8_t bytes[STRETCH * (RQ_BLOCK_VALUES + 2 * sizeof(struct grid[VECTORS]))];
    rq_panels stretch = {kind, .group_blocks = STRETCH, .data = bytes};
    rq_inputs part = *inputs;
    const uint8_t *from = panels->data + panel * panels->panel_bytes;
    for (size_t done = 0; done < panels->blocks; done += STRETCH) {
        stretch.blocks = rq_min(STRETCH, panels->blocks - done);
        part.rounded = inputs->rounded + done;
        stretch.coming = from = unpack(kind, &stretch, from, panels->group_blocks);
        RQ_SIMD(rq_multiply_stretch)(&stretch, &part, outputs, stride);
    }
}

/* Adds `value` times one column of the panel, in f32. */
INLINE void add_column(rq_panel_kind kind, const rq_panels *panels, const uint8_t *panel,
                       rq_outlier outlier, float *outputs) {
    const size_t header_bytes = rq_panel_layouts[kind].header_bytes;
    const uint32_t index = outlier.column / RQ_BLOCK,
                   group = index / (uint32_t)panels->group_blocks;
    const uint8_t *header =
        panel + group * (header_bytes + panels->group_blocks * rq_panel_layouts[kind].block_bytes);
    const uint8_t *block =
        panel + (group + 1) * header_bytes + index * rq_panel_layouts[kind].block_bytes;
    const size_t run = (outlier.column - group * panels->group_blocks * RQ_BLOCK) /
                       (RQ_BLOCK / rq_panel_layouts[kind].runs);
    const int to_top = 24 - 8 * (int)(outlier.column % 4);
    UNROLLED (v, VECTORS) {
        const vu four = (vu)step_codes(kind, block + v * sizeof(vi), outlier.column % RQ_BLOCK / 4);
        const vf codes = vf_from_int((vi)(four << to_top) >> 24);
        const struct grid grid = run_grid(kind, header, run, v);
        const vf weights = vf_fma(codes, grid.scale, grid.offset);
        vf_store(outputs + v * LANES,
                 vf_fma(weights, vf_splat(outlier.value), vf_load(outputs + v * LANES)));
    }
}

INLINE void add_outliers(rq_panel_kind kind, const rq_panels *panels, size_t panel,
                         const rq_inputs *inputs, float *outputs, size_t stride) {
    for (size_t t = 0; t < inputs->count; t++)
        for (const rq_outlier *next = rq_inputs_from(*inputs, t, 1).outliers; next->value != 0;
             next++)
            add_column(kind, panels, panels->data + panel * panels->panel_bytes, *next,
                       outputs + t * stride);
}

INLINE void scale_fp4_rows(rq_panel_kind kind, const float *globals, size_t count, float *outputs,
                           size_t stride) {
    UNROLLED (v, VECTORS) {
        const vf factor = fp4_row_factor(kind, globals, v);
        for (size_t t = 0, at = v * LANES; t < count; t++, at += stride)
            vf_store(outputs + at, vf_load(outputs + at) * factor);
    }
}

INLINE void multiply(rq_panel_kind kind, const rq_panels *panels, size_t panel,
                     const rq_inputs *inputs, float *outputs, size_t stride) {
    if (is_unpacked(kind, inputs->count))
        multiply_unpacked(kind, panels, panel, inputs, outputs, stride);
    else if (!rq_panel_layouts[kind].planes[0])
        multiply_batch(kind, panels, panel, inputs, outputs, stride);
    if (inputs->count % 2)
        multiply_tile(kind, 1, panels, panel, inputs, inputs->count - 1, outputs, stride);
    if (rq_panel_is_integer(kind))
        add_outliers(kind, panels, panel, inputs, outputs, stride);
    if (rq_panel_is_fp4(kind))
        scale_fp4_rows(kind, rq_panel_globals(panels, panel), inputs->count, outputs, stride);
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
PRODUCT(uint8, RQ_PANEL_UINT8)
PRODUCT(q4_0, RQ_PANEL_Q4_0)
PRODUCT(q5_0, RQ_PANEL_Q5_0)
PRODUCT(iq4_nl, RQ_PANEL_IQ4_NL)
PRODUCT(iq4_xs, RQ_PANEL_IQ4_XS)
PRODUCT(q2_k, RQ_PANEL_Q2_K)
PRODUCT(q3_k, RQ_PANEL_Q3_K)
PRODUCT(q4_k, RQ_PANEL_Q4_K)
PRODUCT(q5_k, RQ_PANEL_Q5_K)
PRODUCT(q6_k, RQ_PANEL_Q6_K)
PRODUCT(nvfp4, RQ_PANEL_NVFP4)
PRODUCT(mxfp4, RQ_PANEL_MXFP4)
PRODUCT(fp8, RQ_PANEL_FP8)
PRODUCT(fp8_rows, RQ_PANEL_FP8_ROWS)
PRODUCT(unary, RQ_PANEL_UNARY)
PRODUCT(bytes, RQ_PANEL_BYTES)
PRODUCT(f16, RQ_PANEL_F16)
PRODUCT(bf16, RQ_PANEL_BF16)
PRODUCT(f32, RQ_PANEL_F32)

rq_product *const RQ_SIMD(rq_products)[RQ_PANEL_KINDS] = {
    int3,  int4,  int5, int6,     int8,
    uint8, q4_0,  q5_0, iq4_nl,   iq4_xs,
    q2_k,  q3_k,  q4_k, q5_k,     q6_k,
    nvfp4, mxfp4, fp8,  fp8_rows, unary,
    bytes, f16,   bf16, f32,      RQ_SIMD(rq_multiply_streams)};
