/* Rotary position embedding. */
#pragma once

#include "model/architecture.h"
#include "model/config_reader.h"

/* What a rope has where its settings are silent. Only a family with a `share` may turn less than a
 * whole head. */
typedef struct rq_usual_rope {
    double theta, share;
    size_t head_dim;         /* 0 for the architecture's */
    size_t original_context; /* 0, or what the top of the config has when it is silent */
    bool adjacent;
    bool yarn_is_longrope; /* as early configs called it */
} rq_usual_rope;

/* Fills in one of the architecture's ropes, once the sizes are known. `settings` may be NULL. */
void rq_read_rope(rq_config_reader *config, rq_architecture *a, rq_rope *rope,
                  const cJSON *settings, rq_usual_rope usual);

/* LongRoPE has other frequencies for a text that outgrows the original context. A cache holds keys
 * that have been turned, so here the context decides, as it does in llama.cpp and vLLM. */
void rq_rope_fit_context(rq_rope *rope, size_t context);

/* YaRN's factor for the scores of latent attention, or 1. */
double rq_rope_latent_gain(const rq_rope *rope);

/* The config's object of rope settings, or NULL, and the type that such an object names. */
const cJSON *rq_rope_settings(const cJSON *config);
const char *rq_rope_type(const cJSON *settings);
bool rq_rope_is(const rq_rope *rope, const char *type);

/* Before any scaling. */
float rq_rope_frequency(const rq_rope *rope, size_t pair);

/* The two elements of a head that turn together. */
typedef struct rq_rope_pair {
    size_t first, second;
} rq_rope_pair;

static inline rq_rope_pair rq_rope_pair_of(const rq_rope *rope, size_t i) {
    return rope->adjacent ? (rq_rope_pair){2 * i, 2 * i + 1} : (rq_rope_pair){i, rope->dim / 2 + i};
}

/* `dim` floats: the cosine and the sine of each pair's angle, times the gain, in its two places. */
void rq_rope_turns(const rq_rope *rope, size_t position, float *turns);

static inline void rq_rope_apply(const rq_rope *rope, float *head, const float *turns) {
    for (size_t i = 0; i < rope->dim / 2; i++) {
        const rq_rope_pair at = rq_rope_pair_of(rope, i);
        const float x = head[at.first], y = head[at.second];
        head[at.first] = x * turns[at.first] - y * turns[at.second];
        head[at.second] = y * turns[at.first] + x * turns[at.second];
    }
}
