/* What a checkpoint holds, as JSON. */
#pragma once

#include "formats/gguf/record.h"

/* Adds to the root. */
void rq_checkpoint_to_json(rq_json_builder *json, const rq_checkpoint *checkpoint,
                           const rq_gguf_record *record);
