#include "convert/fingerprint.h"

#include <stdatomic.h>

#include "base/hash.h"
#include "base/parallel.h"

uint64_t rq_band_fingerprint(const rq_band *band, const rq_window *window) {
    uint64_t hashes[RQ_MAX_PARTS + 1] = {rq_window_start(window)};
    for (int part = 0; part < rq_part_count(band->encoding); part++)
        hashes[part + 1] = rq_hash_bytes(band->parts[part], rq_band_part_bytes(band, part));
    return XXH3_64bits(hashes, sizeof hashes);
}

uint64_t rq_plan_fingerprint(const rq_plan *plan, size_t first, size_t count) {
    uint64_t sum = 0;
    for (size_t i = first; i < first + count; i++)
        sum += rq_hash_text(plan->origins[i].fingerprint, plan->tensors[i].name);
    return sum;
}

struct reading {
    const rq_plan *plan;
    const rq_feed *feeds;
    size_t first;
    rq_progress *progress;
    _Atomic uint64_t sum;
};

static bool read_tensor(void *context, size_t index, rq_error *error) {
    struct reading *reading = context;
    const rq_listed_tensor *listed = &reading->plan->tensors[reading->first + index];
    const rq_tensor *source = reading->plan->origins[reading->first + index].tensor;
    const rq_feed feed = reading->feeds ? reading->feeds[reading->first + index]
                                        : (rq_feed){{.tensor = source}, listed->encoding};
    const rq_tiling tiling = rq_feed_tiling(&feed);
    rq_scratch scratch = {0};
    uint64_t sum = 0;
    bool ok = true;
    for (size_t i = 0; ok && i < tiling.count; i++) {
        const rq_window window = rq_tiling_window(&tiling, i);
        rq_band band;
        ok = rq_read_band(feed.input.tensor, &window, &scratch, &band, error);
        sum += ok ? rq_band_fingerprint(&band, &window) : 0;
    }
    rq_scratch_free(&scratch);
    reading->sum += rq_hash_text(sum, listed->name);
    return ok && rq_progress_add(reading->progress, rq_tensor_bytes(source), error);
}

bool rq_source_fingerprint(const rq_plan *plan, const rq_feed *feeds, size_t first, size_t count,
                           rq_progress *progress, uint64_t *fingerprint, rq_error *error) {
    struct reading reading = {plan, feeds, first, progress, 0};
    const bool ok = rq_parallel_for(count, read_tensor, &reading, error);
    *fingerprint = reading.sum;
    return ok;
}

/* The time of the last change of status, unlike that of the last write, cannot be set back. */
static bool stamp_directory(uint64_t *stamp, const char *directory, rq_arena *arena,
                            rq_error *error) {
    rq_names listing;
    if (!rq_list_directory(&listing, arena, directory, error))
        return false;
    for (size_t i = 0; i < listing.count; i++) {
        const char *path = rq_path_join(arena, directory, listing.names[i], error);
        struct stat status;
        if (!path)
            return false;
        if (stat(path, &status) != 0 || !S_ISREG(status.st_mode))
            continue;
        const int64_t facts[] = {status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec,
                                 status.st_ctim.tv_sec, status.st_ctim.tv_nsec};
        *stamp = XXH3_64bits_withSeed(facts, sizeof facts, rq_hash_text(*stamp, listing.names[i]));
    }
    return true;
}

bool rq_source_stamp(const rq_checkpoint *source, uint64_t *stamp, rq_error *error) {
    rq_arena arena = {0};
    const char *own_path = rq_path_resolve(&arena, source->path, error);
    *stamp = own_path ? rq_hash_text(0, own_path) : 0;
    bool ok = own_path && stamp_directory(stamp, source->directory, &arena, error);
    for (size_t i = 0; ok && i < source->adapters.count; i++) {
        const char *folder = rq_path_parent(&arena, source->adapters.names[i], error);
        *stamp = rq_hash_text(*stamp, source->adapters.names[i]);
        ok = folder && stamp_directory(stamp, folder, &arena, error);
    }
    rq_arena_free(&arena);
    return ok;
}
