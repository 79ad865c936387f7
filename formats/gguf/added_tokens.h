/* The added tokens and the post-processor of a GGUF's tokenizer.json. */
#pragma once

#include "formats/gguf/vocabulary.h"

#define RQ_GGUF_SPACE_MARK "\u2581"

/* With `seeks_runs`, runs of space marks are sought once the text's spaces are marks too, and get
 * their spelling back in `vocabulary`. `adds_bos` holds unless the metadata says. */
bool rq_gguf_translate_added(rq_json_builder *json, const rq_gguf_model *model,
                             rq_gguf_vocabulary *vocabulary, bool seeks_runs, bool adds_bos,
                             rq_arena *arena, rq_error *error);
