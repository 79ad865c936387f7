#include "serve/messages.h"

#include <stdlib.h>
#include <string.h>

#include "base/arith.h"
#include "text/chat/variables.h"
#include "text/reply/calls.h"
#include "text/reply/reader.h"

typedef struct translator {
    const rq_service *service;
    const rq_parameters *parameters;
    const cJSON *tools;
    bool quotes_arguments; /* as the API does; templates mostly want an object */
    rq_json_builder json;
    size_t calls;
    rq_refusal *refusal;
} translator;

static bool mentions(const translator *self, const char *text) {
    return rq_chat_mentions(&self->service->engine->chat, text);
}

/* Takes over `item`, which is NULL for lack of memory. Unlike the builder's own, it keeps zeros. */
static void put(translator *self, cJSON *object, const char *key, cJSON *item) {
    cJSON_DeleteItemFromObjectCaseSensitive(object, key);
    if (cJSON_AddItemToObject(object, key, item))
        return;
    cJSON_Delete(item);
    self->json.failed = true;
}

static void copy(translator *self, cJSON *to, const cJSON *from, const char *key) {
    if (rq_json_get(from, key))
        put(self, to, key, cJSON_Duplicate(rq_json_get(from, key), true));
}

static void append(translator *self, rq_growing_text *text, const char *more) {
    self->json.failed |= !more || !rq_text_append(text, more, strlen(more), &self->refusal->error);
}

/* With Python's spacing, which is what models have seen. No string in it can close a tag. */
static void append_json(translator *self, rq_growing_text *text, const cJSON *value) {
    char *printed = cJSON_PrintUnformatted(value);
    self->json.failed |= !printed;
    bool is_quoted = false, is_escaped = false;
    for (const char *at = printed; at && *at; at++) {
        append(self, text, (char[]){*at, 0});
        if (is_quoted ? at[0] == '<' && at[1] == '/' : *at == ',' || *at == ':')
            append(self, text, is_quoted ? "\\" : " ");
        is_quoted ^= *at == '"' && !is_escaped;
        is_escaped = *at == '\\' && !is_escaped;
    }
    cJSON_free(printed);
}

static bool join_content(translator *self, const cJSON *content, rq_growing_text *text) {
    append(self, text, cJSON_IsString(content) ? content->valuestring : "");
    if (content && !cJSON_IsString(content) && !cJSON_IsArray(content))
        return rq_refuse_parameter(self->refusal, "messages", "content is a string or a list");
    for (const cJSON *part = content ? content->child : NULL; part; part = part->next) {
        if (!rq_json_string_is(part, "type", "text") || !rq_json_string(part, "text"))
            return rq_refuse_parameter(self->refusal, "messages", "only text parts are supported");
        append(self, text, part == content->child ? "" : "\n");
        append(self, text, rq_json_string(part, "text"));
    }
    return true;
}

static bool add_call(translator *self, cJSON *calls, const cJSON *given) {
    const cJSON *function = rq_json_get(given, "function");
    const char *text = rq_json_string(function, "arguments");
    if (!text || !rq_json_string(function, "name"))
        return rq_refuse_parameter(self->refusal, "messages",
                                   "a tool call has a function with a name and arguments");
    text = *text ? text : "{}";
    cJSON *arguments = self->quotes_arguments
                           ? cJSON_CreateString(text)
                           : rq_json_parse_verbatim(text, strlen(text), "", &(rq_error){0});
    if (!arguments)
        return rq_refuse_parameter(self->refusal, "messages",
                                   "a tool call's arguments are not the JSON of an object");
    cJSON *call = rq_json_add_object(&self->json, calls, NULL);
    copy(self, call, given, "id");
    rq_json_add_string(&self->json, call, "type", "function");
    cJSON *own = rq_json_add_object(&self->json, call, "function");
    copy(self, own, function, "name");
    put(self, own, "arguments", arguments);
    self->calls++;
    return true;
}

/* For a template that passes over calls: as the model would have written them. */
static void spell_calls(translator *self, const cJSON *calls, rq_growing_text *text) {
    const rq_call_syntax *syntax = self->service->syntax.calls;
    const bool is_list = syntax->may_be_bare;
    for (const cJSON *call = calls->child; call; call = call->next) {
        if (is_list && call != calls->child) {
            append(self, text, ", ");
        } else {
            append(self, text, text->size ? "\n" : "");
            append(self, text, is_list ? "[" : syntax->forms->opener);
        }
        append(self, text, is_list ? "" : "\n");
        append_json(self, text, rq_json_get(call, "function"));
        append(self, text, !is_list ? "\n" : call->next ? "" : "]");
        append(self, text, is_list ? "" : syntax->forms->closer);
    }
}

static bool add_calls(translator *self, cJSON *message, const cJSON *given,
                      rq_growing_text *content) {
    if (given && !cJSON_IsArray(given))
        return rq_refuse_parameter(self->refusal, "messages", "tool_calls are a list");
    if (!given || !given->child)
        return true;
    const bool is_printed = mentions(self, "tool_calls");
    if (!is_printed && !self->service->syntax.calls)
        return rq_refuse_parameter(self->refusal, "messages",
                                   "this model's chat template has no place for tool calls");
    cJSON *calls = rq_json_add_array(&self->json, message, "tool_calls");
    for (const cJSON *call = given->child; call; call = call->next)
        if (!add_call(self, calls, call))
            return false;
    if (calls && !is_printed)
        spell_calls(self, calls, content);
    return true;
}

static const char *role_of(const translator *self, const cJSON *message) {
    static const char *const roles[] = {"system", "user", "assistant", "tool"};
    if (rq_json_string_is(message, "role", "developer"))
        return "system";
    for (size_t i = 0; i < RQ_COUNT(roles); i++)
        if (rq_json_string_is(message, "role", roles[i]))
            return roles[i];
    rq_refuse_parameter(self->refusal, "messages",
                        "each has a role of system, developer, user, assistant or tool");
    return NULL;
}

static bool add_message(translator *self, cJSON *messages, const cJSON *given) {
    const char *role = role_of(self, given);
    if (!role)
        return false;
    if (rq_json_get(given, "function_call") || rq_json_get(given, "audio"))
        return rq_refuse_parameter(self->refusal, "messages",
                                   "function_call and audio are not supported");
    if (!rq_json_get(given, "content") && strcmp(role, "assistant") != 0)
        return rq_refuse_parameter(self->refusal, "messages", "a %s message has no content", role);

    cJSON *message = rq_json_add_object(&self->json, messages, NULL);
    rq_json_add_string(&self->json, message, "role", role);
    copy(self, message, given, "name");
    copy(self, message, given, "tool_call_id");
    for (const char *const *key = rq_reasoning_names; *key; key++)
        copy(self, message, given, *key);
    rq_growing_text content = {0};
    const bool ok = join_content(self, rq_json_get(given, "content"), &content) &&
                    add_calls(self, message, rq_json_get(given, "tool_calls"), &content);
    put(self, message, "content", cJSON_CreateString(content.data));
    free(content.data);
    return ok;
}

static cJSON *system_message(translator *self, cJSON *messages) {
    if (rq_json_string_is(messages->child, "role", "system"))
        return messages->child;
    cJSON *message = cJSON_CreateObject();
    self->json.failed |= !message || !cJSON_InsertItemInArray(messages, 0, message);
    rq_json_add_string(&self->json, message, "role", "system");
    rq_json_add_string(&self->json, message, "content", "");
    return message;
}

/* For a template that has no variable for them. */
static void put_tools_in_system(translator *self, cJSON *messages, bool has_own_key) {
    cJSON *message = system_message(self, messages);
    rq_growing_text text = {0};
    if (!has_own_key) {
        append(self, &text, rq_json_string(message, "content"));
        append(self, &text, text.size ? "\n\n" : "");
        append(self, &text, "## Tools\nYou can call these tools:\n");
    }
    for (const cJSON *tool = self->tools->child; tool; tool = tool->next) {
        append(self, &text, tool == self->tools->child ? "[" : ", ");
        append_json(self, &text, rq_json_get(tool, "function"));
    }
    append(self, &text, "]");
    put(self, message, has_own_key ? "tools" : "content", cJSON_CreateString(text.data));
    free(text.data);
}

static void add_tools(translator *self, cJSON *messages) {
    const bool has_own_key = self->service->syntax.calls->tools_in_system;
    if (has_own_key || !mentions(self, "tools"))
        put_tools_in_system(self, messages, has_own_key);
    else
        put(self, self->json.root, "tools", cJSON_Duplicate(self->tools, true));
}

static bool add_variables(translator *self) {
    static const char *const reserved[] = {"messages", "tools", "continue_final_message"};
    const cJSON *variables = self->parameters->variables, *effort = self->parameters->effort;
    if (variables && !cJSON_IsObject(variables))
        return rq_refuse_parameter(self->refusal, "chat_template_kwargs", "must be an object");
    for (size_t i = 0; i < RQ_COUNT(reserved); i++)
        if (cJSON_GetObjectItemCaseSensitive(variables, reserved[i]))
            return rq_refuse_parameter(self->refusal, "chat_template_kwargs", "may not set %s",
                                       reserved[i]);
    if (effort && !(cJSON_IsString(effort) && mentions(self, "reasoning_effort")))
        return rq_refuse_parameter(self->refusal, "reasoning_effort",
                                   "this model's chat template has no such setting");
    self->json.root = variables ? cJSON_Duplicate(variables, true) : cJSON_CreateObject();
    if (effort)
        put(self, self->json.root, "reasoning_effort", cJSON_Duplicate(effort, false));
    return true;
}

static bool translate(translator *self) {
    const cJSON *given = self->parameters->messages;
    if (!cJSON_IsArray(given) || !given->child || cJSON_GetArraySize(given) > RQ_MAX_MESSAGES)
        return rq_refuse_parameter(self->refusal, "messages", "must be a list of 1 to %d",
                                   RQ_MAX_MESSAGES);
    if (!add_variables(self))
        return false;
    cJSON *messages = rq_json_add_array(&self->json, self->json.root, "messages");
    for (const cJSON *message = given->child; message; message = message->next)
        if (!add_message(self, messages, message))
            return false;
    if (self->tools && messages)
        add_tools(self, messages);
    return !self->json.failed || rq_refuse(self->refusal, 500, NULL, "out of memory");
}

/* A client is not told where the model's files lie. */
static const char *without_folder(const rq_engine *engine, const char *message) {
    const char *folder = engine->chat.path;
    if (!folder || !rq_starts_with(message, folder))
        return message;
    return message + strlen(folder) + strspn(message + strlen(folder), "/: ");
}

static bool render(translator *self, rq_arena *arena, rq_tokens *tokens) {
    rq_conversation conversation = {0};
    rq_error error;
    if (!translate(self)) {
        cJSON_Delete(self->json.root);
        return false;
    }
    const bool ok = rq_conversation_adopt(&conversation, self->json.root, &error) &&
                    rq_engine_prompt(self->service->engine, &conversation, arena, tokens, &error);
    rq_conversation_free(&conversation);
    return ok || rq_refuse_parameter(self->refusal, "messages", "%s",
                                     without_folder(self->service->engine, error.message));
}

static bool check_tool(const cJSON *tool, rq_refusal *refusal) {
    const cJSON *function = rq_json_get(tool, "function");
    const char *name = rq_json_string(function, "name");
    if (!rq_json_string_is(tool, "type", "function") || !name)
        return rq_refuse_parameter(refusal, "tools", "each is a function with a name");
    if (!*name || name[strspn(name, RQ_TOOL_NAME_LETTERS)])
        return rq_refuse_parameter(refusal, "tools", "a name has only letters, digits, _, - and .");
    return !cJSON_IsTrue(rq_json_get(function, "strict")) ||
           rq_refuse_parameter(refusal, "tools",
                               "strict is not supported: arguments are not held to a schema");
}

static bool choose_tools(translator *self) {
    const cJSON *tools = self->parameters->tools, *tool;
    if (tools && (!cJSON_IsArray(tools) || cJSON_GetArraySize(tools) > RQ_MAX_TOOLS))
        return rq_refuse_parameter(self->refusal, "tools", "must be a list of at most %d",
                                   RQ_MAX_TOOLS);
    cJSON_ArrayForEach(tool, tools) {
        if (!check_tool(tool, self->refusal))
            return false;
    }
    self->tools = tools && tools->child && !self->parameters->withholds_tools ? tools : NULL;
    return !self->tools || self->service->syntax.calls ||
           rq_refuse_parameter(self->refusal, "tools",
                               "this model's chat template has no known syntax for calls");
}

bool rq_prompt_for_messages(rq_chat_prompt *prompt, const rq_service *service,
                            const rq_parameters *parameters, rq_arena *arena, rq_refusal *refusal) {
    rq_error error;
    const rq_chat *chat = rq_engine_chat(service->engine, &error);
    if (!chat || !chat->templates.count)
        return rq_refuse_parameter(refusal, "messages", "%s; use /v1/completions",
                                   chat ? "this model has no chat template"
                                        : without_folder(service->engine, error.message));
    translator self = {service, parameters, .refusal = refusal};
    if (!choose_tools(&self))
        return false;
    translator quoting = {service, parameters, self.tools, true, .refusal = &(rq_refusal){0}};
    /* A template that joins the arguments to its own text fails on an object. */
    if (!render(&self, arena, &prompt->tokens) &&
        !(self.calls && render(&quoting, arena, &prompt->tokens)))
        return false;
    prompt->earlier_calls = rq_max(self.calls, quoting.calls);
    prompt->tools = cJSON_Duplicate(self.tools, true);
    return prompt->tools || !self.tools || rq_refuse(refusal, 500, NULL, "out of memory");
}
