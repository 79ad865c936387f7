/* The reader of our own converted directory. */
#pragma once

#include "formats/checkpoint.h"

/* Sets `*directory` to the converted directory that `path` is, or is a part of; else to NULL. */
bool rq_directory_locate(const char *path, rq_arena *arena, const char **directory,
                         rq_error *error);

/* Refuses a manifest that its files' headers disagree with. Hashes are checked as tensors are
 * streamed, or by rq_verify_files. */
bool rq_directory_read(rq_checkpoint *checkpoint, const char *directory, rq_error *error);
