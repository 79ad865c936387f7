/* A family as llama.cpp has it. Keys are given without "ARCHITECTURE." before them. */
#pragma once

#include "model/architecture.h"
#include "model/config_reader.h"

/* A setting's key in a GGUF, and in config.json. Without the second it is passed over. */
typedef struct rq_gguf_key {
    const char *gguf, *hf;
} rq_gguf_key;

/* What a family may ask of a file that is being read. */
typedef struct rq_gguf_facts {
    const void *file;
    double (*number)(const void *file, const char *key, size_t layer);
    bool (*has_tensor)(const void *file, const char *name);
} rq_gguf_facts;

/* For the first layer, or for that one, where the key has a list. NaN if there is no such key. */
double rq_gguf_fact(const rq_gguf_facts *facts, const char *key);
double rq_gguf_fact_at(const rq_gguf_facts *facts, const char *key, size_t layer);
double rq_gguf_fact_or(const rq_gguf_facts *facts, const char *key, double usual);

static inline bool rq_gguf_holds(const rq_gguf_facts *facts, const char *tensor) {
    return facts->has_tensor(facts->file, tensor);
}

/* A key that an export writes. With `of_layer`, it is a list unless all layers agree. */
typedef struct rq_gguf_entry {
    const char *key;
    enum { RQ_GGUF_COUNT, RQ_GGUF_REAL, RQ_GGUF_FLAG } kind;
    double value;
    double (*of_layer)(const rq_layer_kind *kind);
} rq_gguf_entry;

/* They end with a row of zeros. */
typedef struct rq_gguf_entries {
    rq_gguf_entry rows[24];
} rq_gguf_entries;

void rq_gguf_add_entries(rq_gguf_entries *entries, const rq_gguf_entry *more);

typedef struct rq_gguf_family {
    const char *architecture;
    /* NULL, or a setting without which a file of that architecture is not this family's. */
    const char *telling_key;
    /* NULL, or tells the files of that architecture which hold another kind of model. */
    bool (*disowns)(const rq_gguf_facts *facts);
    unsigned changes; /* those that its converter makes, of all that the modules' names list */

    /* What llama.cpp runs in this family. It would ignore the rest. */
    bool output_bias, llama3_rope, longrope, proportional_rope, rope_axes;
    bool needs_tied_head, needs_own_head;
    size_t window_period; /* every so many layers, one is full and the others slide; 0 for none */
    bool lists_windows;   /* and any other pattern, too */
    /* NULL, or gives what else llama.cpp would refuse or run as another model, if anything. */
    const char *(*obstacle)(const rq_architecture *a);

    /* Its published models set YaRN's ramp, which llama.cpp takes from no file. So that is written
     * and read as its converter has it, where in another family it would be an obstacle. */
    bool states_yarn_ramp;
    bool predictors_are_layers; /* transformers numbers them on from the model's own */

    /* NULL, or gives its own keys. They take the place of any that all families share. */
    rq_gguf_entries (*entries)(rq_config_reader *config, const rq_architecture *a);

    /* For the config that a GGUF implies. Both may be NULL. The keys end with a row of zeros, and
     * take the place of those that all families share. The second has the last word. */
    const rq_gguf_key *keys;
    void (*complete_config)(rq_json_builder *config, const rq_gguf_facts *facts);
} rq_gguf_family;

/* These are for complete_config. The first two replace what the key has. */
void rq_config_drop(rq_json_builder *config, const char *key);
void rq_config_put(rq_json_builder *config, const char *key, double number);

/* Some families' defaults name a token that another vocabulary may lack. */
void rq_config_rule_out_usual_tokens(rq_json_builder *config);

/* Makes the config's one rope that of the full layers, and gives the sliding ones a plain one. */
void rq_config_part_ropes(rq_json_builder *config, double full_theta, double sliding_theta);
