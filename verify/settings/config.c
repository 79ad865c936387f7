/* The architecture. Of a family that we run, that is what running it would use. Of any other, it is
 * every key of config.json but those known to change nothing. */
#include <string.h>

#include "model/config.h"
#include "model/rope.h"
#include "verify/settings/comparison.h"

#define CHECK "architecture"
#define CONFIG "config.json"

/* clang-format off */
/* Of a family that we run, these are all that its description leaves out. */
static const char *const about_other_towers[] = {
    "*vision*", "*image*", "*video*", "*audio*", "[be]oi_token_*", "id2label", "problem_type", "summary_*", NULL,
};
/* clang-format on */

/* Text has the same position on each of rope's axes, so these matter only with images. */
static bool compare_rope_axes(rq_comparison *comparison, rq_error *error) {
    static const char *const keys[] = {"mrope_section", NULL};
    const rq_json_rules rules = {CHECK, CONFIG, .only = keys, .may_lack = {true, true}};
    return rq_compare_json(
        comparison, &rules, rq_rope_settings(comparison->sides[RQ_MODEL].checkpoint->config),
        rq_rope_settings(comparison->sides[RQ_SOURCE].checkpoint->config), error);
}

static bool compare(rq_comparison *comparison, const rq_error *why_not, rq_error *error) {
    const rq_compared *model = &comparison->sides[RQ_MODEL],
                      *source = &comparison->sides[RQ_SOURCE];
    const bool both_run = model->running && source->running;
    const bool has_own_code = rq_json_get(model->checkpoint->config, "auto_map") ||
                              rq_json_get(source->checkpoint->config, "auto_map");
    if (both_run && comparison->across_gguf)
        return rq_compare_running(comparison, error);
    if (both_run && !has_own_code)
        return rq_compare_running(comparison, error) &&
               rq_compare_config_keys(comparison, about_other_towers, error) &&
               compare_rope_axes(comparison, error);

    rq_report *report = comparison->report;
    const size_t earlier = report->failure_count;
    if (!(comparison->both_gguf
              ? rq_compare_descriptions(comparison, &(rq_json_rules){.check = CHECK},
                                        rq_describe_gguf_architecture, error)
              : rq_compare_config_keys(comparison, NULL, error)))
        return false;
    return report->failure_count > earlier || model->running || !source->running ||
           rq_report_failure(report, (rq_failure){.check = CHECK}, error,
                             "the source runs, and the model does not: %s", why_not->message);
}

/* Where a config has the base twice, transformers reads the one among the rope settings, as the
 * comparison does, and mlx-lm the other. */
static bool check_bases_agree(rq_report *report, const cJSON *config, rq_error *error) {
    const double outer = cJSON_GetNumberValue(rq_config_get(config, "rope_theta"));
    const double inner = cJSON_GetNumberValue(rq_json_get(rq_rope_settings(config), "rope_theta"));
    return !islessgreater(outer, inner) ||
           rq_report_failure(report, (rq_failure){CHECK, .file = CONFIG}, error,
                             CONFIG ": rope_theta is %.9g, and %.9g among its own rope settings",
                             outer, inner);
}

bool rq_compare_configs(rq_comparison *comparison, rq_error *error) {
    const rq_checkpoint *model = comparison->sides[RQ_MODEL].checkpoint;
    const rq_checkpoint *source = comparison->sides[RQ_SOURCE].checkpoint;
    if (!source->config)
        return !model->config ||
               rq_report_gap(comparison->report, error, "the config, since the source has none");
    if (!model->config)
        return rq_report_failure(comparison->report, (rq_failure){CHECK, .file = CONFIG}, error,
                                 "the source has a " CONFIG ", and the model has none");
    if (strcmp(model->format, "mlx") == 0 &&
        !check_bases_agree(comparison->report, model->config, error))
        return false;
    rq_error why_not;
    comparison->sides[RQ_MODEL].running = rq_model_open(model, 0, &why_not);
    comparison->sides[RQ_SOURCE].running = rq_model_open(source, 0, &(rq_error){0});
    return compare(comparison, &why_not, error);
}
