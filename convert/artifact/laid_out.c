#include "convert/artifact/laid_out.h"

#include <math.h>
#include <string.h>

#include "base/hash.h"
#include "base/parallel.h"
#include "convert/export/stream.h"
#include "formats/view.h"

static const rq_item *item_of(const rq_laid_out *self, size_t tensor) {
    return rq_holder_of(self->plan, self->artifact.plan->origins[tensor].tensor);
}

/* A stack may have an item for each expert. */
static size_t span_of(const rq_item *first) {
    return first->is_one_expert ? first->outcome->source->shape.dims[0] : 1;
}

/* A fused item goes through the pipeline whole, in the place of its first source. */
static bool is_fed(const rq_laid_out *self, size_t tensor) {
    return item_of(self, tensor)->arrangement.sources[0] ==
           self->artifact.plan->origins[tensor].tensor;
}

static size_t first_tensor(const rq_artifact *artifact, size_t file) {
    return (size_t)(artifact->plan->files[file].tensors - artifact->plan->tensors);
}

static bool make_feed(rq_laid_out *self, const rq_item *item, rq_feed *feed, rq_error *error) {
    const rq_tensor *source = item->arrangement.sources[0];
    const rq_imatrix *imatrix = self->artifact.plan->imatrix;
    const rq_imatrix_entry *entry = rq_imatrix_find(imatrix, source);
    struct {
        rq_tensor tensor;
        rq_imatrix_entry importance;
    } *read = rq_arena_alloc(&self->artifact.arena, 1, sizeof *read, error);
    if (!read)
        return false;
    read->tensor = item->is_one_expert ? *source : item->tensor;
    read->tensor.name = source->name; /* which messages use */
    *feed = (rq_feed){{&read->tensor, .imatrix = imatrix}, item->encoding};
    if (entry && item->may_quantize && entry->cols == rq_tensor_cols(&item->tensor)) {
        read->importance = *entry;
        if (item->has_gguf_columns)
            read->importance.order = NULL;
        feed->input.importance = &read->importance;
    }
    return true;
}

bool rq_laid_out_open(rq_artifact *artifact, rq_error *error) {
    rq_laid_out *self = (rq_laid_out *)artifact;
    self->plan = &artifact->conversion->files;
    for (size_t i = 0; i < self->plan->file_count; i++) {
        const rq_export_file *file = &self->plan->files[i];
        artifact->key =
            XXH3_64bits_withSeed(file->head, file->head ? file->head_bytes : 0, artifact->key);
    }
    rq_feed *feeds =
        rq_arena_alloc(&artifact->arena, artifact->plan->tensor_count, sizeof *feeds, error);
    artifact->feeds = feeds;
    if (!feeds ||
        !(self->rooms = rq_arena_alloc(&artifact->arena, rq_threads(), sizeof *self->rooms, error)))
        return false;
    self->threads = rq_threads();
    for (size_t i = 0; i < artifact->plan->tensor_count; i++)
        if (is_fed(self, i) && !make_feed(self, item_of(self, i), &feeds[i], error))
            return false;
    return true;
}

bool rq_laid_out_enter(rq_artifact *artifact, rq_error *error) {
    rq_laid_out *self = (rq_laid_out *)artifact;
    const bool ok = rq_export_files_locate(&self->files, self->plan, artifact->folder, error);
    self->files.are_shared = artifact->team;
    return ok;
}

void rq_laid_out_close(rq_artifact *artifact) {
    const rq_laid_out *self = (rq_laid_out *)artifact;
    for (size_t i = 0; i < self->threads; i++)
        rq_packing_room_free(&self->rooms[i]);
}

/* One of the plan's files. */
struct run {
    const rq_laid_out *self;
    size_t first, count;
};

static struct run run_of(const rq_artifact *artifact, size_t file) {
    return (struct run){(const rq_laid_out *)artifact, first_tensor(artifact, file),
                        artifact->plan->files[file].count};
}

static bool hash_tensor(void *context, size_t index, rq_error *error) {
    const struct run *run = context;
    const rq_laid_out *self = run->self;
    const size_t tensor = run->first + index;
    const rq_item *items = item_of(self, tensor);
    uint64_t *xxh3 =
        memset(self->artifact.plan->tensors[tensor].xxh3, 0, RQ_MAX_PARTS * sizeof *xxh3);
    for (size_t i = 0; is_fed(self, tensor) && i < span_of(items); i++)
        if (!rq_export_hash(&self->files, &items[i], xxh3, error))
            return false;
    return true;
}

/* Gives the tensors the hashes of what the files hold, and the run a hash of those. */
static bool hash_run(struct run run, uint64_t *hash, rq_error *error) {
    if (!rq_parallel_for(run.count, hash_tensor, &run, error))
        return false;
    const rq_listed_tensor *tensors = run.self->artifact.plan->tensors + run.first;
    *hash = 0;
    for (size_t i = 0; i < run.count; i++)
        *hash = XXH3_64bits_withSeed(tensors[i].xxh3, sizeof tensors[i].xxh3, *hash);
    return true;
}

static bool is_there(const rq_laid_out *self, const rq_item *item) {
    for (const rq_piece *piece = item->pieces; piece < item->pieces + item->piece_count; piece++) {
        struct stat status;
        if (lstat(self->files.paths[piece->file], &status) != 0 || !S_ISREG(status.st_mode) ||
            (uint64_t)status.st_size != self->plan->files[piece->file].bytes)
            return false;
    }
    return true;
}

bool rq_laid_out_holds(const rq_artifact *artifact, size_t file, const rq_listed_file *listed,
                       bool *valid, rq_error *error) {
    const struct run run = run_of(artifact, file);
    *valid = false;
    for (size_t i = run.first; i < run.first + run.count; i++)
        for (size_t j = 0; j < span_of(item_of(run.self, i)); j++)
            if (!is_there(run.self, item_of(run.self, i) + j))
                return true;
    uint64_t hash;
    if (!hash_run(run, &hash, error))
        return false;
    *valid = hash == listed->xxh3;
    return true;
}

static bool add_written(const rq_item *item, const rq_file *files, rq_checkpoint *written,
                        rq_error *error) {
    rq_tensor *matrices = rq_arena_alloc(&written->arena, span_of(item), sizeof *matrices, error);
    if (!matrices)
        return false;
    for (size_t i = 0; i < span_of(item); i++)
        if (!rq_item_as_written(&item[i], files, &matrices[i], &written->arena, error))
            return false;
    rq_tensor whole = *matrices;
    if (item->is_one_expert &&
        !rq_view_stack(&whole, matrices, span_of(item), &written->arena, error))
        return false;
    for (size_t i = 0; i < item->arrangement.count; i++) {
        rq_tensor tensor = whole;
        if (!rq_unarrange(&item->arrangement, i, &tensor, &written->arena, error) ||
            !rq_checkpoint_add(written, &tensor, error))
            return false;
    }
    return true;
}

bool rq_laid_out_read_back(const rq_artifact *artifact, const rq_journal *journal, size_t files,
                           rq_checkpoint *written, rq_error *error) {
    const rq_laid_out *self = (const rq_laid_out *)artifact;
    (void)journal;
    rq_file *stored =
        rq_arena_alloc(&written->arena, self->plan->file_count, sizeof *stored, error);
    bool ok = stored;
    for (size_t i = 0; ok && i < self->plan->file_count; i++)
        ok = rq_file_stat(&stored[i], self->files.paths[i], error);
    for (size_t i = 0; ok && i < first_tensor(artifact, files); i++)
        if (is_fed(self, i) && !artifact->plan->origins[i].kept &&
            item_of(self, i)->encoding.codec != &rq_plain)
            ok = add_written(item_of(self, i), stored, written, error);
    return ok && (!written->tensor_count || rq_checkpoint_sort(written, error));
}

/* `all` has the calibrator's entry for each of the plan's tensors. Leaves the feed as it is where
 * one of the item's sources has no result. */
static bool feed_result(const rq_laid_out *self, const rq_item *item, const rq_quantized *all,
                        rq_feed *feed, rq_arena *arena, rq_error *error) {
    const rq_arrangement *arrangement = &item->arrangement;
    rq_tensor *matrices = rq_arena_alloc(arena, arrangement->count, sizeof *matrices, error);
    if (!matrices)
        return false;
    for (size_t i = 0; i < arrangement->count; i++) {
        const rq_quantized *encoded = all;
        for (const rq_origin *origin = self->artifact.plan->origins;
             origin->tensor != arrangement->sources[i]; origin++)
            encoded++;
        if (encoded->result == encoded->source)
            return true;
        matrices[i] = *encoded->result;
    }
    feed->input.result = matrices;
    return rq_arrange(arrangement, matrices, arena, error);
}

static bool put(void *context, size_t tensor, const rq_window *window, const rq_band *band,
                rq_error *error) {
    const struct run *run = context;
    const rq_laid_out *self = run->self;
    const rq_item *item = item_of(self, run->first + tensor);
    rq_window within = *window;
    if (item->is_one_expert) {
        item += window->matrix;
        within.matrix = 0;
    }
    return rq_export_put(&self->files, &self->rooms[rq_thread_index()], item, &within, band, error);
}

static bool put_ranges(struct run run, const rq_quantized *encoded, rq_error *error) {
    for (size_t i = 0; i < run.count; i++) {
        const rq_item *first = item_of(run.self, run.first + i);
        for (const rq_item *item = first; item < first + span_of(first); item++)
            for (const rq_piece *piece = item->pieces; piece < item->pieces + item->piece_count;
                 piece++) {
                const rq_ranges *ranges = &encoded[i].ranges;
                if (piece->origin != RQ_FROM_WEIGHTS &&
                    !rq_export_put_number(&run.self->files, piece,
                                          piece->origin == RQ_INPUT_SCALE
                                              ? rq_input_global_scale(ranges)
                                              : rq_cache_scale(ranges),
                                          error))
                    return false;
            }
    }
    return true;
}

/* Another encoding would move all that follows it, so here the choice is the user's. */
static bool refuse_misfits(struct run run, rq_error *error) {
    const rq_plan *plan = run.self->artifact.plan;
    for (size_t i = run.first; i < run.first + run.count; i++) {
        const rq_listed_tensor *tensor = &plan->tensors[i];
        const bool is_carried = run.self->plan->gguf && item_of(run.self, i)->pack;
        if (is_carried ? tensor->stats.noise != 0 : !isfinite(tensor->stats.noise))
            return rq_fail(error, "%s: %s does not fit %s; add --rule '%s=%s'",
                           rq_tensor_path(plan->origins[i].tensor), tensor->name,
                           rq_encoding_label(tensor->encoding).text, tensor->name,
                           is_carried ? "f32" : "keep");
    }
    return true;
}

static bool convert_run(struct run run, rq_pipeline *pipeline, const rq_planned_file *file,
                        const rq_quantized *encoded, rq_arena *arena, rq_error *error) {
    const rq_laid_out *self = run.self;
    rq_feed *feeds = rq_arena_alloc(arena, run.count, sizeof *feeds, error);
    if (!feeds)
        return false;
    for (size_t i = 0; i < run.count; i++) {
        feeds[i] = self->artifact.feeds[run.first + i];
        feeds[i].input.peak = file->origins[i].peak;
        if (encoded && feeds[i].input.tensor && !file->origins[i].kept &&
            !feed_result(self, item_of(self, run.first + i), encoded - run.first, &feeds[i], arena,
                         error))
            return false;
    }
    return rq_convert_bands(pipeline, file, feeds, (rq_sink){put, .context = &run}, error) &&
           refuse_misfits(run, error) && (!encoded || put_ranges(run, encoded, error));
}

bool rq_laid_out_write(rq_artifact *artifact, rq_journal *journal, rq_pipeline *pipeline,
                       size_t file, const rq_quantized *encoded, rq_error *error) {
    const struct run run = run_of(artifact, file);
    rq_arena arena = {0};
    const bool ok =
        convert_run(run, pipeline, &artifact->plan->files[file], encoded, &arena, error);
    rq_arena_free(&arena);
    rq_listed_file listed = {0};
    return ok && hash_run(run, &listed.xxh3, error) &&
           rq_journal_add(journal, file, &listed, error);
}

bool rq_laid_out_sync(rq_artifact *artifact, rq_error *error) {
    return rq_export_files_sync(&((rq_laid_out *)artifact)->files, error);
}

void rq_laid_out_share_errors(const rq_laid_out *self) {
    for (size_t i = 0; i < self->artifact.plan->tensor_count; i++)
        self->artifact.plan->tensors[i].stats = item_of(self, i)->outcome->stats;
}

const uint64_t *rq_laid_out_complete(rq_laid_out *self, rq_error *error) {
    const rq_plan *plan = self->artifact.plan;
    const rq_item *items = self->plan->items;
    uint64_t *hashes =
        rq_arena_alloc(&self->artifact.arena, self->plan->item_count, sizeof *hashes, error);
    if (!hashes)
        return NULL;
    for (size_t i = 0; i < plan->tensor_count; i++) {
        const rq_item *item = item_of(self, i);
        if (!is_fed(self, i))
            continue;
        rq_stats_add(&item->outcome->stats, &plan->tensors[i].stats);
        hashes[item - items] = plan->tensors[i].xxh3[0];
    }
    rq_laid_out_share_errors(self);
    for (size_t i = 0; i < self->plan->item_count; i++) {
        uint64_t xxh3[RQ_MAX_PARTS] = {0};
        if (items[i].arrangement.count)
            continue;
        if (!rq_stream_items(&self->files, &items[i], 1, NULL, error) ||
            !rq_export_hash(&self->files, &items[i], xxh3, error))
            return NULL;
        hashes[i] = xxh3[0];
    }
    return hashes;
}
