/* The drama-rs-v1 directory: a Qwen3.5-MoE with joined projections, a head for some tokens only,
 * and an audio tower. */
#pragma once

#include "formats/checkpoint.h"

/* Reads the checkpoint's `path` if it is such a directory, and else leaves `format` NULL. */
bool rq_drama_read(rq_checkpoint *checkpoint, rq_error *error);
