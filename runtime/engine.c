#include "runtime/engine.h"

#include <string.h>

#include "base/arith.h"
#include "formats/hf/hub_cache.h"
#include "runtime/generate.h"
#include "text/tokenizer/document.h"

#define TOKENIZER_FILE "tokenizer.json"

void rq_load_options(rq_options *table, rq_load_choices *choices) {
    const rq_option options[] = {
        {"context", "N", "default: the model's limit, at most 8192", .count = &choices->context,
         .min = 1},
        {"int8-cache", NULL, "keep keys and values in 8 bits, in about half the memory",
         .flag = &choices->int8_cache},
        {"experts-from", "SRC", "take the routed experts from another checkpoint of this model",
         .text = &choices->experts},
        {"ram", "SIZE", "on the CPU, read experts on demand past this; default: most free memory",
         .size = &choices->ram},
        {"vram", "SIZE", "on a GPU, keep experts on the host past this; default: most free memory",
         .size = &choices->vram},
        {"tokenizer", "SRC", "take the tokenizer and chat template from a directory or checkpoint",
         .text = &choices->tokenizer},
    };
    for (size_t i = 0; i < RQ_COUNT(options); i++)
        rq_options_add(table, options[i]);
}

/* A directory needs no weights. */
static bool find_text_files(rq_engine *engine, const char *path, rq_side_source *files,
                            rq_error *error) {
    rq_arena *arena = &engine->arena;
    if (!(path = rq_locate_source(path, arena, error)))
        return false;
    const char *directory = strcmp(rq_path_name(path), TOKENIZER_FILE) == 0
                                ? rq_path_parent(arena, path, error)
                                : rq_arena_strdup(arena, path, error);
    const char *name;
    if (!directory || !rq_find_tokenizer(&(rq_side_source){.path = directory}, &name, error))
        return false;
    if (name)
        *files = (rq_side_source){.path = directory};
    else if ((engine->text_checkpoint = rq_checkpoint_open(path, error)))
        *files = rq_checkpoint_sides(engine->text_checkpoint);
    else
        return rq_fail_in(error,
                          "--tokenizer takes a checkpoint, or a directory with a " TOKENIZER_FILE);
    return true;
}

static void drop_hashes(const rq_checkpoint *checkpoint) {
    for (size_t i = 0; checkpoint && i < checkpoint->tensor_count; i++)
        rq_drop_hashes(&checkpoint->tensors[i]);
}

static bool open_model(rq_engine *engine, const rq_checkpoint *checkpoint,
                       const rq_load_choices *choices, rq_error *error) {
    if (choices->experts && !(engine->experts = rq_checkpoint_open(choices->experts, error)))
        return false;
    if (choices->no_verify) {
        drop_hashes(checkpoint);
        drop_hashes(engine->experts);
    }
    engine->model = rq_model_open_to_load(checkpoint, engine->experts, choices->context, error);
    if (!engine->model)
        return false;
    engine->model->architecture.int8_cache = choices->int8_cache;
    engine->model->memory = choices->ram;
    engine->model->vram = choices->vram;
    return true;
}

static bool has_opened(const rq_error *why_not, rq_error *error) {
    if (why_not->status != RQ_OK)
        *error = *why_not;
    return why_not->status == RQ_OK;
}

/* `elsewhere` is NULL for the model's own files. A tokenizer that was asked for has to open. */
static bool open_text(rq_engine *engine, const char *elsewhere, rq_error *error) {
    rq_side_source files = rq_checkpoint_sides(engine->model->checkpoint);
    if (elsewhere && !find_text_files(engine, elsewhere, &files, error))
        return false;
    if (!(engine->tokenizer = rq_tokenizer_open(&files, error)))
        engine->why_no_tokenizer = *error;
    if (elsewhere && !engine->tokenizer)
        return false;
    if (!rq_chat_open(&engine->chat, &files, engine->tokenizer, error))
        engine->why_no_chat = *error;
    return true;
}

bool rq_engine_open(rq_engine *engine, const rq_checkpoint *checkpoint,
                    const rq_load_choices *choices, rq_error *error) {
    *engine = (rq_engine){0};
    if (!open_model(engine, checkpoint, choices, error) ||
        !open_text(engine, choices->tokenizer, error))
        return false;
    if (!rq_default_sampling(checkpoint, &engine->sampling, error))
        engine->why_no_sampling = *error;
    return rq_stop_tokens(engine->model->checkpoint, engine->tokenizer, &engine->arena,
                          &engine->stops, error);
}

const rq_backend *rq_engine_backend(const rq_engine *engine, const char *device,
                                    const rq_observer *observer, rq_error *error) {
    rq_checkpoint_warn(engine->model->checkpoint, observer);
    if (engine->experts)
        rq_checkpoint_warn(engine->experts, observer);
    return rq_backend_choose(device, observer, error);
}

bool rq_engine_load(rq_engine *engine, const char *device, const rq_observer *observer,
                    rq_error *error) {
    const rq_backend *backend = rq_engine_backend(engine, device, observer, error);
    return backend && rq_model_load(engine->model, backend, observer, error);
}

void rq_engine_close(rq_engine *engine) {
    rq_chat_close(&engine->chat);
    rq_tokenizer_close(engine->tokenizer);
    rq_model_close(engine->model);
    rq_checkpoint_close(engine->experts);
    rq_checkpoint_close(engine->text_checkpoint);
    rq_arena_free(&engine->arena);
}

const rq_tokenizer *rq_engine_tokenizer(const rq_engine *engine, rq_error *error) {
    if (!has_opened(&engine->why_no_tokenizer, error))
        rq_fail_in(error, "text needs a tokenizer, which --tokenizer can supply");
    return engine->tokenizer;
}

const rq_chat *rq_engine_chat(const rq_engine *engine, rq_error *error) {
    return has_opened(&engine->why_no_chat, error) ? &engine->chat : NULL;
}

bool rq_engine_request(const rq_engine *engine, const rq_sampling_choices *choices,
                       rq_request *request, rq_error *error) {
    *request = (rq_request){.stops = engine->stops, .max_tokens = SIZE_MAX, .seed = choices->seed};
    return (choices->no_model_sampling || has_opened(&engine->why_no_sampling, error)) &&
           rq_sampling_choose(choices, &engine->sampling, &request->sampling, error);
}

bool rq_engine_prompt(const rq_engine *engine, const rq_conversation *conversation, rq_arena *arena,
                      rq_tokens *prompt, rq_error *error) {
    if (!rq_engine_tokenizer(engine, error) || !rq_engine_chat(engine, error))
        return false;
    rq_string text;
    if (!rq_chat_render(&engine->chat, conversation, arena, &text, error))
        return false;
    if (!text.size)
        return rq_fail(error, "%s: the chat template is empty", engine->chat.path);
    return rq_tokenize_prompt(engine->tokenizer, text.data, text.size, false, arena, prompt, error);
}
