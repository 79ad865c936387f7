/* The files by which sentence-transformers makes one embedding of a text. */
#include "formats/gguf/model.h"

const rq_gguf_pooling *rq_gguf_pooling_of(const rq_gguf_model *model) {
    const size_t type = rq_gguf_size(rq_gguf_setting(model, "pooling_type"), 0);
    for (const rq_gguf_pooling *pooling = rq_gguf_poolings; pooling->mode; pooling++)
        if (pooling->type == type)
            return pooling;
    return NULL;
}

/* llama.cpp's programs normalize an embedding unless they are told not to. */
bool rq_gguf_modules(const rq_gguf_model *model, rq_arena *arena, rq_side_file *file,
                     rq_error *error) {
    static const char *const modules[][3] = {
        {"0", "", "sentence_transformers.models.Transformer"},
        {"1", RQ_GGUF_POOLING_FOLDER, "sentence_transformers.models.Pooling"},
        {"2", "2_Normalize", "sentence_transformers.models.Normalize"},
    };
    const bool normalizes = rq_gguf_size(rq_gguf_find(model->header, RQ_GGUF_NORMALIZES_KEY), true);
    rq_json_builder json = {.root = cJSON_CreateArray()};
    for (size_t i = 0; i < RQ_COUNT(modules) - !normalizes; i++) {
        cJSON *module = rq_json_add_object(&json, json.root, NULL);
        rq_json_add_uint(&json, module, "idx", i);
        rq_json_add_string(&json, module, "name", modules[i][0]);
        rq_json_add_string(&json, module, "path", modules[i][1]);
        rq_json_add_string(&json, module, "type", modules[i][2]);
    }
    return (file->data = rq_json_finish(&json, true, arena, error));
}

/* In the older spelling, which every version reads. */
bool rq_gguf_pooling_config(const rq_gguf_model *model, rq_arena *arena, rq_side_file *file,
                            rq_error *error) {
    rq_json_builder json = rq_json_begin();
    rq_json_add_uint(&json, json.root, "word_embedding_dimension",
                     rq_gguf_size(rq_gguf_setting(model, "embedding_length"), 0));
    for (const rq_gguf_pooling *pooling = rq_gguf_poolings; pooling->mode; pooling++)
        rq_json_add_bool(&json, json.root, pooling->flag, pooling == rq_gguf_pooling_of(model));
    return (file->data = rq_json_finish(&json, true, arena, error));
}
