#include "runtime/speech/pass.h"

#include <string.h>

#include "runtime/forward.h"
#include "runtime/host.h"

bool rq_speech_pass_open(rq_speech_pass *pass, const rq_tower *tower, rq_error *error) {
    *pass = (rq_speech_pass){.tower = tower};
    rq_arena *arena = &pass->arena;
    const size_t rows = tower->backend->max_batch;
    const size_t row_bytes = tower->architecture.hidden * sizeof(float);
    return (pass->ids = rq_arena_buffer(arena, rows, sizeof *pass->ids, error)) &&
           (pass->hidden = rq_arena_buffer(arena, rows, row_bytes, error)) &&
           (pass->embedded = rq_arena_buffer(arena, rows, row_bytes, error)) &&
           (pass->looked_up = rq_arena_buffer(arena, rows, row_bytes, error)) &&
           (pass->joined = rq_arena_buffer(arena, rows, 2 * row_bytes, error)) &&
           (pass->cache = tower->backend->open_cache(tower->backbone->device, error));
}

void rq_speech_pass_close(rq_speech_pass *pass) {
    if (pass->cache)
        pass->tower->backend->close_cache(pass->tower->backbone->device, pass->cache);
    rq_arena_free(&pass->arena);
}

/* Takes a stream through some of the operations of the backbone's device, or of the tower's. */
static bool run(const rq_speech_pass *pass, rq_device *device, rq_pass *operations,
                const void *weights, float *stream, rq_error *error) {
    const rq_tower *tower = pass->tower;
    const rq_segment segment = {device == tower->device ? tower->cache : pass->cache,
                                .count = pass->count, .position = pass->position};
    const rq_batch batch = {pass->ids, pass->count, .segments = &segment, .segment_count = 1,
                            .stream = stream};
    return tower->backend->run(device, &batch, operations, weights, error);
}

struct tower_step {
    const rq_backend *backend;
    const rq_matrix *table;
    const rq_tower_layer *layer;
};

static void look_up(rq_device *device, const void *context) {
    const struct tower_step *step = context;
    step->backend->embed(device, &(rq_embedding){.tokens = step->table});
}

static void tower_blocks(rq_device *device, const void *context) {
    const struct tower_step *step = context;
    step->backend->project(device, &step->layer->attention);
    step->backend->attend(device, &step->layer->attention);
    step->backend->feed_forward(device, &step->layer->feed_forward);
}

static void backbone_blocks(rq_device *device, const void *context) {
    const rq_model *model = context;
    for (size_t i = 0; i < model->architecture.layers; i++)
        rq_forward_layer(device, model, i, RQ_BOTH_BLOCKS);
}

/* Adds the embedding of one code of each semantic frame to its row of `embedded`. */
static bool add_codes(rq_speech_pass *pass, const rq_frame *frames, size_t codebook,
                      const rq_matrix *table, size_t first_row, rq_error *error) {
    const rq_tower *tower = pass->tower;
    const size_t width = tower->architecture.hidden;
    for (size_t i = 0; i < pass->count; i++)
        pass->ids[i] = (int32_t)first_row + frames[i].codes[codebook];
    const struct tower_step step = {tower->backend, .table = table};
    if (!run(pass, tower->device, look_up, &step, pass->looked_up, error))
        return false;
    for (size_t i = 0; i < pass->count; i++)
        if (rq_is_semantic(tower, frames[i].token))
            rq_add_scaled(pass->embedded + i * width, pass->looked_up + i * width, 1, width);
    return true;
}

static bool add_codebooks(rq_speech_pass *pass, size_t first, size_t end, rq_error *error) {
    const rq_tower *tower = pass->tower;
    for (size_t i = first; i < end; i++)
        if (!add_codes(pass, pass->frames, i, tower->all_codebooks, i * tower->codebook_size,
                       error))
            return false;
    return true;
}

static void norm_rows(const rq_speech_pass *pass, const rq_architecture *a, const float *gains,
                      const float *from, float *to, size_t stride) {
    for (size_t i = 0; i < pass->count; i++)
        rq_rms_norm(to + i * stride, from + i * a->hidden, gains, a->hidden, a->norm_epsilon);
}

bool rq_speech_backbone(rq_speech_pass *pass, rq_error *error) {
    const rq_tower *tower = pass->tower;
    const rq_model *backbone = tower->backbone;
    const size_t width = tower->architecture.hidden, terms = 1 + tower->heard_codebooks;
    for (size_t i = 0; i < pass->count; i++)
        pass->ids[i] = pass->frames[i].token;
    if (!run(pass, backbone->device, rq_forward_embed, backbone, pass->embedded, error) ||
        !add_codebooks(pass, 1, terms, error))
        return false;
    for (size_t i = 0; i < pass->count; i++) {
        const float root = rq_is_semantic(tower, pass->frames[i].token) ? sqrtf((float)terms) : 1;
        for (size_t k = i * width; k < (i + 1) * width; k++)
            pass->hidden[k] = pass->embedded[k] / root;
    }
    if (!run(pass, backbone->device, backbone_blocks, backbone, pass->hidden, error))
        return false;
    norm_rows(pass, &backbone->architecture, tower->backbone_gains, pass->hidden, pass->hidden,
              width);
    return true;
}

/* The first layer also takes the codes that the backbone did not hear. */
static bool embed_codes(rq_speech_pass *pass, size_t index, rq_error *error) {
    const rq_tower *tower = pass->tower;
    const size_t codebook = index - rq_min(index, tower->shared_layers);
    memset(pass->embedded, 0, pass->count * tower->architecture.hidden * sizeof(float));
    return add_codes(pass, pass->frames + 1, codebook, tower->layers[index].codes, 0, error) &&
           (index || add_codebooks(pass, 1 + tower->heard_codebooks, tower->codebooks, error));
}

bool rq_speech_layer(rq_speech_pass *pass, size_t index, rq_error *error) {
    const rq_tower *tower = pass->tower;
    const rq_architecture *a = &tower->architecture;
    const rq_tower_layer *layer = &tower->layers[index];
    if (!embed_codes(pass, index, error))
        return false;
    norm_rows(pass, a, layer->code_gains, pass->embedded, pass->joined, 2 * a->hidden);
    norm_rows(pass, a, layer->hidden_gains, pass->hidden, pass->joined + a->hidden, 2 * a->hidden);
    const struct tower_step step = {tower->backend, .layer = layer};
    if (!tower->backend->checks.multiply(tower->device, layer->join, pass->joined, pass->count,
                                         pass->hidden, error) ||
        !run(pass, tower->device, tower_blocks, &step, pass->hidden, error))
        return false;
    norm_rows(pass, a, layer->final_gains, pass->hidden, pass->hidden, a->hidden);
    return true;
}

bool rq_speech_token_logits(const rq_speech_pass *pass, float *logits, rq_error *error) {
    const rq_model *backbone = pass->tower->backbone;
    return backbone->backend->checks.multiply(backbone->device, backbone->weights.head,
                                              pass->hidden, 1, logits, error);
}

bool rq_speech_code_logits(const rq_speech_pass *pass, size_t layer, float *logits,
                           rq_error *error) {
    const rq_tower *tower = pass->tower;
    return tower->backend->checks.multiply(tower->device, tower->layers[layer].head, pass->hidden,
                                           1, logits, error);
}
