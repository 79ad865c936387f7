#include "text/chat/controls.h"

#include <string.h>

#include "base/text.h"
#include "text/tokenizer/pipeline.h"

/* What the files show of a token. */
enum { IS_LISTED = 1, IS_IN_TEMPLATE = 2, IS_SOUGHT = 4 };

static size_t id_of(const rq_controls *controls, const rq_token *token) {
    return (size_t)(token - controls->tokenizer->vocabulary.tokens);
}

static rq_added_walk walk_from(rq_string text, size_t start) {
    return (rq_added_walk){rq_string_slice(text, start, text.size), .node = RQ_TEXT_SPELT};
}

/* As in `'</think>' in content` and `content.split('</think>')`. */
static bool is_sought(const char *source, size_t start, size_t end) {
    static const char call[] = "split(";
    if (!start || !strchr("'\"", source[start - 1]) || source[end] != source[start - 1])
        return false;
    return rq_starts_with(source + end + 1, " in ") ||
           (start > strlen(call) && rq_starts_with(source + start - 1 - strlen(call), call));
}

static void read_template(rq_controls *controls, const char *source) {
    const rq_string text = rq_string_of(source);
    for (size_t at = 0; at < text.size; at++) {
        rq_added_walk walk = walk_from(text, at);
        for (const rq_token *token; (token = rq_added_step(&controls->tokenizer->added, &walk));)
            controls->traits[id_of(controls, token)] |=
                IS_IN_TEMPLATE | (is_sought(source, at, at + walk.size) ? IS_SOUGHT : 0);
    }
}

bool rq_controls_find(rq_controls *controls, const rq_tokenizer *tokenizer,
                      const rq_tokenizer_settings *settings, const rq_chat_templates *templates,
                      rq_arena *arena, rq_error *error) {
    const rq_vocabulary *vocabulary = &tokenizer->vocabulary;
    *controls = (rq_controls){tokenizer, rq_arena_alloc(arena, vocabulary->id_limit, 1, error)};
    if (!controls->traits)
        return false;
    for (size_t i = 0; i < templates->count; i++)
        read_template(controls, templates->items[i].source);
    const cJSON *list = rq_json_get(settings->config, "chat_control_tokens"), *item;
    cJSON_ArrayForEach(item, list) {
        const char *content = cJSON_GetStringValue(item);
        const int32_t id = content ? rq_vocabulary_find(vocabulary, rq_string_of(content)) : -1;
        if (id >= 0)
            controls->traits[id] |= IS_LISTED;
    }
    return true;
}

static bool is_control(const rq_controls *controls, const rq_token *token, bool is_answer) {
    const char *spelling = token->spelling.data;
    const unsigned traits = controls->traits[id_of(controls, token)];
    /* DeepSeek does not mark the tokens that open its turns as special. */
    const bool is_structure = token->is_special || traits & IS_LISTED ||
                              rq_starts_with(spelling, "<|") || rq_starts_with(spelling, "<\uFF5C");
    if (!is_answer)
        return is_structure || (traits & IS_IN_TEMPLATE && rq_token_is_markup(token));
    const bool is_end = (int32_t)id_of(controls, token) == controls->tokenizer->eos;
    return is_end || (is_structure && !(traits & IS_SOUGHT) && !strcasestr(spelling, "think"));
}

/* The mark itself counts, so that a text which has it keeps it. */
static bool has_control_at(const rq_controls *controls, rq_string text, size_t at, bool is_answer) {
    rq_added_walk walk = walk_from(text, at);
    for (const rq_token *token; (token = rq_added_step(&controls->tokenizer->added, &walk));)
        if (is_control(controls, token, is_answer))
            return true;
    return rq_string_starts_with(walk.text, RQ_TEXT_MARK);
}

/* Returns the size of the marked text, and writes it unless `out` is NULL. */
static size_t add_marks(const rq_controls *controls, rq_string text, bool is_answer, char *out) {
    size_t size = 0;
    for (size_t start = 0, end = 0; start < text.size; start = end) {
        rq_next_character(text, &end);
        const char *mark = has_control_at(controls, text, start, is_answer) ? RQ_TEXT_MARK : "";
        if (out)
            out = stpcpy(mempcpy(out, text.data + start, end - start), mark);
        size += end - start + strlen(mark);
    }
    return size;
}

const char *rq_escape_controls(const rq_controls *controls, rq_text_origin origin, const char *text,
                               rq_arena *arena, rq_error *error) {
    if (!controls->tokenizer)
        return text;
    const bool is_answer = origin == RQ_FROM_ANSWER;
    rq_string plain = rq_string_of(text);
    /* Normalization may make a token of what was none. */
    if (controls->tokenizer->normalizer.nfc && !rq_normalize_nfc(&plain, arena, error))
        return NULL;
    size_t size = add_marks(controls, plain, is_answer, NULL);
    if (size == plain.size) {
        plain = rq_string_of(text);
        if ((size = add_marks(controls, plain, is_answer, NULL)) == plain.size)
            return text;
    }
    char *marked = rq_arena_alloc(arena, size + 1, 1, error);
    if (marked)
        add_marks(controls, plain, is_answer, marked);
    return marked;
}

static bool has_made_control_at(const rq_controls *controls, rq_traced_text printed, size_t at) {
    const rq_string text = printed.text;
    rq_added_walk walk = walk_from(text, at);
    for (const rq_token *token; (token = rq_added_step(&controls->tokenizer->added, &walk));) {
        const bool has_other = memchr(printed.origins + at, RQ_FROM_OTHER, walk.size);
        const bool has_answer = memchr(printed.origins + at, RQ_FROM_ANSWER, walk.size);
        const bool is_marked =
            rq_string_starts_with(rq_string_slice(text, at + walk.size, text.size), RQ_TEXT_MARK);
        if ((has_other || has_answer) && !is_marked && is_control(controls, token, !has_other))
            return true;
    }
    return false;
}

static size_t count_made_controls(const rq_controls *controls, rq_traced_text printed) {
    size_t count = 0;
    for (size_t at = 0; at < printed.text.size; at++)
        count += has_made_control_at(controls, printed, at);
    return count;
}

/* Each stretch of one origin is put into NFC, which makes at most three bytes of one. */
static bool normalize_traced(rq_traced_text *traced, rq_arena *arena, rq_error *error) {
    const rq_string text = traced->text;
    char *normal = rq_arena_alloc(arena, text.size + 1, 3, error);
    uint8_t *origins = rq_arena_alloc(arena, text.size + 1, 3, error);
    if (!normal || !origins)
        return false;
    size_t size = 0;
    for (size_t start = 0, end = 0; start < text.size; start = end) {
        while (end < text.size && traced->origins[end] == traced->origins[start])
            end++;
        rq_string stretch = rq_string_slice(text, start, end);
        if (traced->origins[start] && !rq_normalize_nfc(&stretch, arena, error))
            return false;
        memcpy(normal + size, stretch.data, stretch.size);
        memset(origins + size, traced->origins[start], stretch.size);
        size += stretch.size;
    }
    *traced = (rq_traced_text){{normal, size}, origins};
    return true;
}

bool rq_escape_made_controls(const rq_controls *controls, rq_traced_text printed, rq_arena *arena,
                             rq_string *text, rq_error *error) {
    *text = printed.text;
    if (!controls->tokenizer)
        return true;
    if (controls->tokenizer->normalizer.nfc) {
        rq_traced_text normal = printed;
        if (!normalize_traced(&normal, arena, error))
            return false;
        if (count_made_controls(controls, normal))
            printed = normal;
    }
    const size_t count = count_made_controls(controls, printed);
    if (!count)
        return true;
    const size_t size = printed.text.size + count * strlen(RQ_TEXT_MARK);
    char *out = rq_arena_alloc(arena, size + 1, 1, error);
    if (!out)
        return false;
    *text = (rq_string){out, size};
    for (size_t start = 0, end = 0; start < printed.text.size; start = end) {
        rq_next_character(printed.text, &end);
        out = mempcpy(out, printed.text.data + start, end - start);
        if (has_made_control_at(controls, printed, start))
            out = stpcpy(out, RQ_TEXT_MARK);
    }
    return true;
}
