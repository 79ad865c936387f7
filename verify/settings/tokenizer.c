/* The tokenizers: by the ids that they give where we run both, and else by their files. */
#include <string.h>

#include "text/tokenizer/document.h"
#include "verify/settings/token_ids.h"

#define CHECK "tokenizer"
#define MAIN_FILE "tokenizer.json"
#define CONFIG "tokenizer_config.json"

/* A tokenizer has one of the first. */
static const char *const vocabulary_files[] = {"tokenizer.*", "vocab*", "merges.txt", "tekken.json",
                                               "*.model",     "*.spm",  "*.tiktoken", NULL};
static const char *const settings_files[] = {CONFIG, "special_tokens_map.json", "added_tokens.json",
                                             NULL};

bool rq_is_tokenizer_file(const char *name) {
    return !strchr(name, '/') &&
           (rq_matches_any(name, vocabulary_files) || rq_matches_any(name, settings_files));
}

static bool find_tokenizer(rq_compared *side, rq_error *error) {
    const rq_names *names = &side->checkpoint->side_files;
    bool ok = true;
    for (size_t i = 0; ok && !side->has_tokenizer && i < names->count; i++) {
        rq_arena scratch = {0};
        rq_side_file file;
        if (rq_is_tokenizer_file(names->names[i]) &&
            rq_matches_any(names->names[i], vocabulary_files) &&
            (ok = rq_side_find(&side->files, names->names[i], &scratch, &file, error)))
            side->has_tokenizer = rq_side_is_found(&file) || file.why_absent;
        rq_arena_free(&scratch);
    }
    return ok;
}

/* `same` starts true. */
static bool have_same_files(rq_comparison *comparison, bool *same, rq_error *error) {
    for (int side = 0; side < RQ_SIDES; side++) {
        const rq_names *names = &comparison->sides[side].checkpoint->side_files;
        const rq_names *seen = &comparison->sides[RQ_MODEL].checkpoint->side_files;
        for (size_t i = 0; *same && i < names->count; i++)
            if (rq_is_tokenizer_file(names->names[i]) &&
                (side == RQ_MODEL || !rq_names_contain(seen, names->names[i])) &&
                !rq_have_same_file(comparison, names->names[i], same, error))
                return false;
    }
    return true;
}

/* Older files leave out the model's type and what is off, and spell a Metaspace otherwise. */
static void respell(cJSON *part) {
    if (rq_json_string_is(part, "type", "Metaspace")) {
        if (!rq_json_get(part, "prepend_scheme"))
            cJSON_AddStringToObject(
                part, "prepend_scheme",
                cJSON_IsFalse(rq_json_get(part, "add_prefix_space")) ? "never" : "always");
        if (!rq_json_get(part, "split"))
            cJSON_AddTrueToObject(part, "split");
        cJSON_DeleteItemFromObject(part, "add_prefix_space");
        cJSON_DeleteItemFromObject(part, "str_rep");
    }
    for (cJSON *child = part->child; child; child = child->next) {
        if (!child->string || strcmp(child->string, "model") != 0) {
            respell(child);
            continue;
        }
        cJSON_DeleteItemFromObject(child, "type");
        if (cJSON_IsFalse(rq_json_get(child, "byte_fallback")))
            cJSON_DeleteItemFromObject(child, "byte_fallback");
    }
}

/* A merge is "a b" in older files, and a pair in newer ones. */
static bool describe_main_file(rq_comparison *comparison, const rq_compared *side,
                               rq_json_builder *json, rq_error *error) {
    cJSON_Delete(json->root);
    if (!rq_side_json(&side->files, MAIN_FILE, true, &json->root, error))
        return false;
    respell(json->root);
    cJSON *merges = (cJSON *)rq_json_get(rq_json_get(json->root, "model"), "merges");
    for (cJSON *merge = cJSON_IsArray(merges) ? merges->child : NULL; merge; merge = merge->next) {
        const char *left = cJSON_GetStringValue(cJSON_GetArrayItem(merge, 0));
        const char *right = cJSON_GetStringValue(cJSON_GetArrayItem(merge, 1));
        if (!left || !right)
            continue;
        const char *text = rq_arena_printf(&comparison->arena, error, "%s %s", left, right);
        cJSON *joined = text ? cJSON_CreateStringReference(text) : NULL;
        if (!joined)
            return rq_fail_memory(error);
        cJSON_ReplaceItemViaPointer(merges, merge, joined);
        merge = joined;
    }
    return true;
}

/* A token is a string or an object, and a class may end in "Fast". */
static bool describe_config(rq_comparison *comparison, const rq_compared *side,
                            rq_json_builder *json, rq_error *error) {
    /* There, the pooling's comparison has the length that counts. */
    const bool has_modules =
        rq_names_contain(&comparison->sides[RQ_SOURCE].checkpoint->side_files, "modules.json");
    static const char *const files[] = {CONFIG, "special_tokens_map.json"};
    for (size_t i = 0; i < RQ_COUNT(files); i++) {
        cJSON *settings;
        if (!rq_side_json(&side->files, files[i], false, &settings, error))
            return false;
        for (cJSON *item = settings ? settings->child : NULL; item; item = item->next) {
            if (has_modules && strcmp(item->string, "model_max_length") == 0)
                continue;
            char *text = cJSON_GetStringValue(item);
            if (text && strcmp(item->string, "tokenizer_class") == 0 && rq_ends_with(text, "Fast"))
                text[strlen(text) - strlen("Fast")] = '\0';
            const cJSON *content = cJSON_IsObject(item) ? rq_json_get(item, "content") : NULL;
            rq_describe_as(json, json->root, item->string, content ? content : item);
        }
        cJSON_Delete(settings);
    }
    return true;
}

static bool compare_vocabulary_files(rq_comparison *comparison, rq_error *error) {
    /* Not its padding or truncation, which each call sets anew. */
    static const char *const parts[] = {
        "added_tokens", "normalizer", "pre_tokenizer", "model", "post_processor", "decoder", NULL};
    const rq_names *names = &comparison->sides[RQ_SOURCE].checkpoint->side_files;
    if (rq_names_contain(names, MAIN_FILE) &&
        rq_names_contain(&comparison->sides[RQ_MODEL].checkpoint->side_files, MAIN_FILE))
        return rq_compare_descriptions(comparison,
                                       &(rq_json_rules){CHECK, MAIN_FILE, .only = parts},
                                       describe_main_file, error);
    bool ok = true;
    for (size_t i = 0; ok && i < names->count; i++) {
        const char *name = names->names[i];
        if (rq_is_tokenizer_file(name) &&
            (rq_matches_any(name, vocabulary_files) || strcmp(name, "added_tokens.json") == 0))
            ok = rq_compare_file(comparison, name, CHECK, error);
    }
    return ok;
}

static bool compare_files(rq_comparison *comparison, rq_error *error) {
    static const char *const ignored[] = {"chat_template",
                                          "name_or_path",
                                          "*_file",
                                          "is_local",
                                          "local_files_only",
                                          "backend",
                                          "*_side",
                                          "max_length",
                                          "stride",
                                          "pad_to_multiple_of",
                                          "truncation_strategy",
                                          "pad_token_type_id",
                                          NULL};
    /* Saving one again writes out its class's defaults. */
    const rq_json_rules rules = {CHECK, CONFIG, ignored, .may_lack = {true, true}};
    /* It never drops these, though, and their defaults override tokenizer.json. */
    static const char *const kept[] = {"do_lower_case", "strip_accents", "tokenize_chinese_chars",
                                       "do_basic_tokenize", NULL};
    const rq_json_rules lost = {CHECK, CONFIG, .only = kept, .may_lack[RQ_SOURCE] = true};
    const size_t earlier = comparison->report->failure_count;
    return compare_vocabulary_files(comparison, error) &&
           rq_compare_descriptions(comparison, &rules, describe_config, error) &&
           (comparison->report->failure_count > earlier ||
            rq_compare_descriptions(comparison, &lost, describe_config, error));
}

/* Our tokenizer spells bytes as the pre-tokenizer implies, but transformers' needs the decoder. */
static bool describe_decoding(rq_comparison *comparison, const rq_compared *side,
                              rq_json_builder *json, rq_error *error) {
    (void)comparison;
    cJSON *file;
    if (!rq_tokenizer_document(&side->files, &file, NULL, error))
        return false;
    rq_json_add_string(json, json->root, "decoder",
                       rq_json_get(file, "decoder") ? "there" : "absent");
    cJSON_Delete(file);
    return true;
}

static bool compare_running(rq_comparison *comparison, rq_error *error) {
    return rq_compare_token_ids(comparison, error) &&
           (comparison->across_gguf ||
            rq_compare_descriptions(comparison, &(rq_json_rules){CHECK, MAIN_FILE, .only = NULL},
                                    describe_decoding, error));
}

bool rq_compare_tokenizers(rq_comparison *comparison, rq_error *error) {
    rq_compared *model = &comparison->sides[RQ_MODEL], *source = &comparison->sides[RQ_SOURCE];
    rq_report *report = comparison->report;
    if (!find_tokenizer(model, error) || !find_tokenizer(source, error))
        return false;
    if (!source->has_tokenizer)
        return !model->has_tokenizer ||
               rq_report_gap(report, error,
                             "the tokenizer and chat templates, since the source has no tokenizer");
    if (!model->has_tokenizer)
        return rq_report_failure(report, (rq_failure){.check = CHECK}, error,
                                 "the source has a tokenizer, and the model has none");

    bool same = true;
    if (!have_same_files(comparison, &same, error))
        return false;
    rq_error why_not[RQ_SIDES];
    source->tokenizer = rq_tokenizer_open(&source->files, &why_not[RQ_SOURCE]);
    model->tokenizer =
        same ? source->tokenizer : rq_tokenizer_open(&model->files, &why_not[RQ_MODEL]);
    if (model->tokenizer && source->tokenizer)
        return same || compare_running(comparison, error);
    if (comparison->both_gguf)
        return rq_compare_descriptions(comparison, &(rq_json_rules){.check = CHECK},
                                       rq_describe_gguf_tokenizer, error);
    if (comparison->across_gguf)
        return rq_compare_gguf_vocabulary(comparison, error) &&
               rq_report_gap(report, error, "the tokenizer (%s)",
                             why_not[source->tokenizer ? RQ_MODEL : RQ_SOURCE].message);
    if (same)
        return true;
    const size_t earlier = report->failure_count;
    return compare_files(comparison, error) &&
           (report->failure_count > earlier || !source->tokenizer ||
            rq_report_failure(report, (rq_failure){.check = CHECK}, error,
                              "the source's tokenizer runs, and the model's does not: %s",
                              why_not[RQ_MODEL].message));
}
