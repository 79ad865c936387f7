#include "text/reply/literal.h"

#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "text/reply/syntax.h"

#define SPACES " \t\r\n"
#define DIGITS "0123456789"
#define QUOTE_TOKEN "<|\"|>"

void rq_skip_spaces(rq_cursor *cursor) {
    cursor->at += strspn(cursor->at, SPACES);
}

bool rq_take(rq_cursor *cursor, const char *text) {
    rq_skip_spaces(cursor);
    const bool is_next = rq_starts_with(cursor->at, text);
    cursor->at += is_next ? strlen(text) : 0;
    return is_next;
}

static cJSON *take_until(rq_cursor *cursor, const char *end, cJSON *create(const char *)) {
    char *text = strndup(cursor->at, (size_t)(end - cursor->at));
    cJSON *item = text ? create(text) : NULL;
    free(text);
    cursor->at = end;
    return item;
}

cJSON *rq_take_text(rq_cursor *cursor, const char *closer) {
    const bool is_token = cursor->tokenizer && rq_leading_token(cursor->tokenizer, closer) >= 0;
    const char *end = strstr(cursor->at, closer);
    while (end && is_token && !cursor->token_starts[end - cursor->start])
        end = strstr(end + 1, closer);
    cJSON *item = end ? take_until(cursor, end, cJSON_CreateString) : NULL;
    cursor->at += end ? strlen(closer) : 0;
    return item;
}

/* Writes one character or escape as JSON has it. As in Python, an unknown escape stays as it is. */
static char *respell(char *out, const char **at) {
    const char first = *(*at)++;
    if (first != '\\')
        return first == '"' ? stpcpy(out, "\\\"") : mempcpy(out, &first, 1);
    const char second = *(*at)++;
    if (second == '\'' || second == 'x')
        return stpcpy(out, second == 'x' ? "\\u00" : "'");
    return mempcpy(stpcpy(out, strchr("\"\\/bfnrtu", second) ? "\\" : "\\\\"), &second, 1);
}

static cJSON *take_quoted(rq_cursor *cursor) {
    const char quote = *cursor->at, *at = cursor->at + 1, *end = at;
    while (*end && *end != quote)
        end += *end == '\\' && end[1] ? 2 : 1;
    char *json = *end ? malloc(2 * (size_t)(end - at) + sizeof "\"\"") : NULL;
    if (!json)
        return NULL;
    char *out = stpcpy(json, "\"");
    while (at < end)
        out = respell(out, &at);
    out = stpcpy(out, "\"");
    cJSON *item = rq_json_parse_any_verbatim(json, (size_t)(out - json), "", &(rq_error){0});
    free(json);
    cursor->at = end + 1;
    return item;
}

static const char *past_digits(const char *at) {
    const size_t count = at ? strspn(at, DIGITS) : 0;
    return count ? at + count : NULL;
}

/* By JSON's grammar, since it is passed on as it is spelt. */
static cJSON *take_number(rq_cursor *cursor) {
    const char *end = cursor->at + (*cursor->at == '-');
    end = *end == '0' ? end + 1 : past_digits(end);
    if (end && *end == '.')
        end = past_digits(end + 1);
    if (end && (*end == 'e' || *end == 'E'))
        end = past_digits(end + 1 + (end[1] == '+' || end[1] == '-'));
    return end ? take_until(cursor, end, cJSON_CreateRaw) : NULL;
}

static bool is_string_next(const rq_cursor *cursor) {
    return *cursor->at == '"' || *cursor->at == '\'' || rq_starts_with(cursor->at, QUOTE_TOKEN);
}

static cJSON *take_string(rq_cursor *cursor) {
    return rq_take(cursor, QUOTE_TOKEN) ? rq_take_text(cursor, QUOTE_TOKEN) : take_quoted(cursor);
}

static cJSON *take_key(rq_cursor *cursor) {
    if (is_string_next(cursor))
        return take_string(cursor);
    const char *end = cursor->at + strcspn(cursor->at, ":=,{}()[]\n");
    while (end > cursor->at && end[-1] == ' ')
        end--;
    return end > cursor->at ? take_until(cursor, end, cJSON_CreateString) : NULL;
}

/* Without a `sign`, it has no key. */
static bool take_item(rq_cursor *cursor, cJSON *parent, const char *sign) {
    cJSON *key = sign ? take_key(cursor) : NULL;
    cJSON *value = !sign || (key && rq_take(cursor, sign)) ? rq_take_literal(cursor) : NULL;
    const bool ok = key ? cJSON_AddItemToObject(parent, key->valuestring, value)
                        : cJSON_AddItemToArray(parent, value);
    cJSON_Delete(key);
    if (!ok)
        cJSON_Delete(value);
    return ok;
}

cJSON *rq_take_members(rq_cursor *cursor, const char *sign, char closer) {
    cJSON *parent = sign ? cJSON_CreateObject() : cJSON_CreateArray();
    bool ok = ++cursor->depth < RQ_MAX_JSON_DEPTH;
    for (rq_skip_spaces(cursor); ok && *cursor->at != closer; rq_skip_spaces(cursor))
        ok = take_item(cursor, parent, sign) && (rq_take(cursor, ",") || *cursor->at == closer);
    cursor->depth--;
    if (ok)
        return parent;
    cJSON_Delete(parent);
    return NULL;
}

static cJSON *take_bracketed(rq_cursor *cursor, const char *sign, char closer) {
    cJSON *item = rq_take_members(cursor, sign, closer);
    cursor->at += item != NULL;
    return item;
}

cJSON *rq_take_literal(rq_cursor *cursor) {
    if (rq_take(cursor, "{"))
        return take_bracketed(cursor, ":", '}');
    if (rq_take(cursor, "["))
        return take_bracketed(cursor, NULL, ']');
    if (rq_take(cursor, "("))
        return take_bracketed(cursor, NULL, ')');
    if (rq_take(cursor, "true") || rq_take(cursor, "True"))
        return cJSON_CreateTrue();
    if (rq_take(cursor, "false") || rq_take(cursor, "False"))
        return cJSON_CreateFalse();
    if (rq_take(cursor, "null") || rq_take(cursor, "None"))
        return cJSON_CreateNull();
    return is_string_next(cursor) ? take_string(cursor) : take_number(cursor);
}
