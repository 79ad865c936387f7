#include "text/tokenizer/tokenizer.h"

#include <string.h>

#include "text/tokenizer/pipeline.h"

typedef struct encoder {
    const rq_tokenizer *tokenizer;
    bool heeds_marks;
    rq_arena scratch;
    rq_merge_space space;
    rq_tokens tokens;
} encoder;

bool rq_tokens_append(rq_tokens *tokens, const int32_t *ids, size_t count, rq_arena *arena,
                      rq_error *error) {
    for (size_t i = 0; i < count; i++) {
        tokens->ids = rq_arena_grow(arena, tokens->ids, tokens->count, sizeof *ids, error);
        if (!tokens->ids)
            return false;
        tokens->ids[tokens->count++] = ids[i];
    }
    return true;
}

bool rq_tokens_start_with(rq_tokens tokens, rq_tokens prefix) {
    return tokens.count >= prefix.count &&
           (!prefix.count || memcmp(tokens.ids, prefix.ids, prefix.count * sizeof(int32_t)) == 0);
}

static bool encode_words(void *context, rq_string text, rq_error *error) {
    encoder *job = context;
    const rq_merges *merges = &job->tokenizer->merges;
    while (text.size) {
        const rq_string word = rq_first_word(merges, text);
        rq_tokens merged;
        if (!rq_merge_word(merges, word, &job->space, &job->scratch, &merged, error) ||
            !rq_tokens_append(&job->tokens, merged.ids, merged.count, &job->scratch, error))
            return false;
        text = rq_string_slice(text, word.size, text.size);
    }
    return true;
}

typedef bool text_encoder(encoder *job, rq_string text, rq_error *error);

/* Encodes the added tokens of one form, and leaves the text between them to `encode_rest`. */
static bool encode_added(encoder *job, rq_string text, rq_text_form form, text_encoder *encode_rest,
                         rq_error *error) {
    rq_added_search search = {&job->tokenizer->added, form, text, .heeds_marks = job->heeds_marks};
    for (;;) {
        rq_string before;
        const int32_t id = rq_added_next(&search, &before);
        if (before.size && !encode_rest(job, before, error))
            return false;
        if (id < 0)
            return true;
        if (!rq_tokens_append(&job->tokens, &id, 1, &job->scratch, error))
            return false;
    }
}

static const char *find_mark(rq_string text) {
    return memmem(text.data, text.size, RQ_TEXT_MARK, strlen(RQ_TEXT_MARK));
}

static bool drop_marks(rq_string *text, rq_arena *arena, rq_error *error) {
    char *const plain = rq_arena_alloc(arena, text->size, 1, error), *end = plain;
    if (!plain)
        return false;
    rq_string rest = *text;
    for (const char *mark; (mark = find_mark(rest));) {
        const size_t before = (size_t)(mark - rest.data);
        end = mempcpy(end, rest.data, before);
        rest = rq_string_slice(rest, before + strlen(RQ_TEXT_MARK), rest.size);
    }
    end = mempcpy(end, rest.data, rest.size);
    *text = (rq_string){plain, (size_t)(end - plain)};
    return true;
}

static bool split_and_encode(encoder *job, rq_string text, rq_error *error) {
    const bool is_marked = job->heeds_marks && find_mark(text);
    job->space.shuns_declared = is_marked;
    if (is_marked && !drop_marks(&text, &job->scratch, error))
        return false;
    return !text.size || rq_split(&job->tokenizer->splitter, text, job->tokens.count == 0,
                                  encode_words, job, error);
}

static bool normalize_and_encode(encoder *job, rq_string text, rq_error *error) {
    rq_arena normalized = {0};
    const bool ok = rq_normalize(&job->tokenizer->normalizer, &text, &normalized, error) &&
                    encode_added(job, text, RQ_TEXT_NORMALIZED, split_and_encode, error);
    rq_arena_free(&normalized);
    return ok;
}

static bool post_process(const rq_tokenizer *tokenizer, rq_tokens text, bool add_specials,
                         rq_arena *arena, rq_tokens *tokens, rq_error *error) {
    const rq_tokens none = {0};
    const bool adds_prefix = add_specials && !rq_tokens_start_with(text, tokenizer->prefix);
    const rq_tokens parts[] = {adds_prefix ? tokenizer->prefix : none, text,
                               add_specials ? tokenizer->suffix : none};
    const size_t count = parts[0].count + parts[1].count + parts[2].count;
    *tokens = (rq_tokens){.ids = rq_arena_alloc(arena, count, sizeof(int32_t), error)};
    if (!tokens->ids)
        return false;
    for (size_t part = 0; part < 3; part++)
        for (size_t i = 0; i < parts[part].count; i++)
            tokens->ids[tokens->count++] = parts[part].ids[i];
    return true;
}

static bool encode(encoder job, rq_string text, bool add_specials, rq_arena *arena,
                   rq_tokens *tokens, rq_error *error) {
    const bool ok = rq_check_utf8(text, "the text", error) &&
                    encode_added(&job, text, RQ_TEXT_AS_GIVEN, normalize_and_encode, error) &&
                    post_process(job.tokenizer, job.tokens, add_specials, arena, tokens, error);
    rq_arena_free(&job.scratch);
    return ok;
}

bool rq_tokenize(const rq_tokenizer *tokenizer, const char *text, size_t size, bool add_specials,
                 rq_arena *arena, rq_tokens *tokens, rq_error *error) {
    return encode((encoder){.tokenizer = tokenizer}, (rq_string){text, size}, add_specials, arena,
                  tokens, error);
}

bool rq_tokenize_prompt(const rq_tokenizer *tokenizer, const char *text, size_t size,
                        bool add_specials, rq_arena *arena, rq_tokens *tokens, rq_error *error) {
    return encode((encoder){tokenizer, .heeds_marks = true}, (rq_string){text, size}, add_specials,
                  arena, tokens, error);
}

const char *rq_token_bytes(const rq_tokenizer *tokenizer, int32_t id, size_t *size) {
    const rq_token *token = rq_vocabulary_token(&tokenizer->vocabulary, id);
    *size = token ? token->bytes.size : 0;
    return token ? token->bytes.data : "";
}

const char *rq_first_token_bytes(const rq_tokenizer *tokenizer, int32_t id, size_t *size) {
    const char *bytes = rq_token_bytes(tokenizer, id, size);
    const bool skips = tokenizer->strips_space && *bytes == ' ';
    *size -= skips;
    return bytes + skips;
}

int32_t rq_tokenizer_bos(const rq_tokenizer *tokenizer) {
    return tokenizer->bos;
}

int32_t rq_tokenizer_eos(const rq_tokenizer *tokenizer) {
    return tokenizer->eos;
}
