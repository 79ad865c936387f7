/* token_logits MODEL DEVICE OUT ID...: writes the f32 logits of tokens that are fed one by one. */
#include <stdio.h>

#include "runtime/model.h"

static bool feed(rq_model *model, char **ids, const char *path, rq_error *error) {
    const size_t vocabulary = model->architecture.vocabulary, count = model->context * vocabulary;
    float *logits = rq_arena_alloc(&model->arena, count, sizeof(float), error);
    rq_cache *cache = logits ? model->backend->open_cache(model->device, error) : NULL;
    if (!cache)
        return false;
    bool ok = true;
    for (size_t position = 0; ok && position < model->context; position++) {
        const int32_t token = (int32_t)strtol(ids[position], NULL, 10);
        const rq_segment segment = {cache, 1, .position = position};
        const rq_batch batch = {&token, 1, .logits = logits + position * vocabulary,
                                .segments = &segment, .segment_count = 1};
        ok = rq_model_run(model, &batch, error);
    }
    model->backend->close_cache(model->device, cache);
    return ok && rq_write_new(path, logits, count * sizeof(float), error);
}

int main(int argc, char **argv) {
    if (argc < 5)
        return RQ_BAD_USAGE;
    rq_error error;
    const rq_backend *backend = rq_backend_choose(argv[2], NULL, &error);
    rq_checkpoint *checkpoint = backend ? rq_checkpoint_open(argv[1], &error) : NULL;
    rq_model *model = checkpoint ? rq_model_open(checkpoint, (size_t)argc - 4, &error) : NULL;
    const bool ok = model && rq_model_load(model, backend, NULL, &error) &&
                    feed(model, argv + 4, argv[3], &error);
    fprintf(ok ? stdout : stderr, "%s\n", ok ? backend->name : error.message);
    rq_model_close(model);
    rq_checkpoint_close(checkpoint);
    return ok ? RQ_OK : error.status;
}
