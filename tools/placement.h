/* What --vram prints: where a model's weights would go on a GPU of that size. */
#pragma once

#include "runtime/model.h"
#include "tools/cli.h"

/* From the checkpoint's headers. A `context` of zero is requant-run's default. */
bool cli_show_placement(cli *tool, const rq_checkpoint *checkpoint, uint64_t vram, size_t context,
                        rq_error *error);

/* Adds `placement` to the result. */
void cli_placement_to_json(rq_json_builder *json, const rq_model *model);

/* The totals, in a line. */
rq_label cli_placement_label(const rq_model *model);

/* What a run loaded and where it lies, in notes and in the JSON. */
void cli_report_loading(cli *tool, const rq_model *model);
