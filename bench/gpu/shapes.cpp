/* The config and the tensors of a model of a given shape. */
#include <cstring>
#include <map>

#include "bench/gpu/check.h"

constexpr size_t max_positions = 2304;

static bool is_gpt2(const model_shape &shape) {
    return strcmp(shape.family, "gpt2") == 0;
}

/* The caps are low enough to bend ordinary scores and logits, and the two ropes are far apart. */
static std::string settings_of(const model_shape &shape) {
    const std::string gemma = R"(, "query_pre_attn_scalar": )" + std::to_string(2 * shape.head_dim);
    if (strcmp(shape.family, "gemma2") == 0)
        return gemma + R"(, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 2)";
    if (shape.window)
        return gemma + R"(, "sliding_window_pattern": 2, "rope_local_base_freq": 20)";
    return shape.interval ? R"(, "partial_rotary_factor": 0.25)" : "";
}

static std::string config_of(const model_shape &shape) {
    const auto flag = [](bool value) { return std::string(value ? "true" : "false"); };
    std::string text = R"({"rms_norm_eps": 3e-3, "model_type": ")" + std::string(shape.family) +
                       R"(", "attention_bias": )" + flag(shape.biased) + R"(, "mlp_bias": )" +
                       flag(shape.biased) + R"(, "tie_word_embeddings": )" + flag(shape.tied) +
                       R"(, "norm_topk_prob": )" + flag(shape.mixture.renormalize);
    const std::pair<const char *, size_t> sizes[] = {
        {"max_position_embeddings", max_positions},
        {"num_hidden_layers", shape.layers},
        {"hidden_size", shape.hidden},
        {is_gpt2(shape) ? "n_inner" : "intermediate_size", shape.intermediate},
        {"num_attention_heads", shape.heads},
        {"num_key_value_heads", shape.kv_heads},
        {"head_dim", shape.head_dim},
        {"vocab_size", shape.vocabulary},
        {"num_experts", shape.mixture.experts},
        {"num_experts_per_tok", shape.mixture.routes},
        {"moe_intermediate_size", shape.mixture.width},
        {"shared_expert_intermediate_size", shape.mixture.shared_width},
        {"linear_num_key_heads", shape.delta.key_heads},
        {"linear_num_value_heads", shape.delta.value_heads},
        {"linear_key_head_dim", shape.delta.key_dim},
        {"linear_value_head_dim", shape.delta.value_dim},
        {"linear_conv_kernel_dim", shape.delta.taps},
        {"full_attention_interval", shape.interval},
        {"sliding_window", shape.window},
    };
    for (const auto &[key, size] : sizes)
        if (size)
            text += ", \"" + std::string(key) + "\": " + std::to_string(size);
    return text + settings_of(shape) + "}";
}

namespace {

struct builder {
    session &run;
    generated_checkpoint &generated;
    const model_shape &shape;
    const model_recipe &recipe;
    std::string prefix = {};
    size_t turn = 0;
    std::map<std::string, rq_tensor> latest = {}; /* of each shape and encoding */

    void add_floats(const std::string &name, const rq_shape &size, float mean,
                    float deviation = 0.25f) {
        generated.add(prefix + name, generated.store_normal(size, rq_plain_encoding(RQ_F32), mean,
                                                            deviation, SIZE_MAX));
    }

    /* A hybrid's and a Gemma's are stored less one. */
    void add_norm(const std::string &module, size_t size, float gain = 1) {
        const bool centred = shape.interval || shape.window;
        add_floats(module + ".weight", {1, {size}}, centred ? gain - 1 : gain, 0.25f * gain);
        if (is_gpt2(shape))
            add_floats(module + ".bias", {1, {size}}, 0, 0.25f * recipe.score_gain);
    }

    /* A prime number of distinct rows keeps a stack's experts apart. */
    void add_weights(const std::string &module, const rq_shape &size, const char *encoding,
                     float gain = 1) {
        rq_tensor &tensor = latest[rq_shape_label(&size).text + std::string(encoding)];
        if (!recipe.repeats || !tensor.shape.rank)
            tensor = generated.store_normal(size, encoding_named(run, encoding), 0,
                                            gain / sqrtf(float(size.dims[size.rank - 1])),
                                            recipe.repeats ? 257 : SIZE_MAX);
        generated.add(prefix + module + ".weight", tensor);
    }

    const char *next_encoding() {
        return recipe.linear[turn++ % recipe.linear.size()];
    }

    void add_linear(const std::string &module, size_t rows, size_t cols, float gain = 1) {
        add_weights(module, {2, {rows, cols}}, next_encoding(), gain);
        add_floats(module + ".bias", {1, {rows}}, 0); /* read only where the config says */
    }

    void add_attention() {
        const size_t queries = shape.heads * shape.head_dim, keys = shape.kv_heads * shape.head_dim;
        const float gain = recipe.head_gain;
        add_linear("self_attn.q_proj", queries * (shape.interval ? 2 : 1), shape.hidden,
                   recipe.score_gain / gain);
        add_linear("self_attn.k_proj", keys, shape.hidden, gain);
        add_linear("self_attn.v_proj", keys, shape.hidden, gain);
        add_linear("self_attn.o_proj", shape.hidden, queries, recipe.stream_gain / gain);
        add_norm("self_attn.q_norm", shape.head_dim);
        add_norm("self_attn.k_norm", shape.head_dim);
    }

    void add_delta_net() {
        const rq_delta_sizes &d = shape.delta;
        const size_t values = d.value_heads * d.value_dim,
                     channels = 2 * d.key_heads * d.key_dim + values;
        add_linear("linear_attn.in_proj_qkv", channels, shape.hidden);
        add_linear("linear_attn.in_proj_z", values, shape.hidden);
        add_linear("linear_attn.out_proj", shape.hidden, values);
        add_weights("linear_attn.in_proj_a", {2, {d.value_heads, shape.hidden}}, "bf16");
        add_weights("linear_attn.in_proj_b", {2, {d.value_heads, shape.hidden}}, "bf16");
        add_floats("linear_attn.conv1d.weight", {3, {channels, 1, d.taps}}, 0, 0.5f);
        add_floats("linear_attn.A_log", {1, {d.value_heads}}, -2.5f, 1); /* a long memory */
        add_floats("linear_attn.dt_bias", {1, {d.value_heads}}, 0);
        add_floats("linear_attn.norm.weight", {1, {d.value_dim}}, 1);
    }

    void add_block(const std::string &module, size_t width) {
        add_linear(module + ".gate_proj", width, shape.hidden);
        add_linear(module + ".up_proj", width, shape.hidden);
        add_linear(module + ".down_proj", shape.hidden, width, recipe.stream_gain);
    }

    void add_mixture() {
        const rq_mixture_sizes &m = shape.mixture;
        const auto add_stack = [&](const char *module, size_t rows, size_t cols) {
            add_weights(module, {3, {m.experts, rows, cols}},
                        recipe.experts ? recipe.experts : next_encoding());
        };
        add_weights("mlp.gate", {2, {m.experts, shape.hidden}}, "bf16");
        add_stack("mlp.experts.gate_proj", m.width, shape.hidden);
        add_stack("mlp.experts.up_proj", m.width, shape.hidden);
        add_stack("mlp.experts.down_proj", shape.hidden, m.width);
        if (!m.shared_width)
            return;
        add_weights("mlp.shared_expert_gate", {2, {1, shape.hidden}}, "bf16");
        add_block("mlp.shared_expert", m.shared_width);
    }

    void add_decoder() {
        add_weights("model.embed_tokens", {2, {shape.vocabulary, shape.hidden}}, recipe.ends,
                    recipe.stream_gain);
        if (!shape.tied)
            add_weights("lm_head", {2, {shape.vocabulary, shape.hidden}}, recipe.ends);
        add_norm("model.norm", shape.hidden);
        for (size_t layer = 0; layer < shape.layers; layer++) {
            prefix = "model.layers." + std::to_string(layer) + ".";
            add_norm("input_layernorm", shape.hidden);
            add_norm("post_attention_layernorm", shape.hidden, recipe.stream_gain);
            if (shape.window) {
                add_norm("pre_feedforward_layernorm", shape.hidden);
                add_norm("post_feedforward_layernorm", shape.hidden, recipe.stream_gain);
            }
            if (shape.interval && (layer + 1) % shape.interval)
                add_delta_net();
            else
                add_attention();
            if (shape.mixture.experts)
                add_mixture();
            else
                add_block("mlp", shape.intermediate);
        }
    }

    /* Its matrices are [out, in], as a reader leaves them. */
    void add_gpt2() {
        prefix = "transformer.";
        add_weights("wte", {2, {shape.vocabulary, shape.hidden}}, recipe.ends);
        add_weights("wpe", {2, {max_positions, shape.hidden}}, next_encoding());
        add_norm("ln_f", shape.hidden);
        for (size_t layer = 0; layer < shape.layers; layer++) {
            prefix = "transformer.h." + std::to_string(layer) + ".";
            add_norm("ln_1", shape.hidden);
            add_linear("attn.c_attn", 3 * shape.hidden, shape.hidden);
            add_linear("attn.c_proj", shape.hidden, shape.hidden);
            add_norm("ln_2", shape.hidden);
            add_linear("mlp.c_fc", shape.intermediate, shape.hidden);
            add_linear("mlp.c_proj", shape.hidden, shape.intermediate);
        }
    }
};

} // namespace

const rq_checkpoint *generate_model(session &run, generated_checkpoint &generated,
                                    const model_shape &shape, const model_recipe &recipe) {
    builder model = {run, generated, shape, recipe};
    is_gpt2(shape) ? model.add_gpt2() : model.add_decoder();
    return generated.finish(config_of(shape));
}
