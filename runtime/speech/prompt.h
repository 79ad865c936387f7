/* Drama 3's prompt, which its makers call reference-bracket-v1. */
#pragma once

#include "runtime/engine.h"
#include "runtime/speech/frames.h"

/* Speech whose voice is to be imitated. */
typedef struct rq_voice {
    const char *transcript;
    rq_frames frames;
} rq_voice;

/* Reads the frames from a .npy file of [frames, codebooks]. */
bool rq_voice_read(rq_voice *voice, const rq_tower *tower, const char *path, rq_arena *arena,
                   rq_error *error);

/* Adds tokens as they are. A semantic one is refused, since it lacks its codes. */
bool rq_speech_add_tokens(rq_frames *prompt, const rq_tower *tower, rq_tokens tokens,
                          rq_arena *arena, rq_error *error);

/* Adds the prompt that asks for `text` to be spoken, in `voice` unless that is NULL. In both texts,
 * <|speaker:N|> is a token, and any other control token stays text. */
bool rq_speech_add_prompt(rq_frames *prompt, const rq_tower *tower, const rq_engine *engine,
                          const char *text, const rq_voice *voice, rq_arena *arena,
                          rq_error *error);
