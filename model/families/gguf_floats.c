#include "model/families/gguf_floats.h"

#include "base/arith.h"

/* clang-format off */
static const char *const everywhere[] = {
    /* norms, routers and gates */
    "*_norm.weight*", "*ffn_gate_inp.weight*", "*ffn_gate_tid2eid.weight*", "*engram_gate.weight*",
    "*indexer.[kq]_proj.weight*", "*altup*", "*laurel*", "*per_layer_model_proj*",
    /* positions */
    "position_embd.weight", "token_types.weight", "*attn_rel_b.weight*", "*.position_embd*",
    "*.rel_pos*", "*sam.pos_embd*",
    /* convolutions */
    "*ssm_conv1d*", "*shortconv.conv.weight*", "*conv2d_spatial.weight*", "*conv_dw*", "a.conv1d.*",
    "*.patch_embd*", "*.patch_merger*", "*sam.neck.*", "*sam.net_*",
    /* RWKV's mixes */
    "*time_mix_first.weight*", "*time_mix_[wva][012].weight*", "*time_mix_g[12].weight*",
    "*time_mix_decay_w[12].weight*", "*time_mix_lerp_fused.weight*",
    /* codebooks */
    "a.gen.wav.quant.*", "*a.rvq.codebook*", "*mm.a.code_embd*", NULL,
};

static const struct {
    const char *architectures[3], *names[10];
} in_some[] = {
    {{"glm5-next", "kimi-k31"}, {"*indexer.attn_q_b*", "*indexer.attn_k*", "*indexer.proj*"}},
    {{"glm5-next"}, {"*hc_*", "*indexer_compressor_gate*", "*indexer_compressor_ape*",
                     "*ssm_[fg]_[ab].weight*", "*ssm_beta.weight*", "*attn_kv_a_mqa.weight*",
                     "*attn_[kv]_b.weight*"}},
    {{"inkling2", "inkling2_loop"}, {"*_conv.weight*", "*_clip.weight*", "*_res_query.weight*",
                                     "*attn_rel_bias.weight*", "*.loop_*"}},
    {{"limite"}, {"*attn_gate.weight*", "*attn_ve_gate.weight*", "*mudd_*"}},
    {{"metis16"}, {"depth_mem_*", "cont_*", "*stream_embd*", "*attn_pass_lora*", "*ffn_exp_embd*",
                   "*hc_*"}},
    {{"vllm-decision2"}, {"decision.*"}},
    {{"xing4_0"}, {"*hc_*"}},
    {{"zaya1"}, {"*ffn_router_*", "*cca_conv_grp*"}},
};
/* clang-format on */

bool rq_gguf_keeps_floats(const char *architecture, const char *name) {
    if (!rq_ends_with(name, "weight") || rq_matches_any(name, everywhere))
        return true;
    for (size_t i = 0; architecture && i < RQ_COUNT(in_some); i++)
        if (rq_matches_any(architecture, in_some[i].architectures) &&
            rq_matches_any(name, in_some[i].names))
            return true;
    return false;
}
