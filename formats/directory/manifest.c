#include "formats/directory/manifest.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "base/tree.h"
#include "formats/directory/directory.h"
#include "formats/hf/safetensors.h"
#include "formats/tensor_json.h"
#include "formats/tiling.h"
#include "quant/codec.h"

enum { HASH_DIGITS = 16 };

#define LATER_ENCODINGS "encodings-2"
#define TRELLIS "trellis"

static int by_name(const void *a, const void *b) {
    return strcmp(((const rq_listed_file *)a)->name, ((const rq_listed_file *)b)->name);
}

static int by_file(const void *left, const void *right) {
    const rq_listed_tensor *a = left, *b = right;
    const int order = strcmp(a->file, b->file);
    return order ? order : strverscmp(a->name, b->name);
}

void rq_manifest_sort_tensors(rq_manifest *manifest) {
    qsort(manifest->tensors, manifest->tensor_count, sizeof(rq_listed_tensor), by_file);
}

const rq_listed_file *rq_manifest_find_file(const rq_manifest *manifest, const char *name) {
    return bsearch(&(rq_listed_file){.name = name}, manifest->files, manifest->file_count,
                   sizeof(rq_listed_file), by_name);
}

const rq_listed_tensor *rq_manifest_find_tensor(const rq_manifest *manifest,
                                                const rq_listed_tensor *like) {
    return bsearch(like, manifest->tensors, manifest->tensor_count, sizeof *like, by_file);
}

uint64_t rq_manifest_file_bytes(const rq_manifest *manifest) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < manifest->file_count; i++)
        bytes += manifest->files[i].bytes;
    return bytes;
}

static bool parse_hash(const cJSON *json, uint64_t *hash) {
    const char *digits = cJSON_GetStringValue(json);
    if (!digits || strspn(digits, "0123456789abcdef") != HASH_DIGITS || digits[HASH_DIGITS])
        return false;
    *hash = strtoull(digits, NULL, 16);
    return true;
}

static bool check_readable(rq_manifest *manifest, const cJSON *json, rq_error *error) {
    uint64_t version;
    if (!rq_json_string_is(json, "format", "requant") ||
        !rq_json_uint(rq_json_get(json, "version"), &version) || !version)
        return rq_fail(error, "not a requant manifest");
    if (version > RQ_FORMAT_VERSION)
        return rq_fail(error, "format version %" PRIu64 " needs a newer requant", version);
    const cJSON *features = rq_json_get(json, "requires");
    if (!cJSON_IsArray(features))
        return rq_fail(error, "it has no list under 'requires'");
    for (const cJSON *item = features->child; item; item = item->next) {
        const char *feature = cJSON_IsString(item) ? item->valuestring : "?";
        if (strcmp(feature, "zlib") == 0)
            manifest->compressed = true;
        else if (strcmp(feature, "transposed") != 0 && strcmp(feature, "attachments") != 0 &&
                 strcmp(feature, LATER_ENCODINGS) != 0 && strcmp(feature, TRELLIS) != 0)
            return rq_fail(error, "the feature '%s' needs a newer requant", feature);
    }
    return true;
}

static bool parse_files(rq_manifest *manifest, rq_arena *arena, const cJSON *json,
                        rq_error *error) {
    if (!cJSON_IsObject(json))
        return rq_fail(error, "it lists no files");
    manifest->files =
        rq_arena_alloc(arena, (size_t)cJSON_GetArraySize(json), sizeof(rq_listed_file), error);
    if (!manifest->files)
        return false;
    for (const cJSON *item = json->child; item; item = item->next) {
        rq_listed_file *file = &manifest->files[manifest->file_count++];
        if (!(file->name = rq_arena_strdup(arena, item->string, error)))
            return false;
        if (!rq_is_inner_path(file->name))
            return rq_fail(error, "the file '%s' is not inside the directory", file->name);
        if (!rq_json_uint(rq_json_get(item, "bytes"), &file->bytes) ||
            !parse_hash(rq_json_get(item, "xxh3"), &file->xxh3))
            return rq_fail(error, "%s: its size or hash is malformed", file->name);
    }
    qsort(manifest->files, manifest->file_count, sizeof(rq_listed_file), by_name);
    for (size_t i = 1; i < manifest->file_count; i++)
        if (by_name(&manifest->files[i - 1], &manifest->files[i]) == 0)
            return rq_fail(error, "%s is listed twice", manifest->files[i].name);
    return true;
}

static bool is_quantizable(const rq_shape *shape, rq_encoding encoding) {
    const uint64_t cols = shape->rank >= 2 ? shape->dims[shape->rank - 1] : 0;
    return cols && rq_shape_count(shape) && cols <= RQ_MAX_COLS &&
           (shape->rank <= 3 || encoding.codec->gguf) && rq_encoding_takes_width(encoding, cols);
}

static bool parse_tensor(rq_listed_tensor *tensor, const rq_manifest *manifest, const cJSON *json,
                         rq_arena *arena, rq_error *error) {
    if (strlen(tensor->name) > RQ_MAX_NAME_BYTES)
        return rq_fail(error, "its name is past the limit of %d bytes", RQ_MAX_NAME_BYTES);
    const char *file_name = rq_json_string(json, "file");
    const rq_listed_file *file = file_name ? rq_manifest_find_file(manifest, file_name) : NULL;
    if (!file)
        return rq_fail(error, "its file is not among the manifest's files");
    tensor->file = file->name;
    tensor->stats =
        rq_stats_from_json(rq_json_get(json, "sqnr_db"), rq_json_get(json, "max_abs_error"));

    const char *encoding = rq_json_string(json, "encoding");
    if (!rq_encoding_parse(encoding ? encoding : "", &tensor->encoding, error) ||
        !rq_shape_from_json(rq_json_get(json, "shape"), &tensor->shape, error) ||
        !rq_stored_from_json(&tensor->stored, rq_json_get(json, "stored"), tensor->name,
                             &tensor->shape, arena, error))
        return false;
    if (tensor->encoding.codec != &rq_plain && !is_quantizable(&tensor->shape, tensor->encoding))
        return rq_fail(error, "%s is impossible",
                       rq_metadata_label(tensor->encoding, &tensor->shape).text);

    const cJSON *hashes = rq_json_get(json, "xxh3");
    const int parts = rq_part_count(tensor->encoding);
    bool ok = cJSON_IsArray(hashes) && cJSON_GetArraySize(hashes) == parts;
    for (int part = 0; ok && part < parts; part++)
        ok = parse_hash(cJSON_GetArrayItem(hashes, part), &tensor->xxh3[part]);
    return ok || rq_fail(error, "it needs one hash for each of its %d parts", parts);
}

static bool parse_tensors(rq_manifest *manifest, rq_arena *arena, const cJSON *json,
                          rq_error *error) {
    if (!cJSON_IsObject(json))
        return rq_fail(error, "it lists no tensors");
    manifest->tensors =
        rq_arena_alloc(arena, (size_t)cJSON_GetArraySize(json), sizeof(rq_listed_tensor), error);
    if (!manifest->tensors)
        return false;
    for (const cJSON *item = json->child; item; item = item->next) {
        rq_listed_tensor *tensor = &manifest->tensors[manifest->tensor_count++];
        tensor->name = rq_arena_strdup(arena, item->string, error);
        if (!tensor->name || !parse_tensor(tensor, manifest, item, arena, error))
            return rq_fail_in(error, "%.200s", item->string);
    }
    rq_manifest_sort_tensors(manifest);
    return true;
}

bool rq_manifest_read(rq_manifest *manifest, rq_arena *arena, const char *path, rq_error *error) {
    *manifest = (rq_manifest){0};
    cJSON *json = rq_json_load(path, error);
    if (!json)
        return false;
    const char *name = rq_json_string(rq_json_get(json, "source"), "name");
    parse_hash(rq_json_get(json, "fingerprint"), &manifest->fingerprint);
    const bool ok = check_readable(manifest, json, error) &&
                    parse_files(manifest, arena, rq_json_get(json, "files"), error) &&
                    parse_tensors(manifest, arena, rq_json_get(json, "tensors"), error) &&
                    (manifest->source_name = rq_arena_strdup(arena, name ? name : "", error));
    cJSON_Delete(json);
    return ok || rq_fail_in(error, "%s", path);
}

const rq_listed_tensor *rq_manifest_tensors_in(const rq_manifest *manifest, const char *file,
                                               size_t *count) {
    size_t first = 0;
    for (size_t end = manifest->tensor_count; first < end;) {
        const size_t middle = (first + end) / 2;
        if (strcmp(manifest->tensors[middle].file, file) < 0)
            first = middle + 1;
        else
            end = middle;
    }
    const rq_listed_tensor *run = manifest->tensors + first;
    for (*count = 0;
         first + *count < manifest->tensor_count && strcmp(run[*count].file, file) == 0;)
        ++*count;
    return run;
}

rq_label rq_metadata_label(rq_encoding encoding, const rq_shape *shape) {
    rq_label label;
    snprintf(label.text, sizeof label.text, "%.30s %.150s", rq_encoding_label(encoding).text,
             rq_shape_label(shape).text);
    return label;
}

static void add_hash(rq_json_builder *json, cJSON *parent, const char *key, uint64_t hash) {
    rq_json_add_string(json, parent, key, rq_hash_label(hash).text);
}

static void add_origin(rq_json_builder *json, const rq_manifest *manifest) {
    cJSON *source = rq_json_add_object(json, json->root, "source");
    rq_json_add_string(json, source, "format", manifest->source_format);
    rq_json_add_string(json, source, "name", manifest->source_name);
    add_hash(json, json->root, "fingerprint", manifest->fingerprint);
    cJSON *recipe = rq_json_add_object(json, json->root, "recipe");
    rq_json_add_string(json, recipe, "preset", manifest->preset);
    cJSON *rules = rq_json_add_array(json, recipe, "rules");
    for (size_t i = 0; i < manifest->rule_count; i++)
        rq_json_add_string(json, rules, NULL, manifest->rules[i]);
    rq_json_add_string(json, recipe, "method",
                       manifest->calibration_tokens ? "calibrated" : manifest->method);
    if (manifest->imatrix_xxh3)
        add_hash(json, rq_json_add_object(json, recipe, "imatrix"), "xxh3", manifest->imatrix_xxh3);
    if (!manifest->calibration_tokens)
        return;
    cJSON *text = rq_json_add_object(json, recipe, "calibration");
    rq_json_add_string(json, text, "method", manifest->method);
    add_hash(json, text, "xxh3", manifest->calibration_xxh3);
    rq_json_add_uint(json, text, "tokens", manifest->calibration_tokens);
    rq_json_add_uint(json, text, "context", manifest->calibration_window);
    if (manifest->own_tokens)
        rq_json_add_uint(json, text, "own_tokens", manifest->own_tokens);
}

static void describe_tensor(rq_json_builder *json, const rq_listed_tensor *tensor) {
    cJSON *item = json->root;
    rq_json_add_string(json, item, "file", tensor->file);
    rq_shape_to_json(json, item, &tensor->shape);
    rq_json_add_string(json, item, "encoding", rq_encoding_label(tensor->encoding).text);
    cJSON *hashes = rq_json_add_array(json, item, "xxh3");
    for (int part = 0; part < rq_part_count(tensor->encoding); part++)
        add_hash(json, hashes, NULL, tensor->xxh3[part]);
    rq_stats_to_json(json, item, &tensor->stats);
    rq_stored_to_json(json, item, &tensor->stored, tensor->name);
}

/* A side file that a reader without the feature would call a stray path, or damaged tensors. */
static bool is_attachment(const char *name) {
    return strchr(name, '/') || (rq_ends_with(name, ".safetensors") && !rq_is_weights_name(name));
}

/* Release 0.1.0 calls any other unknown, and does not say that a newer release would read it. */
static bool is_first_encoding(rq_encoding encoding) {
    static const rq_codec *const first[] = {&rq_plain,          &rq_int3, &rq_int4,
                                            &rq_int5,           &rq_int6, &rq_int8,
                                            &rq_int4_symmetric, &rq_fp8,  &rq_unary};
    for (size_t i = 0; i < RQ_COUNT(first); i++)
        if (encoding.codec == first[i])
            return true;
    return encoding.codec->gguf;
}

static void add_features(rq_json_builder *json, const rq_manifest *manifest) {
    bool transposed = false, attachments = false, later = false, trellis = false;
    for (size_t i = 0; i < manifest->file_count; i++)
        attachments |= is_attachment(manifest->files[i].name);
    for (size_t i = 0; i < manifest->tensor_count; i++) {
        transposed |= manifest->tensors[i].stored.transposed;
        const rq_encoding encoding = manifest->tensors[i].encoding;
        trellis |= rq_encoding_is_rotated(encoding);
        later |= !rq_encoding_is_rotated(encoding) && !is_first_encoding(encoding);
    }
    cJSON *features = rq_json_add_array(json, json->root, "requires");
    if (manifest->compressed)
        rq_json_add_string(json, features, NULL, "zlib");
    if (transposed)
        rq_json_add_string(json, features, NULL, "transposed");
    if (attachments)
        rq_json_add_string(json, features, NULL, "attachments");
    if (later)
        rq_json_add_string(json, features, NULL, LATER_ENCODINGS);
    if (trellis)
        rq_json_add_string(json, features, NULL, TRELLIS);
}

char *rq_manifest_text(rq_manifest *manifest, rq_arena *arena, rq_error *error) {
    rq_json_builder json = rq_json_begin();
    rq_json_add_string(&json, json.root, "format", "requant");
    rq_json_add_uint(&json, json.root, "version", RQ_FORMAT_VERSION);
    add_features(&json, manifest);
    add_origin(&json, manifest);

    qsort(manifest->files, manifest->file_count, sizeof(rq_listed_file), by_name);
    cJSON *files = rq_json_add_object(&json, json.root, "files");
    for (size_t i = 0; i < manifest->file_count; i++) {
        cJSON *item = rq_json_add_object(&json, files, manifest->files[i].name);
        rq_json_add_uint(&json, item, "bytes", manifest->files[i].bytes);
        add_hash(&json, item, "xxh3", manifest->files[i].xxh3);
    }
    cJSON *tensors = rq_json_add_object(&json, json.root, "tensors");
    for (size_t i = 0; i < manifest->tensor_count; i++) {
        rq_json_builder entry = rq_json_begin();
        describe_tensor(&entry, &manifest->tensors[i]);
        rq_json_add_printed(&json, tensors, manifest->tensors[i].name, &entry);
    }
    return rq_json_finish(&json, true, arena, error);
}

bool rq_manifest_write(rq_manifest *manifest, const char *path, rq_error *error) {
    rq_arena scratch = {0};
    const char *text = rq_manifest_text(manifest, &scratch, error);
    /* Its name marks a finished model, so it takes that name only once it is whole. */
    const char *draft = text ? rq_arena_printf(&scratch, error, "%s.new", path) : NULL;
    const bool ok = draft && rq_json_check_limits(text, strlen(text), path, error) &&
                    rq_write_new(draft, text, strlen(text), error) &&
                    (rename(draft, path) == 0 || rq_fail_errno(error, path, "move into place"));
    rq_arena_free(&scratch);
    return ok;
}
