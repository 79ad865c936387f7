#include "base/json.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/text.h"

/* The UTF-16 unit of the \uXXXX escape at `text`, or -1. */
static long escaped_unit(const char *text, const char *end) {
    if (end - text < 6 || text[0] != '\\' || text[1] != 'u')
        return -1;
    char digits[5] = {0};
    memcpy(digits, text + 2, 4);
    return strspn(digits, "0123456789abcdefABCDEF") == 4 ? strtol(digits, NULL, 16) : -1;
}

static bool has_word(const char *text, const char *end, const char *word) {
    return *text == *word && (size_t)(end - text) >= strlen(word) &&
           memcmp(text, word, strlen(word)) == 0;
}

/* How many bytes the next piece of text takes, and what cJSON needs in their place, if anything. */
static size_t next_piece(const char *text, const char *end, bool in_string, const char **instead) {
    if (!in_string) {
        if (has_word(text, end, "Infinity")) {
            *instead = "1e999";
            return strlen("Infinity");
        }
        if (has_word(text, end, "NaN")) {
            *instead = " 0 "; /* until restore_numbers */
            return strlen("NaN");
        }
        return 1;
    }
    const long unit = escaped_unit(text, end);
    if (unit < 0)
        return *text == '\\' && end - text > 1 ? 2 : 1;
    if ((unit & 0xFC00) == 0xD800 && (escaped_unit(text + 6, end) & 0xFC00) == 0xDC00)
        return 12;
    if ((unit & 0xF800) == 0xD800)
        *instead = "\\uFFFD";
    else if (unit == 0)
        *instead = "\xC0\x80";
    return 6;
}

/* Rewrites what Python emits and cJSON refuses or cuts short. The text grows by a third at most. */
static size_t translate_python(const char *text, const char *end, char *out) {
    char *const start = out;
    bool in_string = false;
    while (text < end) {
        const char *instead = NULL;
        const size_t length = next_piece(text, end, in_string, &instead);
        in_string ^= *text == '"';
        out = instead ? stpcpy(out, instead) : mempcpy(out, text, length);
        text += length;
    }
    *out = '\0';
    return (size_t)(out - start);
}

static size_t line_of(const char *text, const char *position) {
    size_t line = 1;
    for (; text < position; text++)
        line += *text == '\n';
    return line;
}

/* Just past the quote that closes the string, whose first character is at `text`. */
static const char *skip_string(const char *text, const char *end) {
    while (text < end && *text != '"')
        text += *text == '\\' && end - text > 1 ? 2 : 1;
    return text + (text < end);
}

bool rq_json_check_limits(const char *text, size_t size, const char *path, rq_error *error) {
    size_t commas[RQ_MAX_JSON_DEPTH + 1] = {0}, depth = 0, values = 0;
    if (size > RQ_MAX_JSON_BYTES)
        return rq_fail(error, "%s: past the limit of %d bytes", path, RQ_MAX_JSON_BYTES);
    for (const char *end = text + size; text < end;) {
        const char next = *text++;
        if (next == '"') {
            text = skip_string(text, end);
        } else if (next == '[' || next == '{') {
            if (depth == RQ_MAX_JSON_DEPTH)
                return rq_fail(error, "%s: nested past the limit of %d", path, RQ_MAX_JSON_DEPTH);
            commas[++depth] = 0;
            values++;
        } else if (next == ']' || next == '}') {
            depth -= depth > 0;
        } else if (next == ',') {
            if (++commas[depth] == RQ_MAX_JSON_ITEMS)
                return rq_fail(error, "%s: a list is past the limit of %d entries", path,
                               RQ_MAX_JSON_ITEMS);
            values++;
        }
        if (values > RQ_MAX_JSON_VALUES)
            return rq_fail(error, "%s: past the limit of %d values", path, RQ_MAX_JSON_VALUES);
    }
    return true;
}

/* Gives NaN its value or, if `verbatim`, each number its spelling too. The tree has its numbers in
 * the order of the text, which `*text` moves through. False for lack of memory. */
static bool restore_numbers(cJSON *item, const char **text, const char *end, bool verbatim) {
    for (; item; item = item->next) {
        if (!restore_numbers(item->child, text, end, verbatim))
            return false;
        if (!cJSON_IsNumber(item))
            continue;
        const char *start = *text;
        while (start < end && !strchr("-0123456789IN", *start))
            start = *start == '"' ? skip_string(start + 1, end) : start + 1;
        for (*text = start; *text < end && !strchr(",]} \t\r\n", **text);)
            ++*text;
        if (start < end && *start == 'N')
            item->valuedouble = NAN;
        if (!verbatim)
            continue;
        item->type = cJSON_Raw;
        if (!(item->valuestring = strndup(start, (size_t)(*text - start))))
            return false;
    }
    return true;
}

enum { ANY_TYPE = cJSON_Invalid };

static cJSON *parse(const char *text, size_t size, int type, const char *path, rq_error *error) {
    if (memchr(text, 0, size)) {
        rq_fail(error, "%s: not valid JSON: it holds zero bytes, so it is damaged or not UTF-8",
                path);
        return NULL;
    }
    if (!rq_json_check_limits(text, size, path, error))
        return NULL;
    char *plain = malloc(size + size / 3 + 1);
    if (!plain) {
        rq_fail_memory(error);
        return NULL;
    }
    const size_t length = translate_python(text, text + size, plain);
    const char *stop = plain;
    errno = 0; /* cJSON fails alike for bad text and for lack of memory */
    cJSON *json = cJSON_ParseWithLengthOpts(plain, length + 1, &stop, true);
    if (!json && errno == ENOMEM)
        rq_fail(error, "%s: out of memory", path);
    else if (!json && rq_starts_with(plain, "version https://git-lfs"))
        rq_fail(error, "%s: a Git LFS pointer: the file was not downloaded (git lfs pull)", path);
    else if (!json)
        rq_fail(error, "%s: not valid JSON at line %zu", path, line_of(plain, stop));
    else if (type != ANY_TYPE && json->type != type) {
        rq_fail(error, "%s: not a JSON %s", path, type == cJSON_Array ? "array" : "object");
        cJSON_Delete(json);
        json = NULL;
    }
    free(plain);
    if (memmem(text, size, "NaN", strlen("NaN")))
        restore_numbers(json, &text, text + size, false);
    return json;
}

cJSON *rq_json_parse(const char *text, size_t size, const char *path, rq_error *error) {
    return parse(text, size, cJSON_Object, path, error);
}

cJSON *rq_json_parse_array(const char *text, size_t size, const char *path, rq_error *error) {
    return parse(text, size, cJSON_Array, path, error);
}

static cJSON *keep_spellings(cJSON *json, const char *text, size_t size, rq_error *error) {
    if (restore_numbers(json, &text, text + size, true))
        return json;
    cJSON_Delete(json);
    rq_fail_memory(error);
    return NULL;
}

cJSON *rq_json_parse_verbatim(const char *text, size_t size, const char *path, rq_error *error) {
    return keep_spellings(rq_json_parse(text, size, path, error), text, size, error);
}

cJSON *rq_json_parse_any_verbatim(const char *text, size_t size, const char *path,
                                  rq_error *error) {
    return keep_spellings(parse(text, size, ANY_TYPE, path, error), text, size, error);
}

cJSON *rq_json_load(const char *path, rq_error *error) {
    rq_arena scratch = {0};
    size_t size;
    const char *text = rq_read_whole(&scratch, path, RQ_MAX_JSON_BYTES, &size, error);
    cJSON *json = text ? rq_json_parse(text, size, path, error) : NULL;
    rq_arena_free(&scratch);
    return json;
}

bool rq_json_load_optional(const char *directory, const char *name, cJSON **json, rq_error *error) {
    rq_arena scratch = {0};
    const char *path = rq_path_join(&scratch, directory, name, error);
    const bool absent = path && !rq_exists(path);
    *json = path && !absent ? rq_json_load(path, error) : NULL;
    rq_arena_free(&scratch);
    return absent || *json;
}

const cJSON *rq_json_get(const cJSON *object, const char *key) {
    const cJSON *found = NULL;
    if (cJSON_IsObject(object))
        for (const cJSON *item = object->child; item; item = item->next)
            if (strcmp(item->string, key) == 0)
                found = item;
    return cJSON_IsNull(found) ? NULL : found;
}

const char *rq_json_string(const cJSON *object, const char *key) {
    return cJSON_GetStringValue(rq_json_get(object, key));
}

bool rq_json_string_is(const cJSON *object, const char *key, const char *expected) {
    const char *value = rq_json_string(object, key);
    return value && strcmp(value, expected) == 0;
}

bool rq_json_uint(const cJSON *item, uint64_t *value) {
    const double number = cJSON_GetNumberValue(item);
    if (!(number >= 0 && number <= 0x1p53) || number != floor(number))
        return false;
    *value = (uint64_t)number;
    return true;
}

rq_json_builder rq_json_begin(void) {
    return (rq_json_builder){.root = cJSON_CreateObject()};
}

static cJSON *add(rq_json_builder *json, cJSON *parent, const char *key, cJSON *item) {
    if (key ? cJSON_AddItemToObject(parent, key, item) : cJSON_AddItemToArray(parent, item))
        return item;
    cJSON_Delete(item);
    json->failed = true;
    return NULL;
}

cJSON *rq_json_add_object(rq_json_builder *json, cJSON *parent, const char *key) {
    return add(json, parent, key, cJSON_CreateObject());
}

cJSON *rq_json_add_array(rq_json_builder *json, cJSON *parent, const char *key) {
    return add(json, parent, key, cJSON_CreateArray());
}

void rq_json_add_bool(rq_json_builder *json, cJSON *parent, const char *key, bool value) {
    add(json, parent, key, cJSON_CreateBool(value));
}

void rq_json_add_string(rq_json_builder *json, cJSON *parent, const char *key, const char *value) {
    cJSON *item = add(json, parent, key, value ? cJSON_CreateString(value) : cJSON_CreateNull());
    if (item && value)
        rq_utf8_scrub(item->valuestring);
}

void rq_json_add_number(rq_json_builder *json, cJSON *parent, const char *key, double value) {
    add(json, parent, key, isfinite(value) ? cJSON_CreateNumber(value) : cJSON_CreateNull());
}

void rq_json_add_float(rq_json_builder *json, cJSON *parent, const char *key, double value) {
    if (value != floor(value) || !(fabs(value) < 1e15)) {
        rq_json_add_number(json, parent, key, value);
        return;
    }
    char digits[24];
    snprintf(digits, sizeof digits, "%" PRId64 ".0", (int64_t)value);
    add(json, parent, key, cJSON_CreateRaw(digits));
}

void rq_json_add_uint(rq_json_builder *json, cJSON *parent, const char *key, uint64_t value) {
    char digits[24];
    snprintf(digits, sizeof digits, "%" PRIu64, value);
    add(json, parent, key, cJSON_CreateRaw(digits));
}

void rq_json_add_printed(rq_json_builder *json, cJSON *parent, const char *key,
                         rq_json_builder *item) {
    char *text = item->failed ? NULL : cJSON_PrintUnformatted(item->root);
    add(json, parent, key, text ? cJSON_CreateRaw(text) : NULL);
    cJSON_free(text);
    cJSON_Delete(item->root);
}

char *rq_json_finish(rq_json_builder *json, bool indent, rq_arena *arena, rq_error *error) {
    char *printed = json->failed ? NULL : cJSON_PrintBuffered(json->root, 4096, indent);
    cJSON_Delete(json->root);
    json->root = NULL;
    if (!printed) {
        rq_fail_memory(error);
        return NULL;
    }
    char *text = rq_arena_printf(arena, error, "%s%s", printed, indent ? "\n" : "");
    cJSON_free(printed);
    return text;
}
