/* Parts of a tokenizer.json that is being built. */
#pragma once

#include "base/json.h"
#include "formats/gguf/pre_tokenizers.h"

/* An object with a "type". A NULL `name` adds it to an array. */
cJSON *rq_add_step(rq_json_builder *json, cJSON *parent, const char *name, const char *type);

/* The pre-tokenizer and the decoder. */
void rq_add_byte_level_steps(rq_json_builder *json, const rq_pre_tokenizer *splitting);

/* To one of a TemplateProcessing's lists. */
void rq_add_template_piece(rq_json_builder *json, cJSON *pieces, const char *kind, const char *id);
