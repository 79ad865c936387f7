#include "quant/gguf/twin.h"

#include "quant/fp4/fp4.h"

extern const rq_codec rq_gguf_mxfp4;

/* A block of GGUF's is its scale, and then byte i has columns i and i + 16. */
enum { CODE_BYTES = RQ_MXFP4_BLOCK / 2, HALF = CODE_BYTES / 2 };

rq_encoding rq_twin_of(rq_encoding encoding) {
    if (encoding.codec == &rq_mxfp4)
        return (rq_encoding){&rq_gguf_mxfp4, 0};
    return encoding.codec == &rq_gguf_mxfp4 ? (rq_encoding){&rq_mxfp4, 0} : encoding;
}

/* Two bytes' high and low nibbles, as a square that is transposed. */
static void cross(uint8_t a, uint8_t b, uint8_t *lows, uint8_t *highs) {
    *lows = (uint8_t)((a & 0x0F) | b << 4);
    *highs = (uint8_t)(a >> 4 | (b & 0xF0));
}

static void write_blocks(uint8_t *restrict blocks, const uint8_t *codes, const uint8_t *scales,
                         size_t count) {
    for (; count--; blocks += CODE_BYTES, codes += CODE_BYTES) {
        *blocks++ = *scales++;
        for (size_t i = 0; i < HALF; i++)
            cross(codes[i], codes[HALF + i], &blocks[2 * i], &blocks[2 * i + 1]);
    }
}

static void read_blocks(uint8_t *restrict codes, uint8_t *restrict scales, const uint8_t *blocks,
                        size_t count) {
    for (; count--; blocks += CODE_BYTES, codes += CODE_BYTES) {
        *scales++ = *blocks++;
        for (size_t i = 0; i < HALF; i++)
            cross(blocks[2 * i], blocks[2 * i + 1], &codes[i], &codes[HALF + i]);
    }
}

void rq_copy_to_twin(const rq_band *to, const rq_band *from) {
    const size_t count = to->rows * to->cols / RQ_MXFP4_BLOCK;
    if (to->encoding.codec == &rq_gguf_mxfp4)
        write_blocks(to->parts[0], from->parts[0], from->parts[1], count);
    else
        read_blocks(to->parts[0], to->parts[1], from->parts[0], count);
}
