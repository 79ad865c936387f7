#include "text/chat/chat.h"

#include "text/chat/continuation.h"
#include "text/chat/variables.h"

bool rq_chat_open(rq_chat *chat, const rq_side_source *files, const rq_tokenizer *tokenizer,
                  rq_error *error) {
    *chat = (rq_chat){.path = files->path};
    return rq_chat_templates_read(files, &chat->arena, &chat->templates, error) &&
           rq_tokenizer_settings_read(&chat->settings, files, error) &&
           (!tokenizer || rq_controls_find(&chat->controls, tokenizer, &chat->settings,
                                           &chat->templates, &chat->arena, error));
}

void rq_chat_close(rq_chat *chat) {
    rq_tokenizer_settings_free(&chat->settings);
    rq_arena_free(&chat->arena);
}

static const rq_named_template *choose_template(const rq_chat *chat, const cJSON *variables,
                                                rq_error *error) {
    const rq_chat_templates *all = &chat->templates;
    const char *name = rq_json_string(variables, "chat_template");
    const rq_named_template *found = NULL;
    if (!name && rq_json_get(variables, "tools"))
        found = rq_chat_templates_find(all, "tool_use");
    if (!found)
        found = rq_chat_templates_find(all, name ? name : "default");
    if (!found && name)
        rq_fail_usage(error, "%s has no chat template named \"%s\"", chat->path, name);
    else if (!found && all->count)
        rq_fail(error, "%s: chat_template has no default", all->items[0].path);
    else if (!found)
        rq_fail_usage(error, "%s has no chat template", chat->path);
    return found;
}

static bool run_template(const rq_named_template *template, const cJSON *variables, rq_arena *arena,
                         rq_traced_text *printed, rq_error *error) {
    const bool ok = *template->source
                        ? rq_jinja_render(template->source, variables, arena, printed, error)
                        : rq_fail(error, "it is empty");
    return ok || rq_fail_in(error, "%s: the chat template fails", template->path);
}

bool rq_chat_render(const rq_chat *chat, const rq_conversation *conversation, rq_arena *arena,
                    rq_string *text, rq_error *error) {
    const rq_named_template *template = choose_template(chat, conversation->variables, error);
    if (!template)
        return false;
    cJSON *variables = rq_chat_variables(conversation, &chat->controls, &chat->settings, error);
    if (!variables)
        return false;
    const char *continued = rq_continued_field(conversation);
    rq_string begun = {0};
    rq_traced_text printed = {0};
    const bool ok =
        (!continued || rq_tag_continuation(variables, continued, &begun, arena, error)) &&
        run_template(template, variables, arena, &printed, error) &&
        (!continued || rq_cut_continuation(&printed.text, begun, arena, error));
    cJSON_Delete(variables);
    return ok && rq_escape_made_controls(&chat->controls, printed, arena, text, error);
}
