#include "model/families/others/tokenizers.h"

#include <string.h>

#include "base/arith.h"
#include "base/text.h"

#define END "<|endoftext|>"

static const rq_tokenizer_class classes[] = {
    {"GemmaTokenizer", "<bos>", "<eos>", "<unk>", .pad = "<pad>", .mask = "<mask>"},
    {"GPT2Tokenizer", .bos = END, .eos = END, .unk = END},
    {"LlamaTokenizer", "<s>", "</s>", "<unk>", .prepends_space = true},
    {"Qwen2Tokenizer", .eos = END, .unk = END, .pad = END},
    {"Qwen3_5Tokenizer", .eos = END, .unk = END, .pad = END},
    {0},
};

static bool is_named(const rq_tokenizer_class *known, const char *name) {
    const char *rest = rq_starts_with(name, known->name) ? name + strlen(known->name) : NULL;
    return rest && (!*rest || strcmp(rest, "Fast") == 0);
}

const rq_tokenizer_class *rq_tokenizer_class_named(const char *name) {
    const rq_tokenizer_class *known = classes;
    while (known->name && !is_named(known, name))
        known++;
    return known;
}

/* The names that no release of Llama 3 gives to another id. */
static const char *const llama3_specials[256] = {
    "<|begin_of_text|>",
    "<|end_of_text|>",
    [4] = "<|finetune_right_pad_id|>",
    [6] = "<|start_header_id|>",
    "<|end_header_id|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|python_tag|>",
};

#define IS_ANY(text, ...) rq_matches_any((text) ? (text) : "", (const char *[]){__VA_ARGS__, NULL})

const rq_rank_convention *rq_rank_convention_of(const char *code, const char *class,
                                                const char *model_type) {
    static const rq_rank_convention kimi = {.splitting = "kimi-k2"};
    static const rq_rank_convention llama3 = {"llama-bpe", llama3_specials,
                                              RQ_COUNT(llama3_specials)};
    if (code)
        return IS_ANY(code, "*tokenization_kimi.TikTokenTokenizer",
                      "*tokenization_moonshot.TikTokenTokenizer")
                   ? &kimi
                   : NULL;
    if (IS_ANY(class, "TikTokenTokenizer") && IS_ANY(model_type, "kimi_*", "deepseek_v3"))
        return &kimi;
    const bool is_generic = IS_ANY(class, "", "PreTrainedTokenizer*", "TokenizersBackend");
    return is_generic && IS_ANY(model_type, "llama") ? &llama3 : NULL;
}
