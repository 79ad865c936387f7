#include "text/chat/variables.h"

#include "base/arith.h"
#include "base/text.h"
#include "text/chat/jinja/lexer.h"
#include "text/json_string.h"
#include "text/tokenizer/added.h"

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
static const char *escaped(copier *self, const char *role, const char *text) {
    rq_error ignored;
    /* At worst, every byte is a character that gets a mark, and NFC makes three of it. */
    const size_t room = 3 * (1 + strlen(RQ_TEXT_MARK)) * strlen(text) + 1;
    if (!strstr(text, RQ_JSON_ZERO))
        return checked(self,
                       rq_escape_controls(self->controls, role, text, &self->arena, &ignored));
    char *piece = rq_arena_strdup(&self->arena, text, &ignored);
    char *const marked = rq_arena_alloc(&self->arena, room, 1, &ignored), *end = marked;
    if (!piece || !marked)
        return checked(self, NULL);
    for (char *zero; (zero = strstr(piece, RQ_JSON_ZERO)); piece = zero + strlen(RQ_JSON_ZERO)) {
        *zero = '\0';
        end = stpcpy(stpcpy(end, escaped(self, role, piece)), RQ_JSON_ZERO);
    }
    stpcpy(end, escaped(self, role, piece));
    return marked;
}

static cJSON *add(copier *self, cJSON *parent, const char *key, cJSON *item) {
    if (key ? cJSON_AddItemToObject(parent, key, item) : cJSON_AddItemToArray(parent, item))
        return item;
    cJSON_Delete(item);
    self->json.failed = true;
    return NULL;
}

static cJSON *copy(copier *self, const char *role, const cJSON *item) {
    if (cJSON_IsString(item))
        return cJSON_CreateString(escaped(self, role, item->valuestring));
    cJSON *result = cJSON_Duplicate(item, false);
    for (const cJSON *child = item->child; child; child = child->next)
        add(self, result, child->string ? escaped(self, role, child->string) : NULL,
            copy(self, role, child));
    return result;
}

/* Whether the texts make a control token once a template trims and joins them. */
static bool parts_make_control(copier *self, const char *role, const cJSON *parts) {
    size_t size = 1;
    for (const cJSON *part = parts->child; part; part = part->next)
        size += rq_json_string(part, "text") ? strlen(rq_json_string(part, "text")) : 0;
    rq_error ignored;
    char *const joined = rq_arena_alloc(&self->arena, size, 1, &ignored), *end = joined;
    if (!joined)
        return *checked(self, NULL);
    for (const cJSON *part = parts->child; part; part = part->next) {
        if (!rq_json_string(part, "text"))
            continue;
        stpcpy(end, rq_json_string(part, "text"));
        rq_utf8_scrub(end); /* of its zeros */
        const rq_string text = rq_python_strip(rq_string_of(end));
        end = (char *)memmove(end, text.data, text.size) + text.size;
        *end = '\0';
    }
    for (char *mark = joined; (mark = strstr(mark, RQ_TEXT_MARK));)
        memset(mark, ' ', strlen(RQ_TEXT_MARK));
    return strcmp(escaped(self, role, joined), joined) != 0;
}

static void keep_parts_apart(copier *self, const char *role, const cJSON *parts) {
    if (!cJSON_IsArray(parts) || !parts_make_control(self, role, parts))
        return;
    rq_error ignored;
    for (cJSON *part = parts->child; part; part = part->next) {
        const char *text = rq_json_string(part, "text");
        if (text) /* of repeated keys, the last one counts */
            add(self, part, "text",
                cJSON_CreateString(
                    rq_arena_printf(&self->arena, &ignored, "%s" RQ_TEXT_MARK, text)));
    }
}

/* Templates ask whether a key is there, and know a model's reasoning by several names. */
static void add_message(copier *self, cJSON *messages, const cJSON *message) {
    static const char *const names[] = {"reasoning_content", "thinking", "reasoning"};
    const char *role = rq_json_string(message, "role");
    const cJSON *reasoning = NULL;
    for (size_t i = 0; i < RQ_COUNT(names) && !reasoning; i++)
        reasoning = rq_json_get(message, names[i]);

    cJSON *result = rq_json_add_object(&self->json, messages, NULL);
    if (reasoning)
        add(self, result, "thinking", copy(self, role, reasoning));
    for (const cJSON *item = message->child; item; item = item->next)
        if (!cJSON_IsNull(item))
            add(self, result, escaped(self, role, item->string), copy(self, role, item));
    if (reasoning)
        add(self, result, "reasoning_content", copy(self, role, reasoning));
    keep_parts_apart(self, role, rq_json_get(result, "content"));
}

static void add_defaults(rq_json_builder *json, const rq_tokenizer_settings *settings) {
    for (size_t i = 0; i < settings->special_count && settings->specials[i].role; i++)
        rq_json_add_string(json, json->root, settings->specials[i].role,
                           settings->specials[i].content);
    rq_json_add_bool(json, json->root, "add_generation_prompt", true);
    rq_json_add_string(json, json->root, "tools", NULL);
    rq_json_add_string(json, json->root, "documents", NULL);
}

cJSON *rq_chat_variables(const rq_conversation *conversation, const rq_controls *controls,
                         const rq_tokenizer_settings *settings, rq_error *error) {
    copier self = {controls, rq_json_begin(), {0}};
    cJSON *root = self.json.root;
    add_defaults(&self.json, settings);
    const cJSON *item;
    cJSON_ArrayForEach(item, conversation->variables) {
        if (rq_ends_with(item->string, "_token")) /* it is meant to be one */
            add(&self, root, item->string, cJSON_Duplicate(item, true));
        else if (item != conversation->messages)
            add(&self, root, item->string, copy(&self, "", item));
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
