#include "base/hash.h"

#include <string.h>

#include "base/options.h"
#include "base/parallel.h"
#include "base/scratch.h"

enum { CHUNK_BYTES = 1 << 18 };

uint64_t rq_hash_text(uint64_t hash, const char *text) {
    return XXH3_64bits_withSeed(text, strlen(text), hash);
}

/* A stretch of a file, which all threads read and each hashes in its turn. */
struct reading {
    const rq_file *file;
    int fd;
    uint64_t offset, size;
    rq_hasher *hasher, *also;
    rq_scratch *chunks; /* by thread */
};

static size_t chunk_bytes(const struct reading *reading, size_t index) {
    return rq_min(reading->size - index * CHUNK_BYTES, CHUNK_BYTES);
}

static bool read_chunk(void *context, size_t index, rq_error *error) {
    const struct reading *reading = context;
    rq_scratch *chunk = &reading->chunks[rq_thread_index()];
    const size_t bytes = chunk_bytes(reading, index);
    return rq_scratch_reserve(chunk, bytes, error) &&
           rq_read_at(reading->fd, reading->file->path, reading->offset + index * CHUNK_BYTES,
                      bytes, chunk->data, error);
}

static bool hash_chunk(void *context, size_t index, rq_error *error) {
    (void)error;
    const struct reading *reading = context;
    const void *data = reading->chunks[rq_thread_index()].data;
    rq_hasher_add(reading->hasher, data, chunk_bytes(reading, index));
    if (reading->also)
        rq_hasher_add(reading->also, data, chunk_bytes(reading, index));
    return true;
}

bool rq_hash_extent(const rq_file *file, uint64_t offset, uint64_t size, uint64_t *hash,
                    rq_hasher *also, rq_error *error) {
    rq_scratch chunks[RQ_MAX_THREADS];
    const size_t threads = rq_threads();
    memset(chunks, 0, threads * sizeof *chunks);
    rq_hasher hasher = {0};
    struct reading reading = {file, rq_file_open(file, error), offset, size, &hasher, also, chunks};
    if (reading.fd < 0)
        return false;
    const bool ok = rq_parallel_ordered(rq_ceil_div(size, CHUNK_BYTES), read_chunk, hash_chunk,
                                        &reading, error);
    if (ok)
        *hash = rq_hasher_digest(&hasher);
    for (size_t i = 0; i < threads; i++)
        rq_scratch_free(&chunks[i]);
    return rq_file_close(file, reading.fd, ok, error);
}
