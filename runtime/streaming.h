/* Takes a text through a model a part at a time: the embedding, each layer, and the prediction.
 * Between parts the residual stream is the caller's, as [tokens, rq_stream_width] in host memory.
 */
#pragma once

#include "runtime/forward.h"

/* Some of a streamer's slots, from `first` to before `end`. */
typedef struct rq_slot_range {
    size_t first, end;
} rq_slot_range;

typedef struct rq_streamer {
    rq_model *model; /* its own, on a device that holds one part */
    rq_cache *cache; /* of one layer */
    const rq_observer *observer;

    /* In the order of the pass. The last is the head's, even where that is tied, so models with the
     * same layers number their slots alike. */
    rq_slot *slots;
    rq_slot_range embedding, prediction;
    const rq_tensor **stand_ins; /* by slot: NULL, or what the caller wants loaded in its place */

    /* Of what is loaded. */
    rq_slot_range loaded;
    rq_arena views;
    size_t layer, head_rows;
} rq_streamer;

/* No window may be longer than `context`. The observer, which may be NULL, is asked before each
 * batch whether to go on. It and the checkpoint must outlive the streamer. */
rq_streamer *rq_streamer_open(const rq_checkpoint *checkpoint, size_t context,
                              const rq_backend *backend, const rq_observer *observer,
                              rq_error *error);
/* The same with mixtures of one routed expert, which takes every token. Its layers are loaded with
 * rq_streamer_load_expert. */
rq_streamer *rq_streamer_open_for_experts(const rq_checkpoint *checkpoint, size_t context,
                                          const rq_backend *backend, const rq_observer *observer,
                                          rq_error *error);
rq_streamer *rq_streamer_open_with_int8_cache(const rq_checkpoint *checkpoint, size_t context,
                                              const rq_backend *backend,
                                              const rq_observer *observer, rq_error *error);
/* Takes NULL. */
void rq_streamer_close(rq_streamer *streamer);

/* The quickest host back end that runs this checkpoint without rounding activations to int8. */
const rq_backend *rq_float_backend(const rq_checkpoint *checkpoint);

static inline const rq_architecture *rq_streamer_architecture(const rq_streamer *streamer) {
    return &streamer->model->architecture;
}

static inline size_t rq_streamer_head(const rq_streamer *streamer) {
    return streamer->prediction.end - 1;
}

rq_slot_range rq_streamer_slots(const rq_streamer *streamer, size_t layer, rq_blocks blocks);

/* Starts the stream of a text that is cut into windows. It loads only the rows that a window needs,
 * so it checks no hashes. */
bool rq_streamer_embed(rq_streamer *streamer, const int32_t *tokens, size_t count, size_t window,
                       float *stream, rq_error *error);

/* Each takes the place of what was loaded. The second loads the mixture alone. The third loads the
 * final norm and some rows of the head, whose hashes it does not check. */
bool rq_streamer_load_layer(rq_streamer *streamer, size_t layer, rq_blocks blocks, rq_error *error);
bool rq_streamer_load_expert(rq_streamer *streamer, size_t layer, size_t expert, rq_error *error);
bool rq_streamer_load_head(rq_streamer *streamer, size_t first_row, size_t rows, rq_error *error);
void rq_streamer_unload(rq_streamer *streamer);

/* Takes a batch of any length through loaded blocks, each `window` tokens as a text of their own.
 * The batch has a `stream`, and may have `routes` and a watcher. */
bool rq_streamer_run(rq_streamer *streamer, rq_blocks blocks, const rq_batch *batch, size_t window,
                     rq_error *error);

/* The same through the prediction. The batch's `logits` receive [count, the loaded rows]. */
bool rq_streamer_predict(rq_streamer *streamer, const rq_batch *batch, rq_error *error);

/* Whether a loaded slot is among a projection's readers. */
bool rq_slot_reads(const rq_slot *slot, const rq_projection *projection);

/* Exchanges one slot's tensor, in all the slots that share it, between two streamers that have
 * loaded the same part on the same host back end. It must be undone before either loads again. */
void rq_streamer_exchange(const rq_streamer *a, const rq_streamer *b, size_t slot);
