/* Usage: bf16_logits MODEL OUTPUT ID...
 *
 * Writes each token's logits as f32, from the bf16 back end, or from the cpu one where the
 * processor has no units for that. It prints the name of the one that ran. */
#include <stdio.h>
#include <stdlib.h>

#include "runtime/model.h"

static bool write_logits(rq_model *model, const int32_t *tokens, size_t count, rq_cache *cache,
                         FILE *output, rq_error *error) {
    const size_t most = model->backend->max_batch,
                 row = model->architecture.vocabulary * sizeof(float);
    float *logits = rq_arena_alloc(&model->arena, most, row, error);
    bool ok = logits;
    for (size_t done = 0; ok && done < count; done += most) {
        const rq_segment segment = {cache, rq_min(most, count - done), .position = done};
        const rq_batch batch = {tokens + done, segment.count, logits, &segment, .segment_count = 1};
        ok = rq_model_run(model, &batch, error);
        fwrite(logits, row, segment.count, output);
    }
    return ok;
}

static bool run(rq_model *model, char **ids, size_t count, FILE *output, rq_error *error) {
    const rq_backend *backend = rq_bf16_backend() ? rq_bf16_backend() : &rq_cpu_backend;
    puts(backend->name);
    int32_t *tokens = rq_arena_alloc(&model->arena, count, sizeof *tokens, error);
    if (!tokens || !rq_model_load(model, backend, NULL, error))
        return false;
    for (size_t i = 0; i < count; i++)
        tokens[i] = (int32_t)strtol(ids[i], NULL, 10);
    rq_cache *cache = backend->open_cache(model->device, error);
    if (!cache)
        return false;
    const bool ok = write_logits(model, tokens, count, cache, output, error);
    backend->close_cache(model->device, cache);
    return ok;
}

int main(int argc, char **argv) {
    FILE *output = argc > 3 ? fopen(argv[2], "wb") : NULL;
    if (!output)
        return RQ_BAD_USAGE;
    rq_error error;
    const size_t count = (size_t)argc - 3;
    rq_checkpoint *checkpoint = rq_checkpoint_open(argv[1], &error);
    rq_model *model = checkpoint ? rq_model_open(checkpoint, count, &error) : NULL;
    const bool ok = model && run(model, argv + 3, count, output, &error);
    fclose(output);
    rq_model_close(model);
    rq_checkpoint_close(checkpoint);
    if (ok)
        return RQ_OK;
    fprintf(stderr, "%s\n", error.message);
    return error.status;
}
