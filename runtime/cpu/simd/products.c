/* A panel of integers times a tile of inputs, with all its sums in registers. The kind and the
 * tile's size are constants wherever these functions are inlined, so each pair becomes its own
 * unrolled loop. */
#include "runtime/cpu/simd/products.h"

#include "base/arith.h"
#include "runtime/cpu/simd/unpacking.h"

enum {
    TILE = REGISTERS / 2 / STRIP,
    PACKED_BLOCK_BYTES = 576, /* of four bits and their scales */
};

_Static_assert(STRETCH *RQ_BLOCK % RQ_SUPER_BLOCK == 0, "a stretch is whole groups");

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
INLINE void integer_run(rq_panel_kind kind, size_t tile, bool once, size_t top,
                        const uint8_t *header, const uint8_t *block, size_t b, size_t r,
                        const rq_rounded *x, size_t stride, vf totals[][VECTORS]) {
    const size_t runs = rq_panel_layouts[kind].runs, steps = RQ_BLOCK / RQ_QUAD / runs;
    const bool unpacked = is_unpacked(kind, tile);
    vi sums[TILE][VECTORS];
    UNROLLED (t, tile)
        UNROLLED (v, strip(tile))
            sums[t][v] = vi_splat(is_signed(kind) && DOT_I8_BIAS != 0 ? x[t * stride].bias : 0);

    UNROLLED (step, steps) {
        if (!unpacked)
            prefetch_part(kind, block, r * steps + step, runs * steps, once);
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

INLINE void multiply_strip(rq_panel_kind kind, size_t tile, bool once, size_t top,
                           const rq_panels *panels, size_t panel, const rq_inputs *inputs,
                           size_t first, float *outputs, size_t stride) {
    const bool unpacked = is_unpacked(kind, tile);
    const size_t runs = rq_panel_layouts[kind].runs;
    const size_t header_bytes = unpacked ? 0 : rq_panel_layouts[kind].header_bytes;
    const size_t block_bytes = unpacked ? unpacked_bytes(runs) : rq_panel_layouts[kind].block_bytes;
    outputs += first * stride + top * LANES;
    vf totals[TILE][VECTORS];
    UNROLLED (t, tile)
        UNROLLED (v, strip(tile))
            totals[t][v] = unpacked ? vf_load(outputs + t * stride + v * LANES) : vf_splat(0);

    const uint8_t *header = panels->data + panel * panels->panel_bytes;
    for (size_t done = 0; done < panels->blocks; done += panels->group_blocks) {
        const size_t blocks = rq_min(panels->group_blocks, panels->blocks - done);
        const size_t at = first * inputs->stride + done;
        const uint8_t *block = header + header_bytes;
        prefetch(header, header_bytes, once);
        for (size_t b = 0; b < blocks; b++) {
            /* Or memory would idle while a small batch is multiplied, and then hold it up. */
            if (unpacked && panels->coming && !first && !top)
                prefetch(panels->coming + (done + b) * PACKED_BLOCK_BYTES, PACKED_BLOCK_BYTES,
                         false);
            UNROLLED (r, runs)
                integer_run(kind, tile, once, top, header, block + b * block_bytes, b, r,
                            inputs->rounded + at + b, inputs->stride, totals);
        }
        header = block + blocks * block_bytes;
    }

    UNROLLED (t, tile)
        UNROLLED (v, strip(tile))
            vf_store(outputs + t * stride + v * LANES, totals[t][v]);
}

INLINE void multiply_tile(rq_panel_kind kind, size_t tile, bool once, const rq_panels *panels,
                          size_t panel, const rq_inputs *inputs, size_t first, float *outputs,
                          size_t stride) {
    for (size_t top = 0; top < VECTORS; top += strip(tile))
        multiply_strip(kind, tile, once, top, panels, panel, inputs, first, outputs, stride);
}

/* Leaves out the last of an odd number of inputs. */
INLINE void multiply_batch(rq_panel_kind kind, const rq_panels *panels, size_t panel,
                           const rq_inputs *inputs, float *outputs, size_t stride) {
    size_t done = 0;
    for (; done + TILE <= inputs->count; done += TILE)
        multiply_tile(kind, TILE, false, panels, panel, inputs, done, outputs, stride);
    for (; TILE > 4 && done + 4 <= inputs->count; done += 4)
        multiply_tile(kind, 4, false, panels, panel, inputs, done, outputs, stride);
    for (; TILE > 2 && done + 2 <= inputs->count; done += 2)
        multiply_tile(kind, 2, false, panels, panel, inputs, done, outputs, stride);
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
        prefetch(header, header_bytes, false);
        for (size_t b = 0; b < rq_min(group_blocks, stretch->blocks - done); b++) {
            struct grid *grids = (struct grid *)(to + RQ_BLOCK_VALUES);
            prefetch(from, block_bytes, false);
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
    UNROLLED (v, VECTORS) {
        const vi codes =
            step_codes(kind, block + v * sizeof(vi), outlier.column % RQ_BLOCK / RQ_QUAD);
        const vf weights = column_weights(codes, outlier.column, run_grid(kind, header, run, v));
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
    if (inputs->count == 1 && panels->tuned_for_amd)
        multiply_tile(kind, 1, true, panels, panel, inputs, 0, outputs, stride);
    else if (inputs->count % 2)
        multiply_tile(kind, 1, false, panels, panel, inputs, inputs->count - 1, outputs, stride);
    add_outliers(kind, panels, panel, inputs, outputs, stride);
    if (rq_panel_is_fp4(kind))
        scale_fp4_rows(kind, rq_panel_globals(panels, panel), inputs->count, outputs, stride);
}

#define PRODUCT(name, kind)                                                          \
    static void name(const rq_panels *panels, size_t panel, const rq_inputs *inputs, \
                     float *outputs, size_t stride) {                                \
        multiply(RQ_PANEL_##kind, panels, panel, inputs, outputs, stride);           \
    }
EACH_INTEGER_KIND(PRODUCT)

#define ENTRY(name, kind) [RQ_PANEL_##kind] = name,
rq_product *const RQ_SIMD(rq_products)[RQ_PANEL_KINDS] = {
    [RQ_PANEL_FP8... RQ_PANEL_F32] = RQ_SIMD(rq_multiply_floats),
    [RQ_PANEL_TRELLIS] = RQ_SIMD(rq_multiply_streams),
    EACH_INTEGER_KIND(ENTRY)};
