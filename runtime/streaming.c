#include "runtime/streaming.h"

#include "formats/view.h"
#include "runtime/load.h"

static bool is_of_embedding(const rq_slot *slot) {
    return slot->module != RQ_FINAL_NORM && slot->module != RQ_HEAD;
}

/* The weights list both ends before the layers, and a tied head not at all. */
static bool order_slots(rq_streamer *streamer, rq_error *error) {
    rq_weights *weights = &streamer->model->weights;
    rq_arena *arena = &streamer->model->arena;
    const size_t ends = weights->layers[0].first_slot, room = weights->slot_count + 1;
    rq_slot *slots = streamer->slots = rq_arena_alloc(arena, room, sizeof *slots, error);
    streamer->stand_ins = rq_arena_alloc(arena, room, sizeof(rq_tensor *), error);
    if (!slots || !streamer->stand_ins)
        return false;

    size_t count = 0;
    for (const rq_slot *slot = weights->slots; slot < weights->slots + ends; slot++)
        if (is_of_embedding(slot))
            slots[count++] = *slot;
    streamer->embedding = (rq_slot_range){0, count};
    for (size_t i = ends; i < weights->slot_count; i++)
        slots[count++] = weights->slots[i];
    streamer->prediction.first = count;
    for (const rq_slot *slot = weights->slots; slot < weights->slots + ends; slot++)
        if (slot->module == RQ_FINAL_NORM)
            slots[count++] = *slot;
    slots[count++] = (rq_slot){weights->head_tensor, RQ_HEAD, .matrix = &weights->head};
    streamer->prediction.end = count;
    return true;
}

/* Layers take turns in one cache, or in two where their heads differ. */
static void share_caches(rq_architecture *a, rq_layer *layers) {
    const rq_heads first = a->attention_layers ? rq_cached_heads(a, 0) : (rq_heads){0};
    a->attention_layers = 0;
    a->delta.layers = rq_min(a->delta.layers, 1);
    for (size_t i = 0; i < a->layers; i++) {
        rq_layer_kind *kind = &a->kinds[i];
        kind->cache = !kind->delta && (kind->kv.count != first.count || kind->kv.dim != first.dim);
        layers[i].attention.layer = layers[i].delta.layer = kind->cache;
        layers[i].attention.carries = kind->lends || kind->borrows;
        if (!kind->delta)
            a->attention_layers = rq_max(a->attention_layers, kind->cache + 1u);
    }
}

/* Its softmax gives every token a weight of 1. */
static void keep_one_expert(rq_mixture_sizes *m) {
    m->experts = m->routes = 1;
    m->scale = 1;
    m->sigmoid = false;
}

static bool open_device(rq_streamer *streamer, const rq_backend *backend, rq_error *error) {
    rq_model *model = streamer->model;
    share_caches(&model->architecture, model->weights.layers);
    return rq_model_open_device(model, backend, streamer->observer, error) &&
           (streamer->cache = backend->open_cache(model->device, error));
}

typedef enum variant { AS_IT_IS, ONE_EXPERT, INT8_CACHE } variant;

static rq_streamer *open_streamer(const rq_checkpoint *checkpoint, size_t context, variant kind,
                                  const rq_backend *backend, const rq_observer *observer,
                                  rq_error *error) {
    rq_model *model = rq_model_open(checkpoint, context, error);
    rq_streamer *streamer =
        model ? rq_arena_alloc(&model->arena, 1, sizeof *streamer, error) : NULL;
    if (!streamer) {
        rq_model_close(model);
        return NULL;
    }
    *streamer = (rq_streamer){model, .observer = observer};
    model->architecture.int8_cache = kind == INT8_CACHE;
    if (kind == ONE_EXPERT)
        keep_one_expert(&model->architecture.mixture);
    if (order_slots(streamer, error) && open_device(streamer, backend, error))
        return streamer;
    rq_streamer_close(streamer);
    return NULL;
}

rq_streamer *rq_streamer_open(const rq_checkpoint *checkpoint, size_t context,
                              const rq_backend *backend, const rq_observer *observer,
                              rq_error *error) {
    return open_streamer(checkpoint, context, AS_IT_IS, backend, observer, error);
}

rq_streamer *rq_streamer_open_for_experts(const rq_checkpoint *checkpoint, size_t context,
                                          const rq_backend *backend, const rq_observer *observer,
                                          rq_error *error) {
    return open_streamer(checkpoint, context, ONE_EXPERT, backend, observer, error);
}

rq_streamer *rq_streamer_open_with_int8_cache(const rq_checkpoint *checkpoint, size_t context,
                                              const rq_backend *backend,
                                              const rq_observer *observer, rq_error *error) {
    return open_streamer(checkpoint, context, INT8_CACHE, backend, observer, error);
}

void rq_streamer_close(rq_streamer *streamer) {
    if (!streamer)
        return;
    rq_arena views = streamer->views;
    if (streamer->cache)
        streamer->model->backend->close_cache(streamer->model->device, streamer->cache);
    rq_model_close(streamer->model);
    rq_arena_free(&views);
}

const rq_backend *rq_float_backend(const rq_checkpoint *checkpoint) {
    bool plain = rq_isa_best() != RQ_ISA_SCALAR;
    for (size_t i = 0; i < checkpoint->tensor_count; i++)
        plain &= !rq_tensor_is_quantized(&checkpoint->tensors[i]);
    return plain ? &rq_cpu_backend : &rq_reference_backend;
}

rq_slot_range rq_streamer_slots(const rq_streamer *streamer, size_t layer, rq_blocks blocks) {
    const rq_layer *layers = streamer->model->weights.layers, *own = &layers[layer];
    const size_t first = streamer->embedding.end + own->first_slot - layers[0].first_slot;
    const size_t second = first + own->second_slot - own->first_slot;
    return (rq_slot_range){blocks & RQ_FIRST_BLOCK ? first : second,
                           blocks & RQ_SECOND_BLOCK ? first + own->slot_count : second};
}

void rq_streamer_unload(rq_streamer *streamer) {
    streamer->model->backend->unload(streamer->model->device);
    rq_arena_free(&streamer->views);
    streamer->loaded = (rq_slot_range){0};
}

/* A part on its way to the device: copies of its slots, whose tensors may yet become views. */
struct part {
    rq_slot *slots;
    rq_tensor *tensors;
    size_t count;
};

static bool begin_part(rq_streamer *streamer, rq_slot_range range, struct part *part,
                       rq_error *error) {
    rq_streamer_unload(streamer);
    streamer->loaded = range;
    part->count = range.end - range.first;
    part->slots = rq_arena_alloc(&streamer->views, part->count, sizeof *part->slots, error);
    part->tensors = rq_arena_alloc(&streamer->views, part->count, sizeof *part->tensors, error);
    if (!part->slots || !part->tensors)
        return false;
    for (size_t i = 0; i < part->count; i++) {
        const rq_tensor *stand_in = streamer->stand_ins[range.first + i];
        part->slots[i] = streamer->slots[range.first + i];
        part->tensors[i] = stand_in ? *stand_in : *part->slots[i].tensor;
        part->slots[i].tensor = &part->tensors[i];
    }
    return true;
}

static bool load_part(rq_streamer *streamer, const struct part *part, rq_error *error) {
    const rq_model *model = streamer->model;
    return rq_load_slots(part->slots, part->count, model->backend, model->device, NULL,
                         &streamer->views, error);
}

bool rq_streamer_load_layer(rq_streamer *streamer, size_t layer, rq_blocks blocks,
                            rq_error *error) {
    struct part part;
    streamer->layer = layer;
    return begin_part(streamer, rq_streamer_slots(streamer, layer, blocks), &part, error) &&
           load_part(streamer, &part, error);
}

static bool view_one_expert(rq_tensor *stack, size_t expert, rq_arena *arena, rq_error *error) {
    rq_tensor *matrix = rq_arena_alloc(arena, 1, sizeof *matrix, error);
    if (!matrix)
        return false;
    *matrix = rq_tensor_matrix(stack, expert);
    return rq_view_stack(stack, matrix, 1, arena, error);
}

bool rq_streamer_load_expert(rq_streamer *streamer, size_t layer, size_t expert, rq_error *error) {
    struct part part;
    streamer->layer = layer;
    bool ok =
        begin_part(streamer, rq_streamer_slots(streamer, layer, RQ_SECOND_BLOCK), &part, error);
    for (size_t i = 0; ok && i < part.count; i++) {
        rq_slot *slot = &part.slots[i];
        slot->resident = 1;
        if (slot->stack)
            ok = view_one_expert(&part.tensors[i], expert, &streamer->views, error);
        else if (rq_module_is_by_expert(slot->module))
            ok = rq_view_slice(&part.tensors[i], expert, 1, &streamer->views, error);
    }
    return ok && load_part(streamer, &part, error);
}

bool rq_streamer_load_head(rq_streamer *streamer, size_t first_row, size_t rows, rq_error *error) {
    struct part part;
    streamer->head_rows = rows;
    return begin_part(streamer, streamer->prediction, &part, error) &&
           rq_view_slice(&part.tensors[part.count - 1], first_row, rows, &streamer->views, error) &&
           load_part(streamer, &part, error);
}

/* Cuts a batch into pieces that the back end takes, and that lie within one window. */
static bool run_pieces(rq_streamer *streamer, const rq_batch *whole, size_t window, rq_pass *pass,
                       const void *context, rq_error *error) {
    const rq_model *model = streamer->model;
    const rq_architecture *a = &model->architecture;
    rq_segment segment = {.cache = streamer->cache};
    rq_batch piece = *whole;
    piece.segments = &segment;
    piece.segment_count = 1;
    for (size_t done = 0; done < whole->count; done += piece.count) {
        segment.position = done % window;
        segment.count = piece.count = rq_min(rq_min(whole->count - done, window - segment.position),
                                             model->backend->max_batch);
        piece.stream = whole->stream + done * rq_stream_width(a);
        piece.tokens = whole->tokens ? whole->tokens + done : NULL;
        piece.routes = whole->routes ? whole->routes + done * a->mixture.routes : NULL;
        piece.logits = whole->logits ? whole->logits + done * streamer->head_rows : NULL;
        if (!rq_proceed(streamer->observer, error) ||
            !model->backend->run(model->device, &piece, pass, context, error))
            return false;
    }
    return true;
}

/* The device gets a table whose row t is the window's token t, and so the tokens 0, 1, 2... */
static bool embed_window(rq_streamer *streamer, const int32_t *tokens, size_t count, float *stream,
                         rq_error *error) {
    const rq_model *model = streamer->model;
    rq_arena *views = &streamer->views;
    struct part part;
    if (!rq_model_accepts(model, tokens, count, 0, error) ||
        !begin_part(streamer, streamer->embedding, &part, error))
        return false;
    int32_t *rows = rq_arena_alloc(views, count, sizeof *rows, error);
    bool ok = rows;
    for (size_t t = 0; ok && t < count; t++)
        rows[t] = (int32_t)t;
    for (size_t i = 0; ok && i < part.count; i++)
        if (part.slots[i].module == RQ_POSITION_TABLE)
            ok = rq_view_slice(&part.tensors[i], 0, count, views, error);
        else if (rq_module_role(part.slots[i].module) == RQ_EMBEDDING)
            ok = rq_view_rows(&part.tensors[i], (const uint32_t *)tokens, count, views, error);
    return ok && load_part(streamer, &part, error) &&
           run_pieces(streamer, &(rq_batch){rows, count, .stream = stream}, count, rq_forward_embed,
                      model, error);
}

bool rq_streamer_embed(rq_streamer *streamer, const int32_t *tokens, size_t count, size_t window,
                       float *stream, rq_error *error) {
    const size_t width = rq_stream_width(&streamer->model->architecture);
    for (size_t first = 0; first < count; first += window)
        if (!embed_window(streamer, tokens + first, rq_min(window, count - first),
                          stream + first * width, error))
            return false;
    return true;
}

struct layer_pass {
    const rq_streamer *streamer;
    rq_blocks blocks;
};

static void forward_layer(rq_device *device, const void *context) {
    const struct layer_pass *pass = context;
    rq_forward_layer(device, pass->streamer->model, pass->streamer->layer, pass->blocks);
}

bool rq_streamer_run(rq_streamer *streamer, rq_blocks blocks, const rq_batch *batch, size_t window,
                     rq_error *error) {
    return run_pieces(streamer, batch, window, forward_layer,
                      &(struct layer_pass){streamer, blocks}, error);
}

bool rq_streamer_predict(rq_streamer *streamer, const rq_batch *batch, rq_error *error) {
    const rq_model *model = streamer->model;
    return run_pieces(streamer, batch, model->context, rq_forward_predict, model, error);
}

bool rq_slot_reads(const rq_slot *slot, const rq_projection *projection) {
    const void *loaded = slot->stack    ? (const void *)*slot->stack
                         : slot->matrix ? *slot->matrix
                                        : NULL;
    for (size_t i = 0; loaded && i < RQ_MAX_READERS; i++)
        if (projection->readers[i] == loaded)
            return true;
    return false;
}

#define EXCHANGE(type, a, b) \
    do {                     \
        type held = (a);     \
        (a) = (b);           \
        (b) = held;          \
    } while (0)

void rq_streamer_exchange(const rq_streamer *a, const rq_streamer *b, size_t slot) {
    for (size_t i = a->loaded.first; i < a->loaded.end; i++) {
        const rq_slot *ours = &a->slots[i], *theirs = &b->slots[i];
        if (ours->tensor != a->slots[slot].tensor)
            continue;
        if (ours->matrix)
            EXCHANGE(const rq_matrix *, *ours->matrix, *theirs->matrix);
        else if (ours->stack)
            EXCHANGE(const rq_stack *, *ours->stack, *theirs->stack);
        else
            EXCHANGE(const float *, *ours->vector, *theirs->vector);
    }
}
