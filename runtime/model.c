#include "runtime/model.h"

#include "base/memory.h"
#include "formats/gguf/parts.h"
#include "formats/names.h"
#include "model/family.h"
#include "model/rope.h"
#include "runtime/load.h"

enum { DEFAULT_CONTEXT = 8192 };

/* A GGUF has Llama 3's rope scaling as a tensor, which stays one when it is converted. */
static bool divide_frequencies(rq_architecture *a, const rq_checkpoint *checkpoint,
                               rq_error *error) {
    const rq_tensor *tensor = rq_checkpoint_find_logical(checkpoint, RQ_ROPE_DIVISORS_NAME);
    const size_t pairs = a->head_dim / 2;
    float divisors[RQ_COUNT(a->ropes[0].frequencies)];
    if (!tensor)
        return true;
    bool valid = rq_shape_equal(&tensor->shape, &(rq_shape){1, {pairs}});
    if (valid && !rq_decode_tensor(tensor, divisors, RQ_ISA_SCALAR, error))
        return false;
    for (size_t i = 0; valid && i < pairs; i++) {
        valid = divisors[i] > 0;
        a->ropes[0].frequencies[i] /= divisors[i];
    }
    return valid || rq_fail(error, "%s: %s must hold %zu numbers above zero",
                            rq_tensor_path(tensor), tensor->name, pairs);
}

static bool bind(rq_model *model, const rq_checkpoint *experts, rq_error *error) {
    const rq_checkpoint *checkpoint = model->checkpoint;
    const bool has_mixtures = model->architecture.mixture.experts;
    if (experts && !has_mixtures)
        return rq_fail_usage(error, "%s has no routed experts", checkpoint->path);
    if (!experts && has_mixtures && rq_is_dense_only(checkpoint))
        return rq_fail(error,
                       "%s: it holds no routed experts; run it with --experts-from and the "
                       "checkpoint that it was made from",
                       checkpoint->path);
    return rq_weights_bind(&model->weights, checkpoint, experts ? experts : checkpoint,
                           &model->architecture, &model->arena, error);
}

/* A longer context would change the logits of short texts too. */
static size_t usual_context(const rq_architecture *a) {
    const size_t original = a->ropes[0].short_context;
    return original ? rq_min(original, DEFAULT_CONTEXT) : DEFAULT_CONTEXT;
}

static bool describe(rq_model *model, size_t context, rq_error *error) {
    const rq_checkpoint *checkpoint = model->checkpoint;
    const rq_side_source sides = rq_checkpoint_sides(checkpoint);
    if (!checkpoint->config)
        return rq_fail(error, "%s: running a model needs its config.json, which is missing",
                       checkpoint->path);
    if (rq_family_of(checkpoint->config) &&
        rq_checkpoint_find_logical(checkpoint, "token_embd.weight"))
        return rq_fail(error,
                       "%s: its tensors have GGUF's names, and its config lacks settings; convert "
                       "it again, from transformers' checkpoint or from llama.cpp's own GGUF",
                       checkpoint->path);
    if (!rq_architecture_read(&model->architecture, checkpoint->config, error))
        return rq_fail_in_side_file(&sides, "config.json", error);
    if (!divide_frequencies(&model->architecture, checkpoint, error))
        return false;
    const size_t limit = model->architecture.max_context;
    if (context > limit)
        return rq_fail_usage(error, "a context of %zu is past this model's limit of %zu", context,
                             limit);
    model->context = context ? context : rq_min(limit, usual_context(&model->architecture));
    for (size_t i = 0; i < RQ_MAX_ROPES; i++)
        rq_rope_fit_context(&model->architecture.ropes[i], model->context);
    return true;
}

/* Joined, parts of two types would be floats. */
static bool take_parts(rq_model *model, rq_error *error) {
    rq_checkpoint *parted = rq_arena_alloc(&model->arena, 1, sizeof *parted, error);
    if (!parted)
        return false;
    *parted = *model->checkpoint;
    model->checkpoint = parted;
    return rq_gguf_part(parted, &model->arena, error);
}

static rq_model *open_model(const rq_checkpoint *checkpoint, const rq_checkpoint *experts,
                            bool in_parts, size_t context, rq_error *error) {
    rq_arena arena = {0};
    rq_model *model = rq_arena_alloc(&arena, 1, sizeof *model, error);
    if (!model)
        return NULL;
    *model = (rq_model){arena, .checkpoint = checkpoint};
    if ((!in_parts || take_parts(model, error)) && describe(model, context, error) &&
        bind(model, experts, error))
        return model;
    rq_model_close(model);
    return NULL;
}

rq_model *rq_model_open(const rq_checkpoint *checkpoint, size_t context, rq_error *error) {
    return open_model(checkpoint, NULL, false, context, error);
}

rq_model *rq_model_open_to_load(const rq_checkpoint *checkpoint, const rq_checkpoint *experts,
                                size_t context, rq_error *error) {
    return open_model(checkpoint, experts, !experts && rq_gguf_has_parts(checkpoint), context,
                      error);
}

/* Where all that reads the stream norms it first, the stream can be kept over the blocks' scale,
 * and no back end needs one. */
static void fold_residual_scale(rq_architecture *a) {
    a->embedding_scale /= a->residual_scale;
    a->norm_epsilon /= a->residual_scale * a->residual_scale;
    a->residual_scale = 1;
}

bool rq_model_open_device(rq_model *model, const rq_backend *backend, const rq_observer *observer,
                          rq_error *error) {
    fold_residual_scale(&model->architecture);
    model->backend = backend;
    model->device = backend->open(&model->architecture, model->context, observer, error);
    return model->device;
}

/* The driver and cuBLAS allocate as they go, so by default they are left some of what is free. */
static bool place_on_gpu(rq_model *model, const rq_backend *backend, const rq_observer *observer,
                         rq_error *error) {
    enum { MAX_HEADROOM = 512 << 20 };
    uint64_t available;
    if (!backend->memory.free_memory(&available, error))
        return false;
    if (model->vram > available)
        rq_warn(observer, "--vram is %s, but the GPU has only %s free",
                rq_size_label(model->vram).text, rq_size_label(available).text);
    const uint64_t budget = model->vram && model->vram <= available
                                ? model->vram
                                : available - rq_min(available / 16, MAX_HEADROOM);
    return rq_placement_make(&model->placement, &model->weights, &model->architecture,
                             model->context, budget, error) &&
           rq_placement_check(&model->placement, error);
}

bool rq_model_load(rq_model *model, const rq_backend *backend, const rq_observer *observer,
                   rq_error *error) {
    rq_weights *weights = &model->weights;
    if (backend == &rq_cpu_backend)
        rq_budget_experts(weights, &model->architecture, model->context,
                          model->memory ? model->memory : rq_available_memory() / 8 * 7, observer);
    for (size_t i = 0; i < weights->slot_count; i++)
        model->loaded_bytes += rq_slot_bytes(&weights->slots[i]);
    if ((backend->memory.follow && !place_on_gpu(model, backend, observer, error)) ||
        !rq_model_open_device(model, backend, observer, error) ||
        (backend->memory.follow &&
         !backend->memory.follow(model->device, &model->placement, error)))
        return false;
    const double started = rq_now();
    const bool ok = rq_load_slots(weights->slots, weights->slot_count, backend, model->device,
                                  observer, &model->loaded, error);
    model->load_seconds = rq_now() - started;
    return ok;
}

void rq_model_close(rq_model *model) {
    if (!model)
        return;
    if (model->device)
        model->backend->close(model->device);
    rq_arena_free(&model->loaded);
    rq_arena_free(&model->arena);
}
