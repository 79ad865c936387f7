#include "runtime/streaming.h"

#include "runtime/load.h"

bool rq_model_stream(rq_model *model, const rq_backend *backend, const rq_observer *observer,
                     rq_error *error) {
    rq_architecture *a = &model->architecture;
    model->canceller = observer;
    a->attention_layers = rq_min(a->attention_layers, 1);
    a->delta.layers = rq_min(a->delta.layers, 1);
    for (size_t i = 0; i < a->layers; i++)
        model->weights.layers[i].attention.layer = model->weights.layers[i].delta.layer = 0;
    return rq_model_open_device(model, backend, observer, error);
}

bool rq_model_load_layer(rq_model *model, size_t layer, rq_error *error) {
    const rq_layer *wanted = &model->weights.layers[model->layer = layer];
    model->backend->unload(model->device);
    rq_arena_free(&model->loaded);
    return rq_load_slots(model->weights.slots + wanted->first_slot, wanted->slot_count,
                         model->backend, model->device, NULL, &model->loaded, error);
}

struct layer_pass {
    const rq_model *model;
    rq_blocks blocks;
};

static void forward_layer(rq_device *device, const void *context) {
    const struct layer_pass *pass = context;
    rq_forward_layer(device, pass->model, pass->model->layer, pass->blocks);
}

bool rq_model_run_layer(rq_model *model, const rq_batch *batch, rq_blocks blocks, rq_error *error) {
    const rq_architecture *a = &model->architecture;
    rq_batch piece = *batch;
    bool ok = true;
    for (piece.position = 0; ok && piece.position < batch->count; piece.position += piece.count) {
        piece.count = rq_min(batch->count - piece.position, model->backend->max_batch);
        piece.stream = batch->stream + piece.position * a->hidden;
        piece.routes = batch->routes ? batch->routes + piece.position * a->mixture.routes : NULL;
        const rq_segment segment = {model->cache, piece.count, .position = piece.position};
        piece.segments = &segment;
        piece.segment_count = 1;
        ok = rq_proceed(model->canceller, error) &&
             model->backend->run(model->device, &piece, forward_layer,
                                 &(struct layer_pass){model, blocks}, error);
    }
    return ok;
}
