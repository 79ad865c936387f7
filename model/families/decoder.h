/* What most families have taken from Llama: its names, its keys and its blocks. */
#pragma once

#include "model/family.h"
#include "model/rope.h"

extern const rq_naming rq_decoder_naming;

/* What transformers gives a family whose config is silent. A zero makes the key required, but
 * stands for `heads` in kv_heads, and for hidden / heads in head_dim. */
typedef struct rq_usual_sizes {
    size_t layers, hidden, intermediate, vocabulary;
    size_t heads, kv_heads, head_dim;
    size_t max_context;
    size_t experts, routes, expert_width;
} rq_usual_sizes;

/* Grouped attention, and a gated block in each layer. */
void rq_read_decoder(rq_config_reader *config, rq_architecture *a, rq_usual_sizes usual);

/* The same with experts in every `step`th layer, but for those that `dense_layers` lists. */
void rq_read_mixture_decoder(rq_config_reader *config, rq_architecture *a, rq_usual_sizes usual,
                             size_t step, const cJSON *dense_layers);

/* Experts in every layer, each as wide as `intermediate_size`, weighed by a softmax over those
 * that are chosen. */
void rq_read_all_mixtures(rq_config_reader *config, rq_architecture *a, rq_usual_sizes usual);

/* In a GGUF, those have their width where a dense block would. */
rq_gguf_entries rq_all_mixtures_entries(rq_config_reader *config, const rq_architecture *a);
#define RQ_ALL_MIXTURES_KEYS                 \
    {"expert_count", "num_local_experts"}, { \
        "expert_feed_forward_length", NULL   \
    }

/* The number of experts, under the first of these keys that is there, and how many a token takes.
 */
void rq_read_experts(rq_config_reader *config, rq_architecture *a, const char *const *count_keys,
                     const char *routes_key, const rq_usual_sizes *usual);

/* RMS norms, and scores over the root of head_dim. */
void rq_read_scales(rq_config_reader *config, rq_architecture *a, double usual_epsilon);

/* The config's one rope. `usual.theta` gives way to a `rope_theta` at the top. */
void rq_read_only_rope(rq_config_reader *config, rq_architecture *a, rq_usual_rope usual);

/* Those, and one rope that turns each head whole. */
void rq_read_decoder_arithmetic(rq_config_reader *config, rq_architecture *a);

/* `sliding_window`, or 0 where it is null, or absent and not usual. */
uint32_t rq_read_window(rq_config_reader *config, size_t usual);

/* Gives the window to the layers that `layer_types` calls sliding. Without that key, they are those
 * which `sliding` marks. It may be changed. */
void rq_slide_layers(rq_config_reader *config, rq_architecture *a, uint32_t window, bool *sliding);

/* The first rope for the full layers, and the second for those that `sliding` marks. */
void rq_read_ropes_by_type(rq_config_reader *config, rq_architecture *a, const bool *sliding,
                           double full_theta, double sliding_theta);
