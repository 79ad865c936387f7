/* A matrix as the CPU's kernels read it: panels of 32 rows, woven so that each lane of a vector
 * works on its own row and no product ends in a sum across lanes.
 *
 * A panel is a run of groups, a group is a header of scales and a run of blocks, and a block holds
 * 32 columns. Rows and columns are padded with zeros.
 *
 *   kind   header                     block
 *   int8   32 f16 scales              8 × [32 rows × 4 codes]
 *   int3-6 32 f16 scales, 32 offsets  a plane of the codes' low bits, then one of the rest
 *   fp8    one f32 scale              32 × [32 rows]
 *   unary  32 f32 scales              32 × [32 rows], then a word of signs for each column
 *   bf16   none                       16 × [32 rows × 2 values], as base/units.h has them
 *   floats none                       32 × [32 rows]
 *
 * A plane of w bits is w × [32 rows × 4 bytes], and a row's byte k holds columns k, k + 4w and so
 * on, so that a shift and a mask give four columns of every row. */
#pragma once

#include "base/units.h"
#include "quant/band.h"

enum { RQ_PANEL = RQ_WOVEN_ROWS, RQ_BLOCK = 32, RQ_BLOCK_VALUES = RQ_PANEL * RQ_BLOCK };

typedef enum rq_panel_kind {
    RQ_PANEL_INT3,
    RQ_PANEL_INT4,
    RQ_PANEL_INT5,
    RQ_PANEL_INT6,
    RQ_PANEL_INT8,
    RQ_PANEL_FP8,
    RQ_PANEL_UNARY,
    RQ_PANEL_F16,
    RQ_PANEL_BF16,
    RQ_PANEL_F32,
    RQ_PANEL_KINDS,
} rq_panel_kind;

static const struct {
    size_t header_bytes, block_bytes;
    unsigned planes[2]; /* their bits; none unless the codes have an offset */
} rq_panel_layouts[RQ_PANEL_KINDS] = {
    [RQ_PANEL_INT3] = {128, 384, {2, 1}}, [RQ_PANEL_INT4] = {128, 512, {4, 0}},
    [RQ_PANEL_INT5] = {128, 640, {4, 1}}, [RQ_PANEL_INT6] = {128, 768, {4, 2}},
    [RQ_PANEL_INT8] = {64, 1024, {0}},    [RQ_PANEL_FP8] = {64, 1024, {0}},
    [RQ_PANEL_UNARY] = {128, 1152, {0}},  [RQ_PANEL_F16] = {0, 2048, {0}},
    [RQ_PANEL_BF16] = {0, 2048, {0}},     [RQ_PANEL_F32] = {0, 4096, {0}},
};

typedef struct rq_panels {
    rq_panel_kind kind;
    size_t rows, cols;
    size_t count, blocks, group_blocks; /* panels; blocks in a panel; blocks in a whole group */
    size_t panel_bytes;
    uint8_t *data;
} rq_panels;

static inline bool rq_panel_is_integer(rq_panel_kind kind) {
    return kind < RQ_PANEL_FP8;
}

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

/* One block of a row, with the bits of the reference decoder. */
void rq_panels_unpack_block(const rq_panels *panels, size_t row, size_t block,
                            float values[RQ_BLOCK]);
void rq_panels_unpack_row(const rq_panels *panels, size_t row, float *values);

/* Where a value lies in panels of f16. */
static inline uint16_t *rq_panels_half(const rq_panels *panels, size_t row, size_t col) {
    return (uint16_t *)(panels->data + row / RQ_PANEL * panels->panel_bytes) + col * RQ_PANEL +
           row % RQ_PANEL;
}
