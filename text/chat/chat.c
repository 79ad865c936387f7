#include "text/chat/chat.h"

#include "text/chat/jinja/render.h"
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

static const rq_named_template *choose_template(const rq_chat *chat, bool has_tools,
                                                rq_error *error) {
    const rq_chat_templates *all = &chat->templates;
    const rq_named_template *found = has_tools ? rq_chat_templates_find(all, "tool_use") : NULL;
    if (!found)
        found = rq_chat_templates_find(all, "default");
    if (!found && all->count)
        rq_fail(error, "%s: chat_template has no default", all->items[0].path);
    else if (!found)
        rq_fail_usage(error, "%s has no chat template", chat->path);
    return found;
}

bool rq_chat_render(const rq_chat *chat, const rq_conversation *conversation, rq_arena *arena,
                    rq_string *text, rq_error *error) {
    const rq_named_template *found =
        choose_template(chat, rq_json_get(conversation->variables, "tools"), error);
    if (!found)
        return false;
    cJSON *variables = rq_chat_variables(conversation, &chat->controls, &chat->settings, error);
    if (!variables)
        return false;
    rq_traced_text printed = {0};
    const bool ok = *found->source
                        ? rq_jinja_render(found->source, variables, arena, &printed, error)
                        : rq_fail(error, "it is empty");
    cJSON_Delete(variables);
    if (!ok)
        return rq_fail_in(error, "%s: the chat template fails", found->path);
    return rq_escape_made_controls(&chat->controls, printed, arena, text, error);
}
