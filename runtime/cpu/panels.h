/* A matrix as the CPU's kernels read it: panels of 32 rows, woven so that each lane of a vector
 * works on its own row and no product ends in a sum across lanes.
 *
 * A panel is a run of groups, a group is a header of scales and a run of blocks, and a block holds
 * 32 columns. Rows and columns are padded with zeros.
 *
 *   kind   header                     block
 *   int8   32 f16 scales              8 × [32 rows × 4 codes]
 *   uint8  32 f16 scales, 32 offsets  the same, each less 128
 *   int3-6 32 f16 scales, 32 offsets  a plane of the codes' low bits, then one of the rest
 *   unary5 32 f32 scales              the same; for magnitudes up to 15, with their signs
 *   GGUF's the same, and multiples    the same
 *   FP4    2 runs × 32 scale bytes    one plane
 *   fp8    one f32 scale, or 32       32 × [32 rows]
 *   unary  32 f32 scales              32 × [32 rows], then a word of signs for each column
 *   bf16   none                       16 × [32 rows × 2 values], as base/units.h has them
 *   floats none                       32 × [32 rows]
 *   bytes  none                       the same, in whole numbers; only a cache has them
 *   trellis 32 f32 scales             a quarter of its stream's words × [32 rows]
 *
 * A plane of w bits is w × [32 rows × 4 bytes], and a row's byte k holds columns k, k + 4w and so
 * on, so that a shift and a mask give four columns of every row.
 *
 * A K-quant or IQ4_XS has groups of 256 columns, in runs of 16 or 32. A run's scale and offset are
 * whole multiples of its group's. Those end the header, in two planes of [bytes × 32 rows], so a
 * panel is exactly as large as GGUF's blocks. Q4_1, Q5_1 and Q8_0 are int4, int5 and int8.
 *
 * An FP4 panel ends with its rows' 32 global scales, which are 1 in mxfp4 and in the padding.
 *
 * A trellis's panels hold rotated rows, in whole streams. Its column scales follow the last, in
 * f32. */
#pragma once

#include "base/units.h"
#include "quant/trellis/trellis.h"

enum { RQ_PANEL = RQ_WOVEN_ROWS, RQ_BLOCK = 32, RQ_BLOCK_VALUES = RQ_PANEL * RQ_BLOCK };
enum { RQ_QUAD = 4 };          /* the bytes of a row that lie together */
enum { RQ_SUPER_BLOCK = 256 }; /* the columns of a group that has multiples */

typedef enum rq_panel_kind {
    RQ_PANEL_INT3,
    RQ_PANEL_INT4,
    RQ_PANEL_INT5,
    RQ_PANEL_INT6,
    RQ_PANEL_INT8,
    RQ_PANEL_UINT8,
    RQ_PANEL_UNARY5,
    RQ_PANEL_Q4_0,
    RQ_PANEL_Q5_0,
    RQ_PANEL_IQ4_NL,
    RQ_PANEL_IQ4_XS,
    RQ_PANEL_Q2_K,
    RQ_PANEL_Q3_K,
    RQ_PANEL_Q4_K,
    RQ_PANEL_Q5_K,
    RQ_PANEL_Q6_K,
    RQ_PANEL_NVFP4,
    RQ_PANEL_MXFP4,
    RQ_PANEL_FP8,
    RQ_PANEL_FP8_ROWS,
    RQ_PANEL_UNARY,
    RQ_PANEL_BYTES,
    RQ_PANEL_F16,
    RQ_PANEL_BF16,
    RQ_PANEL_F32,
    RQ_PANEL_TRELLIS,
    RQ_PANEL_KINDS,
} rq_panel_kind;

/* What an integer code stands for, in units of its scale. */
typedef enum rq_panel_levels {
    RQ_LEVELS_SIGNED,  /* itself, as a signed byte */
    RQ_LEVELS_OFFSET,  /* itself, and an offset is added */
    RQ_LEVELS_CENTRED, /* itself less the middle code */
    RQ_LEVELS_IQ4,     /* its entry in rq_iq4_levels */
    RQ_LEVELS_FP4,     /* an E2M1 float */
} rq_panel_levels;

/* clang-format off */
static const struct {
    size_t header_bytes, block_bytes;
    unsigned planes[2]; /* their bits; none where a code is a byte */
    rq_panel_levels levels;
    size_t runs;                 /* in a block */
    unsigned multiple_planes[2]; /* their bits; none where a group has one scale */
} rq_panel_layouts[RQ_PANEL_KINDS] = {
    [RQ_PANEL_INT3]   = {128,  384, {2, 1}, RQ_LEVELS_OFFSET,  1, {0}},
    [RQ_PANEL_INT4]   = {128,  512, {4, 0}, RQ_LEVELS_OFFSET,  1, {0}},
    [RQ_PANEL_INT5]   = {128,  640, {4, 1}, RQ_LEVELS_OFFSET,  1, {0}},
    [RQ_PANEL_INT6]   = {128,  768, {4, 2}, RQ_LEVELS_OFFSET,  1, {0}},
    [RQ_PANEL_INT8]   = { 64, 1024, {0},    RQ_LEVELS_SIGNED,  1, {0}},
    [RQ_PANEL_UINT8]  = {128, 1024, {0},    RQ_LEVELS_OFFSET,  1, {0}},
    [RQ_PANEL_UNARY5] = {128,  640, {4, 1}, RQ_LEVELS_CENTRED, 1, {0}},
    [RQ_PANEL_Q4_0]   = { 64,  512, {4, 0}, RQ_LEVELS_CENTRED, 1, {0}},
    [RQ_PANEL_Q5_0]   = { 64,  640, {4, 1}, RQ_LEVELS_CENTRED, 1, {0}},
    [RQ_PANEL_IQ4_NL] = { 64,  512, {4, 0}, RQ_LEVELS_IQ4,     1, {0}},
    [RQ_PANEL_IQ4_XS] = {256,  512, {4, 0}, RQ_LEVELS_IQ4,     1, {4, 2}},
    [RQ_PANEL_Q2_K]   = {640,  256, {2, 0}, RQ_LEVELS_OFFSET,  2, {4, 0}},
    [RQ_PANEL_Q3_K]   = {448,  384, {2, 1}, RQ_LEVELS_CENTRED, 2, {4, 2}},
    [RQ_PANEL_Q4_K]   = {512,  512, {4, 0}, RQ_LEVELS_OFFSET,  1, {4, 2}},
    [RQ_PANEL_Q5_K]   = {512,  640, {4, 1}, RQ_LEVELS_OFFSET,  1, {4, 2}},
    [RQ_PANEL_Q6_K]   = {576,  768, {4, 2}, RQ_LEVELS_CENTRED, 2, {8, 0}},
    [RQ_PANEL_NVFP4]  = { 64,  512, {4, 0}, RQ_LEVELS_FP4,     2, {0}},
    [RQ_PANEL_MXFP4]  = { 64,  512, {4, 0}, RQ_LEVELS_FP4,     1, {0}},
    [RQ_PANEL_FP8]    = { 64, .block_bytes = 1024},
    [RQ_PANEL_FP8_ROWS] = {128, .block_bytes = 1024},
    [RQ_PANEL_UNARY]  = {128, .block_bytes = 1152},
    [RQ_PANEL_BYTES]  = {  0, .block_bytes = 1024},
    [RQ_PANEL_F16]    = {  0, .block_bytes = 2048},
    [RQ_PANEL_BF16]   = {  0, .block_bytes = 2048},
    [RQ_PANEL_F32]    = {  0, .block_bytes = 4096},
    [RQ_PANEL_TRELLIS] = {128, .block_bytes = 128}, /* the second for each bit */
};
/* clang-format on */

typedef struct rq_panels {
    rq_panel_kind kind;
    size_t rows, cols;
    size_t count, blocks, group_blocks; /* panels; blocks in a panel; blocks in a whole group */
    size_t panel_bytes;
    uint8_t *data;
    const rq_trellis *trellis; /* NULL for any other kind */
    const uint8_t *coming;     /* NULL, or in an unpacked stretch, the next one's packed bytes */
    bool tuned_for_amd; /* chooses how they are fetched and multiplied, and changes no result */
} rq_panels;

static inline float *rq_panels_column_scales(const rq_panels *panels) {
    return (float *)(panels->data + panels->count * panels->panel_bytes);
}

static inline size_t rq_panels_bytes(const rq_panels *panels) {
    return panels->count * panels->panel_bytes +
           (panels->trellis ? panels->blocks * RQ_BLOCK * sizeof(float) : 0);
}

static inline float *rq_panel_row_scale(const rq_panels *panels, size_t row) {
    return (float *)(panels->data + row / RQ_PANEL * panels->panel_bytes) + row % RQ_PANEL;
}

/* A word of one of a trellis's rows, counted through all its streams. */
static inline uint32_t *rq_panel_word(const rq_panels *panels, size_t row, size_t word) {
    return (uint32_t *)rq_panel_row_scale(panels, row) + (word + 1) * RQ_PANEL;
}

static inline bool rq_panel_is_integer(rq_panel_kind kind) {
    return kind < RQ_PANEL_FP8;
}

/* fp8, and unary with large magnitudes: values that bf16 holds exactly, times an outer scale. */
static inline bool rq_panel_is_scaled_float(rq_panel_kind kind) {
    return kind >= RQ_PANEL_FP8 && kind <= RQ_PANEL_UNARY;
}

/* It is 1 in every other kind. */
static inline float rq_panel_outer_scale(rq_panel_kind kind, const void *header, size_t lane) {
    if (!rq_panel_is_scaled_float(kind))
        return 1;
    return ((const float *)header)[kind == RQ_PANEL_FP8 ? 0 : lane];
}

static inline bool rq_panel_has_offset(rq_panel_kind kind) {
    return rq_panel_layouts[kind].levels == RQ_LEVELS_OFFSET;
}

static inline bool rq_panel_is_fp4(rq_panel_kind kind) {
    return rq_panel_layouts[kind].levels == RQ_LEVELS_FP4;
}

static inline float *rq_panel_globals(const rq_panels *panels, size_t panel) {
    return (float *)(panels->data + (panel + 1) * panels->panel_bytes) - RQ_PANEL;
}

/* The code that stands for zero, where codes are centred, and else 0. */
static inline int rq_panel_middle_code(rq_panel_kind kind) {
    const unsigned *planes = rq_panel_layouts[kind].planes;
    return rq_panel_layouts[kind].levels == RQ_LEVELS_CENTRED ? 1 << (planes[0] + planes[1] - 1)
                                                              : 0;
}

/* Multiples are stored less this. They are signed unless there is an offset. */
static inline int rq_panel_lowest_multiple(rq_panel_kind kind) {
    const unsigned *planes = rq_panel_layouts[kind].multiple_planes;
    return rq_panel_has_offset(kind) ? 0 : -(1 << (planes[0] + planes[1]) >> 1);
}

/* Some bits of 32 consecutive bytes of a header, one for each row. */
typedef struct rq_panel_field {
    size_t at;
    unsigned shift, bits;
} rq_panel_field;

/* Where one plane has the multiple of a run's scale (0) or of its offset (1). */
static inline rq_panel_field rq_panel_multiple(rq_panel_kind kind, size_t plane, size_t run,
                                               size_t which) {
    const unsigned *planes = rq_panel_layouts[kind].multiple_planes;
    const size_t each = rq_panel_has_offset(kind) ? 2 : 1;
    const size_t count = RQ_SUPER_BLOCK / RQ_BLOCK * rq_panel_layouts[kind].runs * each;
    const size_t start = each * sizeof(uint16_t) + plane * count * planes[0] / 8;
    const size_t bit = (run * each + which) * planes[plane];
    return (rq_panel_field){(start + bit / 8) * RQ_PANEL, bit % 8, planes[plane]};
}

/* Where byte `k` of a row lies in a plane of codes. */
static inline size_t rq_woven_at(size_t lane, size_t k) {
    return k / RQ_QUAD * RQ_QUAD * RQ_PANEL + lane * RQ_QUAD + k % RQ_QUAD;
}

/* Where a block of a row's panel lies. */
typedef struct rq_panel_place {
    size_t group, index; /* the second is the block's, within its group */
    void *header;
    uint8_t *block;
} rq_panel_place;

rq_panel_place rq_panels_place(const rq_panels *panels, size_t row, size_t block);

/* The encoding itself where it has a kind, and else f32. */
rq_encoding rq_panel_storage(rq_encoding encoding);

static inline rq_encoding rq_bf16_storage(rq_encoding encoding) {
    (void)encoding;
    return rq_plain_encoding(RQ_BF16);
}

/* The layout for an encoding that has a kind. The caller gives `data` zeroed memory. */
rq_panels rq_panels_for(rq_encoding encoding, size_t rows, size_t cols);

/* The band starts on a panel. */
void rq_panels_pack(const rq_panels *panels, const rq_band *band);

/* One block of a row, with the bits of the reference decoder. A trellis's is still rotated. */
void rq_panels_unpack_block(const rq_panels *panels, size_t row, size_t block,
                            float values[RQ_BLOCK]);
/* The same without the outer scale. Not for a trellis. */
void rq_panels_unpack_inner(const rq_panels *panels, size_t row, size_t block,
                            float values[RQ_BLOCK]);
void rq_panels_unpack_row(const rq_panels *panels, size_t row, float *values);

/* Where a value lies in panels of f16. */
static inline uint16_t *rq_panels_half(const rq_panels *panels, size_t row, size_t col) {
    return (uint16_t *)(panels->data + row / RQ_PANEL * panels->panel_bytes) + col * RQ_PANEL +
           row % RQ_PANEL;
}

/* The same in panels of bytes. */
static inline int8_t *rq_panels_byte(const rq_panels *panels, size_t row, size_t col) {
    return (int8_t *)panels->data + row / RQ_PANEL * panels->panel_bytes + col * RQ_PANEL +
           row % RQ_PANEL;
}
