/* What the parts of the GGUF export share. */
#pragma once

#include "convert/export/files.h"
#include "formats/gguf/builder.h"
#include "formats/gguf/conventions.h"
#include "formats/gguf/imatrix.h"
#include "formats/gguf/record.h"
#include "runtime/model.h"
#include "text/chat/templates.h"
#include "text/tokenizer/tokenizer.h"

typedef struct rq_gguf_export {
    rq_export_plan *plan;
    const rq_model *model;
    const rq_gguf_family *family;
    rq_side_source sides;
    rq_chat_templates templates;
    const rq_tokenizer *tokenizer; /* NULL where the source has none */
    rq_gguf_entries entries;       /* the family's own keys */
    rq_gguf_builder header;
} rq_gguf_export;

/* A hash of the headers that a conversion planned, by which a rerun knows its own file. */
#define RQ_GGUF_PLAN_KEY "requant.export.plan"

/* All that goes into the headers but the tensors. */
typedef struct rq_gguf_metadata {
    rq_gguf_keys keys; /* the model's */
    size_t alignment;

    unsigned file_type;
    const rq_imatrix *imatrix; /* or NULL */
    rq_gguf_recipe recipe;     /* without a tool there is no record */
    uint64_t plan_xxh3;        /* or zero */
} rq_gguf_metadata;

/* Each gives the plan its metadata and items, and no files yet. The first (gguf.c) makes them for a
 * model that we run. The second (gguf_copy.c) takes a GGUF source's own, whatever they mean. */
rq_layout_step rq_gguf_list, rq_gguf_list_copy;

/* gguf_shards.c: places the items in files, and makes their headers. It may be done again. */
rq_layout_step rq_gguf_place;

/* Completes the record of finished files. `xxh3` is NULL, or has each item's hash. */
bool rq_gguf_seal_files(const rq_export_files *files, const uint64_t *xxh3, rq_error *error);

/* gguf_settings.c: refuses a model that llama.cpp would run as another. */
bool rq_gguf_add_settings(rq_gguf_export *job, rq_error *error);

/* These leave out a key that is among the family's own. */
void rq_gguf_add_size(rq_gguf_export *job, const char *key, size_t size);
void rq_gguf_add_float(rq_gguf_export *job, const char *key, double value);

/* gguf_rope.c. The first gives what llama.cpp would ignore, or NULL. The second may add tensors. */
const char *rq_gguf_rope_obstacle(const rq_gguf_export *job);
bool rq_gguf_add_rope(rq_gguf_export *job, rq_error *error);

/* gguf_tokenizer.c. The first gives NULL where the source has no tokenizer. */
bool rq_gguf_open_tokenizer(const rq_gguf_export *job, rq_tokenizer **tokenizer, rq_error *error);
bool rq_gguf_add_tokenizer(rq_gguf_export *job, rq_error *error);

/* gguf_splitting.c: refuses a tokenizer whose ids llama.cpp would not give. */
bool rq_gguf_add_splitting(rq_gguf_export *job, rq_error *error);
#define RQ_OTHER_IDS "%s: llama.cpp would give other token ids, since "

/* Whether the tokenizer is written as rq_gguf_merged_pieces, rather than with scores. */
bool rq_gguf_lists_piece_merges(const rq_tokenizer *tokenizer);

/* gguf_added_tokens.c. The second is for several tokens before a text. */
bool rq_gguf_add_token_options(rq_gguf_export *job, rq_error *error);
bool rq_gguf_add_long_prefix(rq_gguf_export *job, rq_error *error);

/* Whether the added tokens strip just what a stripping name makes llama.cpp strip. */
bool rq_gguf_needs_stripping_name(const rq_tokenizer *tokenizer);

/* gguf_behaviour.c */
bool rq_gguf_add_behaviour(rq_gguf_export *job, rq_error *error);

/* gguf_tensors.c */
bool rq_gguf_lay_out_tensors(rq_gguf_export *job, rq_error *error);

/* Stores an item as an encoding that GGUF has, whatever it had before. */
bool rq_gguf_store_as(const rq_export_plan *plan, rq_item *item, rq_encoding encoding,
                      rq_error *error);

/* Adds a source to an arrangement, with the rows or columns that these changes move. */
bool rq_gguf_arrange(rq_arrangement *arrangement, const rq_tensor *source, unsigned changes,
                     const rq_gguf_sizes *sizes, rq_arena *arena, rq_error *error);

/* Whether llama.cpp can run this tensor in blocks. `architecture` may be NULL. */
bool rq_gguf_may_quantize(const char *architecture, const rq_tensor *tensor);
