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
    if (shape.settings)
        return std::string(", ") + shape.settings;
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
        {"max_position_embeddings", rq_max(shape.positions, max_positions)},
        {"num_hidden_layers", shape.layers},
        {"hidden_size", shape.hidden},
        {is_gpt2(shape) ? "n_inner" : "intermediate_size", shape.intermediate},
        {"num_attention_heads", shape.heads},
        {"num_key_value_heads", shape.kv_heads},
        {"head_dim", shape.head_dim},
        {"vocab_size", shape.vocabulary},
        {"num_experts", shape.mixture.experts},
        {"num_local_experts", shape.mixture.experts},
        {"num_experts_per_tok", shape.mixture.routes},
        {"top_k_experts", shape.mixture.routes},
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
    const rq_architecture &a;
    std::string prefix = {};
    size_t turn = 0;
    std::map<std::string, rq_tensor> latest = {}; /* of each shape and encoding */

    void add_floats(const std::string &name, const rq_shape &size, float mean,
                    float deviation = 0.25f) {
        generated.add(prefix + name, generated.store_normal(size, rq_plain_encoding(RQ_F32), mean,
                                                            deviation, SIZE_MAX));
    }

    void add_norm(const std::string &module, size_t size, float gain = 1) {
        add_floats(module + ".weight", {1, {size}}, a.centred_norms ? gain - 1 : gain,
                   0.25f * gain);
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

    void add_attention(rq_heads kv) {
        const size_t queries = shape.heads * kv.dim, keys = kv.count * kv.dim;
        const float gain = recipe.head_gain;
        add_linear("self_attn.q_proj", queries * (shape.interval ? 2 : 1), shape.hidden,
                   recipe.score_gain / gain);
        add_linear("self_attn.k_proj", keys, shape.hidden, gain);
        add_linear("self_attn.v_proj", keys, shape.hidden, gain);
        add_linear("self_attn.o_proj", shape.hidden, queries, recipe.stream_gain / gain);
        /* Where scores have no scale, a trained model's norms take its place. */
        add_norm("self_attn.q_norm", a.whole_norms ? queries : kv.dim,
                 a.attention_scale == 1 ? 1 / sqrtf(float(kv.dim)) : 1);
        add_norm("self_attn.k_norm", a.whole_norms ? keys : kv.dim);
        if (a.sinks)
            add_floats("self_attn.sinks", {1, {shape.heads}}, 1, 1);
    }

    void add_latent_attention() {
        const rq_latent_sizes &l = a.latent;
        const size_t queries = shape.heads * (l.plain_dim + l.rope_dim);
        if (l.query_rank) {
            add_linear("self_attn.q_a_proj", l.query_rank, shape.hidden);
            add_norm("self_attn.q_a_layernorm", l.query_rank);
            add_linear("self_attn.q_b_proj", queries, l.query_rank);
        } else {
            add_linear("self_attn.q_proj", queries, shape.hidden);
        }
        add_linear("self_attn.kv_a_proj_with_mqa", a.head_dim, shape.hidden);
        add_norm("self_attn.kv_a_layernorm", l.rank);
        add_linear("self_attn.kv_b_proj", shape.heads * (l.plain_dim + l.value_dim), l.rank);
        add_linear("self_attn.o_proj", shape.hidden, shape.heads * l.value_dim);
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

    void add_stack(const char *module, size_t rows, size_t cols) {
        add_weights(module, {3, {a.mixture.experts, rows, cols}},
                    recipe.experts ? recipe.experts : next_encoding());
    }

    void add_mixture() {
        const rq_mixture_sizes &m = a.mixture;
        add_weights("mlp.gate", {2, {m.experts, shape.hidden}}, "bf16");
        add_stack("mlp.experts.gate_proj", m.width, shape.hidden);
        add_stack("mlp.experts.up_proj", m.width, shape.hidden);
        add_stack("mlp.experts.down_proj", shape.hidden, m.width);
        if (m.sigmoid)
            add_floats("mlp.gate.e_score_correction_bias", {1, {m.experts}}, 0);
        if (m.shared_gate)
            add_weights("mlp.shared_expert_gate", {2, {1, shape.hidden}}, "bf16");
        if (m.shared_width)
            add_block(m.shared_gate ? "mlp.shared_expert" : "mlp.shared_experts", m.shared_width);
    }

    void add_biased_mixture() {
        const rq_mixture_sizes &m = a.mixture;
        add_weights("mlp.router", {2, {m.experts, shape.hidden}}, "bf16");
        add_floats("mlp.router.bias", {1, {m.experts}}, 0);
        add_stack("mlp.experts.gate_up_proj", 2 * m.width, shape.hidden);
        add_stack("mlp.experts.down_proj", shape.hidden, m.width);
        add_floats("mlp.experts.gate_up_proj_bias", {2, {m.experts, 2 * m.width}}, 0);
        add_floats("mlp.experts.down_proj_bias", {2, {m.experts, shape.hidden}}, 0);
    }

    void add_mixture_beside_dense(size_t dense_width) {
        const rq_mixture_sizes &m = a.mixture;
        add_block("mlp", dense_width);
        add_weights("router.proj", {2, {m.experts, shape.hidden}}, "bf16",
                    sqrtf(float(shape.hidden)));
        add_floats("router.scale", {1, {shape.hidden}}, 1);
        add_floats("router.per_expert_scale", {1, {m.experts}}, 1);
        add_stack("experts.gate_up_proj", 2 * m.width, shape.hidden);
        add_stack("experts.down_proj", shape.hidden, m.width);
        for (const char *norm : {"pre_feedforward_layernorm_2", "post_feedforward_layernorm_1",
                                 "post_feedforward_layernorm_2"})
            add_norm(norm, shape.hidden);
    }

    void add_layer_end() {
        add_floats("layer_scalar", {1, {1}}, 1);
        if (!a.layer_input)
            return;
        add_linear("per_layer_input_gate", a.layer_input, shape.hidden);
        add_linear("per_layer_projection", shape.hidden, a.layer_input);
        add_norm("post_per_layer_input_norm", shape.hidden);
    }

    void add_layer(const rq_layer_kind &kind) {
        add_norm("input_layernorm", shape.hidden);
        add_norm("post_attention_layernorm", shape.hidden, recipe.stream_gain);
        if (a.post_norms) {
            add_norm("pre_feedforward_layernorm", shape.hidden);
            add_norm("post_feedforward_layernorm", shape.hidden, recipe.stream_gain);
        }
        if (kind.delta)
            add_delta_net();
        else if (a.latent.rank)
            add_latent_attention();
        else
            add_attention(kind.kv);
        if (!kind.mixture)
            add_block("mlp", kind.intermediate);
        else if (a.mixture.beside_dense)
            add_mixture_beside_dense(kind.intermediate);
        else if (a.mixture.biased)
            add_biased_mixture();
        else
            add_mixture();
        if (a.layer_scales)
            add_layer_end();
    }

    void add_decoder() {
        add_weights("model.embed_tokens", {2, {shape.vocabulary, shape.hidden}}, recipe.ends,
                    recipe.stream_gain);
        if (!shape.tied)
            add_weights("lm_head", {2, {shape.vocabulary, shape.hidden}}, recipe.ends);
        add_norm("model.norm", shape.hidden);
        if (const size_t inputs = shape.layers * a.layer_input) {
            add_weights("model.embed_tokens_per_layer", {2, {shape.vocabulary, inputs}},
                        recipe.ends);
            add_linear("model.per_layer_model_projection", inputs, shape.hidden);
            add_norm("model.per_layer_projection_norm", a.layer_input);
        }
        for (size_t layer = 0; layer < shape.layers; layer++) {
            prefix = "model.layers." + std::to_string(layer) + ".";
            add_layer(a.kinds[layer]);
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
    const std::string config = config_of(shape);
    const std::unique_ptr<cJSON, void (*)(cJSON *)> json(cJSON_Parse(config.c_str()), cJSON_Delete);
    rq_architecture architecture;
    run.require(rq_architecture_read(&architecture, json.get(), &run.error));
    builder model = {run, generated, shape, recipe, architecture};
    is_gpt2(shape) ? model.add_gpt2() : model.add_decoder();
    return generated.finish(config);
}
