#include "runtime/speech/tower.h"

#include <stdio.h>

#include "formats/drama/layout.h"
#include "formats/names.h"
#include "runtime/load.h"
#include "runtime/speech/tower_config.h"

#define ALL_CODEBOOKS "codebook_emb"

/* After a failure, binding does nothing more, so that the lists below read straight through. */
struct binder {
    rq_tower *tower;
    char prefix[32];
    rq_error *error;
    bool ok;
};

/* A vector has no columns. */
static const rq_tensor *find(struct binder *binder, const char *name, size_t rows, size_t cols) {
    if (!binder->ok)
        return NULL;
    const rq_checkpoint *checkpoint = binder->tower->backbone->checkpoint;
    const rq_shape shape = {cols ? 2 : 1, {rows, cols}};
    char whole_name[64];
    snprintf(whole_name, sizeof whole_name, "%s%s", binder->prefix, name);
    const rq_tensor *tensor = rq_checkpoint_find_logical(checkpoint, whole_name);
    binder->ok =
        tensor ? rq_require_weights(tensor, &shape, binder->error)
               : rq_fail(binder->error, "%s: it has no tensor %s", checkpoint->path, whole_name);
    return binder->ok ? tensor : NULL;
}

static void add_slot(struct binder *binder, rq_slot slot) {
    rq_tower *tower = binder->tower;
    binder->ok =
        binder->ok && (tower->slots = rq_arena_grow(&tower->arena, tower->slots, tower->slot_count,
                                                    sizeof slot, binder->error));
    if (binder->ok)
        tower->slots[tower->slot_count++] = slot;
}

static void bind_matrix(struct binder *binder, const char *name, size_t rows, size_t cols,
                        const rq_matrix **matrix) {
    add_slot(binder, (rq_slot){find(binder, name, rows, cols), .matrix = matrix});
}

static void bind_rows(struct binder *binder, const rq_tensor *tensor, size_t first, size_t rows,
                      const rq_matrix **matrix) {
    add_slot(binder,
             (rq_slot){tensor, .part = {rows, .first = first}, .repeats = first, .matrix = matrix});
}

static void bind_vector(struct binder *binder, const char *name, size_t size,
                        const float **vector) {
    add_slot(binder, (rq_slot){find(binder, name, size, 0), .vector = vector});
}

static float *read_gains(struct binder *binder, const rq_tensor *tensor) {
    rq_tower *tower = binder->tower;
    if (!binder->ok)
        return NULL;
    float *gains =
        rq_arena_alloc(&tower->arena, tower->architecture.hidden, sizeof *gains, binder->error);
    binder->ok = gains && rq_decode_tensor(tensor, gains, rq_isa_best(), binder->error);
    return gains;
}

static void bind_attention(struct binder *binder, rq_tower_layer *layer) {
    const rq_architecture *a = &binder->tower->architecture;
    const size_t queries = a->heads * rq_query_stride(a, a->head_dim),
                 keys = a->kv_heads * a->head_dim;
    rq_attention *to = &layer->attention;
    if (!(layer->stored_attention = find(binder, "qkv", queries + 2 * keys, a->hidden)))
        return;
    layer->queries = *layer->stored_attention;
    binder->ok = rq_drama_view_queries(&layer->queries, a->heads, a->head_dim,
                                       &binder->tower->arena, binder->error);
    add_slot(binder, (rq_slot){&layer->queries, .matrix = &to->query.weight});
    bind_rows(binder, layer->stored_attention, queries, keys, &to->key.weight);
    bind_rows(binder, layer->stored_attention, queries + keys, keys, &to->value.weight);
    bind_matrix(binder, "o", a->hidden, a->heads * a->head_dim, &to->output.weight);
    bind_vector(binder, "input_norm", a->hidden, &to->norm.weight);
    bind_vector(binder, "q_norm", a->head_dim, &to->query_norm);
    bind_vector(binder, "k_norm", a->head_dim, &to->key_norm);
}

static void bind_feed_forward(struct binder *binder, rq_feed_forward *to) {
    const rq_architecture *a = &binder->tower->architecture;
    const rq_tensor *both = find(binder, "gate_up", 2 * a->intermediate, a->hidden);
    bind_rows(binder, both, 0, a->intermediate, &to->gate.weight);
    bind_rows(binder, both, a->intermediate, a->intermediate, &to->up.weight);
    bind_matrix(binder, "down", a->hidden, a->intermediate, &to->down.weight);
    bind_vector(binder, "post_norm", a->hidden, &to->norm.weight);
}

static void bind_layer(struct binder *binder, size_t index) {
    const size_t width = binder->tower->architecture.hidden;
    rq_tower_layer *layer = &binder->tower->layers[index];
    snprintf(binder->prefix, sizeof binder->prefix, "t%zu.", index);
    bind_matrix(binder, "tok_emb", binder->tower->codebook_size, width, &layer->codes);
    layer->code_gains = read_gains(binder, find(binder, "enorm", width, 0));
    layer->hidden_gains = read_gains(binder, find(binder, "hnorm", width, 0));
    bind_matrix(binder, "eh_proj", width, 2 * width, &layer->join);
    layer->attention = (rq_attention){index, .kv = binder->tower->architecture.kinds[index].kv};
    bind_attention(binder, layer);
    bind_feed_forward(binder, &layer->feed_forward);
    layer->final_gains = read_gains(binder, find(binder, "final_norm", width, 0));
}

static void read_backbone_gains(struct binder *binder) {
    const rq_model *backbone = binder->tower->backbone;
    const rq_architecture *a = &backbone->architecture;
    float *gains =
        read_gains(binder, rq_checkpoint_find_weight(backbone->checkpoint, RQ_FINAL_NORM));
    for (size_t i = 0; binder->ok && a->centred_norms && i < a->hidden; i++)
        gains[i] += 1;
    binder->tower->backbone_gains = gains;
}

static bool bind(rq_tower *tower, rq_error *error) {
    const rq_architecture *a = &tower->architecture;
    const size_t size = tower->codebook_size;
    tower->layers = rq_arena_alloc(&tower->arena, a->layers, sizeof *tower->layers, error);
    struct binder binder = {tower, .error = error, .ok = tower->layers};
    read_backbone_gains(&binder);
    bind_matrix(&binder, ALL_CODEBOOKS, tower->codebooks * size, a->hidden, &tower->all_codebooks);
    const rq_tensor *heads = find(&binder, "heads", (tower->codebooks - 1) * size, a->hidden);
    for (size_t i = 0; binder.ok && i < a->layers; i++) {
        bind_layer(&binder, i);
        if (i >= tower->shared_layers)
            bind_rows(&binder, heads, (i - tower->shared_layers) * size, size,
                      &tower->layers[i].head);
    }
    return binder.ok;
}

bool rq_has_tower(const rq_checkpoint *checkpoint) {
    return rq_checkpoint_find_logical(checkpoint, ALL_CODEBOOKS) &&
           rq_checkpoint_find_logical(checkpoint, RQ_PARTIAL_HEAD_NAME);
}

bool rq_tower_open(rq_tower *tower, rq_model *backbone, rq_error *error) {
    const rq_checkpoint *checkpoint = backbone->checkpoint;
    *tower = (rq_tower){.backbone = backbone};
    if (!rq_has_tower(checkpoint))
        return rq_fail(error,
                       "%s: it has no audio tower that runs; that takes a drama-rs directory with "
                       "its tower.safetensors, or a conversion of one",
                       checkpoint->path);
    return (rq_tower_read_config(tower, checkpoint->config, error) ||
            rq_fail_in(error, "%s", checkpoint->path)) &&
           bind(tower, error);
}

static bool load(rq_tower *tower, const rq_backend *backend, const rq_observer *observer,
                 rq_error *error) {
    /* No slot starts these, so none checks their hashes. */
    for (size_t i = 0; i < tower->architecture.layers; i++)
        if (!rq_check_tensor(tower->layers[i].stored_attention, error))
            return false;
    tower->backend = backend;
    tower->device = backend->open(&tower->architecture, tower->backbone->context, observer, error);
    return tower->device &&
           rq_load_slots(tower->slots, tower->slot_count, backend, tower->device, observer,
                         &tower->arena, error) &&
           (tower->cache = backend->open_cache(tower->device, error));
}

/* A budget of 0 is what is available, which the tower has lowered already. */
static uint64_t what_is_left(uint64_t budget, uint64_t taken) {
    return budget > taken ? budget - taken : rq_min(budget, 1);
}

bool rq_tower_load(rq_tower *tower, const rq_backend *backend, const rq_observer *observer,
                   rq_error *error) {
    rq_model *backbone = tower->backbone;
    const rq_device_memory *gpu = backend->memory.free_memory ? &backend->memory : NULL;
    const double started = rq_now();
    uint64_t before = 0, after = 0, bytes = 0;
    if ((gpu && !gpu->free_memory(&before, error)) || !load(tower, backend, observer, error) ||
        (gpu && !gpu->free_memory(&after, error)))
        return false;
    const uint64_t on_gpu = before - rq_min(before, after);
    if (backbone->vram && backbone->vram <= on_gpu)
        return rq_fail(error, "too little GPU memory: the audio tower alone takes %s",
                       rq_size_label(on_gpu).text);
    for (size_t i = 0; i < tower->slot_count; i++)
        bytes += rq_slot_bytes(&tower->slots[i]);
    backbone->vram = what_is_left(backbone->vram, on_gpu);
    backbone->memory = what_is_left(backbone->memory, bytes);
    if (!rq_model_load(backbone, backend, observer, error))
        return false;
    backbone->loaded_bytes += bytes;
    backbone->load_seconds = rq_now() - started;
    return true;
}

void rq_tower_close(rq_tower *tower) {
    if (tower->cache)
        tower->backend->close_cache(tower->device, tower->cache);
    if (tower->device)
        tower->backend->close(tower->device);
    rq_arena_free(&tower->arena);
}
