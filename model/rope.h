/* Rotary position embedding. */
#pragma once

#include "model/architecture.h"
#include "model/config_reader.h"

/* What a rope has where its settings are silent. Only a family with a `share` may turn less than a
 * whole head. */
typedef struct rq_usual_rope {
    double theta, share;
} rq_usual_rope;

/* Fills in one of the architecture's ropes, once the sizes are known. `settings` may be NULL. */
void rq_read_rope(rq_config_reader *config, rq_architecture *a, rq_rope *rope,
                  const cJSON *settings, rq_usual_rope usual);

/* The config's object of rope settings, or NULL, and the type that such an object names. */
const cJSON *rq_rope_settings(const cJSON *config);
const char *rq_rope_type(const cJSON *settings);
bool rq_rope_is(const rq_rope *rope, const char *type);

/* Before any scaling. */
float rq_rope_frequency(const rq_rope *rope, size_t pair);

/* `dim` floats: the cosine of each pair's angle, then the sines, all times the gain. */
void rq_rope_turns(const rq_rope *rope, size_t position, float *turns);

static inline void rq_rope_apply(float *head, const float *turns, size_t rotary_dim) {
    const size_t half = rotary_dim / 2;
    for (size_t i = 0; i < half; i++) {
        const float x = head[i], y = head[half + i];
        head[i] = x * turns[i] - y * turns[half + i];
        head[half + i] = y * turns[i] + x * turns[half + i];
    }
}
