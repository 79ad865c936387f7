#include "text/chat/conversation.h"

#include <string.h>

#include "base/arith.h"

static bool count_messages(rq_conversation *conversation, rq_error *error) {
    if (!cJSON_IsArray(conversation->messages))
        return rq_fail_usage(error, "messages are a list such as "
                                    "[{\"role\": \"user\", \"content\": \"Hello\"}]");
    for (const cJSON *item = conversation->messages->child; item; item = item->next) {
        if (!rq_json_string(item, "role"))
            return rq_fail_usage(error, "a message has no role");
        conversation->count++;
    }
    return true;
}

static bool adopt(rq_conversation *conversation, cJSON *variables, rq_error *error) {
    *conversation = (rq_conversation){variables, (cJSON *)rq_json_get(variables, "messages"), 0};
    if (count_messages(conversation, error))
        return true;
    rq_conversation_free(conversation);
    return false;
}

bool rq_conversation_parse(rq_conversation *conversation, rq_string json, rq_error *error) {
    static const char name[] = "the conversation";
    *conversation = (rq_conversation){0};
    if (!rq_check_utf8(json, name, error))
        return false;
    cJSON *variables = rq_json_parse_verbatim(json.data, json.size, name, error);
    return variables && adopt(conversation, variables, error);
}

bool rq_conversation_of_record(rq_conversation *conversation, const cJSON *record,
                               rq_error *error) {
    static const char *const names[] = {"messages", "tools", "documents"};
    *conversation = (rq_conversation){0};
    cJSON *variables = cJSON_CreateObject();
    bool ok = cJSON_AddFalseToObject(variables, "add_generation_prompt");
    for (size_t i = 0; ok && i < RQ_COUNT(names); i++) {
        const cJSON *item = rq_json_get(record, names[i]);
        ok = !item || cJSON_AddItemToObjectCS(variables, names[i], cJSON_Duplicate(item, true));
    }
    if (ok)
        return adopt(conversation, variables, error);
    cJSON_Delete(variables);
    return rq_fail_memory(error);
}

bool rq_conversation_add(rq_conversation *conversation, const char *role, const char *content,
                         rq_error *error) {
    const char *what = strcmp(role, "system") == 0 ? "the system prompt" : "the prompt";
    if (!rq_check_utf8(rq_string_of(role), "a role", error) ||
        !rq_check_utf8(rq_string_of(content), what, error))
        return false;
    if (!conversation->variables)
        conversation->variables = cJSON_CreateObject();
    if (!conversation->messages)
        conversation->messages = cJSON_AddArrayToObject(conversation->variables, "messages");

    cJSON *message = cJSON_CreateObject();
    if (!cJSON_AddStringToObject(message, "role", role) ||
        !cJSON_AddStringToObject(message, "content", content) ||
        !cJSON_AddItemToArray(conversation->messages, message)) {
        cJSON_Delete(message);
        return rq_fail_memory(error);
    }
    conversation->count++;
    return true;
}

void rq_conversation_truncate(rq_conversation *conversation, size_t count) {
    for (; conversation->count > count; conversation->count--)
        cJSON_DeleteItemFromArray(conversation->messages, (int)count);
}

void rq_conversation_free(rq_conversation *conversation) {
    cJSON_Delete(conversation->variables);
    *conversation = (rq_conversation){0};
}
