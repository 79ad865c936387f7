/* Gathers the items' pieces in safetensors files, as Hugging Face names and indexes them. */
#pragma once

#include "convert/export/plan.h"

/* `framework` is what each file's metadata calls its format: "pt" or "mlx". */
bool rq_export_add_shards(rq_export_plan *plan, const char *framework, rq_error *error);
