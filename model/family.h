/* All that is known of one kind of model. Each is a file in families/, and a line of its list.h. */
#pragma once

#include "model/architecture.h"
#include "model/config_reader.h"
#include "model/modules.h"

/* A setting: its key in a GGUF after "ARCHITECTURE.", and in config.json. */
typedef struct rq_gguf_key {
    const char *gguf, *hf;
} rq_gguf_key;

/* A family as llama.cpp has it. */
typedef struct rq_gguf_family {
    const char *architecture;
    /* NULL, or a setting without which a file of that architecture is not this family's. */
    const char *telling_key;
    unsigned changes; /* those that its converter makes, of all that the modules' names list */

    /* What llama.cpp runs in this family. It would ignore the rest. */
    bool output_bias, llama3_rope;
    bool needs_tied_head;
    size_t window_period; /* every so many layers, one is full and the others slide; 0 for none */
    /* NULL, or gives what else llama.cpp would refuse or run as another model, if anything. */
    const char *(*obstacle)(const rq_architecture *a);

    /* For the config that a GGUF implies. Both may be NULL. The keys end with a row of zeros, and
     * come before those that all families share. */
    const rq_gguf_key *keys;
    void (*complete_config)(rq_json_builder *config);
} rq_gguf_family;

struct rq_family {
    const char *model_type;
    const char *wrapper; /* NULL, or the model_type of a multimodal model around it */
    const char *synonym; /* NULL, or a third party's name for it */
    const char *tried;   /* NULL, or a published model that has been run */
    /* transformers' classes: the language model's, patterns for others that have a head, and the
     * one that has none. */
    const char *model_class, *other_classes[3], *base_class;

    const rq_naming *naming;
    bool ties_embeddings; /* unless the config says otherwise */
    bool reads_per_layer_config;
    size_t spare_tokens; /* that its tokenizers have past the embedding's rows */
    const char *activation_key;
    rq_activation activation;

    /* The first reads what decides which tensors there are, and their shapes, and the second the
     * rest. Both are NULL in a family that does not run. */
    void (*read_structure)(rq_config_reader *config, rq_architecture *a);
    void (*read_arithmetic)(rq_config_reader *config, rq_architecture *a);

    rq_gguf_family gguf;
    const struct rq_traits *traits; /* may be NULL; see families/others/traits.h */
};

/* Ends with NULL. */
extern const rq_family *const rq_families[];

/* Of the language model, or NULL where no family claims it. `config` may be NULL. */
const rq_family *rq_family_of(const cJSON *config);

/* The family's, and otherwise Llama's, which most models follow. */
const rq_naming *rq_naming_of(const cJSON *config);

/* The language model's `model_type`, or NULL. */
const char *rq_config_architecture(const cJSON *config);

/* A multimodal config may say so at either level. */
bool rq_config_ties_embeddings(const cJSON *config);
