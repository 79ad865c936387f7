#include "formats/names.h"

#include <string.h>

#include "model/config.h"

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

/* These lists have GGUF's names too, which an unknown architecture keeps. */
/* clang-format off */
static const char *const embeddings[] = {
    /* tables */
    "*embed_tokens.weight", "*embed_tokens_per_layer.weight", "*embed_tokens.[0-9]*.weight",
    "*embedding.weight", "*embeddings.weight", "*embed.weight", "*_emb.weight", "*_embd.weight",
    "*embed_positions.weight", "*embed_in.weight", "*_table.weight", "*[nw]_embedder.weight",
    "*[vw]te.weight", "*wte.*embedding", "*wpe.weight", "transformer.w.weight", "shared.weight",
    "*.shared.weight", "token_types.weight", "*_token.weight", "*.query_[0-9]*.weight",
    "*.audio.encoder.weight", "codebook_emb", "*.tok_emb",
    /* heads */
    "*lm_head.weight", "*lm_head.decoder.weight", "*.predictions.decoder.weight",
    "*embed_out.weight", "output.weight", "head.weight", "*heads.[0-9].weight", "heads",
    RQ_PARTIAL_HEAD_NAME, NULL,
};

static const char *const delicate[] = {
    /* routers */
    "*.gate.*", "*.gate_kernel", "*.mlp.gate_weight", "*router*", "*.ffn_gate_inp*",
    /* a gate, a rate or a mixing weight for each head or stream */
    "*.shared_expert_gate.weight", "*.in_proj_[ab].weight", "*.in_proj_ba.weight",
    "*.[ab]_proj.weight", "*.ssm_alpha.*", "*.ssm_beta*", "*.ssm_ba.*", "*.[fi]gate_preact.weight",
    "*.attn_sink_proj.weight", "*.weights_proj.weight", "*_coefs.weight", "*_inject_weight.weight",
    /* tables that are no weights */
    "*.ssm_conv1d*", "*.shortconv.conv.*", "*_norm.weight", "*_bias.weight",
    "*.bias_values.weight", NULL,
};

static const char *const buffers[] = {"*mask*", "*_min", "*_max", NULL};

/* Most weights end in ".weight"; fused experts and LSTMs spell it otherwise. */
static const char *const weights[] = {"*weight*", "*_proj", "*wte.*", NULL};
static const char *const not_weights[] = {
    "*bias", "*_cached", "*inv_freq", "*freqs*", "*A_log", "*.D", "*.ssm_[ad]", "*[._]scale",
    "*pos_emb*", "*embedding", "*embedding_vlm", "*[._]embed", "*.embed_avg", "*.rel_pos_[hw]",
    "*[._]ape", "*[._]token", "*[._]query", "*queries*", "*.latents", "*hc_*fn", "*_gate",
    "*.static_w", "*_proj.proj", NULL,
};

/* Elsewhere a third axis is a convolution's. */
static const char *const experts[] = {"*.experts.*", "*exps.weight", NULL};
static const char *const expert_stacks[] = {
    "*put_linear.weight", "*.moe.*_proj.weight", "*.feed_forward.*_proj", NULL,
};
static const char *const shared_stacks[] = {"*.shared_experts.*", NULL};
/* clang-format on */

rq_role rq_role_of(const rq_tensor *tensor) {
    const char *name = tensor->name;
    const int rank = tensor->shape.rank;
    if (!rq_encoding_is_real(tensor->encoding) || !rq_shape_count(&tensor->shape) || rank < 2 ||
        rank > 3)
        return RQ_OTHER;
    const bool weight = rq_matches_any(name, weights) ||
                        !(rq_matches_any(name, not_weights) || rq_matches_any(name, buffers));
    const bool expert =
        rq_matches_any(name, experts) || (rank == 3 && rq_matches_any(name, expert_stacks));
    if (rank == 3 && !(weight && (expert || rq_matches_any(name, shared_stacks))))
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
