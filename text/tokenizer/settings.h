/* What the files beside tokenizer.json say of a tokenizer, as transformers reads them. */
#pragma once

#include "formats/side_files/side_files.h"
#include "model/families/others/tokenizers.h"

typedef struct rq_special_token {
    const char *role; /* such as "eos_token", or NULL for one of a list */
    const char *content;
    const cJSON *options; /* NULL, or an object with lstrip and its kin */
    const char *file;     /* NULL for the default of the tokenizer's class */
} rq_special_token;

typedef struct rq_tokenizer_settings {
    rq_arena arena;
    cJSON *config; /* tokenizer_config.json; this and the next two may be NULL */
    /* special_tokens_map.json and added_tokens.json, which an added_tokens_decoder supersedes. */
    cJSON *map, *added;
    const rq_tokenizer_class *own_class; /* NULL for one that takes tokenizer.json as it is */
    rq_special_token *specials;          /* in the order in which new ones get their ids */
    size_t special_count;
} rq_tokenizer_settings;

/* Free the settings even after a failure. */
bool rq_tokenizer_settings_read(rq_tokenizer_settings *settings, const rq_side_source *files,
                                rq_error *error);
void rq_tokenizer_settings_free(rq_tokenizer_settings *settings);

/* NULL where no token has this role. */
const rq_special_token *rq_special_token_for(const rq_tokenizer_settings *settings,
                                             const char *role);
