/* The chat templates. Two are the same if Jinja reads the same words in them: rendering a few
 * conversations would miss a change in a branch for tools or reasoning. */
#include <ctype.h>
#include <string.h>

#include "text/chat/jinja/lexer.h"
#include "text/chat/templates.h"
#include "text/tokenizer/pipeline.h"
#include "verify/settings/comparison.h"

static const rq_failure failure = {.check = "chat-template"};

/* A GGUF has '_' for any other sign in a name. */
static bool have_same_name(const char *a, const char *b) {
    for (; *a && *b; a++, b++)
        if (*a != *b && (isalnum((unsigned char)*a) || isalnum((unsigned char)*b)))
            return false;
    return *a == *b;
}

static const rq_named_template *find(const rq_chat_templates *templates, const char *name) {
    const rq_named_template *found = rq_chat_templates_find(templates, name);
    for (size_t i = 0; !found && i < templates->count; i++)
        if (have_same_name(templates->items[i].name, name))
            found = &templates->items[i];
    return found;
}

/* Text may be cut anywhere by a comment, so it is read a byte at a time. */
struct cursor {
    const rq_lexeme *lexeme;
    size_t offset;
};

static const char *settle(struct cursor *at) {
    while (at->lexeme->kind == RQ_LEXEME_TEXT && !at->lexeme->text[at->offset])
        *at = (struct cursor){at->lexeme + 1, 0};
    return at->lexeme->text + at->offset;
}

/* Leaves both at the first difference, if there is one. */
static bool read_alike(struct cursor *a, struct cursor *b) {
    for (;;) {
        const char *ours = settle(a), *theirs = settle(b);
        const rq_lexeme_kind kind = a->lexeme->kind;
        if (kind != b->lexeme->kind ||
            (kind == RQ_LEXEME_TEXT ? *ours != *theirs : strcmp(ours, theirs) != 0))
            return false;
        if (kind == RQ_LEXEME_END)
            return true;
        if (kind == RQ_LEXEME_TEXT)
            a->offset++, b->offset++;
        else
            a->lexeme++, b->lexeme++;
    }
}

static bool compare_sources(rq_comparison *comparison, const char *name, const char *ours,
                            const char *theirs, rq_error *error) {
    if (strcmp(ours, theirs) == 0)
        return true;
    rq_error cause;
    struct cursor a = {rq_jinja_lex(ours, &comparison->arena, &cause), 0};
    struct cursor b = {a.lexeme ? rq_jinja_lex(theirs, &comparison->arena, &cause) : NULL, 0};
    if (!b.lexeme)
        return rq_report_failure(
            comparison->report, failure, error,
            "the chat template '%s' is not the source's, and one of them does not parse: %s", name,
            cause.message);
    return read_alike(&a, &b) ||
           rq_report_failure(comparison->report, failure, error,
                             "the chat template '%s' has '%.60s' on line %zu, and '%.60s' on line "
                             "%zu in the source",
                             name, settle(&a), a.lexeme->line, settle(&b), b.lexeme->line);
}

static const char *spelling(const rq_tokenizer *tokenizer, int32_t id) {
    const rq_token *token = rq_vocabulary_token(&tokenizer->vocabulary, id);
    return token ? token->spelling.data : "";
}

/* These matter only to a template that writes them: a GGUF names a BOS even where none is used. */
static bool compare_variables(rq_comparison *comparison, const rq_named_template *template,
                              rq_error *error) {
    const rq_tokenizer *a = comparison->sides[RQ_MODEL].tokenizer,
                       *b = comparison->sides[RQ_SOURCE].tokenizer;
    if (!a || !b)
        return true;
    const struct {
        const char *name;
        int32_t ours, theirs;
    } variables[] = {{"bos_token", a->bos, b->bos}, {"eos_token", a->eos, b->eos}};
    for (size_t i = 0; i < RQ_COUNT(variables); i++)
        if (variables[i].ours != variables[i].theirs && strstr(template->source, variables[i].name))
            return rq_report_failure(
                comparison->report, failure, error,
                "the chat template '%s' writes %s, which is '%s', and '%s' in the source",
                template->name, variables[i].name, spelling(a, variables[i].ours),
                spelling(b, variables[i].theirs));
    return true;
}

bool rq_compare_templates(rq_comparison *comparison, rq_error *error) {
    rq_chat_templates templates[RQ_SIDES];
    for (int side = 0; side < RQ_SIDES; side++)
        if (!rq_chat_templates_read(&comparison->sides[side].files, &comparison->arena,
                                    &templates[side], error))
            return false;
    if (!templates[RQ_SOURCE].count && !comparison->sides[RQ_SOURCE].has_tokenizer)
        return true;

    bool ok = true;
    for (int side = 0; side < RQ_SIDES; side++)
        for (size_t i = 0; ok && i < templates[side].count; i++) {
            const rq_named_template *own = &templates[side].items[i];
            const rq_named_template *other = find(&templates[!side], own->name);
            if (!other)
                ok = rq_report_failure(comparison->report, failure, error,
                                       "only the %s has the chat template '%s'",
                                       side == RQ_MODEL ? "model" : "source", own->name);
            else if (side == RQ_SOURCE)
                ok = compare_sources(comparison, own->name, other->source, own->source, error) &&
                     compare_variables(comparison, own, error);
        }
    return ok;
}
