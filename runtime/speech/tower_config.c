#include "runtime/speech/tower_config.h"

#include <math.h>

#include "model/rope.h"

static size_t read_count(rq_config_reader *config, const char *key, size_t limit) {
    if (!rq_json_get(config->json, key))
        rq_refuse(config, "%s must be a whole number from 0 to %zu", key, limit);
    return rq_read_count(config, key, 0, limit);
}

static void read_rope(rq_config_reader *config, size_t head_dim, rq_rope *rope) {
    const double share = rq_read_positive(config, "rotary_percent", 0);
    *rope = (rq_rope){.dim = (size_t)((double)head_dim * fmin(share, 1)),
                      .adjacent = true,
                      .gain = 1,
                      .theta = (float)rq_read_positive(config, "rope_base", 0)};
    if (share > 1 || rope->dim % 2)
        rq_refuse(config, "rotary_percent must take an even number of a head's %zu values",
                  head_dim);
    for (size_t i = 0; i < rope->dim / 2; i++)
        rope->frequencies[i] = rq_rope_frequency(rope, i);
}

static void read_architecture(rq_config_reader *config, rq_tower *tower) {
    rq_architecture *a = &tower->architecture;
    a->layers = tower->shared_layers + tower->codebooks - 1;
    a->vocabulary = a->candidates = tower->codebook_size;
    a->hidden = rq_read_size(config, "dim", 0, RQ_MAX_WIDTH);
    a->intermediate = rq_read_size(config, "intermediate_size", 0, RQ_MAX_WIDTH);
    a->heads = rq_read_size(config, "n_head", 0, RQ_MAX_HEADS);
    a->kv_heads = rq_read_size(config, "n_local_heads", 0, RQ_MAX_HEADS);
    a->head_dim = rq_read_size(config, "head_dim", 0, RQ_MAX_HEAD_DIM);
    a->norm_epsilon = (float)rq_read_positive(config, "norm_eps", 0);
    a->embedding_scale = 1;
    a->attention_scale = 1 / sqrtf((float)a->head_dim);
    a->head_norms = a->gated_attention = a->gated_feed_forward = true;
    a->activation = RQ_SILU;
    read_rope(config, a->head_dim, &a->ropes[0]);
    if (!config->failed && a->heads % a->kv_heads)
        rq_refuse(config, "n_local_heads must divide n_head");
    rq_architecture_complete(a);
}

bool rq_tower_read_config(rq_tower *tower, const cJSON *config, rq_error *error) {
    if (!rq_config_head_tokens(config, &tower->tokens, error))
        return false;
    rq_config_reader *decoder =
        &(rq_config_reader){rq_json_get(config, RQ_TOWER_CONFIG), error, false};
    tower->codebooks = rq_read_size(decoder, "num_codebooks", 0, RQ_MAX_CODEBOOKS);
    tower->codebook_size = rq_read_size(decoder, "vocab_size", 0, RQ_MAX_WIDTH);
    tower->shared_layers =
        read_count(decoder, "shared_enrichment_layers", RQ_MAX_LAYERS - RQ_MAX_CODEBOOKS);
    tower->heard_codebooks = read_count(decoder, "vq_backbone_codebooks", tower->codebooks - 1);
    read_architecture(decoder, tower);

    const size_t width = tower->backbone->architecture.hidden, semantic = tower->tokens.count - 1;
    if (tower->codebooks < 2)
        rq_refuse(decoder, "num_codebooks must be at least 2");
    if (tower->architecture.hidden != width)
        rq_refuse(decoder, "dim must be the language model's hidden_size, %zu", width);
    if (tower->codebook_size != semantic)
        rq_refuse(decoder, "vocab_size must be the number of semantic tokens, %zu", semantic);
    return !decoder->failed || rq_fail_in(error, RQ_TOWER_CONFIG);
}
