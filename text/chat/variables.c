#include "text/chat/variables.h"

#include "base/text.h"
#include "text/json_string.h"
#include "text/tokenizer/added.h"

const char *const rq_reasoning_names[] = {"reasoning_content", "thinking", "reasoning", NULL};

/* A failure, which is always for lack of memory, waits in it until the copy is done. */
typedef struct copier {
    const rq_controls *controls;
    rq_json_builder json;
    rq_arena arena;
} copier;

static const char *checked(copier *self, const char *text) {
    self->json.failed |= !text;
    return text ? text : "";
}

/* Zeros are in a form that is not UTF-8, so the text between them is marked piece by piece. */
static const char *escaped(copier *self, rq_text_origin origin, const char *text) {
    rq_error ignored;
    /* At worst, every byte is a character that gets a mark, and NFC makes three of it. */
    const size_t room = 3 * (1 + strlen(RQ_TEXT_MARK)) * strlen(text) + 1;
    if (!strstr(text, RQ_JSON_ZERO))
        return checked(self,
                       rq_escape_controls(self->controls, origin, text, &self->arena, &ignored));
    char *piece = rq_arena_strdup(&self->arena, text, &ignored);
    char *const marked = rq_arena_alloc(&self->arena, room, 1, &ignored), *end = marked;
    if (!piece || !marked)
        return checked(self, NULL);
    for (char *zero; (zero = strstr(piece, RQ_JSON_ZERO)); piece = zero + strlen(RQ_JSON_ZERO)) {
        *zero = '\0';
        end = stpcpy(stpcpy(end, escaped(self, origin, piece)), RQ_JSON_ZERO);
    }
    stpcpy(end, escaped(self, origin, piece));
    return marked;
}

static cJSON *add(copier *self, cJSON *parent, const char *key, cJSON *item) {
    if (key ? cJSON_AddItemToObject(parent, key, item) : cJSON_AddItemToArray(parent, item))
        return item;
    cJSON_Delete(item);
    self->json.failed = true;
    return NULL;
}

static cJSON *copy(copier *self, rq_text_origin origin, const cJSON *item) {
    cJSON *result = cJSON_IsString(item)
                        ? cJSON_CreateString(escaped(self, origin, item->valuestring))
                        : cJSON_Duplicate(item, false);
    if (result)
        result->valueint = (int)origin;
    for (const cJSON *child = item->child; child; child = child->next)
        add(self, result, child->string ? escaped(self, origin, child->string) : NULL,
            copy(self, origin, child));
    return result;
}

/* A template may build a token around a name, as in `'<|' + role + '|>'`. */
static void allow_as_name(const cJSON *item) {
    static const char letters[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-";
    const char *text = cJSON_GetStringValue(item);
    if (text && !text[strspn(text, letters)])
        ((cJSON *)item)->valueint = RQ_FROM_TEMPLATE;
}

static cJSON *copy_part(copier *self, const cJSON *part) {
    cJSON *result = cJSON_CreateObject();
    if (result)
        result->valueint = RQ_FROM_OTHER;
    for (const cJSON *item = part->child; item; item = item->next) {
        const bool is_text = cJSON_IsString(item) && strcmp(item->string, "text") == 0;
        add(self, result, escaped(self, RQ_FROM_OTHER, item->string),
            copy(self, is_text ? RQ_FROM_ANSWER : RQ_FROM_OTHER, item));
    }
    return result;
}

/* Only the text of an assistant's content is an answer as the model wrote it. The template puts the
 * model's tokens around the rest, such as a call's arguments, which must not close them. */
static cJSON *copy_answer(copier *self, const cJSON *content) {
    if (!cJSON_IsArray(content))
        return copy(self, cJSON_IsString(content) ? RQ_FROM_ANSWER : RQ_FROM_OTHER, content);
    cJSON *result = cJSON_CreateArray();
    for (const cJSON *part = content->child; part; part = part->next)
        add(self, result, NULL,
            cJSON_IsObject(part) ? copy_part(self, part) : copy(self, RQ_FROM_OTHER, part));
    return result;
}

/* Templates ask whether a key is there, and know a model's reasoning by several names. */
static void add_message(copier *self, cJSON *messages, const cJSON *message) {
    const cJSON *answer =
        rq_json_string_is(message, "role", "assistant") ? rq_json_get(message, "content") : NULL;
    const cJSON *reasoning = NULL;
    for (const char *const *name = rq_reasoning_names; *name && !reasoning; name++)
        reasoning = rq_json_get(message, *name);

    cJSON *result = rq_json_add_object(&self->json, messages, NULL);
    if (!result)
        return;
    result->valueint = RQ_FROM_OTHER;
    if (reasoning)
        add(self, result, "thinking", copy(self, RQ_FROM_OTHER, reasoning));
    for (const cJSON *item = message->child; item; item = item->next)
        if (!cJSON_IsNull(item))
            add(self, result, escaped(self, RQ_FROM_OTHER, item->string),
                item == answer ? copy_answer(self, item) : copy(self, RQ_FROM_OTHER, item));
    if (reasoning)
        add(self, result, "reasoning_content", copy(self, RQ_FROM_OTHER, reasoning));

    allow_as_name(rq_json_get(result, "role"));
    const cJSON *parts = rq_json_get(result, "content"), *part;
    cJSON_ArrayForEach(part, parts) {
        allow_as_name(rq_json_get(part, "type"));
    }
}

/* The renderer's own settings, which no template sees. */
static bool is_setting(const char *name) {
    return strcmp(name, "chat_template") == 0 || strcmp(name, "continue_final_message") == 0;
}

static void add_defaults(rq_json_builder *json, const rq_tokenizer_settings *settings) {
    for (size_t i = 0; i < settings->special_count && settings->specials[i].role; i++)
        rq_json_add_string(json, json->root, settings->specials[i].role,
                           settings->specials[i].content);
    rq_json_add_string(json, json->root, "tools", NULL);
    rq_json_add_string(json, json->root, "documents", NULL);
}

cJSON *rq_chat_variables(const rq_conversation *conversation, const rq_controls *controls,
                         const rq_tokenizer_settings *settings, rq_error *error) {
    copier self = {controls, rq_json_begin(), {0}};
    cJSON *root = self.json.root;
    add_defaults(&self.json, settings);
    rq_json_add_bool(&self.json, root, "add_generation_prompt", !rq_continued_field(conversation));
    const cJSON *item;
    cJSON_ArrayForEach(item, conversation->variables) {
        if (rq_ends_with(item->string, "_token")) /* it is meant to be one */
            add(&self, root, item->string, cJSON_Duplicate(item, true));
        else if (item != conversation->messages && !is_setting(item->string))
            allow_as_name(add(&self, root, item->string, copy(&self, RQ_FROM_OTHER, item)));
    }
    cJSON *messages = rq_json_add_array(&self.json, root, "messages");
    cJSON_ArrayForEach(item, conversation->messages) {
        add_message(&self, messages, item);
    }
    rq_arena_free(&self.arena);
    if (!self.json.failed)
        return root;
    cJSON_Delete(root);
    rq_fail_memory(error);
    return NULL;
}
