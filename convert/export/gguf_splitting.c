/* The keys that say how llama.cpp cuts a text into tokens. A tokenizer that it cannot follow is
 * refused, since the model would be given other ids than it was trained on. */
#include <string.h>

#include "convert/export/gguf.h"
#include "formats/gguf/pre_tokenizers.h"
#include "text/tokenizer/pipeline.h"

static bool same_ids(const rq_tokenizer *a, const rq_tokenizer *b, rq_string text, bool *same,
                     rq_error *error) {
    rq_arena scratch = {0};
    rq_tokens left, right;
    const bool ok = rq_tokenize(a, text.data, text.size, false, &scratch, &left, error) &&
                    rq_tokenize(b, text.data, text.size, false, &scratch, &right, error);
    *same = ok && left.count == right.count &&
            (!left.count || memcmp(left.ids, right.ids, left.count * sizeof *left.ids) == 0);
    rq_arena_free(&scratch);
    return ok;
}

/* For a setting that llama.cpp has otherwise, and that matters only if some token's own text then
 * comes out differently. `theirs` is a copy of the tokenizer with that setting. */
static bool check_harmless(const rq_gguf_export *job, const rq_tokenizer *theirs,
                           const char *setting, rq_error *error) {
    const rq_vocabulary *vocabulary = &job->tokenizer->vocabulary;
    for (size_t id = 0; id < vocabulary->id_limit; id++) {
        const rq_token *token = rq_vocabulary_token(vocabulary, (int64_t)id);
        bool same = true;
        if (token &&
            rq_utf8_valid_prefix(token->bytes.data, token->bytes.size) == token->bytes.size &&
            !same_ids(job->tokenizer, theirs, token->bytes, &same, error))
            return false;
        if (!same)
            return rq_fail(
                error, RQ_OTHER_IDS "it cannot follow %s, as token %zu shows; " RQ_OTHER_TARGETS,
                job->sides.path, setting, id);
    }
    return true;
}

static bool check_whole_words(const rq_gguf_export *job, bool prefers_whole_words,
                              rq_error *error) {
    rq_tokenizer theirs = *job->tokenizer;
    theirs.merges.prefers_whole_words = prefers_whole_words;
    theirs.merges.stops_at_spaces = false;
    return job->tokenizer->merges.prefers_whole_words == prefers_whole_words ||
           check_harmless(job, &theirs, "this tokenizer's ignore_merges", error);
}

static bool has_token(const void *vocabulary, const char *token) {
    return rq_vocabulary_find(vocabulary, rq_string_of(token)) >= 0;
}

static bool add_pre_tokenizer(rq_gguf_export *job, rq_error *error) {
    const rq_tokenizer *tokenizer = job->tokenizer;
    const char *patterns[RQ_MAX_SPLIT_STEPS + 1] = {0};
    for (size_t i = 0; i < tokenizer->splitter.count; i++)
        patterns[i] = tokenizer->splitter.steps[i].source;
    const rq_pre_tokenizer *known = rq_match_pre_tokenizer(
        patterns, tokenizer->merges.prefers_whole_words, has_token, &tokenizer->vocabulary);
    if (!known)
        return rq_fail(error,
                       RQ_OTHER_IDS "we know no GGUF name for how this tokenizer splits text; use "
                                    "requant-export --to hf, and then llama.cpp's "
                                    "convert_hf_to_gguf.py, which may know one",
                       job->sides.path);
    rq_gguf_add_text(&job->header, "tokenizer.ggml.pre", known->names[0]);
    if (tokenizer->normalizer.nfc || known->nfc)
        rq_gguf_add_number(&job->header, "tokenizer.ggml.normalizer.nfc", RQ_GGUF_BOOL,
                           tokenizer->normalizer.nfc);
    return check_whole_words(job, known->ignore_merges, error);
}

/* Gemma 2 has a tab in the place of <0x09>. */
static bool has_byte(const rq_tokenizer *tokenizer, uint8_t byte) {
    const rq_string character = {(const char *)&byte, 1};
    return tokenizer->merges.byte_ids[byte] >= 0 ||
           rq_vocabulary_find_in_model(&tokenizer->vocabulary, character) >= 0;
}

static bool check_sentencepiece(const rq_gguf_export *job, rq_error *error) {
    const rq_tokenizer *tokenizer = job->tokenizer;
    for (size_t byte = 0; byte < RQ_COUNT(tokenizer->merges.byte_ids); byte++)
        if (!has_byte(tokenizer, (uint8_t)byte))
            return rq_fail(error,
                           RQ_OTHER_IDS
                           "it needs byte_fallback, with a token for each byte; " RQ_OTHER_TARGETS,
                           job->sides.path);
    rq_tokenizer theirs = *tokenizer;
    theirs.splitter.count = 0;
    return check_whole_words(job, false, error) &&
           (!tokenizer->splitter.count ||
            check_harmless(job, &theirs, "this tokenizer's splitting", error));
}

bool rq_gguf_lists_piece_merges(const rq_tokenizer *tokenizer) {
    const rq_vocabulary *vocabulary = &tokenizer->vocabulary;
    if (vocabulary->alphabet != RQ_SENTENCEPIECE ||
        !has_token(vocabulary, rq_gguf_merged_pieces.sign) || tokenizer->normalizer.prepends_mark ||
        tokenizer->splitter.prepending != RQ_PREPEND_NEVER || tokenizer->prefix.count != 1)
        return false;
    for (int32_t rank = 1; rank <= tokenizer->merges.count; rank++) {
        const char *merged = vocabulary->tokens[tokenizer->merges.merged_ids[rank]].spelling.data;
        if (strchr(merged, '\n') && merged[strspn(merged, "\n")])
            return false;
    }
    return true;
}

/* Whether the chat template writes a special token that is not there to end a turn. */
static bool chat_opens_with_special(const rq_gguf_export *job) {
    const rq_named_template *template = rq_chat_templates_find(&job->templates, "default");
    const rq_vocabulary *vocabulary = &job->tokenizer->vocabulary;
    for (size_t id = 0; template && id < vocabulary->id_limit; id++) {
        const rq_token *token = rq_vocabulary_token(vocabulary, (int64_t)id);
        if (token && token->is_special && (int32_t)id != job->tokenizer->eos &&
            memmem(template->source, strlen(template->source), token->spelling.data,
                   token->spelling.size))
            return true;
    }
    return template && strstr(template->source, "bos_token");
}

/* llama.cpp adds a space both at the start and after each special token, or at neither. Where a
 * tokenizer adds one only at the start, neither is exact for prompts that open with such a token.
 */
static void add_space_prefix(rq_gguf_export *job) {
    const rq_prepending prepending = job->tokenizer->splitter.prepending;
    const bool prepends_always = job->tokenizer->normalizer.prepends_mark;
    const bool leaves_out =
        !prepends_always && prepending == RQ_PREPEND_FIRST && chat_opens_with_special(job);
    rq_gguf_add_text(&job->header, "tokenizer.ggml.pre",
                     rq_gguf_lists_piece_merges(job->tokenizer) ? rq_gguf_merged_pieces.name
                                                                : "default");
    rq_gguf_add_number(&job->header, "tokenizer.ggml.add_space_prefix", RQ_GGUF_BOOL,
                       prepends_always || (prepending != RQ_PREPEND_NEVER && !leaves_out));
    if (prepends_always || prepending == RQ_PREPEND_NEVER)
        return;
    rq_gguf_add_text(&job->header, "tokenizer.ggml.metaspace.prepend_scheme",
                     prepending == RQ_PREPEND_FIRST ? "first" : "always");
    rq_warn(
        job->plan->observer,
        leaves_out
            ? "in llama.cpp, start a prompt with a space unless it goes through the chat template"
            : "llama.cpp adds a space at the start and after each special token, so write none "
              "there");
}

bool rq_gguf_add_splitting(rq_gguf_export *job, rq_error *error) {
    if (!rq_gguf_add_token_options(job, error))
        return false;
    if (job->tokenizer->vocabulary.alphabet != RQ_SENTENCEPIECE)
        return add_pre_tokenizer(job, error);
    add_space_prefix(job);
    return check_sentencepiece(job, error);
}
