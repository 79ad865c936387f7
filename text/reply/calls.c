#include "text/reply/calls.h"

#include <string.h>

#include "base/text.h"

enum { MAX_HEADER = 64 };

/* Arguments whose values are plain text. */
typedef struct tagging {
    const char *key_opener, *key_closer, *value_opener, *value_closer;
    bool has_own_lines; /* a value's first and last line end are the tags' */
} tagging;

static const tagging parameters = {"<parameter=", ">", NULL, "</parameter>", true};
static const tagging pairs = {"<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", false};

typedef struct parser {
    rq_cursor *cursor;
    const cJSON *tools;
    cJSON *calls;
    cJSON *name; /* of the call at hand */
} parser;

const cJSON *rq_find_tool(const cJSON *tools, const char *name) {
    const cJSON *tool;
    cJSON_ArrayForEach(tool, tools) {
        if (rq_json_string_is(rq_json_get(tool, "function"), "name", name))
            return rq_json_get(tool, "function");
    }
    return NULL;
}

static bool is_word(const cJSON *item, const char *word) {
    return cJSON_IsString(item) && strcmp(item->valuestring, word) == 0;
}

static bool allows(const cJSON *schema, const char *type) {
    const cJSON *types = rq_json_get(schema, "type"), *any = rq_json_get(schema, "anyOf"), *item;
    const cJSON *options = any ? any : rq_json_get(schema, "oneOf");
    const cJSON *values = rq_json_get(schema, "enum");
    bool found = is_word(types, type);
    cJSON_ArrayForEach(item, types) {
        found |= is_word(item, type);
    }
    cJSON_ArrayForEach(item, options) {
        found |= allows(item, type);
    }
    return found || (values && cJSON_IsString(values->child) && strcmp(type, "string") == 0);
}

/* Takes over `text`. It stays a string where the tool wants one, or where it is no other value. */
static cJSON *typed(const parser *self, const char *key, cJSON *text) {
    const cJSON *tool = rq_find_tool(self->tools, self->name->valuestring);
    const cJSON *schema =
        rq_json_get(rq_json_get(rq_json_get(tool, "parameters"), "properties"), key);
    rq_cursor cursor = {.at = text->valuestring};
    cJSON *value = rq_take_literal(&cursor);
    rq_skip_spaces(&cursor);
    const bool is_text =
        !value || *cursor.at ||
        (allows(schema, "string") && !(cJSON_IsNull(value) && allows(schema, "null")));
    cJSON_Delete(is_text ? value : text);
    return is_text ? text : value;
}

static void drop_line_ends(char *text) {
    if (*text == '\n')
        memmove(text, text + 1, strlen(text));
    if (rq_ends_with(text, "\n"))
        text[strlen(text) - 1] = '\0';
}

static bool take_tagged_argument(const parser *self, const tagging *tags, cJSON *arguments) {
    cJSON *key = rq_take_text(self->cursor, tags->key_closer), *value = NULL;
    if (key && (!tags->value_opener || rq_take(self->cursor, tags->value_opener)))
        value = rq_take_text(self->cursor, tags->value_closer);
    if (value && tags->has_own_lines)
        drop_line_ends(value->valuestring);
    if (value)
        value = typed(self, key->valuestring, value);
    const bool ok = value && cJSON_AddItemToObject(arguments, key->valuestring, value);
    if (!ok)
        cJSON_Delete(value);
    cJSON_Delete(key);
    return ok;
}

static cJSON *take_tagged(const parser *self, const tagging *tags) {
    cJSON *arguments = cJSON_CreateObject();
    while (rq_take(self->cursor, tags->key_opener))
        if (!take_tagged_argument(self, tags, arguments)) {
            cJSON_Delete(arguments);
            return NULL;
        }
    return arguments;
}

/* Takes over `arguments`. */
static bool add_call(const parser *self, const char *name, cJSON *arguments) {
    cJSON *call = cJSON_CreateObject();
    if (!cJSON_IsObject(arguments) || !cJSON_AddItemToObject(call, "arguments", arguments))
        cJSON_Delete(arguments);
    else if (name && *name && cJSON_AddStringToObject(call, "name", name) &&
             cJSON_AddItemToArray(self->calls, call))
        return true;
    cJSON_Delete(call);
    return false;
}

/* Some models put the arguments' JSON into a string, as the API does. */
static bool add_described_call(const parser *self, const cJSON *call) {
    const cJSON *given = rq_json_get(call, "arguments");
    given = given ? given : rq_json_get(call, "parameters");
    cJSON *arguments = !given ? cJSON_CreateObject()
                       : cJSON_IsString(given)
                           ? rq_take_literal(&(rq_cursor){.at = given->valuestring})
                           : cJSON_Duplicate(given, true);
    return add_call(self, rq_json_string(call, "name"), arguments);
}

static bool take_described_calls(const parser *self) {
    cJSON *value = rq_take_literal(self->cursor);
    const cJSON *call = cJSON_IsArray(value) ? value->child : value;
    bool ok = call;
    for (; ok && call; call = call->next)
        ok = add_described_call(self, call);
    cJSON_Delete(value);
    return ok;
}

static bool take_name(parser *self) {
    const size_t size = strspn(self->cursor->at, RQ_TOOL_NAME_LETTERS);
    rq_arena arena = {0};
    const char *name = rq_arena_printf(&arena, &(rq_error){0}, "%.*s", (int)size, self->cursor->at);
    cJSON_Delete(self->name);
    self->name = size && name ? cJSON_CreateString(name) : NULL;
    self->cursor->at += size;
    rq_arena_free(&arena);
    return self->name;
}

/* `rest` is what follows in the pattern. */
static bool skip_header(rq_cursor *cursor, const char *rest) {
    const char *end = memmem(cursor->at, strnlen(cursor->at, MAX_HEADER), rest, strcspn(rest, "%"));
    cursor->at = end ? end : cursor->at;
    return end;
}

static cJSON *take_arguments(const parser *self, char letter) {
    return letter == 'a'   ? rq_take_literal(self->cursor)
           : letter == 'p' ? rq_take_members(self->cursor, "=", ')')
                           : take_tagged(self, letter == 'x' ? &parameters : &pairs);
}

static bool take_field(parser *self, const char *field) {
    switch (*field) {
    case 'c':
        return take_described_calls(self);
    case 'n':
        return take_name(self);
    case 'i':
        self->cursor->at += strspn(self->cursor->at, RQ_TOOL_NAME_LETTERS);
        return true;
    case 'h':
        return skip_header(self->cursor, field + 1);
    default:
        return self->name && add_call(self, self->name->valuestring, take_arguments(self, *field));
    }
}

static bool take_call(parser *self, const char *pattern) {
    rq_cursor *cursor = self->cursor;
    for (pattern += strspn(pattern, " "); *pattern; pattern += strspn(pattern, " ")) {
        rq_skip_spaces(cursor);
        const size_t size = strcspn(pattern, "% ");
        if (size ? strncmp(cursor->at, pattern, size) != 0 : !take_field(self, pattern + 1))
            return false;
        cursor->at += size;
        pattern += size ? size : strlen("%c");
    }
    return true;
}

/* Where there is none, it leaves all as it was. */
static bool take_further_call(parser *self, const char *pattern) {
    const rq_cursor before = *self->cursor;
    cJSON *const calls = self->calls;
    self->calls = cJSON_CreateArray();
    const bool is_parted = rq_take(self->cursor, ",") || rq_take(self->cursor, ";");
    const bool ok = (is_parted || *self->cursor->at) && take_call(self, pattern);
    while (ok && self->calls->child)
        cJSON_AddItemToArray(calls, cJSON_DetachItemViaPointer(self->calls, self->calls->child));
    cJSON_Delete(self->calls);
    self->calls = calls;
    if (!ok)
        *self->cursor = before;
    return ok;
}

cJSON *rq_take_calls(rq_cursor *cursor, const rq_call_form *form, const cJSON *tools,
                     bool is_whole) {
    parser self = {cursor, tools, .calls = cJSON_CreateArray()};
    bool ok = take_call(&self, form->call);
    while (ok && take_further_call(&self, form->call))
        continue;
    ok = ok && (!*form->closer || rq_take(cursor, form->closer) || (is_whole && !*cursor->at));
    cJSON_Delete(self.name);
    if (ok)
        return self.calls;
    cJSON_Delete(self.calls);
    return NULL;
}
