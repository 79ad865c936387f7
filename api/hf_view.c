/* A checkpoint as `--to hf` would write it, with nothing written. */
#include <string.h>

#include "api/call.h"
#include "convert/export/plan.h"
#include "formats/tensor_json.h"

static bool fill(rq_checkpoint *view, rq_export_plan *plan, rq_error *error) {
    if (!rq_carried_plan(&plan->carried, plan->source, plan->observer, plan->arena, error) ||
        !rq_export_lay_out(plan, rq_lay_out_hf, error))
        return false;
    for (size_t i = 0; i < plan->item_count; i++)
        if (!rq_checkpoint_add(view, &plan->items[i].tensor, error))
            return false;
    return rq_checkpoint_sort(view, error);
}

static void add_item(rq_json_builder *json, cJSON *entry, const rq_item *item) {
    rq_json_add_string(json, entry, "name", item->tensor.name);
    rq_shape_to_json(json, entry, &item->tensor.shape);
    cJSON *origins = rq_json_add_array(json, entry, "origins");
    rq_json_add_string(json, origins, NULL, item->outcome->source->name);
    if (item->partner)
        rq_json_add_string(json, origins, NULL, item->partner->source->name);
    rq_json_add_uint(json, entry, "first_matrix", item->tensor.first_matrix);
    rq_json_add_bool(json, entry, "transposed", item->outcome->source->stored.transposed);
}

static char *describe(const rq_export_plan *plan, rq_error *error) {
    rq_json_builder json = rq_json_begin();
    const char *config = NULL;
    rq_json_add_string(&json, json.root, "path", plan->source->path);
    cJSON *files = rq_json_add_array(&json, json.root, "side_files");
    for (const rq_export_file *file = plan->files; file < plan->files + plan->file_count; file++)
        if (file->copy_of)
            rq_json_add_string(&json, files, NULL, file->name);
        else if (strcmp(file->name, "config.json") == 0)
            config = file->head;
    rq_json_add_string(&json, json.root, "config", config);
    cJSON *tensors = rq_json_add_array(&json, json.root, "tensors");
    for (size_t i = 0; i < plan->item_count; i++)
        add_item(&json, rq_json_add_object(&json, tensors, NULL), &plan->items[i]);
    return rq_hand_over_json(&json, error);
}

rq_checkpoint *rq_checkpoint_as_hf(const rq_checkpoint *checkpoint, char **json, rq_error *error) {
    rq_arena arena = {0};
    rq_checkpoint *view = rq_arena_alloc(&arena, 1, sizeof *view, error);
    *json = NULL;
    if (!view)
        return NULL;
    *view = (rq_checkpoint){
        .arena = arena,
        .path = checkpoint->path,
        .format = checkpoint->format,
        .name = checkpoint->name,
        .directory = checkpoint->directory,
        .side_files = checkpoint->side_files,
        .generated = checkpoint->generated,
    };
    rq_export_plan plan = {checkpoint, .observer = &(rq_observer){0}, .arena = &view->arena};
    if (fill(view, &plan, error) && (*json = describe(&plan, error)))
        return view;
    rq_checkpoint_close(view);
    return NULL;
}
