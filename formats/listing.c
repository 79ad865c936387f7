#include "formats/listing.h"

#include "formats/tensor_json.h"
#include "model/family.h"

void rq_checkpoint_to_json(rq_json_builder *json, const rq_checkpoint *checkpoint,
                           const rq_gguf_record *record) {
    rq_json_add_string(json, json->root, "format", checkpoint->format);
    rq_json_add_string(json, json->root, "architecture",
                       rq_config_architecture(checkpoint->config));
    rq_json_add_uint(json, json->root, "parameters", rq_checkpoint_parameters(checkpoint));
    rq_json_add_uint(json, json->root, "bytes", rq_checkpoint_bytes(checkpoint));
    rq_gguf_record_to_json(json, json->root, record);
    cJSON *tensors = rq_json_add_array(json, json->root, "tensors");
    for (size_t i = 0; i < checkpoint->tensor_count; i++) {
        const rq_tensor *tensor = &checkpoint->tensors[i];
        cJSON *item = rq_json_add_object(json, tensors, NULL);
        rq_json_add_string(json, item, "name", tensor->name);
        rq_shape_to_json(json, item, &tensor->shape);
        rq_json_add_string(json, item, "encoding", rq_tensor_label(tensor).text);
        rq_json_add_uint(json, item, "bytes", rq_tensor_bytes(tensor));
        const rq_stats *recorded = rq_gguf_recorded_error(record, tensor);
        if (recorded)
            rq_stats_to_json(json, item, recorded);
    }
}
