#include "tools/conversation.h"

#include <ctype.h>
#include <string.h>

#include "base/arith.h"

void cli_conversation_options(rq_options *table, cli_conversation_choices *choices) {
    const rq_option options[] = {
        {"system", "TEXT", "replace the chat template's system prompt", .text = &choices->system},
        {"conversation", "X.json", "answer these messages, which may have tool calls and results",
         .text = &choices->file},
        {"tools", "X.json", "offer the model this list of tools", .text = &choices->tools},
        {"variable", "NAME=VALUE", "for the chat template, as in enable_thinking=false; may repeat",
         .texts = &choices->variables},
    };
    for (size_t i = 0; i < RQ_COUNT(options); i++)
        rq_options_add(table, options[i]);
}

const char *cli_conversation_option_given(const cli_conversation_choices *choices) {
    return choices->system            ? "--system"
           : choices->file            ? "--conversation"
           : choices->tools           ? "--tools"
           : choices->variables.count ? "--variable"
                                      : NULL;
}

static bool read_text(const char *path, rq_string *text, rq_arena *arena, rq_error *error) {
    text->data = rq_read_whole(arena, path, RQ_MAX_JSON_BYTES, &text->size, error);
    return text->data && rq_check_utf8(*text, path, error);
}

static bool set_tools(rq_conversation *conversation, const char *path, rq_arena *arena,
                      rq_error *error) {
    rq_string text;
    if (!read_text(path, &text, arena, error))
        return false;
    cJSON *tools = rq_json_parse_any_verbatim(text.data, text.size, path, error);
    return tools && (rq_conversation_set(conversation, "tools", tools, error) ||
                     rq_fail_in(error, "%s", path));
}

/* Python's spellings count too: the text "False" would be true to a template. */
static const char *as_json_word(const char *value) {
    if (strcasecmp(value, "true") == 0)
        return "true";
    if (strcasecmp(value, "false") == 0)
        return "false";
    return strcmp(value, "None") == 0 ? "null" : value;
}

static size_t name_length(const char *text) {
    size_t length = 0;
    while (isalnum((unsigned char)text[length]) || text[length] == '_')
        length++;
    return length;
}

/* A value is JSON if it can be, and has to be if it starts as a list or an object does. */
static bool set_variable(rq_conversation *conversation, const char *setting, rq_arena *arena,
                         rq_error *error) {
    const size_t length = name_length(setting);
    if (!length || setting[length] != '=')
        return rq_fail_usage(error, "--variable takes NAME=VALUE, as in enable_thinking=false");
    const char *name = rq_arena_printf(arena, error, "%.*s", (int)length, setting);
    const char *text = as_json_word(setting + length + 1);
    if (!name || !rq_check_utf8(rq_string_of(text), "the value of --variable", error))
        return false;
    rq_error why_not;
    cJSON *value = rq_json_parse_any_verbatim(text, strlen(text), name, &why_not);
    if (!value && (*text == '[' || *text == '{'))
        return rq_fail_usage(error, "--variable %s", why_not.message);
    return rq_conversation_set(conversation, name, value ? value : cJSON_CreateString(text), error);
}

bool cli_conversation_read(rq_conversation *conversation, const cli_conversation_choices *choices,
                           rq_arena *arena, rq_error *error) {
    if (choices->system && choices->file)
        return rq_fail_usage(error, "give only one of --system and --conversation");
    if (choices->system && !rq_conversation_add(conversation, "system", choices->system, error))
        return false;
    rq_string text;
    if (choices->file && !(read_text(choices->file, &text, arena, error) &&
                           rq_conversation_parse(conversation, text, choices->file, error)))
        return false;
    if (choices->tools && !set_tools(conversation, choices->tools, arena, error))
        return false;
    for (size_t i = 0; i < choices->variables.count; i++)
        if (!set_variable(conversation, choices->variables.names[i], arena, error))
            return false;
    return true;
}
