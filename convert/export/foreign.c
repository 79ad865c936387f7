#include "convert/export/foreign.h"

#include "model/families/others/traits.h"

bool rq_refuse_foreign_layouts(const rq_checkpoint *source, rq_error *error) {
    /* Stored names that transformers' own checkpoints never have, in any family and in this one. */
    static const char *const foreign[] = {"*.self_attn.embed_q.weight", "*.switch_glu.*",
                                          "*.experts.gate_up_proj.weight", NULL};
    const char *const *own = rq_traits_of(source->config).foreign_names;
    for (size_t i = 0; i < source->tensor_count; i++) {
        const char *name = source->tensors[i].stored.name;
        if (rq_matches_any(name, foreign) || (own && rq_matches_any(name, own)))
            return rq_fail(error,
                           "%s: %s is not laid out as transformers has it, and we cannot give it "
                           "that layout; start from the original checkpoint",
                           source->path, source->tensors[i].name);
    }
    return true;
}
