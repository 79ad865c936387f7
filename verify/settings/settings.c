#include "verify/settings/settings.h"

#include <string.h>

#include "formats/directory/manifest.h"
#include "verify/settings/comparison.h"

static bool has_format(const rq_checkpoint *checkpoint, const char *format) {
    return strcmp(checkpoint->format, format) == 0;
}

static bool begin_side(rq_compared *side, const rq_checkpoint *checkpoint, rq_error *error) {
    /* A conversion keeps the side files that it was given. */
    cJSON *manifest = NULL;
    if (has_format(checkpoint, "requant") &&
        !rq_json_load_optional(checkpoint->directory, RQ_MANIFEST_NAME, &manifest, error))
        return false;
    const char *origin = rq_json_string(rq_json_get(manifest, "source"), "format");
    origin = origin ? origin : checkpoint->format;
    *side = (rq_compared){checkpoint, .files = rq_checkpoint_sides(checkpoint)};
    side->from_gguf = strcmp(origin, "gguf") == 0;
    side->language_only = side->from_gguf || strcmp(origin, "mlx") == 0;
    cJSON_Delete(manifest);
    return true;
}

bool rq_verify_settings(rq_report *report, const rq_checkpoint *model, const rq_checkpoint *source,
                        rq_error *error) {
    static rq_comparer *const parts[] = {
        rq_compare_tokenizers, rq_compare_configs, rq_compare_templates,   rq_compare_stops,
        rq_compare_sampling,   rq_compare_pooling, rq_compare_other_files,
    };
    rq_comparison comparison = {.report = report};
    rq_compared *sides = comparison.sides;
    bool ok =
        begin_side(&sides[RQ_MODEL], model, error) && begin_side(&sides[RQ_SOURCE], source, error);
    comparison.across_gguf = sides[RQ_MODEL].from_gguf || sides[RQ_SOURCE].from_gguf;
    comparison.both_gguf = has_format(model, "gguf") && has_format(source, "gguf");

    const size_t earlier = report->failure_count;
    for (size_t i = 0; ok && i < RQ_COUNT(parts); i++)
        ok = parts[i](&comparison, error);
    report->other_settings = report->failure_count - earlier;

    if (sides[RQ_MODEL].tokenizer != sides[RQ_SOURCE].tokenizer)
        rq_tokenizer_close(sides[RQ_MODEL].tokenizer);
    rq_tokenizer_close(sides[RQ_SOURCE].tokenizer);
    rq_model_close(sides[RQ_MODEL].running);
    rq_model_close(sides[RQ_SOURCE].running);
    rq_arena_free(&comparison.arena);
    return ok;
}
