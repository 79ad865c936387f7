/* The job that a tensor has in its model, and how a family's names say so. */
#pragma once

#include "base/text.h"

typedef enum rq_module {
    RQ_NO_MODULE,

    RQ_TOKEN_TABLE,
    RQ_POSITION_TABLE,
    RQ_LAYER_INPUT_TABLE, /* these three make each layer's input: see rq_embedding */
    RQ_LAYER_INPUT_PROJECTION,
    RQ_LAYER_INPUT_NORM,
    RQ_FINAL_NORM,
    RQ_HEAD,

    /* In a layer. A delta net takes attention's place and its norm. */
    RQ_ATTENTION_NORM,
    RQ_QUERY,
    RQ_KEY,
    RQ_VALUE,
    RQ_QUERY_KEY_VALUE, /* the rows of those three, in one tensor */
    RQ_QUERY_NORM,
    RQ_KEY_NORM,
    RQ_ATTENTION_OUTPUT,
    RQ_ATTENTION_POST_NORM,
    RQ_SINKS,

    RQ_QUERY_DOWN, /* latent attention's */
    RQ_QUERY_DOWN_NORM,
    RQ_QUERY_UP,
    RQ_LATENT_DOWN, /* the latent's rows, then the shared key's */
    RQ_LATENT_NORM,
    RQ_LATENT_UP,   /* for each head, its keys' rows and then its values' */
    RQ_LATENT_KEYS, /* its two parts in a GGUF, where each head's keys are transposed */
    RQ_LATENT_VALUES,

    RQ_DELTA_QKV,
    RQ_DELTA_Z,
    RQ_DELTA_A,
    RQ_DELTA_B,
    RQ_DELTA_QKVZ, /* for each key head, its query, its key, its values and their z */
    RQ_DELTA_BA,   /* for each key head, its value heads' b and then their a */
    RQ_DELTA_CONVOLUTION,
    RQ_DELTA_LOG_RATE,
    RQ_DELTA_STEP_BIAS,
    RQ_DELTA_NORM,
    RQ_DELTA_OUTPUT,

    RQ_FEED_FORWARD_NORM,
    RQ_GATE,
    RQ_UP,
    RQ_GATE_UP, /* the rows of those two */
    RQ_DOWN,
    RQ_FEED_FORWARD_POST_NORM,

    RQ_ROUTER,
    RQ_ROUTER_NORM,
    RQ_CHOICE_BIAS,
    RQ_EXPERT_SCALES,
    RQ_EXPERTS_GATE,
    RQ_EXPERTS_UP,
    RQ_EXPERTS_GATE_UP,
    RQ_EXPERTS_DOWN,
    RQ_EXPERTS_GATE_UP_BIAS,
    RQ_EXPERTS_DOWN_BIAS,
    RQ_EXPERTS_NORM, /* these three only in a mixture that is beside a dense block */
    RQ_EXPERTS_POST_NORM,
    RQ_SHARED_POST_NORM,
    RQ_SHARED_ROUTER,
    RQ_SHARED_GATE,
    RQ_SHARED_UP,
    RQ_SHARED_DOWN,

    RQ_LAYER_INPUT_GATE, /* see rq_layer_end */
    RQ_LAYER_INPUT_OUTPUT,
    RQ_LAYER_INPUT_POST_NORM,
    RQ_LAYER_SCALE,

    /* For multi-token prediction, which is carried and not run. */
    RQ_PREDICTOR_INPUT,
    RQ_PREDICTOR_TOKEN_NORM,
    RQ_PREDICTOR_STREAM_NORM,
    RQ_PREDICTOR_FINAL_NORM,

    RQ_MODULE_COUNT
} rq_module;

static inline bool rq_module_is_predictor(rq_module module) {
    return module >= RQ_PREDICTOR_INPUT;
}

static inline bool rq_module_is_in_layer(rq_module module) {
    return module >= RQ_ATTENTION_NORM && !rq_module_is_predictor(module);
}

/* Its first axis has an entry for each routed expert. */
static inline bool rq_module_is_by_expert(rq_module module) {
    return module >= RQ_ROUTER && module <= RQ_EXPERTS_DOWN_BIAS && module != RQ_ROUTER_NORM;
}

/* What presets and exports need to know of a tensor. */
typedef enum rq_role {
    RQ_LINEAR,    /* a matrix, or a stack of shared experts' */
    RQ_EXPERT,    /* a routed expert's matrix, or a stack of them */
    RQ_EMBEDDING, /* or the head */
    RQ_DELICATE,  /* a matrix that presets keep: a router, a gate, a table that is no weight */
    RQ_OTHER,     /* not a matrix of real numbers, so never quantized */
} rq_role;

/* Of its weight. */
rq_role rq_module_role(rq_module module);

/* What llama.cpp's converter does to a tensor on its way into GGUF. */
typedef enum rq_gguf_change {
    RQ_GGUF_QUERY_PAIRS = 1 << 0,   /* in each head, rows i and i + D/2 become neighbours */
    RQ_GGUF_KEY_PAIRS = 1 << 1,     /* the same, for the key heads */
    RQ_GGUF_VALUE_ROWS = 1 << 2,    /* the last rows are delta-net value heads, which are tiled */
    RQ_GGUF_VALUE_HEADS = 1 << 3,   /* the same, with one row a head */
    RQ_GGUF_VALUE_COLUMNS = 1 << 4, /* the same, for columns */
    RQ_GGUF_PLUS_ONE = 1 << 5,
    RQ_GGUF_NEGATED_EXP = 1 << 6,
    RQ_GGUF_SQUEEZED = 1 << 7, /* [C, 1, K] becomes [C, K] */
    RQ_GGUF_PARTED = 1 << 8,   /* it becomes two tensors: see formats/gguf/parts.h */

    RQ_GGUF_PAIRS = RQ_GGUF_QUERY_PAIRS | RQ_GGUF_KEY_PAIRS,
    RQ_GGUF_TILED = RQ_GGUF_VALUE_ROWS | RQ_GGUF_VALUE_HEADS | RQ_GGUF_VALUE_COLUMNS,
    RQ_GGUF_MOVES = RQ_GGUF_PAIRS | RQ_GGUF_TILED,
} rq_gguf_change;

/* Each is without its prefix and layer. ".weight", ".bias" or nothing follows. GGUF's has its own
 * ending where transformers' has none. */
typedef struct rq_module_names {
    const char *hf, *gguf;
    unsigned changes;   /* in a family that makes them */
    const char *ollama; /* where that is not GGUF's */
} rq_module_names;

typedef struct rq_naming {
    const char *prefix;   /* before all but the head */
    const char *layers;   /* between that and a layer's number */
    bool alternates;      /* RQ_EXPERTS_GATE_UP has a gate's row, then an up row, and so on */
    bool may_lack_prefix; /* as it does when the model is saved without a head */
    rq_module_names modules[RQ_MODULE_COUNT];
    const struct rq_naming *base; /* NULL, or what names the modules that this leaves out */
} rq_naming;

/* A tensor's name, taken apart. */
typedef struct rq_address {
    rq_module module;
    size_t layer;
    const char *suffix;
} rq_address;

/* NULL for a module that the family lacks. */
const rq_module_names *rq_names_of(const rq_naming *naming, rq_module module);

/* What follows the module's name in `rest`, or NULL if that is not its weight, its bias or itself.
 */
const char *rq_module_suffix(const char *rest, const char *module);

/* RQ_NO_MODULE where the name is none of the family's. */
rq_address rq_parse_name(const rq_naming *naming, const char *name);

rq_label rq_name_at(const rq_naming *naming, rq_address address);

/* The same place in a GGUF. */
rq_label rq_gguf_name_at(const rq_naming *naming, rq_address address);
