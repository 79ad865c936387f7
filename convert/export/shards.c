#include "convert/export/shards.h"

#include "formats/output/destination.h"

static uint64_t item_bytes(const rq_item *item) {
    uint64_t bytes = 0;
    for (int i = 0; i < item->piece_count; i++)
        bytes += item->pieces[i].entry.bytes;
    return bytes;
}

/* Just past the shard's last item. */
static rq_item *shard_end(const rq_export_plan *plan, rq_item *item) {
    const rq_item *last = plan->items + plan->item_count;
    const uint64_t limit = plan->shard_bytes ? plan->shard_bytes : 4ULL << 30;
    uint64_t bytes = item_bytes(item++);
    while (item < last && (bytes += item_bytes(item)) <= limit)
        item++;
    return item;
}

/* Widest type first, so that each piece is aligned for its own. */
static uint64_t place_pieces(rq_json_builder *header, rq_item *first, const rq_item *end) {
    uint64_t offset = 0;
    for (unsigned bits = 64; bits >= 8; bits /= 2)
        for (rq_item *item = first; item < end; item++)
            for (int i = 0; i < item->piece_count; i++) {
                rq_entry *entry = &item->pieces[i].entry;
                if (rq_dtype_bits(entry->dtype) != bits)
                    continue;
                rq_entry_to_json(header, entry, entry->offset = offset);
                offset += entry->bytes;
            }
    return offset;
}

static bool add_shard(rq_export_plan *plan, const char *name, const char *framework, rq_item *first,
                      const rq_item *end, rq_error *error) {
    rq_json_builder json = rq_json_begin();
    cJSON *metadata = rq_json_add_object(&json, json.root, "__metadata__");
    rq_json_add_string(&json, metadata, RQ_SHARD_MARK, "1");
    rq_json_add_string(&json, metadata, "format", framework);
    const uint64_t data_bytes = place_pieces(&json, first, end);
    const char *text = rq_json_finish(&json, false, plan->arena, error);
    if (!text)
        return false;
    const uint64_t size = rq_header_size(text);
    const char *header = rq_header_bytes(text, size, name, plan->arena, error);
    if (!header)
        return rq_fail_in(error, "at this --shard-size");
    rq_export_file *file = rq_export_add_file(plan, name, header, size, error);
    if (!file)
        return false;

    file->is_shard = true;
    file->bytes += data_bytes;
    for (rq_item *item = first; item < end; item++)
        for (int i = 0; i < item->piece_count; i++) {
            item->pieces[i].file = plan->file_count - 1;
            item->pieces[i].entry.offset += size;
        }
    return true;
}

static bool add_index(rq_export_plan *plan, rq_error *error) {
    rq_json_builder json = rq_json_begin();
    cJSON *metadata = rq_json_add_object(&json, json.root, "metadata");
    cJSON *map = rq_json_add_object(&json, json.root, "weight_map");
    uint64_t total = 0;
    for (const rq_item *item = plan->items; item < plan->items + plan->item_count; item++) {
        total += item_bytes(item);
        for (int i = 0; i < item->piece_count; i++)
            rq_json_add_string(&json, map, item->pieces[i].entry.name,
                               plan->files[item->pieces[i].file].name);
    }
    rq_json_add_uint(&json, metadata, "total_size", total);
    return rq_export_add_json(plan, "model.safetensors.index.json", &json, error);
}

bool rq_export_add_shards(rq_export_plan *plan, const char *framework, rq_error *error) {
    const rq_item *last = plan->items + plan->item_count;
    size_t count = 0, number = 0;
    for (rq_item *first = plan->items; first < last; first = shard_end(plan, first))
        count++;
    for (rq_item *first = plan->items, *end; first < last; first = end) {
        end = shard_end(plan, first);
        const char *name =
            count == 1 ? "model.safetensors"
                       : rq_arena_printf(plan->arena, error, "model-%05zu-of-%05zu.safetensors",
                                         ++number, count);
        if (!name || !add_shard(plan, name, framework, first, end, error))
            return false;
    }
    return rq_check_names(plan, error) && add_index(plan, error);
}
