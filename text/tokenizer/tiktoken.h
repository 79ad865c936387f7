/* Makes a tokenizer.json of a rank file, with the ids that tiktoken gives. */
#pragma once

#include "formats/side_files/side_files.h"

/* The pattern and the special tokens come from the files beside it. */
bool rq_translate_ranks(const rq_side_source *files, const char *name, cJSON **json,
                        rq_error *error);
