/* The product on AMX. Tile registers 0 to 3 hold the sums, 4 and 5 sixteen inputs each, and 6 and 7
 * the two halves of the panel. */
#include <immintrin.h>

#include "base/x86/units.h"

enum { SIDE = 16, SIDE_BYTES = 64, PANEL_PITCH = RQ_WOVEN_ROWS * sizeof(uint32_t) };

/* What LDTILECFG reads. */
struct tile_shapes {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
};

static void shape_tiles(size_t height) {
    struct tile_shapes shapes = {.palette = 1};
    for (size_t tile = 0; tile < 8; tile++) {
        shapes.row_bytes[tile] = SIDE_BYTES;
        shapes.rows[tile] = (uint8_t)(tile < 6 ? height : SIDE);
    }
    /* GCC takes the instruction to read only eight bytes, and would drop the other stores. */
    __asm__ volatile("" : : "r"(&shapes) : "memory");
    _tile_loadconfig(&shapes);
}

/* The last tiles move back to end with the inputs, and so write some outputs a second time. */
void rq_amx_multiply(const uint32_t *panel, size_t words, const uint32_t *inputs, size_t pitch,
                     size_t count, float *outputs, size_t stride) {
    if (!count)
        return;
    const size_t height = rq_min(count, SIDE), last = count - height;
    shape_tiles(height);
    for (size_t done = 0; done < count; done += 2 * (size_t)SIDE) {
        const size_t upper = rq_min(done, last), lower = rq_min(done + SIDE, last);
        _tile_zero(0);
        _tile_zero(1);
        _tile_zero(2);
        _tile_zero(3);
        for (size_t word = 0; word < words; word += SIDE) {
            _tile_loadd(4, inputs + upper * pitch + word, pitch * sizeof *inputs);
            _tile_loadd(6, panel + word * RQ_WOVEN_ROWS, PANEL_PITCH);
            _tile_dpbf16ps(0, 4, 6);
            _tile_loadd(7, panel + word * RQ_WOVEN_ROWS + SIDE, PANEL_PITCH);
            _tile_dpbf16ps(1, 4, 7);
            _tile_loadd(5, inputs + lower * pitch + word, pitch * sizeof *inputs);
            _tile_dpbf16ps(2, 5, 6);
            _tile_dpbf16ps(3, 5, 7);
        }
        _tile_stored(0, outputs + upper * stride, stride * sizeof *outputs);
        _tile_stored(1, outputs + upper * stride + SIDE, stride * sizeof *outputs);
        _tile_stored(2, outputs + lower * stride, stride * sizeof *outputs);
        _tile_stored(3, outputs + lower * stride + SIDE, stride * sizeof *outputs);
    }
    _tile_release();
}
