#include "formats/unary/directory.h"

#include <inttypes.h>
#include <string.h>

#include "formats/directory/manifest.h"
#include "formats/hf/hf.h"
#include "formats/hf/safetensors.h"
#include "formats/names.h"
#include "formats/tensor_json.h"
#include "quant/codec.h"

enum { ROW_MAXIMA = 3 }; /* the part */

const char *rq_unary_file_name(rq_arena *arena, const char *tensor, rq_encoding encoding, int part,
                               rq_error *error) {
    const char *suffix = rq_part_of(encoding, part, 0).suffix;
    char *name = rq_arena_printf(arena, error, "%s%s", tensor, *suffix ? suffix : ".fp16");
    for (size_t i = 0; name && tensor[i]; i++)
        if (name[i] == '.')
            name[i] = '_';
    return name;
}

static bool open_part(rq_checkpoint *checkpoint, const char *stored, rq_tensor *tensor, int part,
                      rq_error *error) {
    const char *name =
        rq_unary_file_name(&checkpoint->arena, stored, tensor->encoding, part, error);
    const char *path =
        name ? rq_path_join(&checkpoint->arena, checkpoint->directory, name, error) : NULL;
    rq_file *file = rq_arena_alloc(&checkpoint->arena, 1, sizeof *file, error);
    if (!path || !file || !rq_file_stat(file, path, error))
        return false;
    tensor->parts[part].file = file;
    const uint64_t expected = rq_part_bytes(tensor->encoding, part, &tensor->shape);
    return file->size == expected ||
           rq_fail(error, "%s: it has %" PRIu64 " bytes, but %" PRIu64 " are expected for %s", path,
                   file->size, expected, rq_shape_label(&tensor->shape).text);
}

static bool add_tensor(rq_checkpoint *checkpoint, const cJSON *item, rq_encoding encoding,
                       const char *manifest, rq_error *error) {
    if (!item->string || strlen(item->string) > RQ_MAX_NAME_BYTES ||
        !rq_is_plain_name(item->string))
        return rq_fail(error, "%s: a tensor's name must also name a file beside it", manifest);
    rq_tensor tensor = {rq_logical_name(&checkpoint->arena, item->string, error),
                        .encoding = encoding};
    if (!tensor.name || !rq_shape_from_json(item, &tensor.shape, error))
        return rq_fail_in(error, "%s: %s", manifest, item->string);
    if (encoding.codec == &rq_unary &&
        (tensor.shape.rank != 2 || rq_tensor_cols(&tensor) > RQ_MAX_COLS))
        return rq_fail(error, "%s: %s: a packed tensor is a matrix of at most %d columns", manifest,
                       item->string, RQ_MAX_COLS);
    for (int part = 0; part < rq_part_count(encoding); part++)
        if (!open_part(checkpoint, item->string, &tensor, part, error))
            return false;
    return rq_checkpoint_add(checkpoint, &tensor, error);
}

/* The layout does not record the largest magnitude, so the rows' own give it. It is never less than
 * the default, so that converting to that changes nothing. */
static bool raise_largest(rq_tensor *tensor, rq_error *error) {
    const rq_file *file = tensor->parts[ROW_MAXIMA].file;
    uint8_t maxima[16384];
    for (uint64_t done = 0; done < file->size; done += sizeof maxima) {
        const size_t count = rq_min(sizeof maxima, file->size - done);
        if (!rq_file_read(file, done, count, maxima, error))
            return false;
        for (size_t i = 0; i < count; i++)
            tensor->encoding.option = (unsigned)rq_max(tensor->encoding.option, maxima[i]);
    }
    return true;
}

static bool add_tensors(rq_checkpoint *checkpoint, const cJSON *json, const char *manifest,
                        rq_error *error) {
    const rq_encoding unary = {&rq_unary, rq_unary.default_option};
    for (const cJSON *item = rq_json_get(json, "packed")->child; item; item = item->next)
        if (!add_tensor(checkpoint, item, unary, manifest, error) ||
            !raise_largest(&checkpoint->tensors[checkpoint->tensor_count - 1], error))
            return false;
    for (const cJSON *item = rq_json_get(json, "fp16")->child; item; item = item->next)
        if (!add_tensor(checkpoint, item, rq_plain_encoding(RQ_F16), manifest, error))
            return false;
    return rq_checkpoint_sort(checkpoint, error);
}

bool rq_unary_directory_read(rq_checkpoint *checkpoint, rq_error *error) {
    static const char *const own_files[] = {
        RQ_MANIFEST_NAME, "config.json", "*.fp16", "*.mags", "*.signs", "*.scales", "*.rmm", NULL,
    };
    const char *manifest;
    if (!rq_checkpoint_locate(checkpoint, own_files, RQ_MANIFEST_NAME, &manifest, error))
        return false;
    /* Other programs write a manifest.json too. */
    cJSON *json = manifest ? rq_json_load(manifest, &(rq_error){0}) : NULL;
    bool ok = true;
    if (cJSON_IsObject(rq_json_get(json, "packed")) && cJSON_IsObject(rq_json_get(json, "fp16"))) {
        checkpoint->format = "packed";
        ok = add_tensors(checkpoint, json, manifest, error) &&
             rq_json_load_optional(checkpoint->directory, "config.json", &checkpoint->config,
                                   error) &&
             rq_hf_adopt_directory(checkpoint, error);
    }
    cJSON_Delete(json);
    return ok;
}
