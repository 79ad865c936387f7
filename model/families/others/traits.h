/* How other software treats a family: transformers, PEFT and mlx-lm. A family that we run states
 * its traits in its own file, and table.c has those of the many that we only convert. */
#pragma once

#include "base/json.h"

/* For a list of patterns in a table. */
#define RQ_PATTERNS(...) ((const char *const[]){__VA_ARGS__, NULL})

/* How transformers stores a layer's routed experts. */
typedef enum rq_expert_storage {
    RQ_EXPERTS_NAMED,    /* experts.N.gate_proj, up_proj and down_proj */
    RQ_EXPERTS_NUMBERED, /* experts.N.w1, w3 and w2 */
    RQ_EXPERTS_FUSED,    /* two stacks, experts.gate_up_proj and experts.down_proj */
} rq_expert_storage;

/* What --to mlx writes. mlx-lm takes a default in silence for a key that it does not find, so a
 * family has one of these only once a test compares its logits with transformers'. */
typedef enum rq_mlx_export {
    RQ_MLX_REFUSED,
    RQ_MLX_AS_STORED, /* transformers' tensors, which mlx-lm rearranges itself */
    RQ_MLX_AS_RUN,    /* the tensors that we run, with the settings that we run them with */
    RQ_MLX_AS_INNER,  /* for a multimodal model, what its language model's family asks */
} rq_mlx_export;

/* mlx-lm's own code for a family. */
typedef struct rq_mlx_family {
    rq_mlx_export export_as;

    /* For RQ_MLX_AS_STORED. */
    const char *scalings[3];  /* the rope types that it follows, besides the default */
    bool slides;              /* it follows sliding_window */
    bool slides_regularly;    /* but takes the layers that do from a pattern */
    const char *required_key; /* NULL, or one that transformers derives and mlx-lm does not */
    double (*derive)(const cJSON *config);

    /* For RQ_MLX_AS_RUN. */
    bool may_be_inner;  /* it is also found within a model that is RQ_MLX_AS_INNER */
    bool needs_wrapper; /* it is found only within the family's own multimodal model */
    bool ignores_rope_scaling, ignores_head_dim, ignores_attention_bias;
} rq_mlx_family;

/* What transformers cannot load with compressed-tensors' codes. It draws new values for some
 * modules' weights before it loads them, fuses or splits others as it loads, and matches a config's
 * names only after it has renamed the modules. */
typedef struct rq_compressed_family {
    const char *floats;  /* NULL, or a pattern for tensors that cannot have codes */
    bool has_one_scheme; /* its modules are renamed, so the config cannot tell them apart */
    bool is_refused;
} rq_compressed_family;

/* A zero is what most families do, and states nothing. Lists are RQ_PATTERNS, or NULL. */
typedef struct rq_traits {
    rq_expert_storage experts;
    bool has_sparse_moe_block; /* its mixture is named block_sparse_moe, and not mlp */
    bool has_conv1d;           /* its c_attn, c_proj and c_fc are stored [in, out] */
    bool is_flat; /* a multimodal model whose language model has no prefix of its own */
    const char *const *inputs_first;  /* other matrices that are [in, out], where no shape tells */
    const char *const *foreign_names; /* which only mlx-lm and quantizers store */

    const char *tokenizer_class;  /* NULL, or the one for a tokenizer_config.json that names none */
    bool ignores_tokenizer_class; /* transformers takes its tokenizer.json as it is */

    bool has_lean_mix; /* llama-quantize spends less on its layers, and more on its head */

    bool peft_turns_stacks; /* a LoRA's A and B change places on its stacks of experts */
    bool mlx_shifts_norms;  /* mlx-lm adds 1 to them as it moves the convolutions' axes */
    rq_mlx_family mlx;
    const rq_compressed_family *compressed;
} rq_traits;

/* Each is what the family's file states, or else what the table does. `config` may be NULL, and
 * `compressed` never is. */
rq_traits rq_traits_of(const cJSON *config);

static inline const rq_compressed_family *rq_compressed_family_of(const cJSON *config) {
    return rq_traits_of(config).compressed;
}
