/* What a checkpoint says of its own quantization. */
#pragma once

#include "formats/packed/parts.h"

/* Sets the settings, the method and the sides, or refuses a method or layout that is not read.
 * Older tools keep the settings in a file of their own; the caller deletes `*file` either way. */
bool rq_read_settings(rq_parts *parts, cJSON **file);

/* The quantization_config of a checkpoint whose tensors are stored as compressed-tensors, or NULL.
 */
const cJSON *rq_compressed_settings(const rq_checkpoint *checkpoint);
