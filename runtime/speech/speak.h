/* Speech, from its prompt to its end. */
#pragma once

#include "runtime/generate.h"
#include "runtime/speech/frames.h"

/* What drama-rs samples with unless it is told otherwise. */
#define RQ_SPEECH_SAMPLING ((rq_sampling){.temperature = 1, .top_k = 30, .top_p = 0.9f})

/* The caller fills in the request and zeroes the rest. */
typedef struct rq_speech {
    rq_arena arena;   /* holds the frames and the logits */
    rq_frames frames; /* a prompt that fits the context, and afterwards what was spoken too */
    size_t max_frames;
    rq_sampling sampling; /* only its temperature, top_k and top_p */
    uint64_t seed;
    bool keeps_logits;

    size_t prompt_length;
    float *logits; /* if they are kept, a row for each frame that was spoken */
    rq_end end;
    rq_rates rates;
} rq_speech;

/* A row of logits has the token's, and then those of each code after the first. */
static inline size_t rq_logits_per_frame(const rq_tower *tower) {
    return 1 + tower->codebooks * tower->codebook_size;
}

/* The tower is loaded. */
bool rq_speak(const rq_tower *tower, rq_speech *speech, rq_error *error);
