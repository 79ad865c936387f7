/* The patterns are those of each model's own tokenizer.json. */
#include "formats/gguf/pre_tokenizers.h"

#include <string.h>

#include "base/arith.h"
#include "base/text.h"

#define CONTRACTION "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
#define LEAD "[^\\r\\n\\p{L}\\p{N}]?"
#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
#define SPACES "\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"

#define GPT2 "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"
#define GPT4(digits) \
    CONTRACTION "|" LEAD "\\p{L}+|" digits "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|" SPACES
#define BY_CASE(ending, digits)                                                    \
    LEAD UPPER "*" LOWER "+" ending "|" LEAD UPPER "+" LOWER "*" ending "|" digits \
               "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n/]*|" SPACES
#define QWEN35 \
    CONTRACTION "|" LEAD "[\\p{L}\\p{M}]+|\\p{N}| ?[^\\s\\p{L}\\p{M}\\p{N}]+[\\r\\n]*|" SPACES
#define SEED_CODER CONTRACTION "|" LEAD "\\p{L}+|\\p{N}{1}| ?[^\\s\\p{L}\\p{N}\\r\\n]+|" SPACES
#define DEEPSEEK                                                                         \
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\\r\\n\\p{L}\\p{P}\\p{S}]?" \
    "[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\\r\\n]*|" SPACES
#define UPPER_BUT_HAN "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}&&[^\\p{Han}]]"
#define LOWER_BUT_HAN "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}&&[^\\p{Han}]]"
#define KIMI                                                                                    \
    "[\\p{Han}]+|" LEAD UPPER_BUT_HAN "*" LOWER_BUT_HAN "+" CONTRACTION "?|" LEAD UPPER_BUT_HAN \
    "+" LOWER_BUT_HAN "*" CONTRACTION "?|\\p{N}{1,3}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|" SPACES

static const rq_pre_tokenizer known[] = {
    {{"llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1"},
     {GPT4("\\p{N}{1,3}")},
     .ignore_merges = true,
     .adds_bos = true},
    {{"dbrx", "smaug-bpe", "chatglm-bpe"}, .patterns = {GPT4("\\p{N}{1,3}")}},
    {{"glm4", "glm5"}, {GPT4("\\p{N}{1,3}")}, .ignore_merges = true, .sign = "[gMASK]"},
    {{"kimi-k2"}, .patterns = {KIMI}},
    {{"qwen2", "deepseek-r1-qwen"}, {GPT4("\\p{N}")}, .nfc = true},
    {{"qwen35"}, {QWEN35}, .nfc = true},
    {{"gpt-2", "phi-2", "gigachat", "mellum", "granite-docling"}, .patterns = {GPT2}},
    {{"smollm", "starcoder", "refact", "command-r"}, .patterns = {"\\p{N}", GPT2}},
    {{"tekken", "pixtral"}, {BY_CASE("", "\\p{N}")}, .ignore_merges = true, .adds_bos = true},
    {{"gpt-4o", "llama4"}, .patterns = {BY_CASE(CONTRACTION "?", "\\p{N}{1,3}")}},
    {{"deepseek-v3"},
     .patterns = {"\\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+", DEEPSEEK}},
    {{"deepseek-coder"},
     .patterns = {"[\\r\\n]", "\\s?\\p{L}+", "\\s?\\p{P}+",
                  "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", "\\p{N}"}},
    {{"seed-coder"}, .patterns = {SEED_CODER}},
    /* What llama.cpp does for a file that is older than the key. */
    {{"default"}, .patterns = {"[\\p{P}\\$\\+<=>\\^~\\|]+", GPT2, "\\p{N}+", "[0-9][0-9][0-9]"}},
};

const rq_pre_tokenizer *rq_find_pre_tokenizer(const char *name) {
    for (size_t i = 0; i < RQ_COUNT(known); i++)
        if (rq_matches_any(name, known[i].names))
            return &known[i];
    return NULL;
}

/* Takes a character, with \r and \n as the line ends that they stand for. */
static char take(const char **pattern) {
    const char *at = (*pattern)++;
    if (at[0] != '\\' || (at[1] != 'r' && at[1] != 'n'))
        return *at;
    return *(*pattern)++ == 'r' ? '\r' : '\n';
}

/* Some tokenizers have line ends in their patterns as they are, and others escape them. */
static bool same_pattern(const char *a, const char *b) {
    while (*a && *b)
        if (take(&a) != take(&b))
            return false;
    return *a == *b;
}

const rq_pre_tokenizer *rq_match_pre_tokenizer(const char *const *patterns, bool ignore_merges,
                                               rq_token_test *has_token, const void *context) {
    const rq_pre_tokenizer *found = NULL;
    for (const rq_pre_tokenizer *next = known; next < known + RQ_COUNT(known); next++) {
        if (next->sign && !has_token(context, next->sign))
            continue;
        size_t i = 0;
        while (patterns[i] && next->patterns[i] && same_pattern(patterns[i], next->patterns[i]))
            i++;
        if (!patterns[i] && !next->patterns[i] && (!found || next->ignore_merges == ignore_merges))
            found = next;
    }
    return found;
}

const rq_merged_pieces rq_gguf_merged_pieces = {
    "gemma4",
    "<|turn>",
    {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>",
     "<tool_response|>", "<|\"|>"},
};

const char *const rq_stripping_words[] = {"Phi3", "Phi-3", NULL};
const char *const rq_stripping_name_needs[] = {"</s>", "<s>", "<unk>", "<|endoftext|>", NULL};

bool rq_is_stripping_name(const char *name) {
    for (const char *const *word = rq_stripping_words; name && *word; word++)
        if (strcasestr(name, *word))
            return true;
    return false;
}

/* Of the tokens that it needs, only the first strips. */
bool rq_strips_by_name(const char *token) {
    return !rq_matches_any(token, rq_stripping_name_needs + 1);
}
