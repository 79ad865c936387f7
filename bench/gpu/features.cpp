/* DeepSeek-V3, Gemma 4, gpt-oss and OLMo, which between them have all that the other families lack:
 * latents, wide heads, borrowed keys, layers' inputs, sinks, raw inputs and more kinds of mixture.
 */
#include "bench/gpu/check.h"

static const model_recipe varied = {
    {"int8:g32", "int4:g32", "fp8", "bf16", "f16", "int5", "unary", "f32"}, "int8", false};

static void check_latents(session &run, size_t tokens) {
    const model_shape shape = {"deepseek_v3", "deepseek_v3", 2, 43, 33, 3, 3, 0, 67, true};
    const model_shape grouped = shape.with(
        R"("q_lora_rank": 21, "kv_lora_rank": 27, "qk_nope_head_dim": 11, "qk_rope_head_dim": 6,
           "v_head_dim": 13, "first_k_dense_replace": 0, "n_group": 2, "topk_group": 2)");
    check_model(run, grouped.routed(4, 4, 19), varied, 35, tokens);
    check_placements(run, grouped.routed(8, 2, 19), varied, 16);
    check_parts(run, grouped.routed(4, 4, 19), 6);

    const model_shape wide = model_shape{"wide latent", "deepseek_v3", 1, 40, 9, 9, 9, 0, 31}.with(
        R"("q_lora_rank": null, "qk_nope_head_dim": 3, "v_head_dim": 5, "rope_interleave": false)");
    check_model(run, wide, {{"int8"}, "bf16", false}, 5, run.quick ? 12 : tokens);
    check_parts(run, wide, 3);
}

static void check_gemma4(session &run, size_t tokens) {
    const std::string ropes = R"("rope_parameters": {"sliding_attention": {"rope_theta": 20},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25,
                           "rope_theta": 1e4}}, )";
    const std::string lending = ropes + R"("global_head_dim": 40, "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention",
                        "full_attention"], "use_double_wide_mlp": true,
        "hidden_size_per_layer_input": 11, "vocab_size_per_layer_input": 67)";
    const std::string routing = ropes + R"("enable_moe_block": true, "attention_k_eq_v": true,
        "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0)";

    const model_shape small = {"gemma4", "gemma4_text", 4, 43, 17, 4, 2, 10, 67, false, true};
    check_model(run, small.sliding(5).with(lending.c_str()), varied, 35, tokens);
    check_parts(run, small.sliding(3).with(lending.c_str()), 6);

    /* Its last layer has heads of 512. */
    const model_shape large =
        model_shape{"gemma4 mixture", "gemma4_text", 2, 43, 33, 2, 2, 22, 67}.sliding(37).with(
            routing.c_str());
    check_model(run, large.routed(2, 2, 19), varied, 6, tokens);
    check_placements(run, large.routed(7, 2, 19), varied, 12);
    check_parts(run, large.routed(2, 2, 19), 4);
}

static void check_gpt_oss(session &run, size_t tokens) {
    const model_shape shape =
        model_shape{"gpt_oss", "gpt_oss", 2, 96, 32, 4, 2, 22, 67, true}.sliding(5).with(
            R"("swiglu_limit": 1.5, "rope_scaling": {"rope_type": "yarn", "factor": 8,
               "original_max_position_embeddings": 64})");
    const model_recipe packed = {{"bf16"}, "bf16", false, "mxfp4"};
    check_model(run, shape.routed(2, 2, 32), packed, 35, tokens);
    check_placements(run, shape.routed(7, 2, 32), packed, 12);
    model_shape ragged = shape;
    ragged.name = "ragged gpt_oss", ragged.hidden = 43, ragged.intermediate = 19;
    check_model(run, ragged.routed(2, 2, 19), varied, 6, 40);
    check_parts(run, ragged.routed(2, 2, 19), 6);
}

/* No weights bound OLMo's values. A head that is odd or wide takes the plain kernels in any family.
 */
static void check_unbounded(session &run, size_t tokens) {
    const model_shape olmo = {"olmo2", "olmo2", 2, 43, 33, 4, 2, 22, 67, true};
    check_model(run, olmo, varied, 35, tokens);
    check_parts(run, olmo, 6);
    for (const auto &[name, gain] :
         {std::pair{"raw values above f16", 1e7f}, {"raw values below f16", 1e-7f}})
        check_model(run, {name, "olmo2", 1, 40, 9, 2, 1, 8, 31},
                    {{"bf16"}, "bf16", false, nullptr, gain}, 9, 18);
    check_model(run, {"a raw stream above f16", "olmo2", 2, 40, 9, 2, 1, 8, 31},
                {{"bf16"}, "bf16", false, nullptr, 1, 1, 1e5f}, 9, 18);
    check_huge_scores(run, {"huge scores of wide heads", "llama", 1, 40, 9, 2, 1, 258, 31});
    const model_recipe plain = {{"int8"}, "bf16", false};
    check_model(run, model_shape{"capped wide heads", "gemma2", 1, 24, 9, 2, 1, 258, 31}.sliding(7),
                plain, 9, 18);
    check_model(
        run,
        model_shape{"gated odd heads", "qwen3_5", 1, 24, 9, 2, 1, 17, 31}.hybrid(1, 1, 8, 8, 2, 1),
        plain, 9, 40);
}

/* Published widths, with fewer experts and a small vocabulary, for the reference's sake. */
static void check_real_widths(session &run) {
    const model_recipe recipe = {{"int8"}, "int8", true, "mxfp4"};
    const model_shape real[] = {
        model_shape{"DeepSeek-V3 layer", "deepseek_v3", 1, 7168, 0, 128, 128, 0, 250}
            .routed(16, 8, 2048)
            .with(R"("first_k_dense_replace": 0)"),
        model_shape{"gpt-oss layer", "gpt_oss", 1, 2880, 2880, 64, 8, 64, 250, true}
            .routed(16, 4, 2880)
            .with(R"("rope_scaling": {"rope_type": "yarn", "factor": 32,
                     "original_max_position_embeddings": 72})"),
        model_shape{"Gemma 4 layer", "gemma4_text", 1, 2560, 10240, 8, 2, 256, 250}.with(
            R"("rope_parameters": {"full_attention": {"rope_theta": 1e6}},
               "vocab_size_per_layer_input": 250)"),
        {"OLMo 2 7B layer", "olmo2", 1, 4096, 11008, 32, 32, 128, 250},
    };
    for (const model_shape &shape : real)
        check_model(run, shape, recipe, 200, 200);
}

void check_features(session &run) {
    for (const auto check : {check_latents, check_gemma4, check_gpt_oss, check_unbounded})
        check(run, run.quick ? 45 : 2300);
    if (!run.quick)
        check_real_widths(run);
}
