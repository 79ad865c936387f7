#include "convert/export/shards.h"

#include "formats/output/destination.h"

static uint64_t item_bytes(const rq_item *item) {
    uint64_t bytes = 0;
    for (int i = 0; i < item->piece_count; i++)
        bytes += item->pieces[i].entry.bytes;
    return bytes;
}

/* Just past the shard's last item. */
static rq_item *shard_end(const rq_shipment *shipment, rq_item *item) {
    const rq_item *last = shipment->items + shipment->item_count;
    uint64_t bytes = item_bytes(item++);
    while (item < last && (bytes += item_bytes(item)) <= shipment->shard_bytes)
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

static bool ship_shard(rq_shipment *shipment, const char *name, const char *framework,
                       rq_item *first, const rq_item *end, rq_error *error) {
    rq_json_builder json = rq_json_begin();
    cJSON *metadata = rq_json_add_object(&json, json.root, "__metadata__");
    rq_json_add_string(&json, metadata, RQ_SHARD_MARK, "1");
    rq_json_add_string(&json, metadata, "format", framework);
    const uint64_t data_bytes = place_pieces(&json, first, end);
    const char *text = rq_json_finish(&json, false, shipment->arena, error);
    if (!text)
        return false;
    const uint64_t size = rq_header_size(text);
    const char *header = rq_header_bytes(text, size, name, shipment->arena, error);
    if (!header)
        return rq_fail_in(error, "at this --shard-size");
    rq_shipped_file *file = rq_ship_file(shipment, name, header, size, error);
    if (!file)
        return false;

    file->is_shard = true;
    file->bytes += data_bytes;
    for (rq_item *item = first; item < end; item++)
        for (int i = 0; i < item->piece_count; i++) {
            item->pieces[i].file = shipment->file_count - 1;
            item->pieces[i].entry.offset += size;
        }
    return true;
}

static bool ship_index(rq_shipment *shipment, rq_error *error) {
    rq_json_builder json = rq_json_begin();
    cJSON *metadata = rq_json_add_object(&json, json.root, "metadata");
    cJSON *map = rq_json_add_object(&json, json.root, "weight_map");
    uint64_t total = 0;
    for (const rq_item *item = shipment->items; item < shipment->items + shipment->item_count;
         item++) {
        total += item_bytes(item);
        for (int i = 0; i < item->piece_count; i++)
            rq_json_add_string(&json, map, item->pieces[i].entry.name,
                               shipment->files[item->pieces[i].file].name);
    }
    rq_json_add_uint(&json, metadata, "total_size", total);
    return rq_ship_json(shipment, "model.safetensors.index.json", &json, error);
}

bool rq_ship_shards(rq_shipment *shipment, const char *framework, rq_error *error) {
    const rq_item *last = shipment->items + shipment->item_count;
    size_t count = 0, number = 0;
    for (rq_item *first = shipment->items; first < last; first = shard_end(shipment, first))
        count++;
    for (rq_item *first = shipment->items, *end; first < last; first = end) {
        end = shard_end(shipment, first);
        const char *name =
            count == 1 ? "model.safetensors"
                       : rq_arena_printf(shipment->arena, error, "model-%05zu-of-%05zu.safetensors",
                                         ++number, count);
        if (!name || !ship_shard(shipment, name, framework, first, end, error))
            return false;
    }
    return rq_check_names(shipment, error) && ship_index(shipment, error);
}
