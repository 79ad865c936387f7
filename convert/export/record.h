/* The file that lists an exported directory's others. A conversion adds their hashes and its
 * errors. */
#pragma once

#include "convert/export/plan.h"

rq_json_builder rq_record_begin(const rq_export_plan *plan);

/* No conversion's record is longer. */
uint64_t rq_record_room(const rq_export_plan *plan);
