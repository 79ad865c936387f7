/* XXH3-64, the hash of every file and tensor part. */
#pragma once

#include <inttypes.h>
#include <stdio.h>
#include <xxhash.h>

#include "base/file.h"
#include "base/hasher.h"
#include "base/text.h"

/* Takes a text into a running hash. */
uint64_t rq_hash_text(uint64_t hash, const char *text);

/* Hashes a stretch of a file. The same bytes are fed to `also`, unless it is NULL. */
bool rq_hash_extent(const rq_file *file, uint64_t offset, uint64_t size, uint64_t *hash,
                    rq_hasher *also, rq_error *error);

/* Sixteen hexadecimal digits. */
static inline rq_label rq_hash_label(uint64_t hash) {
    rq_label label;
    snprintf(label.text, sizeof label.text, "%016" PRIx64, hash);
    return label;
}
