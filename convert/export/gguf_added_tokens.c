/* Added tokens that strip white space, or that go before a text together. GGUF has no keys for
 * them, so they are refused unless llama.cpp gives a chat the same ids anyway. */
#include <string.h>

#include "convert/export/gguf.h"
#include "formats/gguf/pre_tokenizers.h"
#include "text/chat/chat.h"
#include "text/tokenizer/pipeline.h"

static bool is_declared(const rq_vocabulary *vocabulary, const char *text) {
    const int32_t id = rq_vocabulary_find(vocabulary, rq_string_of(text));
    return id >= 0 && vocabulary->tokens[id].is_declared;
}

bool rq_gguf_needs_stripping_name(const rq_tokenizer *tokenizer) {
    const rq_vocabulary *vocabulary = &tokenizer->vocabulary;
    for (const char *const *text = rq_stripping_name_needs; *text; text++)
        if (!is_declared(vocabulary, *text))
            return false;
    for (size_t id = 0; id < vocabulary->id_limit; id++) {
        const rq_token *token = &vocabulary->tokens[id];
        if (token->is_declared &&
            (token->lstrip || token->rstrip != rq_strips_by_name(token->spelling.data)))
            return false;
    }
    return true;
}

/* A few turns, whose messages have no white space at their ends. Empty without a template. */
static bool render_sample(const rq_gguf_export *job, rq_arena *arena, rq_string *prompt,
                          rq_error *error) {
    static const char *const roles[] = {"user", "assistant", "user"};
    *prompt = rq_string_of("");
    if (!rq_chat_templates_find(&job->templates, "default"))
        return true;
    rq_chat chat;
    rq_conversation conversation = {0};
    bool ok = rq_chat_open(&chat, &job->sides, job->tokenizer, error);
    for (size_t i = 0; ok && i < RQ_COUNT(roles); i++)
        ok = rq_conversation_add(&conversation, roles[i], "Hello", error);
    ok = ok && rq_chat_render(&chat, &conversation, arena, prompt, error);
    rq_conversation_free(&conversation);
    rq_chat_close(&chat);
    return ok;
}

static bool strips_in(const rq_token *token, rq_string text) {
    const rq_string name = token->spelling;
    for (const char *at; (at = memmem(text.data, text.size, name.data, name.size));) {
        const size_t start = (size_t)(at - text.data);
        const rq_string before = rq_string_slice(text, 0, start);
        text = rq_string_slice(text, start + name.size, text.size);
        if ((token->lstrip && rq_strip_end(before, rq_is_space).size < before.size) ||
            (token->rstrip && rq_strip_start(text, rq_is_space).size < text.size))
            return true;
    }
    return false;
}

static void add_id_list(rq_gguf_export *job, const char *key, const rq_tokens *list) {
    if (list->count)
        rq_gguf_add_array(&job->header, key, RQ_GGUF_I32, list->count);
    for (size_t i = 0; i < list->count; i++)
        rq_gguf_put_number(&job->header, RQ_GGUF_I32, list->ids[i]);
}

static bool add_stripping(rq_gguf_export *job, rq_error *error) {
    const rq_token *tokens = job->tokenizer->vocabulary.tokens;
    rq_arena *arena = job->plan->arena;
    rq_tokens left = {0}, right = {0};
    rq_string prompt = {0};
    for (int32_t id = 0; (size_t)id < job->tokenizer->vocabulary.id_limit; id++) {
        const rq_token *token = &tokens[id];
        if (!token->lstrip && !token->rstrip)
            continue;
        if ((!prompt.data && !render_sample(job, arena, &prompt, error)) ||
            !rq_tokens_append(&left, &id, token->lstrip, arena, error) ||
            !rq_tokens_append(&right, &id, token->rstrip, arena, error))
            return false;
        if (strips_in(token, prompt))
            return rq_fail(error,
                           RQ_OTHER_IDS "GGUF has no lstrip or rstrip, and the chat template puts "
                                        "white space where the added token %s strips it; set them "
                                        "to false in the tokenizer's files to accept that",
                           job->sides.path, token->spelling.data);
    }
    add_id_list(job, RQ_GGUF_LSTRIP_KEY, &left);
    add_id_list(job, RQ_GGUF_RSTRIP_KEY, &right);
    if (prompt.data)
        rq_warn(job->plan->observer, "this tokenizer drops white space beside its special tokens "
                                     "and llama.cpp does not, so write none there");
    return true;
}

bool rq_gguf_add_token_options(rq_gguf_export *job, rq_error *error) {
    const rq_vocabulary *vocabulary = &job->tokenizer->vocabulary;
    if (job->tokenizer->added.splits_specials)
        return rq_fail(error,
                       RQ_OTHER_IDS "GGUF has no split_special_tokens; set it to false in "
                                    "tokenizer_config.json to accept that",
                       job->sides.path);
    for (size_t id = 0; id < vocabulary->id_limit; id++)
        if (vocabulary->tokens[id].single_word)
            return rq_fail(error,
                           RQ_OTHER_IDS "GGUF has no single_word, and the added token %s has it; "
                                        "set it to false in the tokenizer's files to accept that",
                           job->sides.path, vocabulary->tokens[id].spelling.data);
    return rq_gguf_needs_stripping_name(job->tokenizer) || add_stripping(job, error);
}

bool rq_gguf_add_long_prefix(rq_gguf_export *job, rq_error *error) {
    const rq_tokens *prefix = &job->tokenizer->prefix;
    rq_arena *arena = job->plan->arena;
    rq_string prompt;
    rq_tokens chat;
    if (!render_sample(job, arena, &prompt, error) ||
        !rq_tokenize_prompt(job->tokenizer, prompt.data, prompt.size, false, arena, &chat, error))
        return false;
    if (!rq_tokens_start_with(chat, *prefix))
        return rq_fail(error,
                       "%s: its tokenizer puts several tokens before a text, llama.cpp at most "
                       "one, and no chat template writes them; " RQ_OTHER_TARGETS,
                       job->sides.path);
    add_id_list(job, RQ_GGUF_PREFIX_KEY, prefix);
    rq_warn(job->plan->observer, "in llama.cpp, a prompt that does not go through the chat "
                                 "template must open with the same special tokens");
    return true;
}
