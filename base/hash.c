#include "base/hash.h"

#include <string.h>

#include "base/scratch.h"

enum { CHUNK_BYTES = 1 << 18 };

XXH3_state_t *rq_hash_begin(rq_error *error) {
    XXH3_state_t *state = XXH3_createState();
    if (state)
        XXH3_64bits_reset(state);
    else
        rq_fail_memory(error);
    return state;
}

uint64_t rq_hash_text(uint64_t hash, const char *text) {
    return XXH3_64bits_withSeed(text, strlen(text), hash);
}

bool rq_hash_extent(const rq_file *file, uint64_t offset, uint64_t size, uint64_t *hash,
                    XXH3_state_t *also, rq_error *error) {
    XXH3_state_t *state = rq_hash_begin(error);
    rq_scratch chunk = {0};
    bool ok = state && rq_scratch_reserve(&chunk, rq_min(size, CHUNK_BYTES), error);
    for (uint64_t done = 0; ok && done < size; done += CHUNK_BYTES) {
        const size_t bytes = rq_min(size - done, CHUNK_BYTES);
        if (!(ok = rq_file_read(file, offset + done, bytes, chunk.data, error)))
            break;
        XXH3_64bits_update(state, chunk.data, bytes);
        if (also)
            XXH3_64bits_update(also, chunk.data, bytes);
    }
    if (ok)
        *hash = XXH3_64bits_digest(state);
    XXH3_freeState(state);
    rq_scratch_free(&chunk);
    return ok;
}
