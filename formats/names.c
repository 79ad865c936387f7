#include "formats/names.h"

#include <string.h>

static const struct {
    const char *stored, *logical;
    rq_nesting nesting;
} prefixes[] = {
    {"model.language_model.", "model.", RQ_NESTED_INSIDE},
    {"language_model.model.", "model.", RQ_NESTED_OUTSIDE},
    {"language_model.lm_head.", "lm_head.", RQ_NESTED_OUTSIDE},
    {"", "", RQ_NOT_NESTED},
};

const char *rq_logical_name(rq_arena *arena, const char *stored, rq_error *error) {
    size_t i = 0;
    while (!rq_starts_with(stored, prefixes[i].stored))
        i++;
    return rq_arena_printf(arena, error, "%s%s", prefixes[i].logical,
                           stored + strlen(prefixes[i].stored));
}

const char *rq_stored_name(rq_arena *arena, const char *logical, rq_nesting nesting,
                           rq_error *error) {
    /* Other towers may share the prefix "model.". */
    static const char *const language[] = {"model.layers.*", "model.embed_tokens*",
                                           "model.norm.*",   "model.rotary_emb.*",
                                           "lm_head.*",      NULL};
    for (size_t i = 0; rq_matches_any(logical, language) && i < RQ_COUNT(prefixes); i++)
        if (prefixes[i].nesting == nesting && rq_starts_with(logical, prefixes[i].logical))
            return rq_arena_printf(arena, error, "%s%s", prefixes[i].stored,
                                   logical + strlen(prefixes[i].logical));
    return logical;
}

/* These lists have GGUF's names too, which an unknown architecture keeps. */
static const char *const embeddings[] = {
    "*embed_tokens*.weight",
    "*embedding.weight",
    "*embeddings.weight",
    "*embed_positions.weight",
    "*embed_in.weight",
    "*embed_out.weight",
    "*wte.weight",
    "*wpe.weight",
    "*lm_head.weight",
    "shared.weight",
    "output.weight",
    "*_embd.weight",
    "token_types.weight",
    RQ_PARTIAL_HEAD_NAME,
    NULL,
};

static const char *const delicate[] = {
    "*.gate.weight",      "*.router.*",         "*.shared_expert_gate.weight",
    "*.in_proj_a.weight", "*.in_proj_b.weight", "*.ffn_gate_inp*",
    "*.ssm_alpha.*",      "*.ssm_beta*",        "*.ssm_conv1d*",
    "*.shortconv.conv.*", "*_norm.weight",      NULL,
};

static const char *const buffers[] = {"*mask*", "*_min", "*_max", NULL};

/* Most weights end in ".weight"; fused experts and LSTMs spell it otherwise. */
static const char *const weights[] = {"*weight*", "*_proj", NULL};
static const char *const not_weights[] = {
    "*bias",       "*_cached", "*inv_freq", "*freqs*",    "*A_log",
    "*pos_embed*", "*_token",  "*_scale",   "*.ssm_[ad]", NULL,
};

rq_role rq_role_of(const rq_tensor *tensor) {
    const char *name = tensor->name;
    const bool weight = rq_matches_any(name, weights) ||
                        !(rq_matches_any(name, not_weights) || rq_matches_any(name, buffers));
    const bool expert = weight && (strstr(name, ".experts.") || rq_ends_with(name, "exps.weight"));
    const int rank = tensor->shape.rank;
    if (!rq_encoding_is_real(tensor->encoding) || !rq_shape_count(&tensor->shape) ||
        !(rank == 2 || (rank == 3 && expert)))
        return RQ_OTHER;
    if (!weight || rq_matches_any(name, delicate))
        return RQ_DELICATE;
    if (expert)
        return RQ_EXPERT;
    return rq_matches_any(name, embeddings) ? RQ_EMBEDDING : RQ_LINEAR;
}

bool rq_is_routed_stack(const rq_tensor *tensor) {
    static const char *const stacks[] = {"*" RQ_EXPERTS "gate_proj.weight",
                                         "*" RQ_EXPERTS "up_proj.weight",
                                         "*" RQ_EXPERTS "down_proj.weight", NULL};
    return rq_is_expert_stack(tensor) && rq_matches_any(tensor->name, stacks);
}

bool rq_may_be_infinite(const rq_tensor *tensor) {
    return rq_matches_any(tensor->name, buffers) && !rq_matches_any(tensor->name, weights);
}

static long number_before_dot(const char *text) {
    const size_t digits = strspn(text, "0123456789");
    return digits > 0 && digits <= 4 && text[digits] == '.' ? strtol(text, NULL, 10) : -1;
}

long rq_layer_of(const char *name, bool any_prefix) {
    if (!any_prefix)
        return rq_starts_with(name, RQ_LAYER_PREFIX)
                   ? number_before_dot(name + strlen(RQ_LAYER_PREFIX))
                   : -1;
    for (const char *dot = strchr(name, '.'); dot; dot = strchr(dot + 1, '.'))
        if (number_before_dot(dot + 1) >= 0)
            return number_before_dot(dot + 1);
    return -1;
}
