#include "formats/gguf/record.h"

#include <fcntl.h>
#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stddef.h>
#include <string.h>
#include <unistd.h>

#include "formats/gguf/contents.h"
#include "formats/gguf/digests.h"

#define VERSION_KEY "requant.version"
#define RECIPE "requant.recipe."
#define RULES_KEY RECIPE "rules"
#define PASSAGES_KEY RECIPE "calibration.passages"
#define NOISE_KEY "requant.errors.relative"
#define LARGEST_KEY "requant.errors.max_abs"

/* The recipe's lone values. A hash is written in hexadecimal, since JSON's numbers lose digits. */
static const struct field {
    const char *name;
    enum { TEXT, COUNT, HASH } kind;
    size_t offset;
} fields[] = {
    {"tool", TEXT, offsetof(rq_gguf_recipe, tool)},
    {"source", TEXT, offsetof(rq_gguf_recipe, source)},
    {"fingerprint", HASH, offsetof(rq_gguf_recipe, fingerprint)},
    {"adapters", COUNT, offsetof(rq_gguf_recipe, adapters)},
    {"preset", TEXT, offsetof(rq_gguf_recipe, preset)},
    {"target_size", COUNT, offsetof(rq_gguf_recipe, target_bytes)},
    {"fitted", COUNT, offsetof(rq_gguf_recipe, fitted)},
    {"dtype", TEXT, offsetof(rq_gguf_recipe, dtype)},
    {"method", TEXT, offsetof(rq_gguf_recipe, method)},
    {"calibration.xxh3", HASH, offsetof(rq_gguf_recipe, calibration_xxh3)},
    {"calibration.tokens", COUNT, offsetof(rq_gguf_recipe, calibration_tokens)},
    {"calibration.context", COUNT, offsetof(rq_gguf_recipe, calibration_window)},
    {"calibration.own_tokens", COUNT, offsetof(rq_gguf_recipe, own_tokens)},
    {"imatrix.xxh3", HASH, offsetof(rq_gguf_recipe, imatrix_xxh3)},
};

static rq_label key_of(const struct field *field) {
    rq_label key;
    snprintf(key.text, sizeof key.text, RECIPE "%s", field->name);
    return key;
}

static uint64_t number_of(const rq_gguf_recipe *recipe, const struct field *field) {
    return field->kind == TEXT ? 0 : *(const uint64_t *)((const char *)recipe + field->offset);
}

/* NULL for a count, and for what is absent. */
static const char *text_of(const rq_gguf_recipe *recipe, const struct field *field,
                           rq_label *room) {
    const char *text =
        field->kind == TEXT ? *(const char *const *)((const char *)recipe + field->offset) : NULL;
    if (text)
        snprintf(room->text, sizeof room->text, "%s", text);
    else if (field->kind == HASH && number_of(recipe, field))
        snprintf(room->text, sizeof room->text, "%016" PRIx64, number_of(recipe, field));
    else
        return NULL;
    rq_utf8_scrub(room->text);
    return room->text;
}

bool rq_gguf_is_record_key(const char *key) {
    static const char *const patterns[] = {VERSION_KEY,        "requant.recipe.*",
                                           "requant.errors.*", RQ_GGUF_DIGESTS_KEY,
                                           "requant.export.*", NULL};
    return rq_matches_any(key, patterns);
}

static void add_zeros(rq_gguf_builder *builder, const char *key, rq_gguf_kind kind, size_t count) {
    rq_gguf_add_array(builder, key, kind, count);
    for (size_t i = 0; i < count; i++)
        rq_gguf_put_number(builder, kind, 0);
}

static void add_recipe(rq_gguf_builder *builder, const rq_gguf_recipe *recipe) {
    for (const struct field *field = fields; field < fields + RQ_COUNT(fields); field++) {
        rq_label room;
        const uint64_t number = number_of(recipe, field);
        if (text_of(recipe, field, &room))
            rq_gguf_add_text(builder, key_of(field).text, room.text);
        else if (number)
            rq_gguf_add_number(builder, key_of(field).text, RQ_GGUF_U64, (double)number);
    }
    if (recipe->rules.count)
        rq_gguf_add_array(builder, RULES_KEY, RQ_GGUF_STRING, recipe->rules.count);
    for (size_t i = 0; i < recipe->rules.count; i++)
        rq_gguf_put_text(builder, recipe->rules.names[i], strlen(recipe->rules.names[i]));
    if (!recipe->calibration_tokens)
        return;
    rq_gguf_add_array(builder, PASSAGES_KEY, RQ_GGUF_U32, RQ_PASSAGE_COUNT);
    for (size_t i = 0; i < RQ_PASSAGE_COUNT; i++)
        rq_gguf_put_number(builder, RQ_GGUF_U32, recipe->passages.hashes[i]);
}

void rq_gguf_reserve_record(rq_gguf_builder *builder, const rq_gguf_recipe *recipe,
                            size_t tensor_count, size_t shard_count) {
    rq_gguf_add_text(builder, VERSION_KEY, rq_version());
    add_recipe(builder, recipe);
    add_zeros(builder, NOISE_KEY, RQ_GGUF_F32, tensor_count);
    add_zeros(builder, LARGEST_KEY, RQ_GGUF_F32, tensor_count);
    add_zeros(builder, RQ_GGUF_DIGESTS_KEY, RQ_GGUF_U64,
              rq_gguf_digest_words(shard_count, builder->counts[1], tensor_count));
}

/* Leaves the header usable: its file is as it now stands. */
static bool overwrite(rq_gguf_header *header, const char *key, const void *data, size_t size,
                      rq_error *error) {
    const char *path = header->file.path;
    const rq_gguf_value *value = rq_gguf_find(header, key);
    if (!value || value->bytes != size)
        return rq_fail(error, "%s: it has no room for %s", path, key);
    const int fd = open(path, O_WRONLY | O_CLOEXEC);
    if (fd < 0)
        return rq_fail_errno(error, path, "write");
    const bool written = rq_write_at(fd, path, value->offset, size, data, error);
    if (close(fd) != 0 && written)
        return rq_fail_errno(error, path, "write");
    return written && rq_file_stat(&header->file, path, error);
}

/* Ollama shows metadata as JSON, which has no infinity, and so no exact tensor's decibels. */
static bool write_errors(const rq_gguf_shards *shards, const rq_stats *stats, rq_arena *arena,
                         rq_error *error) {
    const size_t count = rq_gguf_count_tensors(shards);
    float *noise = rq_arena_alloc(arena, 2 * count, sizeof *noise, error);
    if (!noise)
        return false;
    float *largest = noise + count;
    for (size_t i = 0; i < count; i++) {
        if (stats[i].noise != 0)
            noise[i] = (float)fmax(fmin(stats[i].noise / stats[i].signal, FLT_MAX), FLT_MIN);
        largest[i] = fminf(stats[i].max_abs_error, FLT_MAX);
    }
    return overwrite(shards->headers[0], NOISE_KEY, noise, count * sizeof *noise, error) &&
           overwrite(shards->headers[0], LARGEST_KEY, largest, count * sizeof *largest, error);
}

static bool seal(rq_gguf_shards *shards, const char *const *paths, const rq_stats *stats,
                 const uint64_t *xxh3, rq_arena *arena, rq_error *error) {
    for (size_t i = 0; i < shards->count; i++)
        if (!(shards->headers[i] = rq_gguf_read_header(paths[i], arena, error)))
            return false;
    if (!write_errors(shards, stats, arena, error))
        return false;

    rq_gguf_digests digests;
    if (!rq_gguf_digest_headers(&digests, shards, arena, error))
        return false;
    if (!xxh3 && !(xxh3 = rq_gguf_hash_tensors(shards, NULL, NULL, arena, error)))
        return false;
    for (size_t i = 0; i < digests.tensors.count; i++)
        digests.tensors.items[i].content = xxh3[i];
    rq_gguf_seal_digests(&digests);
    return overwrite(shards->headers[0], RQ_GGUF_DIGESTS_KEY, digests.words, digests.bytes,
                     error) &&
           rq_sync(paths[0], error);
}

bool rq_gguf_seal(const char *const *paths, size_t shard_count, const rq_stats *stats,
                  const uint64_t *xxh3, rq_error *error) {
    rq_arena arena = {0};
    rq_gguf_shards shards = {
        .headers = rq_arena_alloc(&arena, shard_count, sizeof(rq_gguf_header *), error),
        .count = shard_count};
    const bool ok = shards.headers && seal(&shards, paths, stats, xxh3, &arena, error);
    rq_arena_free(&arena);
    return ok;
}

/* NULL unless it is an array of this kind. */
static const rq_gguf_value *find_array(const rq_gguf_header *header, const char *key,
                                       rq_gguf_kind kind) {
    const rq_gguf_value *value = rq_gguf_find(header, key);
    return value && value->is_array && value->kind == kind ? value : NULL;
}

static void read_field(rq_gguf_recipe *recipe, const struct field *field,
                       const rq_gguf_value *value) {
    void *member = (char *)recipe + field->offset;
    if (field->kind == TEXT)
        *(const char **)member = value->text;
    else if (field->kind == HASH && value->text)
        *(uint64_t *)member = strtoull(value->text, NULL, 16);
    else if (value->number > 0 && value->number < 0x1p63)
        *(uint64_t *)member = (uint64_t)value->number;
}

static bool read_recipe(rq_gguf_recipe *recipe, const rq_gguf_header *header, rq_arena *arena,
                        rq_error *error) {
    for (const struct field *field = fields; field < fields + RQ_COUNT(fields); field++) {
        const rq_gguf_value *value = rq_gguf_find(header, key_of(field).text);
        if (value)
            read_field(recipe, field, value);
    }
    const rq_gguf_value *rules = find_array(header, RULES_KEY, RQ_GGUF_STRING);
    const char **texts = rules ? rq_gguf_load_strings(header, rules, arena, error) : NULL;
    if (rules && !texts)
        return false;
    for (size_t i = 0; rules && i < rules->count; i++)
        if (!rq_names_add(&recipe->rules, arena, texts[i] ? texts[i] : "?", error))
            return false;
    const rq_gguf_value *passages = find_array(header, PASSAGES_KEY, RQ_GGUF_U32);
    return !passages || passages->count != RQ_PASSAGE_COUNT ||
           rq_file_read(&header->file, passages->offset, passages->bytes, recipe->passages.hashes,
                        error);
}

static bool read_errors(rq_gguf_record *record, rq_arena *arena, rq_error *error) {
    const rq_gguf_header *header = record->shards.headers[0];
    const size_t count = rq_gguf_count_tensors(&record->shards);
    const rq_gguf_value *noise = find_array(header, NOISE_KEY, RQ_GGUF_F32);
    const rq_gguf_value *largest = find_array(header, LARGEST_KEY, RQ_GGUF_F32);
    if (!noise || !largest || noise->count != count || largest->count != count) {
        record->is_current = false;
        return true;
    }
    const double *ratios = rq_gguf_load_numbers(header, noise, arena, error);
    const double *peaks = ratios ? rq_gguf_load_numbers(header, largest, arena, error) : NULL;
    rq_stats *stats = peaks ? rq_arena_alloc(arena, count, sizeof *stats, error) : NULL;
    for (size_t i = 0; stats && i < count; i++)
        stats[i] = (rq_stats){1, ratios[i], (float)peaks[i]};
    return (record->stats = stats);
}

bool rq_gguf_read_record(rq_gguf_record *record, const char *path, rq_arena *arena,
                         rq_error *error) {
    *record = (rq_gguf_record){0};
    const rq_gguf_shards *shards = &record->shards;
    if (!rq_gguf_open_shards(&record->shards, path, arena, error))
        return false;
    if (!(record->version = rq_gguf_text(rq_gguf_find(shards->headers[0], VERSION_KEY))))
        return true;

    rq_gguf_digests recorded, found;
    if (!read_recipe(&record->recipe, shards->headers[0], arena, error) ||
        !rq_gguf_read_digests(&recorded, shards->headers[0], arena, error))
        return false;
    if (!recorded.words)
        return true;
    if (!rq_gguf_digest_headers(&found, shards, arena, error))
        return false;
    record->is_current = rq_gguf_same_headers(&recorded, &found);
    return !record->is_current || read_errors(record, arena, error);
}

bool rq_gguf_record_of(rq_gguf_record *record, const rq_checkpoint *checkpoint, rq_arena *arena,
                       rq_error *error) {
    *record = (rq_gguf_record){0};
    if (!rq_is_plain_gguf(checkpoint))
        return true;
    const rq_gguf_model *model = checkpoint->generated.state;
    return !rq_gguf_find(model->header, VERSION_KEY) ||
           rq_gguf_read_record(record, checkpoint->path, arena, error);
}

static int by_offset(const void *offset, const void *tensor) {
    const uint64_t a = *(const uint64_t *)offset, b = ((const rq_tensor *)tensor)->parts[0].offset;
    return (a > b) - (a < b);
}

const rq_stats *rq_gguf_recorded_error(const rq_gguf_record *record, const rq_tensor *tensor) {
    const rq_stats *stats = record->stats;
    for (size_t i = 0; stats && i < record->shards.count; i++) {
        const rq_gguf_header *header = record->shards.headers[i];
        if (strcmp(header->file.path, rq_tensor_path(tensor)) == 0) {
            const rq_tensor *stored = bsearch(&tensor->parts[0].offset, header->tensors,
                                              header->tensor_count, sizeof *stored, by_offset);
            return stored ? stats + (stored - header->tensors) : NULL;
        }
        stats += header->tensor_count;
    }
    return NULL;
}

const rq_tensor *rq_gguf_worst_recorded(const rq_gguf_record *record, const rq_checkpoint *model) {
    const rq_tensor *worst = NULL;
    double most = 0;
    for (size_t i = 0; i < model->tensor_count; i++) {
        const rq_stats *stats = rq_gguf_recorded_error(record, &model->tensors[i]);
        if (stats && stats->noise > most) {
            most = stats->noise;
            worst = &model->tensors[i];
        }
    }
    return worst;
}

/* A name with a dot goes in an object of its own, as in a manifest. */
static void field_to_json(rq_json_builder *json, cJSON *parent, const rq_gguf_recipe *recipe,
                          const struct field *field) {
    rq_label room, group;
    const char *text = text_of(recipe, field, &room), *name = field->name, *dot = strchr(name, '.');
    if (!text && !number_of(recipe, field))
        return;
    if (dot) {
        snprintf(group.text, sizeof group.text, "%.*s", (int)(dot - name), name);
        cJSON *object = cJSON_GetObjectItemCaseSensitive(parent, group.text);
        parent = object ? object : rq_json_add_object(json, parent, group.text);
        name = dot + 1;
    }
    if (text)
        rq_json_add_string(json, parent, name, text);
    else
        rq_json_add_uint(json, parent, name, number_of(recipe, field));
}

rq_label rq_gguf_rounding_options(const rq_gguf_recipe *recipe) {
    rq_label options;
    char sizes[80] = "";
    if (recipe->calibration_tokens)
        snprintf(sizes, sizeof sizes, " --max-tokens %" PRIu64 " --context %" PRIu64,
                 recipe->calibration_tokens, recipe->calibration_window);
    snprintf(options.text, sizeof options.text, "%s%s%s%s%s",
             recipe->method && strcmp(recipe->method, "rtn") == 0 ? " --method rtn" : "",
             recipe->calibration_tokens > recipe->own_tokens ? " --calibrate TEXT" : "",
             recipe->own_tokens ? " --self-calibrate" : "", sizes,
             recipe->imatrix_xxh3 ? " --imatrix FILE" : "");
    return options;
}

void rq_gguf_record_to_json(rq_json_builder *json, cJSON *parent, const rq_gguf_record *record) {
    if (!record->version)
        return;
    cJSON *item = rq_json_add_object(json, parent, "record");
    rq_json_add_string(json, item, "version", record->version);
    rq_json_add_bool(json, item, "current", record->is_current);
    const rq_label options = rq_gguf_rounding_options(&record->recipe);
    rq_json_add_string(json, item, "rounding", options.text + (*options.text == ' '));
    cJSON *recipe = rq_json_add_object(json, item, "recipe");
    for (size_t i = 0; i < RQ_COUNT(fields); i++)
        field_to_json(json, recipe, &record->recipe, &fields[i]);
    cJSON *rules = rq_json_add_array(json, recipe, "rules");
    for (size_t i = 0; i < record->recipe.rules.count; i++)
        rq_json_add_string(json, rules, NULL, record->recipe.rules.names[i]);
}

rq_label rq_gguf_record_label(const rq_gguf_record *record) {
    const rq_gguf_recipe *recipe = &record->recipe;
    rq_label label = {""};
    FILE *text = fmemopen(label.text, sizeof label.text - 1, "w");
    if (!text)
        return label;
    fprintf(text, "%s %s", recipe->tool ? recipe->tool : "requant", record->version);
    if (recipe->target_bytes)
        fprintf(text, ", within %s", rq_size_label(recipe->target_bytes).text);
    else if (recipe->preset)
        fprintf(text, ", %s %s", recipe->fitted ? "fitted to a size near" : "preset",
                recipe->preset);
    if (recipe->rules.count)
        fprintf(text, ", %zu rule%s", recipe->rules.count, recipe->rules.count > 1 ? "s" : "");
    if (recipe->calibration_tokens)
        fprintf(text, ", calibrated on %" PRIu64 " tokens", recipe->calibration_tokens);
    if (recipe->imatrix_xxh3)
        fputs(", with an importance matrix", text);
    if (!record->is_current)
        fputs("; the file has changed since", text);
    fclose(text);
    return label;
}
