/* The packed unary directory: a manifest of shapes, and a raw file for each part of a tensor. */
#pragma once

#include "formats/checkpoint.h"

/* Reads the checkpoint's `path` if it is such a directory, and else leaves `format` NULL. */
bool rq_unary_directory_read(rq_checkpoint *checkpoint, rq_error *error);
