/* The side files that no other part compares: a processor's settings, a model's own code, the
 * weights of a module or a codec. */
#include <string.h>

#include "formats/side_files/carried.h"
#include "formats/side_files/carried_plan.h"
#include "verify/settings/comparison.h"

#define CHECK "side-file"

/* clang-format off */
static const char *const passed_over[] = {
    /* Other parts compare these. */
    "config.json", "generation_config.json", "chat_template.*", "additional_chat_templates/*",
    "modules.json", "*Pooling/config.json", "*Normalize/config.json",
    "sentence_bert_config.json", "config_sentence_transformers.json",
    /* These change no answer. */
    "*quant*_config.json", NULL,
};
/* clang-format on */

static bool find_both(rq_comparison *comparison, const char *name, rq_side_file files[RQ_SIDES],
                      rq_arena *arena, rq_error *error) {
    for (int side = 0; side < RQ_SIDES; side++) {
        const rq_compared *own = &comparison->sides[side];
        files[side] = (rq_side_file){0};
        if (rq_names_contain(&own->checkpoint->side_files, name) &&
            !rq_side_find(&own->files, name, arena, &files[side], error))
            return false;
    }
    return true;
}

static bool have_same_bytes(const rq_side_file files[RQ_SIDES], bool *same, rq_error *error) {
    uint64_t hashes[RQ_SIDES] = {0};
    *same = rq_side_is_found(&files[RQ_MODEL]) == rq_side_is_found(&files[RQ_SOURCE]) &&
            files[RQ_MODEL].size == files[RQ_SOURCE].size;
    for (int side = 0; *same && files->size && side < RQ_SIDES; side++)
        if (!rq_side_copy(&files[side], NULL, NULL, &hashes[side], error))
            return false;
    *same &= hashes[RQ_MODEL] == hashes[RQ_SOURCE];
    return true;
}

bool rq_have_same_file(rq_comparison *comparison, const char *name, bool *same, rq_error *error) {
    rq_arena arena = {0};
    rq_side_file files[RQ_SIDES];
    const bool ok =
        find_both(comparison, name, files, &arena, error) && have_same_bytes(files, same, error);
    rq_arena_free(&arena);
    return ok;
}

static bool compare_contents(rq_comparison *comparison, rq_failure failure, rq_error *error) {
    static const char *const ignored[] = {"__version__", "*_version", "_name_or_path", NULL};
    cJSON *json[RQ_SIDES] = {0};
    for (int side = 0; rq_ends_with(failure.file, ".json") && side < RQ_SIDES; side++)
        rq_side_json(&comparison->sides[side].files, failure.file, false, &json[side],
                     &(rq_error){0});
    const rq_json_rules rules = {failure.check, failure.file, .ignored = ignored};
    const bool ok =
        json[RQ_MODEL] && json[RQ_SOURCE]
            ? rq_compare_json(comparison, &rules, json[RQ_MODEL], json[RQ_SOURCE], error)
            : rq_report_failure(comparison->report, failure, error, "%s is not the source's",
                                failure.file);
    cJSON_Delete(json[RQ_MODEL]);
    cJSON_Delete(json[RQ_SOURCE]);
    return ok;
}

bool rq_compare_file(rq_comparison *comparison, const char *name, const char *check,
                     rq_error *error) {
    rq_report *report = comparison->report;
    const rq_failure failure = {check, .file = rq_arena_strdup(&report->arena, name, error)};
    rq_side_file files[RQ_SIDES];
    bool same;
    if (!failure.file || !find_both(comparison, name, files, &comparison->arena, error) ||
        !have_same_bytes(files, &same, error))
        return false;
    for (int side = 0; !same && side < RQ_SIDES; side++) {
        if (rq_side_is_found(&files[side]))
            continue;
        const char *other = side == RQ_MODEL ? "source" : "model";
        return comparison->sides[side].language_only
                   ? rq_report_gap(report, error, "%s, which only the %s's format holds", name,
                                   other)
                   : rq_report_failure(report, failure, error, "only the %s has %s", other, name);
    }
    return same || compare_contents(comparison, failure, error);
}

/* An older conversion may list files that are no part of the model. */
static bool add_names(rq_names *names, const rq_checkpoint *checkpoint, rq_arena *arena,
                      rq_error *error) {
    rq_carried carried = {.names = checkpoint->side_files};
    if (strcmp(checkpoint->format, "requant") == 0 &&
        !rq_carried_plan(&carried, checkpoint, NULL, arena, error))
        return false;
    for (size_t i = 0; i < carried.names.count; i++) {
        const char *name = carried.names.names[i];
        if (!rq_is_tokenizer_file(name) && !rq_matches_any(name, passed_over) &&
            !rq_is_licence(name) && !rq_names_add(names, arena, name, error))
            return false;
    }
    return true;
}

bool rq_compare_other_files(rq_comparison *comparison, rq_error *error) {
    rq_names names = {0};
    bool ok = true;
    for (int side = 0; ok && side < RQ_SIDES; side++)
        ok = add_names(&names, comparison->sides[side].checkpoint, &comparison->arena, error);
    rq_names_sort(&names);
    for (size_t i = 0; ok && i < names.count; i++)
        ok = rq_compare_file(comparison, names.names[i], CHECK, error);
    return ok;
}
