/* What the parts of the comparison share. Most of them describe each side as JSON, in one spelling
 * whatever its format, and then name where the two descriptions differ. */
#pragma once

#include "runtime/model.h"
#include "text/tokenizer/tokenizer.h"
#include "verify/report.h"

enum { RQ_MODEL, RQ_SOURCE, RQ_SIDES };

typedef struct rq_compared {
    const rq_checkpoint *checkpoint;
    rq_side_source files;
    bool from_gguf;          /* so that it has only the settings which a GGUF can hold */
    bool language_only;      /* its format leaves out other towers */
    bool has_tokenizer;      /* of any kind */
    rq_tokenizer *tokenizer; /* NULL unless it is one that we run; the sides may share one */
    rq_model *running;       /* NULL unless it runs */
} rq_compared;

typedef struct rq_comparison {
    rq_report *report;
    rq_compared sides[RQ_SIDES];
    bool across_gguf; /* either side is from one */
    bool both_gguf;   /* and here both are one still */
    rq_arena arena;
} rq_comparison;

/* The parts. The tokenizers come first, since they are opened there. */
typedef bool rq_comparer(rq_comparison *comparison, rq_error *error);
rq_comparer rq_compare_tokenizers, rq_compare_configs, rq_compare_templates, rq_compare_stops,
    rq_compare_sampling, rq_compare_pooling, rq_compare_other_files;

/* How two documents are compared. Of the lists of patterns, either may be NULL. */
typedef struct rq_json_rules {
    const char *check, *file;   /* for the failures */
    const char *const *ignored; /* keys, at any depth */
    const char *const *only;    /* keys at the top */
    bool may_lack[RQ_SIDES]; /* a key that this side lacks is then not measured, and no failure */
} rq_json_rules;

/* differences.c. Either document may be NULL, and an absent key is the same as a null. */
bool rq_compare_json(rq_comparison *comparison, const rq_json_rules *rules, const cJSON *model,
                     const cJSON *source, rq_error *error);

/* Has `describe` fill in a document for each side, and compares those. */
typedef bool rq_describer(rq_comparison *comparison, const rq_compared *side, rq_json_builder *json,
                          rq_error *error);
bool rq_compare_descriptions(rq_comparison *comparison, const rq_json_rules *rules,
                             rq_describer *describe, rq_error *error);

/* For describers: sets the key to a copy of `value`, unless that is NULL. */
void rq_describe_as(rq_json_builder *json, cJSON *parent, const char *key, const cJSON *value);

/* files.c: whether both sides have the same bytes under this name, or neither has the file. */
bool rq_have_same_file(rq_comparison *comparison, const char *name, bool *same, rq_error *error);
/* A file that one of them lacks is a failure. JSON is compared by its values. */
bool rq_compare_file(rq_comparison *comparison, const char *name, const char *check,
                     rq_error *error);

/* tokenizer.c */
bool rq_is_tokenizer_file(const char *name);

/* metadata.c: for two GGUFs of a kind that we do not translate. */
rq_describer rq_describe_gguf_architecture, rq_describe_gguf_tokenizer;
/* For a GGUF whose tokenizer we do not run, against one that we do. */
rq_comparer rq_compare_gguf_vocabulary;

/* config_running.c: both sides must run. */
rq_comparer rq_compare_running;
/* config_keys.c: `only` is as in the rules. */
bool rq_compare_config_keys(rq_comparison *comparison, const char *const *only, rq_error *error);
