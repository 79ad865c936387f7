#include "runtime/forward.h"

void rq_forward_embed(rq_device *device, const void *context) {
    const rq_model *model = context;
    model->backend->embed(device, &model->weights.embedding);
}

void rq_forward_layer(rq_device *device, const rq_model *model, size_t index, rq_blocks blocks) {
    const rq_backend *backend = model->backend;
    const rq_layer *layer = &model->weights.layers[index];
    const rq_layer_kind kind = model->architecture.kinds[index];
    if (blocks & RQ_FIRST_BLOCK && kind.delta) {
        backend->delta(device, &layer->delta);
    } else if (blocks & RQ_FIRST_BLOCK) {
        backend->project(device, &layer->attention);
        backend->attend(device, &layer->attention);
    }
    if (blocks & RQ_SECOND_BLOCK && kind.mixture)
        backend->mixture(device, &layer->mixture);
    else if (blocks & RQ_SECOND_BLOCK)
        backend->feed_forward(device, &layer->feed_forward);
    if (blocks & RQ_SECOND_BLOCK && model->architecture.layer_scales)
        backend->end_layer(device, &layer->end);
}

void rq_forward_predict(rq_device *device, const void *context) {
    const rq_model *model = context;
    const rq_weights *weights = &model->weights;
    model->backend->predict(device, &weights->norm,
                            weights->head ? weights->head : weights->embedding.tokens);
}

void rq_forward(rq_device *device, const void *context) {
    const rq_model *model = context;
    rq_forward_embed(device, model);
    for (size_t i = 0; i < model->architecture.layers; i++)
        rq_forward_layer(device, model, i, RQ_BOTH_BLOCKS);
    rq_forward_predict(device, model);
}
