#include "text/chat/form.h"

#include <errno.h>
#include <string.h>

#include "base/arith.h"
#include "base/text.h"

#define SYSTEM "RqSystemRq"

/* A user's messages, and the replies between them. */
static const char *const turns[] = {"RqFirstRq", "RqReplyRq", "RqSecondRq", "RqAnswerRq",
                                    "RqThirdRq"};

struct probe {
    const rq_chat *chat;
    rq_arena *arena;
    rq_error *error;
};

static const char *render(const struct probe *probe, bool has_system, size_t count) {
    rq_conversation conversation = {0};
    rq_string text;
    bool ok = !has_system || rq_conversation_add(&conversation, "system", SYSTEM, probe->error);
    for (size_t i = 0; ok && i < count; i++)
        ok = rq_conversation_add(&conversation, i % 2 ? "assistant" : "user", turns[i],
                                 probe->error);
    ok = ok && rq_chat_render(probe->chat, &conversation, probe->arena, &text, probe->error);
    rq_conversation_free(&conversation);
    return ok ? rq_arena_printf(probe->arena, probe->error, "%.*s", (int)text.size, text.data)
              : NULL;
}

/* A NULL mark stands for that end of the text. */
static bool cut(const struct probe *probe, const char *text, const char *after, const char *before,
                const char **piece) {
    const char *start = after ? strstr(text, after) : text;
    if (start && after)
        start += strlen(after);
    const char *end = !start ? NULL : before ? strstr(start, before) : start + strlen(start);
    if (!end)
        return rq_fail(probe->error, "it drops or reorders messages");
    return (*piece =
                rq_arena_printf(probe->arena, probe->error, "%.*s", (int)(end - start), start));
}

static bool find_turns(const struct probe *probe, rq_chat_form *form) {
    const char *text = render(probe, false, 3);
    return text && cut(probe, text, NULL, turns[0], &form->opening) &&
           cut(probe, text, turns[0], turns[1], &form->reply) &&
           cut(probe, text, turns[1], turns[2], &form->next) &&
           cut(probe, text, turns[2], NULL, &form->question);
}

/* Where a template has no place for a system prompt, it opens the first message, as is usual. */
static bool find_system(const struct probe *probe, rq_chat_form *form, bool *has_system) {
    const char *lone = render(probe, true, 1);
    *has_system = lone && strstr(lone, SYSTEM);
    if (!*has_system) {
        form->before_system = form->opening;
        form->after_system = "\n\n";
        return errno != ENOMEM;
    }
    const char *longer = render(probe, true, 3);
    if (!longer || !cut(probe, lone, NULL, SYSTEM, &form->before_system) ||
        !cut(probe, lone, SYSTEM, turns[0], &form->after_system))
        return false;
    const char *reply = strstr(longer, turns[1]);
    return !reply || !strstr(reply, SYSTEM) ||
           cut(probe, longer, turns[1], SYSTEM, &form->before_late_system);
}

static bool take(const char **text, const char *expected) {
    const bool found = rq_starts_with(*text, expected);
    *text += found ? strlen(expected) : 0;
    return found;
}

static bool gives(const rq_chat_form *form, bool has_system, size_t count, const char *text) {
    const size_t bearer = form->before_late_system ? count - 1 : 0;
    for (size_t i = 0; i < count; i++) {
        const bool opens = has_system && i == bearer
                               ? take(&text, i ? form->before_late_system : form->before_system) &&
                                     take(&text, SYSTEM) && take(&text, form->after_system)
                               : take(&text, !i      ? form->opening
                                             : i % 2 ? form->reply
                                                     : form->next);
        if (!opens || !take(&text, turns[i]))
            return false;
    }
    return strcmp(text, form->question) == 0;
}

static bool find_form(const struct probe *probe, rq_chat_form *form) {
    bool has_system;
    if (!find_turns(probe, form) || !find_system(probe, form, &has_system))
        return false;
    for (int system = 0; system <= has_system; system++)
        for (size_t count = 1; count <= RQ_COUNT(turns); count += 2) {
            const char *text = render(probe, system, count);
            if (!text)
                return false;
            if (!gives(form, system, count, text))
                return rq_fail(probe->error, "it does not treat each turn alike");
        }
    return true;
}

bool rq_find_chat_form(rq_chat_form *form, const rq_chat *chat, rq_error *why_not, rq_arena *arena,
                       rq_error *error) {
    *form = (rq_chat_form){0};
    errno = 0;
    if (find_form(&(struct probe){chat, arena, why_not}, form)) {
        const rq_named_template *template = rq_chat_templates_find(&chat->templates, "default");
        form->is_dated = strstr(template->source, "strftime_now");
        return true;
    }
    *form = (rq_chat_form){0};
    return errno != ENOMEM || rq_fail_memory(error);
}
