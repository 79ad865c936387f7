#include "formats/directory/chunks.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <zlib.h>

#include "base/threads.h"

enum {
    MAX_STREAM_BYTES = 2 * RQ_CHUNK_BYTES,
    MAX_RATIO = 1032, /* the most that deflate can reach */
};

struct part {
    uint64_t id; /* from 1; its address would not do, since a cache may outlive its tensors */
    uint64_t offset, bytes; /* of its streams in the file */
    uint64_t ends_offset;
    uint64_t inflated_bytes;
};

struct chunk {
    uint64_t part_id, index;
};

struct slot {
    struct chunk wanted; /* these two are under the cache's lock */
    uint64_t last_use;
    pthread_mutex_t lock;
    struct chunk held;
    uint8_t *data;
};

struct rq_chunk_cache {
    pthread_mutex_t lock;
    uint64_t uses, parts;
    struct slot *slots;
    size_t count;
};

struct compressed {
    const char *name;
    size_t matrix_rows;
    const rq_file *file;
    rq_chunk_cache *cache;
    struct part parts[RQ_MAX_PARTS];
};

rq_chunk_cache *rq_chunk_cache_make(rq_arena *arena, rq_error *error) {
    /* Each thread may be in the middle of every part of a tensor of its own. */
    const size_t count = RQ_MAX_PARTS * (rq_threads() + 1);
    rq_chunk_cache *cache = rq_arena_alloc(arena, 1, sizeof *cache, error);
    struct slot *slots = rq_arena_alloc(arena, count, sizeof *slots, error);
    uint8_t *data = rq_arena_buffer(arena, count, RQ_CHUNK_BYTES, error);
    if (!cache || !slots || !data)
        return NULL;
    *cache = (rq_chunk_cache){PTHREAD_MUTEX_INITIALIZER, .slots = slots, .count = count};
    for (size_t i = 0; i < count; i++)
        slots[i] =
            (struct slot){.lock = PTHREAD_MUTEX_INITIALIZER, .data = data + i * RQ_CHUNK_BYTES};
    return cache;
}

static uint64_t new_part_id(rq_chunk_cache *cache) {
    pthread_mutex_lock(&cache->lock);
    const uint64_t id = ++cache->parts;
    pthread_mutex_unlock(&cache->lock);
    return id;
}

static bool same_chunk(struct chunk a, struct chunk b) {
    return a.part_id == b.part_id && a.index == b.index;
}

/* The slot that the chunk is in or on its way to, or else the one that has been idle longest. */
static struct slot *choose_slot(rq_chunk_cache *cache, struct chunk chunk) {
    pthread_mutex_lock(&cache->lock);
    struct slot *chosen = cache->slots;
    for (size_t i = 1; i < cache->count && !same_chunk(chosen->wanted, chunk); i++)
        if (same_chunk(cache->slots[i].wanted, chunk) ||
            cache->slots[i].last_use < chosen->last_use)
            chosen = &cache->slots[i];
    chosen->wanted = chunk;
    chosen->last_use = ++cache->uses;
    pthread_mutex_unlock(&cache->lock);
    return chosen;
}

static bool fail_damaged(const struct compressed *tensor, struct chunk chunk, const char *cause,
                         rq_error *error) {
    return rq_fail(error, "%s: %s is damaged: its compressed chunk %" PRIu64 " %s",
                   tensor->file->path, tensor->name, chunk.index, cause);
}

static bool inflate_chunk(const struct compressed *tensor, const struct part *part,
                          struct chunk chunk, uint8_t *data, rq_error *error) {
    uint64_t bounds[2] = {0}; /* the first chunk's start is not stored */
    const size_t stored = chunk.index ? 2 : 1;
    if (!rq_file_read(tensor->file, part->ends_offset + (chunk.index + 1 - stored) * sizeof *bounds,
                      stored * sizeof *bounds, bounds + 2 - stored, error))
        return false;
    const uint64_t size = bounds[1] - bounds[0];
    if (bounds[1] < bounds[0] || bounds[1] > part->bytes || size > MAX_STREAM_BYTES)
        return fail_damaged(tensor, chunk, "has an impossible end", error);

    const size_t expected =
        rq_min(part->inflated_bytes - chunk.index * RQ_CHUNK_BYTES, RQ_CHUNK_BYTES);
    rq_scratch stream = {0};
    const bool ok = rq_scratch_reserve(&stream, size, error) &&
                    rq_file_read(tensor->file, part->offset + bounds[0], size, stream.data, error);
    uLong produced = expected, consumed = size;
    const int status = ok ? uncompress2(data, &produced, stream.data, &consumed) : Z_OK;
    rq_scratch_free(&stream);
    if (status == Z_MEM_ERROR)
        return rq_fail_memory(error);
    return ok && ((status == Z_OK && produced == expected && consumed == size) ||
                  fail_damaged(tensor, chunk, "does not inflate to its rows", error));
}

static bool read_inflated(const struct compressed *tensor, const struct part *part, uint64_t offset,
                          size_t size, uint8_t *data, rq_error *error) {
    bool ok = true;
    for (size_t done = 0, piece; ok && done < size; done += piece) {
        const struct chunk chunk = {part->id, (offset + done) / RQ_CHUNK_BYTES};
        const size_t skipped = (offset + done) % RQ_CHUNK_BYTES;
        piece = rq_min(size - done, RQ_CHUNK_BYTES - skipped);
        struct slot *slot = choose_slot(tensor->cache, chunk);
        pthread_mutex_lock(&slot->lock);
        ok = same_chunk(slot->held, chunk) || inflate_chunk(tensor, part, chunk, slot->data, error);
        slot->held = ok ? chunk : (struct chunk){0};
        if (ok)
            memcpy(data + done, slot->data + skipped, piece);
        pthread_mutex_unlock(&slot->lock);
    }
    return ok;
}

static bool read_band(const void *state, size_t matrix, const rq_band *band, rq_error *error) {
    const struct compressed *tensor = state;
    const rq_window window = {matrix, tensor->matrix_rows, band->first_row, band->rows, band->cols};
    for (int part = 0; part < rq_part_count(band->encoding); part++)
        if (!read_inflated(tensor, &tensor->parts[part],
                           rq_window_offset(&window, band->encoding, part),
                           rq_band_part_bytes(band, part), band->parts[part], error))
            return false;
    return true;
}

static bool locate_part(struct part *part, const rq_tensor *tensor, int index,
                        const rq_safetensors *header, const rq_file *file, rq_chunk_cache *cache,
                        rq_error *error) {
    const char *suffix = rq_part_of(tensor->encoding, index, 0).suffix;
    char ends_suffix[32];
    snprintf(ends_suffix, sizeof ends_suffix, "%s" RQ_ENDS_SUFFIX, suffix);
    const rq_entry *streams = rq_safetensors_find(header, tensor->name, suffix);
    const rq_entry *ends = rq_safetensors_find(header, tensor->name, ends_suffix);
    const uint64_t bytes = rq_part_bytes(tensor->encoding, index, &tensor->shape);
    const uint64_t chunks = rq_ceil_div(bytes, RQ_CHUNK_BYTES);
    if (!streams || streams->dtype != RQ_U8 || !ends || ends->dtype != RQ_U64 ||
        rq_shape_count(&ends->shape) != chunks)
        return rq_fail(error, "%s: the manifest disagrees: it expects %s%s in %" PRIu64 " chunks",
                       file->path, tensor->name, suffix, chunks);
    if (bytes / MAX_RATIO > streams->bytes)
        return rq_fail(error, "%s: %s%s would inflate past the limit of %d times its size",
                       file->path, tensor->name, suffix, MAX_RATIO);
    *part = (struct part){new_part_id(cache), streams->offset, streams->bytes, ends->offset, bytes};
    return true;
}

bool rq_chunks_attach(rq_tensor *tensor, const rq_safetensors *header, const rq_file *file,
                      rq_chunk_cache *cache, rq_arena *arena, rq_error *error) {
    struct compressed *state = rq_arena_alloc(arena, 1, sizeof *state, error);
    if (!state)
        return false;
    *state = (struct compressed){tensor->name, rq_tensor_rows(tensor), file, .cache = cache};
    for (int part = 0; part < rq_part_count(tensor->encoding); part++)
        if (!locate_part(&state->parts[part], tensor, part, header, file, cache, error))
            return false;
    tensor->parts[0].file = file;
    tensor->read = read_band;
    tensor->state = state;
    tensor->reads_any_cut = true;
    tensor->stored_bytes = rq_encoded_bytes(tensor->encoding, &tensor->shape);
    return true;
}
