/* What one tensor does to a model. A sample of a text goes through the source a part at a time, and
 * through each part again with that tensor alone taken from another model. */
#pragma once

#include "runtime/corpus.h"
#include "runtime/streaming.h"

/* The sample is the first RQ_SAMPLE_WINDOW tokens of some windows, spread over the text. */
enum { RQ_SAMPLE_WINDOW = 128 };

typedef struct rq_ablation {
    rq_streamer *source, *other; /* on the same host back end; the caller loads their layers */
    rq_corpus text, sample;
    size_t windows; /* of the sample */

    /* The sample's streams: the source's around the latest part, and the one after an ablation. */
    float *before, *after, *ablated;
    size_t stream_size;
} rq_ablation;

/* Takes `windows` of the text, or as many as it has. */
bool rq_ablation_begin(rq_ablation *ablation, rq_streamer *source, rq_streamer *other,
                       const rq_corpus *text, size_t windows, rq_arena *arena, rq_error *error);

/* Picks the sample's rows from a stream of the whole text. */
void rq_ablation_gather(const rq_ablation *ablation, const float *whole, float *sample);

/* Each takes the source through its next part. `batch` is for a watcher. */
bool rq_ablation_embed(rq_ablation *ablation, rq_error *error);
bool rq_ablation_advance(rq_ablation *ablation, rq_blocks block, rq_batch batch, rq_error *error);

/* Each repeats that part with the other model's tensor of one slot. `effect` receives the mean
 * over tokens of rq_relative_error. */
bool rq_ablate_embedding(rq_ablation *ablation, size_t slot, double *effect, rq_error *error);
bool rq_ablate(rq_ablation *ablation, rq_blocks block, size_t slot, double *effect,
               rq_error *error);
