#include "text/tokenizer/normalizer.h"

#include <string.h>

bool rq_step_replaces(const cJSON *step, const char *from, const char *to) {
    return rq_json_string_is(step, "type", "Replace") &&
           rq_json_string_is(rq_json_get(step, "pattern"), "String", from) &&
           rq_json_string_is(step, "content", to);
}

bool rq_normalizer_add(rq_normalizer *normalizer, const cJSON *step, rq_error *error) {
    if (rq_json_string_is(step, "type", "NFC"))
        normalizer->nfc = true;
    else if (rq_step_replaces(step, " ", RQ_SPACE_MARK))
        normalizer->marks_spaces = true;
    else if (rq_json_string_is(step, "type", "Prepend") &&
             rq_json_string_is(step, "prepend", RQ_SPACE_MARK) && !normalizer->prepends_mark)
        normalizer->prepends_mark = true;
    else
        return rq_fail(error,
                       "%.100s is not supported, only NFC, one Prepend of " RQ_SPACE_MARK
                       ", and a Replace of spaces with it",
                       rq_json_string(step, "type"));
    return true;
}

static bool add_marks(const rq_normalizer *normalizer, rq_string *text, rq_arena *arena,
                      rq_error *error) {
    const rq_string mark = rq_string_of(RQ_SPACE_MARK);
    char *const marked = rq_arena_buffer(arena, text->size + 1, mark.size, error);
    if (!marked)
        return false;
    char *end = normalizer->prepends_mark ? mempcpy(marked, mark.data, mark.size) : marked;
    for (size_t i = 0; i < text->size; i++) {
        if (text->data[i] == ' ' && normalizer->marks_spaces)
            end = mempcpy(end, mark.data, mark.size);
        else
            *end++ = text->data[i];
    }
    *text = (rq_string){marked, (size_t)(end - marked)};
    return true;
}

bool rq_normalize(const rq_normalizer *normalizer, rq_string *text, rq_arena *arena,
                  rq_error *error) {
    const bool has_marks = normalizer->prepends_mark || normalizer->marks_spaces;
    return (!normalizer->nfc || rq_normalize_nfc(text, arena, error)) &&
           (!has_marks || add_marks(normalizer, text, arena, error));
}
