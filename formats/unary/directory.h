/* The packed unary directory: a manifest of shapes, and a raw file for each part of a tensor. */
#pragma once

#include "formats/checkpoint.h"

/* Reads the checkpoint's `path` if it is such a directory, and else leaves `format` NULL. */
bool rq_unary_directory_read(rq_checkpoint *checkpoint, rq_error *error);

/* The file that holds one part of a tensor. */
const char *rq_unary_file_name(rq_arena *arena, const char *tensor, rq_encoding encoding, int part,
                               rq_error *error);
