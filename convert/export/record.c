#include "convert/export/record.h"

#include <string.h>

#include "formats/output/destination.h"

rq_json_builder rq_record_begin(const rq_export_plan *plan) {
    rq_json_builder json = rq_json_begin();
    cJSON *names = rq_json_add_array(&json, json.root, RQ_EXPORT_KEY);
    cJSON *shards = rq_json_add_array(&json, json.root, RQ_SHARD_MARK);
    for (size_t i = 0; i < plan->file_count; i++) {
        rq_json_add_string(&json, names, NULL, plan->files[i].name);
        if (plan->files[i].is_shard)
            rq_json_add_string(&json, shards, NULL, plan->files[i].name);
    }
    return json;
}

/* A letter of a name takes six where it is escaped. A file's is there up to three times. */
uint64_t rq_record_room(const rq_export_plan *plan) {
    enum { FOR_RECIPE = 512, FOR_FILE = 32, FOR_TENSOR = 32, ESCAPED = 6 };
    uint64_t bytes = FOR_RECIPE + FOR_TENSOR * plan->source->tensor_count;
    for (size_t i = 0; i < plan->file_count; i++)
        bytes += FOR_FILE + strlen(plan->files[i].name) * 3 * ESCAPED;
    return bytes;
}
