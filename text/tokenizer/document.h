/* A tokenizer's tokenizer.json, or the one that its rank file amounts to. */
#pragma once

#include "formats/side_files/side_files.h"

/* Sets `*name` to the file that the document comes from, or to NULL where there is none. */
bool rq_find_tokenizer(const rq_side_source *files, const char **name, rq_error *error);

/* Free `*json` with cJSON_Delete. `name` may be NULL. */
bool rq_tokenizer_document(const rq_side_source *files, cJSON **json, const char **name,
                           rq_error *error);
