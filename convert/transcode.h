/* One band's way from the source to its new encoding. */
#pragma once

#include "formats/gguf/imatrix.h"
#include "quant/stats.h"

typedef struct rq_transcoder_input {
    const rq_tensor *tensor;
    const rq_tensor *result; /* NULL, or the tensor already encoded, which is then only measured */
    const rq_imatrix *imatrix;
    const rq_imatrix_entry *importance; /* NULL, or that matrix's sums for the tensor */
    float peak; /* as for rq_encode_under; with one, codes are never copied */
} rq_transcoder_input;

/* A tensor, and what it is to become. Without one there is nothing to read. */
typedef struct rq_feed {
    rq_transcoder_input input;
    rq_encoding encoding;
} rq_feed;

static inline rq_tiling rq_feed_tiling(const rq_feed *feed) {
    const rq_tensor *tensor = feed->input.tensor;
    return tensor ? rq_tiling_of(&tensor->shape, tensor->encoding, feed->encoding) : (rq_tiling){0};
}

/* A thread's buffers. It starts zeroed but for the first two fields. */
typedef struct rq_transcoder {
    rq_method method;
    rq_isa isa;
    rq_scratch stored, encoded, values, decoded, importance, lanes;
    uint64_t fingerprint; /* of the last band that it read */
    bool unsound;         /* it has refused a value */
} rq_transcoder;

/* `band` stays valid until the next call. A source value that is not finite is an error; where the
 * encoding cannot hold the values, the noise in `stats` is not finite instead. */
bool rq_transcode(rq_transcoder *transcoder, const rq_transcoder_input *input,
                  const rq_window *window, rq_encoding encoding, rq_band *band, rq_stats *stats,
                  rq_error *error);

/* Keeps the last band valid for longer, by trading its buffer for `memory`. */
void rq_transcoder_hand_over(rq_transcoder *transcoder, const rq_band *band, rq_scratch *memory);

void rq_transcoder_free(rq_transcoder *transcoder);
