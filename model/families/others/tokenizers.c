#include "model/families/others/tokenizers.h"

#include <string.h>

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
