/* All that is known of one kind of model. Each is a file in families/, and a line of its list.h. */
#pragma once

#include "model/gguf_family.h"
#include "model/modules.h"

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
