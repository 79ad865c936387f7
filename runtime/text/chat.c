#include "runtime/text/chat.h"

#include <string.h>

#include "base/arith.h"
#include "base/json.h"
#include "runtime/text/jinja/render.h"
#include "runtime/text/pipeline.h"

enum { MAX_TEMPLATE_BYTES = 1 << 20, WORK_OF_A_MESSAGE = 4 << 20, WORK_OF_A_BYTE = 64 };

#define ADVICE "with --raw, you can write the prompt in full"

typedef struct chat_template {
    const char *path;
    rq_string source; /* NULL data where there is none */
} chat_template;

/* "chat_template" is a string, or a list of named ones of which "default" is for plain turns. */
static const char *default_source(const cJSON *templates) {
    const cJSON *entry;
    cJSON_ArrayForEach(entry, templates) {
        if (rq_json_string_is(entry, "name", "default"))
            return rq_json_string(entry, "template");
    }
    return cJSON_GetStringValue(templates);
}

static bool read_from_config(chat_template *found, const rq_side_file *file, rq_arena *arena,
                             rq_error *error) {
    cJSON *json = rq_json_parse(file->data, file->size, file->path, error);
    const cJSON *templates = rq_json_get(json, "chat_template");
    const char *source = default_source(templates);
    bool ok = json;
    if (source) {
        found->source = (rq_string){rq_arena_printf(arena, error, "%s", source), strlen(source)};
        ok = found->source.data;
    } else if (templates) {
        ok = rq_fail(error, "%s: chat_template has no default; " ADVICE, found->path);
    }
    cJSON_Delete(json);
    return ok;
}

static bool find_template(chat_template *found, const rq_side_source *files, rq_arena *arena,
                          rq_error *error) {
    rq_side_file file;
    if (!rq_side_read(files, "chat_template.jinja", MAX_TEMPLATE_BYTES, arena, &file, error))
        return false;
    *found = (chat_template){file.path, {file.data, file.size}};
    if (file.data || file.why_absent)
        return file.data || rq_fail(error, "%s: %s; " ADVICE, file.path, file.why_absent);
    if (!rq_side_read(files, "tokenizer_config.json", RQ_MAX_JSON_BYTES, arena, &file, error))
        return false;
    found->path = file.path;
    return !file.data || read_from_config(found, &file, arena, error);
}

bool rq_chat_template(const rq_side_source *files, rq_arena *arena, const char **source,
                      rq_error *error) {
    chat_template found = {0};
    const bool ok = find_template(&found, files, arena, error);
    *source = found.source.data;
    return ok;
}

static bool check_template(const chat_template *found, rq_error *error) {
    if (found->source.size == 0)
        return rq_fail(error, "it is empty");
    if (found->source.size > MAX_TEMPLATE_BYTES)
        return rq_fail(error, "it is longer than %d bytes", MAX_TEMPLATE_BYTES);
    if (memchr(found->source.data, 0, found->source.size))
        return rq_fail(error, "it holds zero bytes, so it is damaged or not UTF-8");
    return rq_check_utf8(found->source, "it", error);
}

static rq_value list_messages(rq_heap *heap, const rq_message *messages, size_t count) {
    rq_value list = {.kind = RQ_VALUE_LIST};
    for (const rq_message *message = messages; message < messages + count; message++) {
        heap->allowance += WORK_OF_A_MESSAGE + WORK_OF_A_BYTE * strlen(message->content);
        rq_binding *fields = rq_bind(heap, NULL, "role", rq_value_string(message->role));
        fields = rq_bind(heap, fields, "content", rq_value_string(message->content));
        list =
            rq_value_append(heap, list, (rq_value){.kind = RQ_VALUE_DICTIONARY, .fields = fields});
    }
    return list;
}

static rq_value token_text(const rq_tokenizer *tokenizer, int32_t id) {
    const rq_token *token = rq_vocabulary_token(&tokenizer->vocabulary, id);
    return token ? rq_value_string(token->spelling.data) : (rq_value){0};
}

/* What transformers gives a template. */
static rq_binding *bind_variables(rq_heap *heap, const rq_tokenizer *tokenizer,
                                  const rq_message *messages, size_t count) {
    static const char *const other_tokens[] = {"unk_token", "sep_token", "pad_token", "cls_token",
                                               "mask_token"};
    rq_binding *variables = NULL;
    for (size_t i = 0; i < RQ_COUNT(other_tokens); i++)
        variables = rq_bind(heap, variables, other_tokens[i],
                            rq_refusal(heap, "%s is not supported", other_tokens[i]));

    const rq_binding given[] = {
        {.name = "messages", .value = list_messages(heap, messages, count)},
        {.name = "add_generation_prompt", .value = rq_value_boolean(true)},
        {.name = "tools", .value = {.kind = RQ_VALUE_NONE}},
        {.name = "documents", .value = {.kind = RQ_VALUE_NONE}},
        {.name = "bos_token", .value = token_text(tokenizer, tokenizer->bos)},
        {.name = "eos_token", .value = token_text(tokenizer, tokenizer->eos)},
    };
    for (size_t i = 0; i < RQ_COUNT(given); i++)
        variables = rq_bind(heap, variables, given[i].name, given[i].value);
    return variables;
}

static const char *render(const chat_template *found, rq_binding *variables, rq_heap *heap,
                          rq_error *error) {
    const char *text = NULL;
    rq_error cause;
    if (check_template(found, &cause))
        text = rq_jinja_render(found->source.data, variables, heap, &cause);
    if (!text)
        rq_fail(error, "%s: cannot use the chat template: %s; " ADVICE, found->path, cause.message);
    return text;
}

static bool check_messages(const rq_message *messages, size_t count, rq_error *error) {
    for (size_t i = 0; i < count; i++) {
        const char *what =
            strcmp(messages[i].role, "system") == 0 ? "the system prompt" : "the prompt";
        if (!rq_check_utf8(rq_string_of(messages[i].content), what, error))
            return false;
    }
    return true;
}

bool rq_chat_prompt(const rq_side_source *files, const rq_tokenizer *tokenizer,
                    const rq_message *messages, size_t count, rq_arena *arena, const char **prompt,
                    rq_error *error) {
    *prompt = NULL;
    rq_heap heap = {0};
    chat_template found = {0};
    bool ok =
        check_messages(messages, count, error) && find_template(&found, files, &heap.arena, error);
    if (ok && found.source.data) {
        const char *text =
            render(&found, bind_variables(&heap, tokenizer, messages, count), &heap, error);
        *prompt = text ? rq_arena_printf(arena, error, "%s", text) : NULL;
        ok = *prompt;
    }
    rq_arena_free(&heap.arena);
    return ok;
}
