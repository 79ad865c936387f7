/* A panel times a tile of inputs, with all its sums in registers. The kind and the tile's size are
 * constants wherever these functions are inlined, so each pair becomes its own unrolled loop. */
#include "runtime/cpu/simd/products.h"

#include "base/arith.h"
#include "quant/codec.h"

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
    RUN = 4 * RQ_MAX_GROUP / RQ_BLOCK, /* the blocks unpacked at once, to stay in the first cache */
};

typedef uint32_t vu __attribute__((vector_size(sizeof(vi))));

/* A lone input takes the whole panel at once, so that memory is read in order. */
INLINE size_t strip(size_t tile) {
    return tile == 1 ? VECTORS : STRIP;
}

/* A batch unpacks its planes once, and then all its tiles read a byte for each code. */
INLINE bool is_unpacked(rq_panel_kind kind, size_t tile) {
    return tile > 1 && rq_panel_layouts[kind].planes[0];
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
            codes[v] = step_codes(is_unpacked(kind, tile) ? RQ_PANEL_INT8 : kind,
                                  block + (top + v) * sizeof(vi), step);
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
    const size_t block_bytes = unpacked ? RQ_BLOCK_VALUES : rq_panel_layouts[kind].block_bytes;
    outputs += first * stride + top * LANES;
    vf totals[FLOAT_TILE][VECTORS];
    UNROLLED (t, tile)
        UNROLLED (v, strip(tile))
            totals[t][v] = unpacked ? vf_load(outputs + t * stride + v * LANES) : vf_splat(0);

    const uint8_t *header = panels->data + panel * panels->panel_bytes;
    for (size_t done = 0; done < panels->blocks; done += panels->group_blocks) {
        const size_t blocks = rq_min(panels->group_blocks, panels->blocks - done);
        const size_t at = first * inputs->stride + done;
        const uint8_t *block = header + rq_panel_layouts[kind].header_bytes;
        prefetch(header, unpacked ? 0 : rq_panel_layouts[kind].header_bytes);
        if (rq_panel_is_integer(kind))
            for (size_t b = 0; b < blocks; b++) {
                prefetch(block + b * block_bytes, unpacked ? 0 : block_bytes);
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

/* Fills `run` from the groups at `from`, and returns their end. */
INLINE const uint8_t *unpack(rq_panel_kind kind, const rq_panels *run, const uint8_t *from) {
    const size_t header_bytes = rq_panel_layouts[kind].header_bytes,
                 block_bytes = rq_panel_layouts[kind].block_bytes;
    uint8_t *to = run->data;
    for (size_t b = 0; b < run->blocks; b++, from += block_bytes, to += RQ_BLOCK_VALUES) {
        if (b % run->group_blocks == 0) {
            prefetch(from, header_bytes);
            memcpy(to, from, header_bytes);
            from += header_bytes, to += header_bytes;
        }
        prefetch(from, block_bytes);
        UNROLLED (step, RQ_BLOCK / 4)
            UNROLLED (v, VECTORS)
                vf_store((float *)(to + step * STEP_BYTES + v * sizeof(vi)),
                         (vf)step_codes(kind, from + v * sizeof(vi), step));
    }
    return from;
}

INLINE void multiply_unpacked(rq_panel_kind kind, const rq_panels *panels, size_t panel,
                              const rq_inputs *inputs, float *outputs, size_t stride) {
    for (size_t t = 0; t < inputs->count; t++)
        memset(outputs + t * stride, 0, RQ_PANEL * sizeof(float));
    _Alignas(64) uint8_t bytes[RUN * (RQ_BLOCK_VALUES + 2 * RQ_PANEL * sizeof(uint16_t))];
    rq_panels run = {.group_blocks = panels->group_blocks, .data = bytes};
    rq_inputs part = *inputs;
    const uint8_t *from = panels->data + panel * panels->panel_bytes;
    for (size_t done = 0; done < panels->blocks; done += RUN) {
        run.blocks = rq_min(RUN, panels->blocks - done);
        part.rounded = inputs->rounded + done;
        from = unpack(kind, &run, from);
        multiply_batch(kind, &run, 0, &part, outputs, stride);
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
    const int to_top = 24 - 8 * (int)(outlier.column % 4);
    UNROLLED (v, VECTORS) {
        const vu four = (vu)step_codes(kind, block + v * sizeof(vi), outlier.column % RQ_BLOCK / 4);
        const vf codes = vf_from_int((vi)(four << to_top) >> 24);
        const vf offset =
            kind == RQ_PANEL_INT8 ? vf_splat(0) : vf_load_f16(header + (VECTORS + v) * sizeof(vh));
        const vf weights = vf_fma(codes, vf_load_f16(header + v * sizeof(vh)), offset);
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
