#include "model/families/generic.h"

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
    "lm_head_cand.weight", NULL,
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

rq_role rq_generic_role(const char *name, int rank) {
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

bool rq_is_buffer(const char *name) {
    return rq_matches_any(name, buffers) && !rq_matches_any(name, weights);
}
