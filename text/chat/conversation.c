#include "text/chat/conversation.h"

#include <string.h>

#include "base/arith.h"

enum { MAX_VARIABLES = 1024 };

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

/* Most templates would pass over anything else, and the model would never hear of its tools. */
static bool check_objects(const cJSON *variables, const char *name, rq_error *error) {
    const cJSON *list = rq_json_get(variables, name), *item;
    bool ok = !list || cJSON_IsArray(list);
    cJSON_ArrayForEach(item, list) {
        ok &= cJSON_IsObject(item);
    }
    return ok || rq_fail_usage(error, "%s are a list of objects", name);
}

static bool check_variables(const cJSON *variables, rq_error *error) {
    if (cJSON_GetArraySize(variables) > MAX_VARIABLES)
        return rq_fail_usage(error, "past the limit of %d variables", MAX_VARIABLES);
    const cJSON *field = rq_json_get(variables, "continue_final_message");
    if (field && !cJSON_IsBool(field) && !cJSON_IsString(field))
        return rq_fail_usage(error, "continue_final_message is true, false or a message's key");
    if (rq_json_get(variables, "chat_template") && !rq_json_string(variables, "chat_template"))
        return rq_fail_usage(error, "chat_template is the name of one of the model's templates");
    return check_objects(variables, "tools", error) && check_objects(variables, "documents", error);
}

bool rq_conversation_adopt(rq_conversation *conversation, cJSON *variables, rq_error *error) {
    *conversation = (rq_conversation){variables, (cJSON *)rq_json_get(variables, "messages"), 0};
    if (count_messages(conversation, error) && check_variables(variables, error))
        return true;
    rq_conversation_free(conversation);
    return false;
}

/* Takes over `value`, which is NULL for lack of memory. */
static bool put(rq_conversation *conversation, const char *name, cJSON *value, rq_error *error) {
    if (!conversation->variables)
        conversation->variables = cJSON_CreateObject();
    if (cJSON_AddItemToObject(conversation->variables, name, value))
        return true;
    cJSON_Delete(value);
    return rq_fail_memory(error);
}

bool rq_conversation_parse(rq_conversation *conversation, rq_string json, const char *path,
                           rq_error *error) {
    *conversation = (rq_conversation){0};
    if (!rq_check_utf8(json, path, error))
        return false;
    cJSON *given = rq_json_parse_any_verbatim(json.data, json.size, path, error);
    if (!given)
        return false;
    if (!cJSON_IsArray(given)) {
        conversation->variables = given;
    } else if (!put(conversation, "messages", given, error)) {
        rq_conversation_free(conversation);
        return false;
    }
    return rq_conversation_adopt(conversation, conversation->variables, error) ||
           rq_fail_in(error, "%s", path);
}

bool rq_conversation_set(rq_conversation *conversation, const char *name, cJSON *value,
                         rq_error *error) {
    if (strcmp(name, "messages") == 0) {
        cJSON_Delete(value);
        return rq_fail_usage(error, "the messages cannot be set as a variable");
    }
    return put(conversation, name, value, error) && check_variables(conversation->variables, error);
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
        return rq_conversation_adopt(conversation, variables, error);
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

const char *rq_continued_field(const rq_conversation *conversation) {
    const cJSON *setting = rq_json_get(conversation->variables, "continue_final_message");
    return cJSON_IsTrue(setting) ? "content" : cJSON_GetStringValue(setting);
}

void rq_conversation_free(rq_conversation *conversation) {
    cJSON_Delete(conversation->variables);
    *conversation = (rq_conversation){0};
}
