#include "formats/drama/drama.h"

#include <stdio.h>
#include <string.h>

#include "formats/directory/directory.h"
#include "formats/drama/layout.h"
#include "formats/hf/hf.h"
#include "formats/hf/safetensors.h"
#include "formats/names.h"
#include "model/config.h"

#define DESCRIPTION "drama.json"
#define FORMAT "drama-rs-v1"

enum { MAX_LAYERS = 9999 };

struct reading {
    rq_checkpoint *checkpoint;
    rq_drama_layout *layout;
    rq_encoding encodings[2]; /* int8 and int4, with the directory's groups */
    bool dense_only;          /* the routed experts were left in the original checkpoint */
    rq_error *error;

    const char *stem, *prefix; /* of the file at hand */
    rq_file *file;
    rq_safetensors header;
};

/* The name without the suffix of an encoding's part, or an empty one if it lacks that. */
static const char *stem_of(const char *name, rq_encoding encoding, int part,
                           char stem[RQ_MAX_NAME_BYTES + 1]) {
    const char *suffix = rq_part_of(encoding, part, 0).suffix;
    const size_t length = rq_ends_with(name, suffix) ? strlen(name) - strlen(suffix) : 0;
    snprintf(stem, RQ_MAX_NAME_BYTES + 1, "%.*s", (int)length, name);
    return stem;
}

static bool join_parts(const struct reading *work, rq_tensor *tensor) {
    const char *path = work->file->path;
    if (tensor->encoding.codec == &rq_int4 && tensor->shape.rank)
        tensor->shape.dims[tensor->shape.rank - 1] *= 2;
    if (tensor->shape.rank < 2 || tensor->shape.rank > 3 || rq_tensor_cols(tensor) > RQ_MAX_COLS)
        return rq_fail(work->error,
                       "%s: %s is quantized, but %s is no matrix of at most %d columns", path,
                       tensor->name, rq_shape_label(&tensor->shape).text, RQ_MAX_COLS);
    return rq_locate_parts(tensor, &work->header, work->file, work->error) ||
           rq_fail_in(work->error, "%s", path);
}

/* Every file has the same names, so a stored name starts with its file's. */
static bool add_stored(const struct reading *work, rq_tensor tensor) {
    rq_checkpoint *checkpoint = work->checkpoint;
    tensor.name =
        rq_arena_printf(&checkpoint->arena, work->error, "%s.%s", work->stem, tensor.name);
    return tensor.name && rq_checkpoint_add_stored(checkpoint, &tensor, work->error);
}

static bool add_entry(const struct reading *work, const rq_entry *entry) {
    rq_tensor tensor = {entry->name, entry->shape, rq_plain_encoding(entry->dtype),
                        .parts = {{work->file, entry->offset}}};
    if (rq_dtype_is_code(entry->dtype))
        return rq_fail(work->error, "%s: %s is %s, which " FORMAT " does not have",
                       work->file->path, entry->name, rq_dtype_name(entry->dtype));
    char stem[RQ_MAX_NAME_BYTES + 1];
    for (size_t i = 0; i < RQ_COUNT(work->encodings); i++) {
        const rq_encoding encoding = work->encodings[i];
        if (*stem_of(entry->name, encoding, 1, stem)) {
            const char *codes = rq_part_of(encoding, 0, 0).suffix;
            return rq_safetensors_find(&work->header, stem, codes) ||
                   rq_fail(work->error, "%s: it holds %s, but not %s%s", work->file->path,
                           entry->name, stem, codes);
        }
        if (*stem_of(entry->name, encoding, 0, stem)) {
            tensor.encoding = encoding;
            tensor.name = rq_arena_strdup(&work->checkpoint->arena, stem, work->error);
            if (!tensor.name || !join_parts(work, &tensor))
                return false;
        }
    }
    return add_stored(work, tensor) &&
           rq_drama_add(work->layout, work->prefix, &tensor, work->error);
}

static bool read_file(struct reading *work, const char *stem, const char *prefix, bool optional) {
    rq_arena *arena = &work->checkpoint->arena;
    const char *path =
        rq_arena_printf(arena, work->error, "%s/%s.safetensors", work->checkpoint->directory, stem);
    if (path && optional && !rq_exists(path))
        return true;
    work->stem = stem;
    work->prefix = prefix;
    work->file = rq_arena_alloc(arena, 1, sizeof *work->file, work->error);
    work->header = (rq_safetensors){0};
    bool ok = path && work->file && rq_file_stat(work->file, path, work->error) &&
              rq_safetensors_read(&work->header, work->file, work->error);
    for (size_t i = 0; ok && i < work->header.count; i++)
        ok = add_entry(work, &work->header.entries[i]);
    rq_safetensors_free(&work->header);
    return ok;
}

static bool read_group(const cJSON *json, const char *key, const char *kind, size_t usual,
                       rq_encoding *encoding, rq_error *error) {
    size_t group;
    char name[32];
    if (!rq_config_size(json, key, usual, RQ_MAX_COLS, &group, error))
        return false;
    snprintf(name, sizeof name, "%s:g%zu", kind, group);
    return rq_encoding_parse(name, encoding, error) || rq_fail_in(error, "%s", key);
}

static bool read_description(struct reading *work, const cJSON *json, size_t *layers) {
    rq_checkpoint *checkpoint = work->checkpoint;
    rq_error *error = work->error;
    const char *format = rq_json_string(json, "format");
    if (!format || strcmp(format, FORMAT) != 0)
        return rq_fail(error, "its format is %s, and this version reads " FORMAT,
                       format ? format : "not named");
    if (!cJSON_IsObject(rq_json_get(json, "config")))
        return rq_fail(error, "it has no config");
    if (!(checkpoint->config = cJSON_Duplicate(rq_json_get(json, "config"), true)))
        return rq_fail_memory(error);
    work->dense_only = cJSON_IsTrue(rq_json_get(json, "dense_only"));
    return read_group(json, "q8_group", "int8", 128, &work->encodings[0], error) &&
           read_group(json, "q4_group", "int4", 64, &work->encodings[1], error) &&
           rq_config_size(checkpoint->config, "num_hidden_layers", 0, MAX_LAYERS, layers, error) &&
           (work->layout = rq_drama_layout_new(checkpoint, error));
}

static bool read_files(struct reading *work, size_t layers) {
    bool ok = read_file(work, "globals", "", false) && read_file(work, "tower", "", true);
    for (size_t i = 0; ok && i < layers; i++) {
        char stem[32], prefix[48];
        snprintf(stem, sizeof stem, "layer%02zu", i);
        snprintf(prefix, sizeof prefix, RQ_LAYER_PREFIX "%zu.", i);
        ok = read_file(work, stem, prefix, false);
    }
    if (!ok || !rq_checkpoint_sort(work->checkpoint, work->error))
        return false;
    return work->dense_only ||
           rq_checkpoint_find_logical(work->checkpoint,
                                      RQ_LAYER_PREFIX "0" RQ_EXPERTS "down_proj.weight") ||
           rq_fail(work->error,
                   "%s: layer 0 has no moe.down, and " DESCRIPTION " is not dense_only",
                   work->checkpoint->directory);
}

/* The config is in the description. Other side files lie in the directory. */
static bool read_side_file(const void *state, const char *name, rq_arena *arena, rq_side_file *file,
                           rq_error *error) {
    const rq_checkpoint *checkpoint = state;
    if (strcmp(name, "config.json") != 0)
        return true;
    rq_json_builder json = {.root = cJSON_Duplicate(checkpoint->config, true)};
    json.failed = !json.root;
    return (file->data = rq_json_finish(&json, true, arena, error));
}

static bool list_side_files(rq_checkpoint *checkpoint, rq_error *error) {
    checkpoint->generated =
        (rq_side_source){checkpoint->directory, read_side_file, .state = checkpoint};
    const bool ok = rq_hf_adopt_directory(checkpoint, error) &&
                    rq_names_add(&checkpoint->side_files, &checkpoint->arena, "config.json", error);
    rq_names_sort(&checkpoint->side_files);
    return ok;
}

bool rq_drama_read(rq_checkpoint *checkpoint, rq_error *error) {
    static const char *const own_files[] = {
        DESCRIPTION, "globals.safetensors", "tower.safetensors", "layer[0-9]*.safetensors", NULL,
    };
    const char *path;
    if (!rq_checkpoint_locate(checkpoint, own_files, DESCRIPTION, &path, error))
        return false;
    if (!path)
        return true;
    checkpoint->format = FORMAT;
    struct reading work = {checkpoint, .error = error};
    size_t layers = 0;
    cJSON *json = rq_json_load(path, error);
    const bool ok =
        json && (read_description(&work, json, &layers) || rq_fail_in(error, "%s", path));
    cJSON_Delete(json);
    return ok && read_files(&work, layers) && list_side_files(checkpoint, error);
}
