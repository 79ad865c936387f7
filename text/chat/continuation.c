#include "text/chat/continuation.h"

#include <string.h>

#include "text/chat/jinja/lexer.h"
#include "text/chat/variables.h"
#include "text/json_string.h"

/* Some templates look for transformers' tag. A space after it shows whether they trim a message. */
#define TAG "CONTINUE_FINAL_MESSAGE_TAG"

/* The field itself, or the last of its parts that has a text. */
static const cJSON *last_text(const cJSON *field) {
    if (!cJSON_IsArray(field))
        return cJSON_IsString(field) ? field : NULL;
    const cJSON *found = NULL;
    for (const cJSON *part = field->child; part; part = part->next)
        if (rq_json_string(part, "text"))
            found = rq_json_get(part, "text");
    return found;
}

static bool add_tag(const cJSON *text, rq_arena *arena, rq_error *error) {
    const char *tagged = rq_arena_printf(arena, error, "%s" TAG " ", text->valuestring);
    return tagged && (cJSON_SetValuestring((cJSON *)text, tagged) || rq_fail_memory(error));
}

static bool is_reasoning(const char *field) {
    for (const char *const *name = rq_reasoning_names; *name; name++)
        if (strcmp(*name, field) == 0)
            return true;
    return false;
}

bool rq_tag_continuation(cJSON *variables, const char *field, rq_string *begun, rq_arena *arena,
                         rq_error *error) {
    if (cJSON_IsTrue(rq_json_get(variables, "add_generation_prompt")))
        return rq_fail_usage(error,
                             "give only one of continue_final_message and add_generation_prompt");
    const cJSON *messages = rq_json_get(variables, "messages");
    const cJSON *last = cJSON_GetArrayItem(messages, cJSON_GetArraySize(messages) - 1);
    const cJSON *text = last_text(rq_json_get(last, field));
    if (!text)
        return rq_fail_usage(error, "the last message has no text in \"%s\" to continue", field);
    char *copy = rq_arena_strdup(arena, text->valuestring, error);
    if (!copy)
        return false;
    *begun = rq_python_strip(rq_json_restore_zeros(copy));
    /* Reasoning is there under several names, of which the template may read any. */
    for (const char *const *name = rq_reasoning_names; *name && is_reasoning(field); name++) {
        const cJSON *alias = rq_json_get(last, *name);
        if (alias != text && cJSON_Compare(alias, text, true) && !add_tag(alias, arena, error))
            return false;
    }
    return add_tag(text, arena, error);
}

bool rq_cut_continuation(rq_string *text, rq_string begun, rq_arena *arena, rq_error *error) {
    const char *const end = text->data + text->size, *tag = NULL;
    for (const char *at = text->data; (at = memmem(at, (size_t)(end - at), TAG, strlen(TAG))); at++)
        tag = at;
    if (!tag || !memmem(text->data, text->size, begun.data, begun.size))
        return rq_fail_usage(error, "the chat template drops or changes the text to continue");
    size_t size = (size_t)(tag - text->data);
    if (tag[strlen(TAG)] != ' ') {
        const rq_string core = rq_python_strip((rq_string){text->data, size});
        size = core.size ? (size_t)(core.data - text->data) + core.size : 0;
    }
    char *start = rq_arena_alloc(arena, size + 1, 1, error);
    if (start)
        *text = (rq_string){memcpy(start, text->data, size), size};
    return start;
}
