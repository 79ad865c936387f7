#include "formats/adapter/settings.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <math.h>
#include <pcre2.h>
#include <string.h>

#include "base/text.h"

enum { MAX_RANK = 1 << 16, USUAL_RANK = 8, USUAL_ALPHA = 8 };

/* A number for each module: that of the first pattern to match its name, or else the general one.
 */
struct rq_pattern_list {
    const char *key;
    double otherwise;
    size_t count;
    struct {
        pcre2_code *code;
        double value;
    } patterns[];
};

/* clang-format off */
static const char *const known_keys[] = {
    /* Merging reads these. */
    "peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora",
    "target_parameters", "ensure_weight_tying", "init_lora_weights", "base_model_name_or_path",
    "revision", "task_type",
    /* The tensors and the base tell the same. */
    "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save",
    "modules_to_tie", "target_modules_to_tie", "bias", "lora_bias", "fan_in_fan_out",
    /* These matter only in training or loading. */
    "auto_mapping", "inference_mode", "peft_version", "lora_dropout", "lora_dtype", "merge_weights",
    "megatron_*", "runtime_config", "loftq_config", "eva_config", "corda_config", "astra_config",
    "lora_ga_config", NULL,
};
/* clang-format on */

/* PEFT writes every setting that it has. Those that are off are null, false or empty, and a number
 * only tunes another one. */
static bool is_on(const cJSON *setting) {
    return cJSON_IsTrue(setting) || setting->child ||
           (cJSON_IsString(setting) && *setting->valuestring);
}

static bool check_kind(const cJSON *json, rq_error *error) {
    const char *kind = rq_json_string(json, "peft_type");
    if (!kind)
        return rq_fail(error, rq_json_get(json, "lora_parameters")
                                  ? "an adapter of MLX's, not PEFT's: merge it with mlx_lm.fuse"
                                  : "it has no peft_type");
    return strcmp(kind, "LORA") == 0 ||
           rq_fail(error, "an adapter of the kind %s does not merge (LORA does)", kind);
}

/* The others take the adapter's first values out of the base, or quantize that. */
static bool check_start(const cJSON *json, rq_error *error) {
    static const char *const harmless[] = {"[Gg]aussian", "eva",  "orthogonal",
                                           "mica",        "nora", NULL};
    const char *start = rq_json_string(json, "init_lora_weights");
    return !start || rq_matches_any(start, harmless) ||
           rq_fail(error,
                   "init_lora_weights is '%s', so the adapter was trained on a changed base; have "
                   "PEFT save it as a plain LoRA, with path_initial_model_for_weight_conversion",
                   start);
}

static bool check_settings(const cJSON *json, rq_error *error) {
    for (const cJSON *setting = json->child; setting; setting = setting->next)
        if (is_on(setting) && !rq_matches_any(setting->string, known_keys))
            return rq_fail(error, "it sets %s, which merging does not honour", setting->string);
    return true;
}

static bool read_flag(const cJSON *json, const char *key, bool *flag, rq_error *error) {
    const cJSON *item = rq_json_get(json, key);
    *flag = cJSON_IsTrue(item);
    return !item || cJSON_IsBool(item) || rq_fail(error, "%s must be true or false", key);
}

static bool fail_pattern(int code, const char *key, const char *subject, rq_error *error) {
    PCRE2_UCHAR message[256];
    pcre2_get_error_message(code, message, sizeof message);
    return rq_fail(error, "%s: %s: %s", key, subject, (const char *)message);
}

/* As in PEFT, a pattern matches a name's end, from the start of one of its parts. */
static bool add_pattern(struct rq_pattern_list *list, const cJSON *item, rq_arena *arena,
                        rq_error *error) {
    if (!isfinite(cJSON_GetNumberValue(item)))
        return rq_fail(error, "%s: %s must be a number", list->key, item->string);
    const char *text = rq_arena_printf(arena, error, "(.*\\.)?(%s)$", item->string);
    if (!text)
        return false;
    int status;
    pcre2_code *code = pcre2_compile((PCRE2_SPTR)text, PCRE2_ZERO_TERMINATED, PCRE2_ANCHORED,
                                     &status, &(PCRE2_SIZE){0}, NULL);
    if (!code)
        return fail_pattern(status, list->key, item->string, error);
    list->patterns[list->count].code = code;
    list->patterns[list->count++].value = item->valuedouble;
    return true;
}

static bool read_patterns(struct rq_pattern_list **result, const cJSON *json, const char *key,
                          const char *general_key, double usual, rq_arena *arena, rq_error *error) {
    const cJSON *patterns = rq_json_get(json, key), *general = rq_json_get(json, general_key);
    if (general && !isfinite(cJSON_GetNumberValue(general)))
        return rq_fail(error, "%s must be a number", general_key);
    if (patterns && !cJSON_IsObject(patterns))
        return rq_fail(error, "%s must map patterns to numbers", key);
    const size_t count = (size_t)cJSON_GetArraySize(patterns);
    struct rq_pattern_list *list = *result =
        rq_arena_alloc(arena, 1, sizeof *list + count * sizeof *list->patterns, error);
    if (!list)
        return false;
    list->key = key;
    list->otherwise = general ? general->valuedouble : usual;
    const cJSON *item;
    cJSON_ArrayForEach(item, patterns) {
        if (!add_pattern(list, item, arena, error))
            return false;
    }
    return true;
}

bool rq_lora_settings_read(rq_lora_settings *settings, const char *path, rq_arena *arena,
                           rq_error *error) {
    const cJSON *json = settings->json = rq_json_load(path, error);
    if (!json)
        return false;
    const bool ok =
        check_kind(json, error) && check_start(json, error) && check_settings(json, error) &&
        read_flag(json, "use_rslora", &settings->rank_stabilized, error) &&
        read_flag(json, "use_dora", &settings->dora, error) &&
        read_patterns(&settings->ranks, json, "rank_pattern", "r", USUAL_RANK, arena, error) &&
        read_patterns(&settings->alphas, json, "alpha_pattern", "lora_alpha", USUAL_ALPHA, arena,
                      error);
    return ok || rq_fail_in(error, "%s", path);
}

static void free_patterns(const struct rq_pattern_list *list) {
    for (size_t i = 0; list && i < list->count; i++)
        pcre2_code_free(list->patterns[i].code);
}

void rq_lora_settings_free(rq_lora_settings *settings) {
    free_patterns(settings->ranks);
    free_patterns(settings->alphas);
    cJSON_Delete(settings->json);
}

static bool look_up(const struct rq_pattern_list *list, const char *name, double *value,
                    rq_error *error) {
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    if (!match)
        return rq_fail_memory(error);
    int status = PCRE2_ERROR_NOMATCH;
    size_t i = 0;
    for (; status == PCRE2_ERROR_NOMATCH && i < list->count; i++)
        status = pcre2_match(list->patterns[i].code, (PCRE2_SPTR)name, PCRE2_ZERO_TERMINATED, 0, 0,
                             match, NULL);
    pcre2_match_data_free(match);
    *value = status >= 0 ? list->patterns[i - 1].value : list->otherwise;
    return status >= 0 || status == PCRE2_ERROR_NOMATCH ||
           fail_pattern(status, list->key, name, error);
}

bool rq_lora_scaling(const rq_lora_settings *settings, const char *name, size_t *rank, float *scale,
                     rq_error *error) {
    double r, alpha;
    if (!look_up(settings->ranks, name, &r, error) ||
        !look_up(settings->alphas, name, &alpha, error))
        return false;
    if (r < 1 || r > MAX_RANK || r != floor(r))
        return rq_fail(error, "the rank of %s must be a whole number from 1 to %d", name, MAX_RANK);
    *rank = (size_t)r;
    *scale = (float)(alpha / (settings->rank_stabilized ? sqrt(r) : r));
    return true;
}

bool rq_lora_targets_parameter(const rq_lora_settings *settings, const char *name) {
    const cJSON *item;
    cJSON_ArrayForEach(item, rq_json_get(settings->json, "target_parameters")) {
        const char *ending = cJSON_GetStringValue(item);
        if (!ending || !rq_ends_with(name, ending))
            continue;
        const size_t start = strlen(name) - strlen(ending);
        if (!start || name[start - 1] == '.')
            return true;
    }
    return false;
}
