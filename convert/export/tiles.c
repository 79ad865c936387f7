/* --to tiles: one file of f16 tiles, and an index that gives each tile's place in it. */
#include "convert/export/tiles.h"

#include <stdio.h>

#include "convert/export/config.h"
#include "formats/names.h"
#include "formats/tensor_json.h"

#define DATA_NAME "tiles.bin"

enum { ALIGNMENT = 4096 }; /* a page, so that any tile can be mapped on its own */

static void add_tiles(rq_json_builder *json, cJSON *parent, const char *key, const rq_item *item) {
    const size_t rows = rq_tensor_rows(&item->tensor), cols = rq_tensor_cols(&item->tensor);
    cJSON *tiles = rq_json_add_object(json, parent, key);
    for (size_t row = 0; row < rows; row += RQ_TILE_ROWS)
        for (size_t col = 0; col < cols; col += RQ_TILE_COLS) {
            char name[48];
            snprintf(name, sizeof name, "%zu,%zu", row, col);
            rq_json_add_uint(json, tiles, name,
                             item->pieces[0].entry.offset + rq_tile_offset(row, col, cols));
        }
}

/* The data file is the first. */
static bool append(rq_export_plan *plan, rq_item *item, rq_error *error) {
    const rq_tensor *tensor = &item->tensor;
    rq_entry *entry = &item->pieces[0].entry;
    if (!rq_store_as(plan, item, rq_floats_for(plan, tensor, RQ_F16), error))
        return false;
    if (item->tiled)
        entry->bytes = rq_tile_offset(rq_round_up(rq_tensor_rows(tensor), RQ_TILE_ROWS), 0,
                                      rq_tensor_cols(tensor));
    entry->offset = rq_round_up(plan->files[0].bytes, ALIGNMENT);
    plan->files[0].bytes = entry->offset + entry->bytes;
    return rq_export_add_item(plan, item, NULL, error);
}

static bool add_tensor(rq_export_plan *plan, const rq_tensor *tensor, rq_json_builder *json,
                       cJSON *entry, rq_error *error) {
    rq_item whole = rq_item_of(plan, tensor);
    rq_shape_to_json(json, entry, &tensor->shape);
    if (rq_role_of(tensor) == RQ_OTHER || rq_may_be_infinite(tensor)) {
        if (!append(plan, &whole, error))
            return false;
        rq_json_add_string(json, entry, "dtype", whole.outcome->form);
        rq_json_add_uint(json, entry, "offset", whole.pieces[0].entry.offset);
        return true;
    }
    if (rq_tensor_cols(tensor) > RQ_MAX_COLS)
        return rq_fail(error, "%s: %s: its rows are past the limit of %d values",
                       rq_tensor_path(tensor), tensor->name, RQ_MAX_COLS);
    const bool stacked = tensor->shape.rank == 3;
    cJSON *parent = stacked ? rq_json_add_array(json, entry, "experts") : entry;
    for (size_t i = 0; i < (stacked ? tensor->shape.dims[0] : 1); i++) {
        rq_item item = {rq_tensor_matrix(tensor, i), whole.outcome, .tiled = true};
        if (!append(plan, &item, error))
            return false;
        add_tiles(json, parent, stacked ? NULL : "tiles", &item);
    }
    return true;
}

bool rq_lay_out_tiles(rq_export_plan *plan, rq_error *error) {
    const rq_checkpoint *source = plan->source;
    rq_json_builder json = rq_json_begin();
    rq_json_add_string(&json, json.root, "format", "requant-tiles");
    rq_json_add_uint(&json, json.root, "version", 1);
    rq_json_add_string(&json, json.root, "file", DATA_NAME);
    rq_json_add_uint(&json, json.root, "tile_rows", RQ_TILE_ROWS);
    rq_json_add_uint(&json, json.root, "tile_cols", RQ_TILE_COLS);
    cJSON *tensors = rq_json_add_object(&json, json.root, "tensors");
    bool ok = rq_export_add_file(plan, DATA_NAME, NULL, 0, error) && rq_skip_implied(plan, error);
    for (size_t i = 0; ok && i < source->tensor_count; i++)
        if (!plan->outcomes[i].form)
            ok = add_tensor(plan, &source->tensors[i], &json,
                            rq_json_add_object(&json, tensors, source->tensors[i].name), error);
    if (!rq_export_add_json(plan, "index.json", &json, error) || !ok)
        return false;
    rq_config_edit edit;
    return rq_export_add_config(plan, &edit, rq_config_begin(&edit, plan, RQ_F16, error), error);
}
