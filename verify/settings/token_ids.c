#include "verify/settings/token_ids.h"

#include <string.h>

#include "text/tokenizer/pipeline.h"

enum { TOKENS_IN_A_TRIAL = 256, SHOWN_BYTES = 60 };

/* What tells the usual ways of splitting and normalizing apart. */
static const char mixed_text[] =
    "It's 12345678 o'clock, I'LL say;we've  paid $3.50   (x+y)=z!!?\n\n\tCamelCase HTTPServer_v2 "
    "a/b\r\n \n\n/usr/bin ... na\u00efve cafe\u0301 \ufb01 \uff21\u00a0\u00df\u0130 "
    "\u4e2d\u6587123\u304b\u306a\ud55c\uae00 \u0928\u092e\u0938\u094d\u0924\u0947 "
    "\u0645\u0631\u062d\u0628\u0627 \u0661\u0662 \U0001f642\U0001f3fd \x01 \"end\"  ";

struct trials {
    rq_report *report;
    const rq_tokenizer *model, *source;
    bool across_gguf;
    size_t rows; /* of the source's embedding */
    bool differ;
};

#define differ(trials, error, ...) \
    ((trials)->differ = true,      \
     rq_report_failure((trials)->report, (rq_failure){.check = "tokenizer"}, error, __VA_ARGS__))

static const char *spelling(const rq_tokenizer *tokenizer, int64_t id) {
    const rq_token *token = rq_vocabulary_token(&tokenizer->vocabulary, id);
    return token ? token->spelling.data : "";
}

/* A GGUF has a token for each row of the embedding. */
static bool is_padding(const rq_token *token) {
    return !token || rq_starts_with(token->spelling.data, "[PAD");
}

static bool are_same_tokens(const rq_token *a, const rq_token *b, bool across_gguf) {
    if (!a || !b)
        return is_padding(a) && is_padding(b);
    return rq_string_equals(a->spelling, b->spelling) ||
           (across_gguf && rq_string_equals(a->bytes, b->bytes));
}

static bool compare_vocabularies(struct trials *trials, rq_error *error) {
    const rq_vocabulary *ours = &trials->model->vocabulary, *theirs = &trials->source->vocabulary;
    for (int64_t id = 0; (size_t)id < rq_max(ours->id_limit, theirs->id_limit); id++) {
        const rq_token *a = rq_vocabulary_token(ours, id), *b = rq_vocabulary_token(theirs, id);
        /* A GGUF leaves out an added token that has no row, such as Gemma 3's for images. */
        if (trials->across_gguf && (size_t)id >= trials->rows && !a && b && b->is_added)
            continue;
        if (!are_same_tokens(a, b, trials->across_gguf))
            return differ(trials, error, "token %lld is '%s', and '%s' in the source",
                          (long long)id, spelling(trials->model, id), spelling(trials->source, id));
        /* llama.cpp's converter makes special whatever looks so. */
        if (a && b && a->is_special != b->is_special && !trials->across_gguf)
            return differ(trials, error, "the token '%s' is special only in the %s",
                          a->spelling.data, a->is_special ? "model" : "source");
    }
    return true;
}

/* For SentencePiece a GGUF has scores in their place, so there the trials must tell. */
static bool compare_merges(struct trials *trials, rq_error *error) {
    const rq_merges *a = &trials->model->merges, *b = &trials->source->merges;
    if (trials->across_gguf && trials->source->vocabulary.alphabet == RQ_SENTENCEPIECE)
        return true;
    for (int32_t rank = 1; rank <= a->count || rank <= b->count; rank++) {
        const int32_t ours = rank <= a->count ? a->merged_ids[rank] : -1;
        const int32_t theirs = rank <= b->count ? b->merged_ids[rank] : -1;
        if (ours != theirs)
            return differ(trials, error, "merge %d makes '%s', and '%s' in the source", rank,
                          spelling(trials->model, ours), spelling(trials->source, theirs));
    }
    return true;
}

static bool compare_ids(struct trials *trials, rq_string text, rq_tokens a, rq_tokens b,
                        rq_error *error) {
    for (size_t i = 0; i < rq_max(a.count, b.count); i++) {
        const int32_t ours = i < a.count ? a.ids[i] : -1, theirs = i < b.count ? b.ids[i] : -1;
        if (ours != theirs)
            return differ(trials, error,
                          "token %zu of the text '%.*s%s' is '%s', and '%s' in the source", i,
                          (int)rq_utf8_valid_prefix(text.data, rq_min(text.size, SHOWN_BYTES)),
                          text.data, text.size > SHOWN_BYTES ? "..." : "",
                          spelling(trials->model, ours), spelling(trials->source, theirs));
    }
    return true;
}

/* llama.cpp normalizes nothing, so against a GGUF the text is normal already. */
static bool try_text(struct trials *trials, rq_string text, rq_error *error) {
    rq_arena arena = {0};
    rq_tokens ours, theirs;
    const bool ok =
        trials->differ ||
        ((!trials->across_gguf || rq_normalize_nfc(&text, &arena, error)) &&
         rq_tokenize(trials->model, text.data, text.size, true, &arena, &ours, error) &&
         rq_tokenize(trials->source, text.data, text.size, true, &arena, &theirs, error) &&
         compare_ids(trials, text, ours, theirs, error));
    rq_arena_free(&arena);
    return ok;
}

/* A GGUF cannot say what becomes of the spaces around an added token, or before a text. */
static bool try_added_token(struct trials *trials, const rq_token *token, rq_error *error) {
    if (trials->across_gguf)
        return try_text(trials, token->spelling, error);
    rq_arena arena = {0};
    const char *name = token->spelling.data;
    const char *text = rq_arena_printf(&arena, error, " a %s b%sc", name, name);
    const bool ok = text && try_text(trials, rq_string_of(text), error);
    rq_arena_free(&arena);
    return ok;
}

static bool is_plain_text(const rq_token *token) {
    return token && !token->is_declared &&
           rq_utf8_valid_prefix(token->bytes.data, token->bytes.size) == token->bytes.size;
}

/* Tokens that are far apart in the vocabulary, joined into one text. */
static bool try_words(struct trials *trials, size_t first, size_t step, rq_error *error) {
    const rq_vocabulary *vocabulary = &trials->source->vocabulary;
    char text[TOKENS_IN_A_TRIAL * 16] = "A";
    size_t size = 1;
    for (size_t id = first; id < vocabulary->id_limit; id += step) {
        const rq_token *token = rq_vocabulary_token(vocabulary, (int64_t)id);
        if (is_plain_text(token) && token->bytes.size <= sizeof text - size) {
            memcpy(text + size, token->bytes.data, token->bytes.size);
            size += token->bytes.size;
        }
    }
    return try_text(trials, (rq_string){text, size}, error);
}

static bool run_trials(struct trials *trials, rq_error *error) {
    const rq_vocabulary *ours = &trials->model->vocabulary, *theirs = &trials->source->vocabulary;
    bool ok = try_text(trials, rq_string_of("a"), error) &&
              try_text(trials, rq_string_of(mixed_text), error);
    for (int64_t id = 0; ok && (size_t)id < theirs->id_limit; id++) {
        const rq_token *a = rq_vocabulary_token(ours, id), *b = rq_vocabulary_token(theirs, id);
        if (a && b && (b->is_declared || (a->is_declared && !trials->across_gguf)))
            ok = try_added_token(trials, b, error);
    }
    const size_t step = rq_ceil_div(theirs->id_limit, TOKENS_IN_A_TRIAL);
    for (size_t first = 0; ok && first < step; first++)
        ok = try_words(trials, first, step, error);
    return ok;
}

bool rq_compare_token_ids(rq_comparison *comparison, rq_error *error) {
    const rq_compared *model = &comparison->sides[RQ_MODEL],
                      *source = &comparison->sides[RQ_SOURCE];
    const rq_tensor *table = rq_checkpoint_find_weight(source->checkpoint, RQ_TOKEN_TABLE);
    struct trials trials = {comparison->report, model->tokenizer, source->tokenizer,
                            comparison->across_gguf,
                            .rows = table ? rq_tensor_rows(table) : SIZE_MAX};
    return compare_vocabularies(&trials, error) &&
           (trials.differ || compare_merges(&trials, error)) &&
           (trials.differ || run_trials(&trials, error));
}
