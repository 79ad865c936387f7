/* The keys that say which model a GGUF holds, and how it was quantized. */
#pragma once

#include "formats/gguf/builder.h"
#include "formats/gguf/imatrix.h"

/* general.name, the licence and the like: from the source's repository, name and model card, or
 * from its own keys if it is a GGUF. `strips` says whether the name must be a stripping one. */
bool rq_gguf_add_naming(rq_gguf_builder *builder, const rq_checkpoint *source, bool strips,
                        rq_error *error);

/* `imatrix` is NULL unless one weighted the errors. */
void rq_gguf_add_quantization(rq_gguf_builder *builder, unsigned file_type,
                              const rq_imatrix *imatrix);

/* Whether a source's key stops being true once its tensors are encoded again: one of those that the
 * last function adds, or of a record. */
bool rq_gguf_is_stale_key(const char *key);
