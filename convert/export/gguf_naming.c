#include "convert/export/gguf_naming.h"

#include <string.h>

#include "convert/export/name_parts.h"
#include "formats/gguf/pre_tokenizers.h"
#include "formats/gguf/record.h"
#include "formats/identity.h"
#include "formats/names.h"

static void add_known(rq_gguf_builder *builder, const char *key, const char *text) {
    if (text && *text)
        rq_gguf_add_text(builder, key, text);
}

static void add_list(rq_gguf_builder *builder, const char *key, const rq_names *list) {
    if (list->count)
        rq_gguf_add_array(builder, key, RQ_GGUF_STRING, list->count);
    for (size_t i = 0; i < list->count; i++)
        rq_gguf_put_text(builder, list->names[i], strlen(list->names[i]));
}

/* A mixture's is "8x7B": its experts, and the size of the model with one of them. */
static rq_label counted_size(const rq_checkpoint *source) {
    uint64_t experts = 0, parameters = 0;
    for (const rq_tensor *t = source->tensors; t < source->tensors + source->tensor_count; t++) {
        const uint64_t stacked = rq_is_expert_stack(t) ? t->shape.dims[0] : 0;
        parameters += rq_shape_count(&t->shape) / rq_max(stacked, 1);
        experts = rq_max(experts, stacked);
    }
    rq_label label = rq_parameters_label(parameters);
    if (experts)
        snprintf(label.text, sizeof label.text, "%zux%.20s", (size_t)experts,
                 rq_parameters_label(parameters).text);
    return label;
}

/* A GGUF's own words count for more than its file's name, which has its old type in it. */
static void keep_own(rq_label *part, const rq_gguf_header *header, const char *key) {
    const char *text = rq_gguf_text(rq_gguf_find(header, key));
    snprintf(part->text, sizeof part->text, "%s", text ? text : "");
    rq_utf8_scrub(part->text);
}

/* llama.cpp goes by the name in stripping white space after added tokens. */
static void fit_to_tokenizer(rq_label *title, bool strips) {
    if (rq_is_stripping_name(title->text) == strips)
        return;
    const rq_label own = *title;
    *title->text = '\0';
    if (strips)
        snprintf(title->text, sizeof title->text, "%.*s (%s)",
                 (int)rq_utf8_valid_prefix(own.text, strnlen(own.text, sizeof own.text / 2)),
                 own.text, *rq_stripping_words);
}

static bool add_name(rq_gguf_builder *builder, const rq_checkpoint *source, bool strips,
                     rq_arena *arena, rq_error *error) {
    char *name = rq_arena_strdup(arena, source->name, error);
    if (!name)
        return false;
    rq_utf8_scrub(name);
    rq_label title = rq_model_title(name);
    rq_name_parts parts = rq_split_model_name(name, rq_checkpoint_parameters(source));
    const struct {
        const char *key;
        rq_label *part;
    } keys[] = {
        {"general.name", &title},
        {"general.basename", &parts.basename},
        {"general.size_label", &parts.size_label},
        {"general.finetune", &parts.finetune},
        {"general.version", &parts.version},
    };
    if (strcmp(source->format, "gguf") == 0) {
        rq_gguf_shards shards;
        if (!rq_gguf_open_shards(&shards, source->path, arena, error))
            return false;
        for (size_t i = 0; rq_gguf_find(shards.headers[0], keys->key) && i < RQ_COUNT(keys); i++)
            keep_own(keys[i].part, shards.headers[0], keys[i].key);
    }
    fit_to_tokenizer(&title, strips);
    if (!*parts.size_label.text)
        parts.size_label = counted_size(source);
    for (size_t i = 0; i < RQ_COUNT(keys); i++)
        add_known(builder, keys[i].key, keys[i].part->text);
    return true;
}

static rq_label url_of(const char *repository) {
    rq_label url;
    snprintf(url.text, sizeof url.text, RQ_HUB_URL "%s", repository);
    return url;
}

static rq_label organization_of(const char *repository) {
    rq_label name;
    snprintf(name.text, sizeof name.text, "%.*s", (int)strcspn(repository, "/"), repository);
    return rq_model_title(name.text);
}

static void add_base_model(rq_gguf_builder *builder, size_t index, const char *repository) {
    const char *name = rq_path_name(repository);
    const struct {
        const char *key;
        rq_label value;
    } keys[] = {
        {"name", rq_model_title(name)},
        {"version", rq_split_model_name(name, 0).version},
        {"organization", organization_of(repository)},
        {"repo_url", url_of(repository)},
    };
    for (size_t i = 0; i < RQ_COUNT(keys); i++) {
        char key[64];
        snprintf(key, sizeof key, "general.base_model.%zu.%s", index, keys[i].key);
        add_known(builder, key, keys[i].value.text);
    }
}

static void add_identity(rq_gguf_builder *builder, const rq_identity *identity) {
    if (identity->repository) {
        add_known(builder, "general.organization", organization_of(identity->repository).text);
        add_known(builder, "general.source.repo_url", url_of(identity->repository).text);
    }
    add_known(builder, "general.license", identity->license);
    add_known(builder, "general.license.name", identity->license_name);
    add_known(builder, "general.license.link", identity->license_link);
    const rq_names *bases = &identity->base_models;
    if (bases->count)
        rq_gguf_add_number(builder, "general.base_model.count", RQ_GGUF_U32, (double)bases->count);
    for (size_t i = 0; i < bases->count; i++)
        add_base_model(builder, i, bases->names[i]);
    add_list(builder, "general.tags", &identity->tags);
    add_list(builder, "general.languages", &identity->languages);
}

bool rq_gguf_add_naming(rq_gguf_builder *builder, const rq_checkpoint *source, bool strips,
                        rq_error *error) {
    rq_arena arena = {0};
    rq_identity identity;
    const bool ok = add_name(builder, source, strips, &arena, error) &&
                    rq_identify(&identity, source, &arena, error);
    if (ok)
        add_identity(builder, &identity);
    rq_arena_free(&arena);
    return ok;
}

/* llama-quantize writes whole paths under these keys. */
static void add_file_name(rq_gguf_builder *builder, const char *key, const char *path) {
    const char *name = rq_path_name(path), *backslash = strrchr(name, '\\');
    rq_label label;
    snprintf(label.text, sizeof label.text, "%s", backslash ? backslash + 1 : name);
    rq_utf8_scrub(label.text);
    add_known(builder, key, label.text);
}

void rq_gguf_add_quantization(rq_gguf_builder *builder, unsigned file_type,
                              const rq_imatrix *imatrix) {
    rq_gguf_add_number(builder, "general.file_type", RQ_GGUF_U32, file_type);
    rq_gguf_add_number(builder, "general.quantization_version", RQ_GGUF_U32, 2);
    if (!imatrix)
        return;
    add_file_name(builder, "quantize.imatrix.file", imatrix->file.path);
    if (imatrix->dataset)
        add_file_name(builder, "quantize.imatrix.dataset", imatrix->dataset);
    rq_gguf_add_number(builder, "quantize.imatrix.entries_count", RQ_GGUF_U32,
                       (double)imatrix->count);
    if (imatrix->chunks)
        rq_gguf_add_number(builder, "quantize.imatrix.chunks_count", RQ_GGUF_U32,
                           (double)imatrix->chunks);
}

bool rq_gguf_is_stale_key(const char *key) {
    static const char *const patterns[] = {"general.file_type", "general.quantization_version",
                                           "quantize.imatrix.*", NULL};
    return rq_matches_any(key, patterns) || rq_gguf_is_record_key(key);
}
