/* requant-run --frames: a speech model's answer, as frames of codebook ids. */
#pragma once

#include "runtime/engine.h"
#include "tools/cli.h"

typedef struct cli_speech_choices {
    const char *frames_path; /* NULL where no speech is asked for */
    const char *voice_path, *voice_text;
} cli_speech_choices;

void cli_speech_options(rq_options *table, cli_speech_choices *choices);

/* `has_text` says that there is a text for the speech template. */
bool cli_speech_check_usage(const cli_speech_choices *choices, const rq_sampling_choices *sampling,
                            bool has_text, rq_error *error);

typedef struct cli_speech {
    cli *tool;
    const cli_speech_choices *choices;
    const rq_sampling_choices *sampling;
    rq_engine *engine; /* open, and not yet loaded */
    const char *text;  /* or NULL, and then the tokens are the whole prompt */
    rq_tokens tokens;
    uint64_t max_frames;     /* UINT64_MAX takes the default */
    const char *logits_path; /* or NULL */
} cli_speech;

bool cli_speech_run(const cli_speech *job, rq_error *error);
