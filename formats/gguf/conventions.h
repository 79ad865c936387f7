/* How llama.cpp names and rearranges a Hugging Face model: facts that hold in both directions. */
#pragma once

#include "base/arith.h"

/* What is done to a tensor on its way into GGUF. */
typedef enum rq_gguf_change {
    RQ_GGUF_QUERY_PAIRS = 1 << 0,   /* in each head, rows i and i + D/2 become neighbours */
    RQ_GGUF_KEY_PAIRS = 1 << 1,     /* the same, for the key heads */
    RQ_GGUF_VALUE_ROWS = 1 << 2,    /* the last rows are delta-net value heads, which are tiled */
    RQ_GGUF_VALUE_HEADS = 1 << 3,   /* the same, with one row a head */
    RQ_GGUF_VALUE_COLUMNS = 1 << 4, /* the same, for columns */
    RQ_GGUF_PLUS_ONE = 1 << 5,
    RQ_GGUF_NEGATED_EXP = 1 << 6,
    RQ_GGUF_SQUEEZED = 1 << 7, /* [C, 1, K] becomes [C, K] */

    RQ_GGUF_PAIRS = RQ_GGUF_QUERY_PAIRS | RQ_GGUF_KEY_PAIRS,
    RQ_GGUF_TILED = RQ_GGUF_VALUE_ROWS | RQ_GGUF_VALUE_HEADS | RQ_GGUF_VALUE_COLUMNS,
    RQ_GGUF_MOVES = RQ_GGUF_PAIRS | RQ_GGUF_TILED,
} rq_gguf_change;

typedef struct rq_gguf_family {
    const char *architecture, *model_type, *model_class;
    bool experts, delta_net;
    unsigned changes; /* those that it makes, of all that the names below list */
} rq_gguf_family;

/* Ends with a row of zeros, as the next table does. */
extern const rq_gguf_family rq_gguf_families[];

typedef enum rq_gguf_scope {
    RQ_GGUF_GLOBAL,
    RQ_GGUF_LAYER,     /* after "blk.N." and "model.layers.N." */
    RQ_GGUF_PREDICTOR, /* after the first extra layer's "blk.N.", and "mtp." */
} rq_gguf_scope;

/* ".weight", ".bias" or nothing follows both names. */
typedef struct rq_gguf_name {
    const char *gguf, *hf;
    rq_gguf_scope scope;
    unsigned changes;
    int weight_rank; /* where it is above zero, GGUF may drop leading axes of one */
    enum { RQ_GGUF_ALWAYS, RQ_GGUF_WITH_DELTA_NET, RQ_GGUF_WITHOUT_DELTA_NET } when;
} rq_gguf_name;

extern const rq_gguf_name rq_gguf_names[];

bool rq_gguf_name_applies(const rq_gguf_name *name, const rq_gguf_family *family);

/* What follows the module's name, or NULL if this is not its weight, its bias or itself. */
const char *rq_gguf_suffix(const char *rest, const char *module);

/* A setting: its key after "ARCHITECTURE.", and in config.json. Tables end with a row of zeros. */
typedef struct rq_gguf_key {
    const char *gguf, *hf;
} rq_gguf_key;

extern const rq_gguf_key rq_gguf_common_keys[], rq_gguf_delta_net_keys[],
    rq_gguf_rope_scaling_keys[];

const char *rq_gguf_key_for(const char *hf);

/* What llama.cpp multiplies by "rope.scaling.attn_factor" under YaRN. */
double rq_gguf_yarn_gain(double factor);

/* A change to each value, and its reverse. NULL where the changes have none. */
typedef struct rq_gguf_folding {
    float (*fold)(float), (*undo)(float);
} rq_gguf_folding;

const rq_gguf_folding *rq_gguf_folding_of(unsigned changes);

/* Each is zero where the metadata does not say. */
typedef struct rq_gguf_sizes {
    size_t heads, kv_heads, head_dim;
    size_t key_heads, value_heads, value_dim; /* of the delta net */
} rq_gguf_sizes;

/* `move` is one of RQ_GGUF_MOVES. Sets order[i] to where GGUF has Hugging Face's row or column i,
 * or returns false if `count` of them do not fit the sizes. */
bool rq_gguf_order(unsigned move, const rq_gguf_sizes *sizes, size_t count, uint32_t *order);
