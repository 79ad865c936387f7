#include "convert/export/foreign.h"

#include "model/config.h"

/* In each family, stored names that transformers' own checkpoints never have. */
static const struct {
    const char *families[4], *names[4];
} signs[] = {
    {{"*"}, {"*.self_attn.embed_q.weight", "*.switch_glu.*", "*.experts.gate_up_proj.weight"}},
    {{"dbrx"}, {"*.experts.0.v1.weight"}},
    {{"gpt2", "gptj", "gpt_neox"}, {"model.h.*"}},
    {{"gpt_oss", "llama4*", "granitemoe*"}, {"*.experts.*gate_proj.weight"}},
    {{"granitemoehybrid"}, {"*.mlp.gate_proj.weight"}},
    {{"kimi_linear"}, {"*.mlp.experts.*.gate_proj.weight"}},
    {{"laguna"}, {"*.mlp.gate.proj.weight"}},
    {{"lfm2_moe"}, {"*.feed_forward.gate_proj.weight"}},
    {{"muse_spark*"}, {"*.add_attn_alpha"}},
    {{"nemotron_h"}, {"*.experts.fc1.weight"}},
};

bool rq_refuse_foreign_layouts(const rq_checkpoint *source, rq_error *error) {
    const char *family = rq_config_architecture(source->config);
    for (size_t i = 0; i < RQ_COUNT(signs); i++) {
        if (!rq_matches_any(family ? family : "", signs[i].families))
            continue;
        for (size_t j = 0; j < source->tensor_count; j++)
            if (rq_matches_any(source->tensors[j].stored.name, signs[i].names))
                return rq_fail(error,
                               "%s: %s is not laid out as transformers has it, and we cannot give "
                               "it that layout; start from the original checkpoint",
                               source->path, source->tensors[j].name);
    }
    return true;
}
