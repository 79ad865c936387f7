/* A GGUF's tensors in one file or in shards, and the header of each. */
#include <inttypes.h>

#include "convert/export/gguf.h"
#include "convert/export/gguf_naming.h"
#include "formats/output/gguf_destination.h"

struct shard {
    size_t number, count;
    rq_item *first, *end;
    uint64_t data_bytes;
};

static uint64_t padded_bytes(const rq_export_plan *plan, const rq_item *item) {
    return rq_round_up(item->pieces[0].entry.bytes, plan->gguf->alignment);
}

/* Takes the items that follow the last shard's. */
static void fill(const rq_export_plan *plan, struct shard *shard) {
    const rq_item *last = plan->items + plan->item_count;
    const uint64_t limit = plan->shard_bytes ? plan->shard_bytes : UINT64_MAX;
    shard->first = shard->end;
    shard->data_bytes = 0;
    do
        shard->data_bytes += padded_bytes(plan, shard->end++);
    while (shard->end < last && shard->data_bytes + padded_bytes(plan, shard->end) <= limit);
}

static size_t count_shards(const rq_export_plan *plan) {
    struct shard shard = {.end = plan->items};
    for (; shard.end < plan->items + plan->item_count; shard.count++)
        fill(plan, &shard);
    return shard.count;
}

static void add_split(rq_gguf_builder *header, const rq_export_plan *plan,
                      const struct shard *shard) {
    if (shard->number && header->alignment != RQ_GGUF_ALIGNMENT)
        rq_gguf_add_number(header, "general.alignment", RQ_GGUF_U32, (double)header->alignment);
    rq_gguf_add_number(header, "split.no", RQ_GGUF_U16, (double)shard->number);
    rq_gguf_add_number(header, "split.count", RQ_GGUF_U16, (double)shard->count);
    rq_gguf_add_number(header, "split.tensors.count", RQ_GGUF_I32, (double)plan->item_count);
    rq_gguf_add_number(header, RQ_GGUF_MARK_KEY, RQ_GGUF_U64, (double)shard->data_bytes);
}

static void add_metadata(rq_gguf_builder *header, const rq_export_plan *plan, size_t shards) {
    const rq_gguf_metadata *metadata = plan->gguf;
    rq_gguf_add_quantization(header, metadata->file_type, metadata->imatrix);
    if (metadata->plan_xxh3) {
        char digits[17];
        snprintf(digits, sizeof digits, "%016" PRIx64, metadata->plan_xxh3);
        rq_gguf_add_text(header, RQ_GGUF_PLAN_KEY, digits);
    }
    if (metadata->recipe.tool)
        rq_gguf_reserve_record(header, &metadata->recipe, plan->item_count, shards);
}

static bool add_shard(rq_export_plan *plan, const struct shard *shard, rq_error *error) {
    rq_gguf_builder header;
    if (!rq_gguf_begin(&header, NULL, error))
        return false;
    header.alignment = plan->gguf->alignment;
    if (!shard->number)
        rq_gguf_add_keys(&header, &plan->gguf->keys);
    if (shard->count > 1)
        add_split(&header, plan, shard);
    if (!shard->number)
        add_metadata(&header, plan, shard->count);
    uint64_t offset = 0;
    for (rq_item *item = shard->first; item < shard->end; offset += padded_bytes(plan, item++)) {
        rq_piece *piece = item->pieces;
        piece->file = shard->number;
        piece->entry.offset = offset;
        rq_gguf_add_tensor(&header, piece->entry.name, &piece->entry.shape, item->type, offset);
    }

    size_t size;
    const void *head = rq_gguf_finish(&header, &size, plan->arena, error);
    const char *name =
        head ? rq_arena_strdup(plan->arena, rq_gguf_staged_name(shard->number).text, error) : NULL;
    rq_export_file *file = name ? rq_export_add_file(plan, name, head, size, error) : NULL;
    if (!file)
        return false;
    file->bytes += shard->data_bytes;
    for (rq_item *item = shard->first; item < shard->end; item++)
        item->pieces[0].entry.offset += size;
    return true;
}

bool rq_gguf_place(rq_export_plan *plan, rq_error *error) {
    struct shard shard = {.count = count_shards(plan), .end = plan->items};
    if (shard.count > UINT16_MAX)
        return rq_fail_usage(error, "--shard-size gives %zu shards, and llama.cpp reads at most %d",
                             shard.count, UINT16_MAX);
    plan->files = NULL;
    plan->file_count = 0;
    for (; shard.number < shard.count; shard.number++) {
        fill(plan, &shard);
        if (!add_shard(plan, &shard, error))
            return false;
    }
    return true;
}

bool rq_gguf_seal_files(const rq_export_files *files, const uint64_t *xxh3, rq_error *error) {
    const rq_export_plan *plan = files->plan;
    rq_stats *stats = rq_arena_alloc(plan->arena, plan->item_count, sizeof *stats, error);
    for (size_t i = 0; stats && i < plan->item_count; i++)
        stats[i] = plan->items[i].outcome->stats;
    return stats && rq_gguf_seal(files->paths, plan->file_count, stats, xxh3, error);
}
