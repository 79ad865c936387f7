#include "text/tokenizer/split.h"

#include <stdlib.h>
#include <string.h>

#include "base/arith.h"

/* What a ByteLevel step splits by, unless it is told not to. */
static const char GPT2_PATTERN[] =
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+";

static bool add_pattern(rq_splitter *splitter, const char *pattern, bool keeps_gaps,
                        rq_error *error) {
    if (splitter->count == RQ_MAX_SPLIT_STEPS)
        return rq_fail(error, "more than %d steps are not supported", RQ_MAX_SPLIT_STEPS);
    pcre2_code *code = rq_pattern_compile(pattern, error);
    if (!code)
        return rq_fail_in(error, "the pattern %.300s", pattern);
    char *source = strdup(pattern);
    splitter->steps[splitter->count++] = (rq_split_step){source, code, keeps_gaps};
    return source || rq_fail_memory(error);
}

static bool add_split(rq_splitter *splitter, const cJSON *step, rq_error *error) {
    const char *pattern = rq_json_string(rq_json_get(step, "pattern"), "Regex");
    const char *behavior = rq_json_string(step, "behavior");
    if (!pattern || !behavior)
        return rq_fail(error, "a Split without a Regex and a behavior is not supported");
    const bool keeps_gaps = strcmp(behavior, "Isolated") == 0;
    const bool drops_gaps =
        strcmp(behavior, "Removed") == 0 && cJSON_IsTrue(rq_json_get(step, "invert"));
    if (!keeps_gaps && !drops_gaps)
        return rq_fail(error, "a Split with the behavior %.100s is not supported", behavior);
    return add_pattern(splitter, pattern, keeps_gaps, error);
}

static bool add_byte_level(rq_splitter *splitter, const cJSON *step, rq_error *error) {
    if (cJSON_IsTrue(rq_json_get(step, "add_prefix_space")))
        return rq_fail(error, "ByteLevel with add_prefix_space is not supported");
    splitter->is_byte_level = true;
    return cJSON_IsFalse(rq_json_get(step, "use_regex")) ||
           add_pattern(splitter, GPT2_PATTERN, true, error);
}

static bool add_metaspace(rq_splitter *splitter, const cJSON *step, rq_error *error) {
    if (splitter->count || splitter->is_metaspace)
        return rq_fail(error, "Metaspace after another step is not supported");
    if (!rq_json_string_is(step, "replacement", RQ_SPACE_MARK))
        return rq_fail(error, "Metaspace with a replacement other than " RQ_SPACE_MARK
                              " is not supported");
    splitter->is_metaspace = true;
    const char *scheme = rq_json_string(step, "prepend_scheme");
    if (!scheme)
        scheme = cJSON_IsFalse(rq_json_get(step, "add_prefix_space")) ? "never" : "always";
    if (strcmp(scheme, "always") == 0)
        splitter->prepending = RQ_PREPEND_ALWAYS;
    else if (strcmp(scheme, "first") == 0)
        splitter->prepending = RQ_PREPEND_FIRST;
    else if (strcmp(scheme, "never") != 0)
        return rq_fail(error, "the prepend_scheme %.100s is not supported", scheme);
    return cJSON_IsFalse(rq_json_get(step, "split")) ||
           add_pattern(splitter, RQ_SPACE_MARK "[^" RQ_SPACE_MARK "]*", true, error);
}

bool rq_splitter_add(rq_splitter *splitter, const cJSON *step, rq_error *error) {
    const char *type = rq_json_string(step, "type");
    if (splitter->is_byte_level)
        return rq_fail(error, "%.100s after ByteLevel is not supported", type);
    if (strcmp(type, "ByteLevel") == 0)
        return add_byte_level(splitter, step, error);
    if (strcmp(type, "Metaspace") == 0)
        return add_metaspace(splitter, step, error);
    if (strcmp(type, "Split") == 0)
        return add_split(splitter, step, error);
    if (strcmp(type, "Digits") == 0) {
        const bool singly = cJSON_IsTrue(rq_json_get(step, "individual_digits"));
        return add_pattern(splitter, singly ? "\\p{N}" : "\\p{N}+", true, error);
    }
    return rq_fail(error, "%.100s is not supported, only ByteLevel, Metaspace, Split and Digits",
                   type);
}

void rq_splitter_free(rq_splitter *splitter) {
    while (splitter->count) {
        pcre2_code_free(splitter->steps[--splitter->count].pattern);
        free(splitter->steps[splitter->count].source);
    }
}

typedef struct splitting {
    const rq_splitter *splitter;
    pcre2_match_data *match;
    pcre2_match_context *limits;
    rq_word_sink *sink;
    void *context;
} splitting;

static bool split_from(const splitting *job, size_t step, rq_string text, rq_error *error) {
    if (text.size == 0)
        return true;
    if (step == job->splitter->count)
        return job->sink(job->context, text, error);

    const rq_split_step *cut = &job->splitter->steps[step];
    size_t taken = 0;
    for (size_t searched = 0; searched < text.size;) {
        /* PCRE2 would otherwise check all the rest of the text at each match. */
        const int status = pcre2_match(cut->pattern, (PCRE2_SPTR)text.data, text.size, searched,
                                       PCRE2_NO_UTF_CHECK, job->match, job->limits);
        if (status == PCRE2_ERROR_NOMATCH)
            break;
        if (status < 0)
            return rq_pattern_fail(status, error) ||
                   rq_fail_in(error, "the tokenizer's pattern cannot split the text");
        const PCRE2_SIZE *found = pcre2_get_ovector_pointer(job->match);
        const size_t start = found[0], end = found[1];
        if (cut->keeps_gaps &&
            !split_from(job, step + 1, rq_string_slice(text, taken, start), error))
            return false;
        if (!split_from(job, step + 1, rq_string_slice(text, start, end), error))
            return false;
        searched = taken = end;
        if (start == end && end < text.size)
            rq_next_character(text, &searched);
    }
    return !cut->keeps_gaps ||
           split_from(job, step + 1, rq_string_slice(text, taken, text.size), error);
}

static bool mark_spaces(rq_prepending prepending, rq_string *text, bool is_first, rq_arena *arena,
                        rq_error *error) {
    const bool wants_mark =
        prepending == RQ_PREPEND_ALWAYS || (prepending == RQ_PREPEND_FIRST && is_first);
    const bool has_mark =
        rq_string_starts_with(*text, " ") || rq_string_starts_with(*text, RQ_SPACE_MARK);
    const rq_normalizer marking = {.prepends_mark = wants_mark && !has_mark, .marks_spaces = true};
    return rq_normalize(&marking, text, arena, error);
}

bool rq_split(const rq_splitter *splitter, rq_string text, bool is_first, rq_word_sink *sink,
              void *context, rq_error *error) {
    const splitting job = {splitter, pcre2_match_data_create(1, NULL),
                           pcre2_match_context_create(NULL), sink, context};
    rq_arena marked = {0};
    bool ok = ((job.match && job.limits) || rq_fail_memory(error)) &&
              (!splitter->is_metaspace ||
               mark_spaces(splitter->prepending, &text, is_first, &marked, error));
    if (ok) {
        /* Enough to back out of a run as long as the text, but not for a runaway pattern. */
        pcre2_set_match_limit(job.limits, (uint32_t)rq_min(100000 + 16 * text.size, UINT32_MAX));
        ok = split_from(&job, 0, text, error);
    }
    rq_arena_free(&marked);
    pcre2_match_context_free(job.limits);
    pcre2_match_data_free(job.match);
    return ok;
}
