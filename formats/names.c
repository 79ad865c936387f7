#include "formats/names.h"

#include <string.h>

#include "model/config.h"
#include "model/families/generic.h"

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
    /* Inside, the other towers share the prefix "model.". */
    static const char *const language[] = {"model.layers.*",        "model.embed_tokens*",
                                           "model.norm.*",          "model.rotary_emb.*",
                                           "model.per_layer_*",     "model.embedding_norm.*",
                                           "model.altup_*",         "model.hyper_connection_*",
                                           "model.[de][en]coder.*", "model.shared.*",
                                           "model.model.*",         NULL};
    if (nesting == RQ_NESTED_INSIDE ? !rq_matches_any(logical, language)
                                    : rq_starts_with(logical, "model.mm_projector."))
        return logical;
    for (size_t i = 0; nesting != RQ_NOT_NESTED && i < RQ_COUNT(prefixes); i++)
        if (prefixes[i].nesting == nesting && rq_starts_with(logical, prefixes[i].logical))
            return rq_arena_printf(arena, error, "%s%s", prefixes[i].stored,
                                   logical + strlen(prefixes[i].logical));
    return logical;
}

rq_role rq_role_of(const rq_tensor *tensor) {
    const int rank = tensor->shape.rank;
    if (!rq_encoding_is_real(tensor->encoding) || !rq_shape_count(&tensor->shape) || rank < 2 ||
        rank > 3)
        return RQ_OTHER;
    const rq_role role = rq_module_role(tensor->module);
    const bool is_weight = tensor->module && rq_ends_with(tensor->name, ".weight");
    return is_weight && (rank == 3) == (role == RQ_EXPERT) && role != RQ_OTHER
               ? role
               : rq_generic_role(tensor->name, rank);
}

bool rq_is_routed_stack(const rq_tensor *tensor) {
    static const char *const stacks[] = {"*" RQ_EXPERTS "gate_proj.weight",
                                         "*" RQ_EXPERTS "up_proj.weight",
                                         "*" RQ_EXPERTS "down_proj.weight", NULL};
    return rq_is_expert_stack(tensor) && rq_matches_any(tensor->name, stacks);
}

/* A model that no quantizer has touched has learned weights of these names. */
bool rq_is_activation_scale(const rq_checkpoint *source, const rq_tensor *tensor) {
    static const char *const scales[] = {
        "*[._]input_scale",      "*[._]input_zero_point",  "*[._]input_global_scale",
        "*[._]activation_scale", "*_proj.output_scale",    "*_proj.output_zero_point",
        "*attn.[qkv]_scale",     "*attn.[qkv]_zero_point", "*_proj.[qkv]_scale",
        "*attn.kv_scale",        "*attn.prob_scale",       NULL};
    return rq_matches_any(tensor->name, scales) &&
           (rq_config_get(source->config, "quantization_config") ||
            rq_json_get(source->config, "compression_config") ||
            rq_names_contain(&source->side_files, "hf_quant_config.json"));
}

bool rq_may_be_infinite(const rq_tensor *tensor) {
    return rq_is_buffer(tensor->name);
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
