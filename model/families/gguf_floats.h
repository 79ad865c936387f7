/* The matrices that llama-quantize leaves as they are. llama.cpp adds or convolves many of them,
 * and has no such operation for blocks. The rest are small, and steer much. */
#pragma once

#include "base/text.h"

/* Both names are GGUF's. `architecture` may be NULL. */
bool rq_gguf_keeps_floats(const char *architecture, const char *name);
