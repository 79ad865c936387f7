/* One band's way from the source to its new encoding. */
#pragma once

#include "formats/gguf/imatrix.h"
#include "quant/stats.h"

typedef struct rq_transcoder_input {
    const rq_tensor *tensor;
    const rq_tensor *result; /* NULL, or the tensor already encoded, which is then only measured */
    const rq_imatrix *imatrix; /* or NULL */
} rq_transcoder_input;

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

void rq_transcoder_free(rq_transcoder *transcoder);
