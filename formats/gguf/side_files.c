/* Which side files a GGUF stands for, and its chat templates among them. */
#include <string.h>

#include "formats/gguf/model.h"

#define TEMPLATE_FOLDER "additional_chat_templates/"

static const struct {
    const char *name;
    rq_gguf_generator *generate;
    bool needs_pooling;
} documents[] = {
    {"config.json", .generate = rq_gguf_config},
    {"generation_config.json", .generate = rq_gguf_generation_config},
    {"tokenizer.json", .generate = rq_gguf_tokenizer},
    {"tokenizer_config.json", .generate = rq_gguf_tokenizer_config},
    {"modules.json", rq_gguf_modules, .needs_pooling = true},
    {RQ_GGUF_POOLING_FOLDER "/config.json", rq_gguf_pooling_config, .needs_pooling = true},
};

/* Gives "" for a value that is no chat template. A name must be one that llama.cpp's converter
 * could have written, since it becomes a file's. */
static const char *template_file(const rq_gguf_value *value, rq_arena *arena, rq_error *error) {
    if (value->is_array || !rq_starts_with(value->key, RQ_GGUF_TEMPLATE_KEY))
        return "";
    const char *rest = value->key + strlen(RQ_GGUF_TEMPLATE_KEY);
    if (!*rest)
        return "chat_template.jinja";
    if (*rest++ != '.' || !*rest || rest[strspn(rest, RQ_GGUF_TEMPLATE_LETTERS)])
        return "";
    return rq_arena_printf(arena, error, TEMPLATE_FOLDER "%s.jinja", rest);
}

static bool load_template(const rq_gguf_header *header, const char *name, rq_arena *arena,
                          rq_side_file *file, rq_error *error) {
    const char *key = RQ_GGUF_TEMPLATE_KEY;
    if (rq_starts_with(name, TEMPLATE_FOLDER)) {
        name += strlen(TEMPLATE_FOLDER);
        key = rq_arena_printf(arena, error, "%s.%.*s", key, (int)strcspn(name, "."), name);
    }
    const char **text =
        key ? rq_gguf_load_strings(header, rq_gguf_find(header, key), arena, error) : NULL;
    if (text && !(file->data = *text))
        file->why_absent = "it is not UTF-8 text";
    return text;
}

static bool generate(const void *state, const char *name, rq_arena *arena, rq_side_file *file,
                     rq_error *error) {
    const rq_gguf_model *model = state;
    if (!rq_names_contain(&model->checkpoint->side_files, name))
        return true;
    for (size_t i = 0; i < RQ_COUNT(documents); i++)
        if (strcmp(documents[i].name, name) == 0)
            return documents[i].generate(model, arena, file, error);
    return load_template(model->header, name, arena, file, error);
}

bool rq_gguf_offer_side_files(rq_checkpoint *checkpoint, const rq_gguf_model *model,
                              rq_error *error) {
    const rq_gguf_header *header = model->header;
    rq_arena *arena = &checkpoint->arena;
    rq_names *names = &checkpoint->side_files;
    checkpoint->generated = (rq_side_source){
        .path = header->file.path, .generate = generate, .state = model, .names = names};
    for (size_t i = 0; i < RQ_COUNT(documents); i++)
        if ((!documents[i].needs_pooling || rq_gguf_pooling_of(model)) &&
            !rq_names_add(names, arena, documents[i].name, error))
            return false;
    for (size_t i = 0; i < header->value_count; i++) {
        const char *name = template_file(&header->values[i], arena, error);
        if (!name || (*name && !rq_names_add(names, arena, name, error)))
            return false;
    }
    rq_names_sort(names);
    return true;
}
