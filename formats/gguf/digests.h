/* The hashes in a GGUF's record. Those of the headers and the tensors prove a file unchanged. The
 * digests say what has changed in one that another program wrote again, in whatever order. */
#pragma once

#include "base/observer.h"
#include "base/team.h"
#include "formats/gguf/shards.h"

#define RQ_GGUF_DIGESTS_KEY "requant.hashes"
/* The array starts with these eight bytes, so it is known even under a damaged name. */
#define RQ_GGUF_DIGESTS_MARK "requant1"

/* Of a key or a tensor. */
typedef struct rq_gguf_digest {
    uint32_t name;    /* hashed */
    uint32_t form;    /* its type in the low byte, under its size or the hash of its shape */
    uint64_t content; /* hashed */
} rq_gguf_digest;

enum { RQ_GGUF_DIGEST_ARRAY = 0x80 }; /* added to the type of its items */

static inline uint32_t rq_gguf_digest_extent(const rq_gguf_digest *digest) {
    return digest->form >> 8;
}

/* In the files' order. */
typedef struct rq_gguf_digest_list {
    rq_gguf_digest *items;
    size_t count;
    const char **names, **paths; /* of each; NULL in a list that was read from a record */
} rq_gguf_digest_list;

typedef struct rq_gguf_digests {
    uint64_t *words; /* the array, which the rest points into */
    size_t bytes;
    uint64_t *headers; /* each shard's hash, of all before its data but this array */
    size_t shard_count;
    rq_gguf_digest_list keys, tensors; /* the keys are the first shard's others */
    bool is_damaged;
} rq_gguf_digests;

size_t rq_gguf_digest_words(size_t shards, size_t keys, size_t tensors);
size_t rq_gguf_count_tensors(const rq_gguf_shards *shards);

/* Where the table of tensors ends, and what each tensor is aligned to. */
uint64_t rq_gguf_table_end(const rq_gguf_header *header);
size_t rq_gguf_alignment(const rq_gguf_header *header);
/* Of a stored tensor, without its padding. */
uint64_t rq_gguf_data_bytes(const rq_tensor *tensor);

/* Of the files as they are. The tensors' contents are left zero. */
bool rq_gguf_digest_headers(rq_gguf_digests *digests, const rq_gguf_shards *shards, rq_arena *arena,
                            rq_error *error);

/* Gives a hash for each tensor. */
const uint64_t *rq_gguf_hash_tensors(const rq_gguf_shards *shards, const rq_team *team,
                                     const rq_observer *observer, rq_arena *arena, rq_error *error);

/* Adds the array's hash of itself. */
void rq_gguf_seal_digests(rq_gguf_digests *digests);

/* Leaves `words` NULL where the array is absent, or `is_damaged`. */
bool rq_gguf_read_digests(rq_gguf_digests *digests, const rq_gguf_header *header, rq_arena *arena,
                          rq_error *error);

bool rq_gguf_same_headers(const rq_gguf_digests *a, const rq_gguf_digests *b);
