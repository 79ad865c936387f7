/* GGUF files, under Hugging Face's names and conventions. */
#pragma once

#include "formats/checkpoint.h"

/* Whether a path ends in .gguf, in any case. */
bool rq_names_a_gguf(const char *path);

/* A file by its name or its first bytes, or a directory with GGUF files and no safetensors. */
bool rq_gguf_recognize(const char *path, bool *recognized, rq_error *error);

/* Fills in a checkpoint from its `path`. */
bool rq_gguf_read(rq_checkpoint *checkpoint, rq_error *error);
