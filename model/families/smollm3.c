/* SmolLM3 is a Llama in which some layers have no rope. */
#include "model/config.h"
#include "model/families/decoder.h"

enum { USUAL_INTERVAL = 4, NO_ROPE = 1 /* the second, which is left empty */ };

static void read_structure(rq_config_reader *config, rq_architecture *a) {
    rq_read_decoder(config, a, (rq_usual_sizes){.kv_heads = 4, .max_context = 32768});
    a->qkv_bias = a->output_bias = rq_read_flag(config, "attention_bias", false);
    a->feed_forward_bias = rq_read_flag(config, "mlp_bias", false);
}

/* Despite its name, `no_rope_layers` has a 1 for each layer that has rope. */
static void read_ropeless_layers(rq_config_reader *config, rq_architecture *a) {
    const size_t interval =
        rq_read_size(config, "no_rope_layer_interval", USUAL_INTERVAL, SIZE_MAX);
    const cJSON *listed = rq_config_get(config->json, "no_rope_layers");
    for (size_t i = 0; i < a->layers; i++) {
        uint64_t has_rope = (i + 1) % interval;
        if (listed && !rq_json_uint(cJSON_GetArrayItem(listed, (int)i), &has_rope))
            rq_refuse(config, "no_rope_layers must have a 0 or a 1 for each layer");
        a->kinds[i].rope = has_rope ? 0 : NO_ROPE;
    }
}

static void read_arithmetic(rq_config_reader *config, rq_architecture *a) {
    rq_read_scales(config, a, 1e-6);
    rq_read_only_rope(config, a, (rq_usual_rope){.theta = 2e6});
    read_ropeless_layers(config, a);

    const bool slides = rq_read_flag(config, "use_sliding_window", false);
    bool sliding[RQ_MAX_LAYERS];
    for (size_t i = 0; i < a->layers; i++)
        sliding[i] = slides && a->kinds[i].rope == NO_ROPE;
    rq_slide_layers(config, a, rq_read_window(config, 0), sliding);
}

static const char *obstacle(const rq_architecture *a) {
    for (size_t i = 0; i < a->layers; i++)
        if ((a->kinds[i].rope == NO_ROPE) != ((i + 1) % USUAL_INTERVAL == 0))
            return "a SmolLM3 whose no_rope_layers are not every fourth";
    return a->feed_forward_bias ? "a SmolLM3 with mlp_bias" : NULL;
}

const rq_family rq_smollm3 = {
    .model_type = "smollm3",
    .tried = "SmolLM3-3B",
    .model_class = "SmolLM3ForCausalLM",
    .base_class = "SmolLM3Model",
    .naming = &rq_decoder_naming,
    .ties_embeddings = true,
    .activation_key = "hidden_act",
    .read_structure = read_structure,
    .read_arithmetic = read_arithmetic,
    .gguf = {"smollm3", .changes = RQ_GGUF_PAIRS, .obstacle = obstacle},
};
