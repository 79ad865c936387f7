/* What the parts of the compressed-tensors export share. */
#pragma once

#include "convert/export/config.h"
#include "model/families/others/traits.h"

typedef struct rq_scheme {
    enum {
        RQ_SCHEME_FLOATS,
        RQ_SCHEME_INTEGERS,
        RQ_SCHEME_ZERO_POINTS,
        RQ_SCHEME_FP8_BLOCKS,
        RQ_SCHEME_FP8_ROWS,
        RQ_SCHEME_NVFP4,
        RQ_SCHEME_MXFP4,
    } kind;
    unsigned bits, group; /* the second is 0 for FP8 */
} rq_scheme;

static inline bool rq_scheme_equal(rq_scheme a, rq_scheme b) {
    return a.kind == b.kind && a.bits == b.bits && a.group == b.group;
}

/* compressed_layers.c: whether the language model is one of several towers. */
bool rq_has_towers(const rq_checkpoint *source);

/* What follows the prefixes under which engines keep such a language model, and a pattern for them.
 */
const char *rq_after_language_prefix(const char *name);
#define RQ_LANGUAGE_PREFIX "((model|language_model|text_model|llm|backbone)\\.)+"

/* Whether a tensor is of a module within a numbered layer, and not in another tower. No other has
 * codes: heads are often tied, and engines build some towers only with floats. */
bool rq_is_in_layer(const rq_checkpoint *source, const rq_tensor *tensor);

/* Codes belong to linear layers. */
bool rq_may_have_codes(const rq_checkpoint *source, const rq_tensor *tensor);

/* Whether it is of routed experts, each of which has a tensor of its own in the source. */
bool rq_is_stored_singly(const rq_tensor *tensor);

/* compressed_schemes.c: gives one for each of the source's tensors, such that the engines load
 * them together, or refuses the model. */
const rq_scheme *rq_choose_schemes(const rq_export_plan *plan, rq_error *error);

/* compressed_config.c: adds the quantization_config, unless all are floats. */
bool rq_describe_schemes(rq_config_edit *edit, const rq_export_plan *plan, const rq_scheme *schemes,
                         rq_error *error);
