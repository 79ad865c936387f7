/* Writes the compressed form of a safetensors file, which formats/directory/chunks.h reads. */
#pragma once

#include "formats/directory/manifest.h"

/* Deflates on all threads into the empty file `fd`, and gives that file's size and hash. */
bool rq_compress_file(const char *plain_path, int fd, const char *path, rq_listed_file *listed,
                      rq_error *error);
