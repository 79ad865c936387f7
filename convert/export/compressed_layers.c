/* Which tensors are in the language model's layers, where transformers takes codes. */
#include <fnmatch.h>
#include <string.h>

#include "convert/export/compressed.h"
#include "formats/names.h"

const char *rq_after_language_prefix(const char *name) {
    static const char *const prefixes[] = {"model.", "language_model.", "text_model.", "llm.",
                                           "backbone."};
    for (size_t i = 0; i < RQ_COUNT(prefixes); i++)
        if (rq_starts_with(name, prefixes[i]))
            return rq_after_language_prefix(name + strlen(prefixes[i]));
    return name;
}

bool rq_has_towers(const rq_checkpoint *source) {
    return rq_json_get(source->config, "text_config") ||
           rq_json_get(source->config, "vision_config");
}

bool rq_is_in_layer(const rq_checkpoint *source, const rq_tensor *tensor) {
    /* The pattern rules out a numbered module, as in lm_heads.0.weight. */
    if (!rq_has_towers(source))
        return rq_layer_of(tensor->name, true) >= 0 && fnmatch("*[0-9].*.*", tensor->name, 0) == 0;
    const char *rest = rq_after_language_prefix(tensor->name);
    return rest != tensor->name && rq_starts_with(rest, "layers.");
}

bool rq_may_have_codes(const rq_checkpoint *source, const rq_tensor *tensor) {
    const char *excepted = rq_compressed_family_of(source->config)->floats;
    const rq_role role = rq_role_of(tensor);
    if (!rq_is_in_layer(source, tensor) || tensor->stored.transposed ||
        !rq_ends_with(tensor->name, ".weight") ||
        rq_matches_any(tensor->name, (const char *[]){excepted, NULL}))
        return false;
    if (tensor->shape.rank == 2)
        return role == RQ_LINEAR || role == RQ_EXPERT;
    return rq_is_routed_stack(tensor) ||
           (role == RQ_EXPERT && tensor->stored.share == RQ_BY_EXPERT);
}

bool rq_is_stored_singly(const rq_tensor *tensor) {
    return rq_role_of(tensor) == RQ_EXPERT &&
           (tensor->shape.rank != 3 || tensor->stored.share == RQ_BY_EXPERT);
}
