#include "runtime/corpus.h"

static bool mark_window_starts(rq_corpus *corpus, const rq_tokenizer *tokenizer, rq_arena *arena,
                               rq_error *error) {
    rq_tokens specials;
    if (!rq_tokenize(tokenizer, "", 0, true, arena, &specials, error))
        return false;
    if (specials.count && specials.ids[0] == rq_tokenizer_bos(tokenizer))
        for (size_t i = 0; i < corpus->tokens.count; i += corpus->window)
            corpus->tokens.ids[i] = specials.ids[0];
    return true;
}

bool rq_corpus_load(rq_corpus *corpus, const rq_reading *text, size_t window, rq_arena *arena,
                    rq_error *error) {
    *corpus = (rq_corpus){.window = window};
    if (!rq_read_tokens(text, arena, &corpus->tokens, &corpus->xxh3, error))
        return false;
    if (corpus->tokens.count < 2)
        return rq_fail(error, "%s: it has fewer than two tokens", text->path);
    return mark_window_starts(corpus, text->tokenizer, arena, error);
}

bool rq_corpus_embed(const rq_corpus *corpus, const rq_model *model, const rq_tensor *embedding,
                     float *stream, rq_error *error) {
    const int32_t *ids = corpus->tokens.ids;
    for (size_t i = 0; i < corpus->tokens.count; i++)
        if (!rq_model_accepts(model, ids + i, 1, 0, error) ||
            !rq_tensor_read(embedding, (uint64_t)ids[i], 1, stream + i * model->architecture.hidden,
                            error))
            return false;
    return true;
}

bool rq_corpus_run_layer(const rq_corpus *corpus, rq_model *model, const rq_batch *whole,
                         rq_blocks blocks, rq_error *error) {
    const rq_architecture *a = &model->architecture;
    rq_batch window = *whole;
    for (size_t first = 0; first < corpus->tokens.count; first += corpus->window) {
        window.count = rq_min(corpus->window, corpus->tokens.count - first);
        window.stream = whole->stream + first * a->hidden;
        window.routes = whole->routes ? whole->routes + first * a->mixture.routes : NULL;
        if (!rq_model_run_layer(model, &window, blocks, error))
            return false;
    }
    return true;
}

const rq_backend *rq_float_backend(const rq_checkpoint *checkpoint) {
    bool plain = rq_isa_best() != RQ_ISA_SCALAR;
    for (size_t i = 0; i < checkpoint->tensor_count; i++)
        plain &= !rq_tensor_is_quantized(&checkpoint->tensors[i]);
    return plain ? &rq_cpu_backend : &rq_reference_backend;
}
