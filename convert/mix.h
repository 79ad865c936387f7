/* llama.cpp's presets, and the type that llama-quantize gives each tensor under them. */
#pragma once

#include "convert/target.h"
#include "formats/checkpoint.h"

typedef struct rq_mix {
    const char *name;
    unsigned file_type; /* general.file_type */
    rq_encoding base;   /* of the tensors that no exception names */
    bool is_plain;      /* it is asked for by those who need that type, and not just that size */
} rq_mix;

#define RQ_MIX_NAMES                                                                           \
    "Q2_K_S Q2_K Q3_K_S Q3_K_M Q3_K_L IQ4_XS Q4_K_S Q4_K_M Q5_K_S Q5_K_M Q6_K Q8_0 Q4_0 Q4_1 " \
    "Q5_0 Q5_1 IQ4_NL IQ2_M IQ3_XXS IQ3_XS IQ3_S IQ3_M F16 BF16 F32"

/* In any letter case. NULL if there is none. */
const rq_mix *rq_mix_named(const char *name);

/* Whether the type would leave llama.cpp decoding slower than it does its own file of the mix. */
bool rq_mix_is_slowed_by(const rq_mix *mix, rq_encoding type);

/* All that a mix asks about a model's tensors. */
typedef struct rq_mix_survey {
    const rq_checkpoint *source;
    struct rq_mix_facts *facts; /* by the source's tensors */
} rq_mix_survey;

/* A NULL `held` stands for the GGUF that would be made of the source. */
bool rq_mix_survey_make(rq_mix_survey *survey, const rq_checkpoint *source, const rq_held *held,
                        rq_arena *arena, rq_error *error);

/* The first of the tensors that the GGUF stores as one, which is usually the tensor itself. */
const rq_tensor *rq_first_piece(const rq_mix_survey *survey, const rq_tensor *tensor);

/* Or a table of tokens that serves as that. */
bool rq_is_head(const rq_mix_survey *survey, const rq_tensor *tensor);

/* The codec is NULL where llama-quantize leaves the tensor alone. The first is what the mix asks
 * for, and the second what the tensor's width lets it have. Where an importance matrix would change
 * the type, it is the smaller of the two. */
rq_encoding rq_mix_wish(const rq_mix *mix, const rq_mix_survey *survey, const rq_tensor *tensor);
rq_encoding rq_mix_type(const rq_mix *mix, const rq_mix_survey *survey, const rq_tensor *tensor);

/* The preset to call a file by. `types` is by the source's tensors. */
const rq_mix *rq_nearest_mix(const rq_mix_survey *survey, const rq_encoding *types);
