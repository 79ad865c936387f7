#include "text/chat/chat.h"

#include <string.h>

#include "base/arith.h"
#include "text/chat/jinja/render.h"
#include "text/tokenizer/unicode.h"

enum { WORK_OF_A_MESSAGE = 4 << 20, WORK_OF_A_BYTE = 64 };

#define ADVICE "with --raw, you can write the prompt in full"

bool rq_chat_open(rq_chat *chat, const rq_side_source *files, const rq_tokenizer *tokenizer,
                  rq_error *error) {
    *chat = (rq_chat){.path = files->path};
    return rq_chat_templates_read(files, &chat->arena, &chat->templates, error) &&
           rq_tokenizer_settings_read(&chat->settings, files, error) &&
           (!tokenizer || rq_controls_find(&chat->controls, tokenizer, &chat->settings,
                                           &chat->templates, &chat->arena, error));
}

void rq_chat_close(rq_chat *chat) {
    rq_tokenizer_settings_free(&chat->settings);
    rq_arena_free(&chat->arena);
}

const char *rq_chat_escape(const rq_chat *chat, const char *role, const char *text, rq_arena *arena,
                           rq_error *error) {
    const char *what = strcmp(role, "system") == 0 ? "the system prompt" : "the prompt";
    if (!rq_check_utf8(rq_string_of(text), what, error))
        return NULL;
    return chat->controls.tokenizer ? rq_escape_controls(&chat->controls, role, text, arena, error)
                                    : text;
}

/* A conversation on its way into a template's values. A failure waits in it until they are made. */
typedef struct rendering {
    const rq_chat *chat;
    rq_heap heap;
    bool has_failed;
    rq_error *error;
} rendering;

static const char *escaped(rendering *job, const char *role, const char *text) {
    job->heap.allowance += WORK_OF_A_BYTE * strlen(text);
    if (!job->has_failed)
        job->has_failed =
            !(text = rq_chat_escape(job->chat, role, text, &job->heap.arena, job->error));
    return job->has_failed ? "" : text;
}

static rq_value add_field(rendering *job, rq_value dictionary, const char *key, rq_value value) {
    dictionary.fields = rq_bind(&job->heap, dictionary.fields, key, value);
    return dictionary;
}

static rq_value from_message(rendering *job, rq_message message) {
    rq_value fields = {.kind = RQ_VALUE_DICTIONARY};
    fields = add_field(job, fields, "role", rq_value_string(escaped(job, "", message.role)));
    return add_field(job, fields, "content",
                     rq_value_string(escaped(job, message.role, message.content)));
}

static rq_value from_json(rendering *job, const char *role, const cJSON *item) {
    if (!item || cJSON_IsNull(item))
        return (rq_value){.kind = RQ_VALUE_NONE};
    if (cJSON_IsString(item))
        return rq_value_string(escaped(job, role, item->valuestring));
    if (cJSON_IsBool(item))
        return rq_value_boolean(cJSON_IsTrue(item));
    if (cJSON_IsNumber(item))
        return item->valuedouble == item->valueint
                   ? rq_value_integer(item->valueint)
                   : rq_refusal(&job->heap, "the number %g is not supported", item->valuedouble);
    rq_value all = {.kind = cJSON_IsArray(item) ? RQ_VALUE_LIST : RQ_VALUE_DICTIONARY};
    for (item = item->child; item; item = item->next) {
        const rq_value value = from_json(job, role, item);
        all = item->string ? add_field(job, all, item->string, value)
                           : rq_value_append(&job->heap, all, value);
    }
    return all;
}

/* Templates ask whether a key is there, and know a model's reasoning by several names. */
static rq_value from_json_message(rendering *job, const char *role, const cJSON *message) {
    static const char *const names[] = {"reasoning_content", "thinking", "reasoning"};
    const cJSON *reasoning = NULL;
    for (size_t i = 0; i < RQ_COUNT(names) && !reasoning; i++)
        reasoning = rq_json_get(message, names[i]);
    rq_value fields = {.kind = RQ_VALUE_DICTIONARY};
    if (reasoning) {
        const rq_value value = from_json(job, role, reasoning);
        fields = add_field(job, add_field(job, fields, names[0], value), names[1], value);
    }
    for (const cJSON *item = message->child; item; item = item->next)
        if (!cJSON_IsNull(item))
            fields = add_field(job, fields, item->string, from_json(job, role, item));
    return fields;
}

static rq_value add_message(rendering *job, rq_value messages, rq_value message) {
    job->heap.allowance += WORK_OF_A_MESSAGE;
    return rq_value_append(&job->heap, messages, message);
}

/* What transformers gives a template. `record` may be NULL. */
static rq_binding *bind_variables(rendering *job, rq_value messages, const cJSON *record) {
    const rq_tokenizer_settings *settings = &job->chat->settings;
    rq_binding *variables = NULL;
    for (size_t i = 0; i < settings->special_count && settings->specials[i].role; i++)
        variables = rq_bind(&job->heap, variables, settings->specials[i].role,
                            rq_value_string(settings->specials[i].content));
    const rq_binding given[] = {
        {.name = "messages", .value = messages},
        {.name = "add_generation_prompt", .value = rq_value_boolean(!record)},
        {.name = "tools", .value = from_json(job, "", rq_json_get(record, "tools"))},
        {.name = "documents", .value = from_json(job, "", rq_json_get(record, "documents"))},
    };
    for (size_t i = 0; i < RQ_COUNT(given); i++)
        variables = rq_bind(&job->heap, variables, given[i].name, given[i].value);
    return variables;
}

static const rq_named_template *choose_template(const rq_chat *chat, bool has_tools,
                                                rq_error *error) {
    const rq_chat_templates *all = &chat->templates;
    const rq_named_template *found = has_tools ? rq_chat_templates_find(all, "tool_use") : NULL;
    if (!found)
        found = rq_chat_templates_find(all, "default");
    if (!found && all->count)
        rq_fail(error, "%s: chat_template has no default", all->items[0].path);
    else if (!found)
        rq_fail_usage(error, "%s has no chat template", chat->path);
    return found;
}

static const char *run_template(rendering *job, rq_value messages, const cJSON *record) {
    rq_binding *variables = bind_variables(job, messages, record);
    const rq_named_template *found =
        job->has_failed ? NULL
                        : choose_template(job->chat, rq_json_get(record, "tools"), job->error);
    if (!found)
        return NULL;
    rq_error cause = {.message = "it is empty"};
    const char *text =
        *found->source ? rq_jinja_render(found->source, variables, &job->heap, &cause) : NULL;
    if (!text)
        rq_fail(job->error, "%s: cannot use the chat template: %s%s", found->path, cause.message,
                record ? "" : "; " ADVICE);
    return text;
}

static const char *render(rendering *job, rq_value messages, const cJSON *record, rq_arena *arena) {
    const char *text = run_template(job, messages, record);
    text = text ? rq_arena_strdup(arena, text, job->error) : NULL;
    rq_arena_free(&job->heap.arena);
    return text;
}

const char *rq_chat_prompt(const rq_chat *chat, const rq_message *messages, size_t count,
                           rq_arena *arena, rq_error *error) {
    rendering job = {chat, .error = error};
    rq_value list = {.kind = RQ_VALUE_LIST};
    for (size_t i = 0; i < count; i++)
        list = add_message(&job, list, from_message(&job, messages[i]));
    return render(&job, list, NULL, arena);
}

const char *rq_chat_transcript(const rq_chat *chat, const cJSON *record, rq_arena *arena,
                               rq_error *error) {
    rendering job = {chat, .error = error};
    rq_value list = {.kind = RQ_VALUE_LIST};
    const cJSON *messages = rq_json_get(record, "messages"), *message;
    cJSON_ArrayForEach(message, messages) {
        const char *role = rq_json_string(message, "role");
        if (role)
            list = add_message(&job, list, from_json_message(&job, role, message));
        else
            job.has_failed = !rq_fail(error, "a message has no role");
    }
    return render(&job, list, record, arena);
}
