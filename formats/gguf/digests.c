#include "formats/gguf/digests.h"

#include <string.h>

#include "base/hash.h"
#include "base/parallel.h"
#include "quant/gguf/gguf.h"

/* The array's first words. */
enum { MARK, SEAL, SHARDS, KEYS, TENSORS, FIRST_HASH };
enum { DIGEST_WORDS = sizeof(rq_gguf_digest) / sizeof(uint64_t) };

size_t rq_gguf_digest_words(size_t shards, size_t keys, size_t tensors) {
    return FIRST_HASH + shards + DIGEST_WORDS * (keys + tensors);
}

size_t rq_gguf_count_tensors(const rq_gguf_shards *shards) {
    size_t count = 0;
    for (size_t i = 0; i < shards->count; i++)
        count += shards->headers[i]->tensor_count;
    return count;
}

uint64_t rq_gguf_table_end(const rq_gguf_header *header) {
    uint64_t end = 24; /* the magic, the version and two counts */
    for (size_t i = 0; i < header->value_count; i++)
        end = rq_max(end, header->values[i].offset + header->values[i].bytes);
    /* The name with its length, the rank, the shape, the type and the offset. */
    for (size_t i = 0; i < header->tensor_count; i++)
        end += 8 + strlen(header->tensors[i].name) + 4 + 8 * (size_t)header->tensors[i].shape.rank +
               4 + 8;
    return end;
}

size_t rq_gguf_alignment(const rq_gguf_header *header) {
    return rq_gguf_size(rq_gguf_find(header, "general.alignment"), 32);
}

uint64_t rq_gguf_data_bytes(const rq_tensor *tensor) {
    return rq_encoded_bytes(tensor->encoding, &(rq_shape){2, {1, rq_shape_count(&tensor->shape)}});
}

static void point_into(rq_gguf_digests *digests, uint64_t *words) {
    rq_gguf_digest *items = (rq_gguf_digest *)(words + FIRST_HASH + words[SHARDS]);
    *digests = (rq_gguf_digests){
        words,
        rq_gguf_digest_words(words[SHARDS], words[KEYS], words[TENSORS]) * sizeof *words,
        words + FIRST_HASH,
        words[SHARDS],
        .keys = {items, words[KEYS]},
        .tensors = {items + words[KEYS], words[TENSORS]},
    };
}

/* `hole` is NULL, or a value whose items are passed over. */
static bool hash_header(const rq_gguf_header *header, const rq_gguf_value *hole, uint64_t *hash,
                        rq_error *error) {
    const rq_file *file = &header->file;
    const uint64_t end =
        rq_min(rq_round_up(rq_gguf_table_end(header), rq_gguf_alignment(header)), file->size);
    const uint64_t pause = hole ? hole->offset : end, resume = hole ? pause + hole->bytes : end;
    rq_hasher both = {0};
    const bool ok = rq_hash_extent(file, 0, pause, hash, &both, error) &&
                    rq_hash_extent(file, resume, end - resume, hash, &both, error);
    *hash = rq_hasher_digest(&both);
    return ok;
}

static bool make_labels(rq_gguf_digest_list *list, rq_arena *arena, rq_error *error) {
    list->names = rq_arena_alloc(arena, 2 * list->count, sizeof *list->names, error);
    list->paths = list->names ? list->names + list->count : NULL;
    return list->names;
}

static void set_digest(rq_gguf_digest_list *list, size_t index, const char *name,
                       const rq_file *file, uint64_t extent, unsigned type) {
    list->items[index] =
        (rq_gguf_digest){(uint32_t)rq_hash_text(0, name), .form = (uint32_t)(extent << 8 | type)};
    list->names[index] = name;
    list->paths[index] = file->path;
}

static int by_offset(const void *left, const void *right) {
    const rq_gguf_value *a = left, *b = right;
    return (a->offset > b->offset) - (a->offset < b->offset);
}

static bool digest_keys(rq_gguf_digest_list *list, const rq_gguf_header *header, rq_arena *arena,
                        rq_error *error) {
    rq_gguf_value *values = rq_arena_alloc(arena, header->value_count, sizeof *values, error);
    if (!values || !make_labels(list, arena, error))
        return false;
    memcpy(values, header->values, header->value_count * sizeof *values);
    qsort(values, header->value_count, sizeof *values, by_offset);
    size_t index = 0;
    for (const rq_gguf_value *value = values; value < values + header->value_count; value++) {
        if (strcmp(value->key, RQ_GGUF_DIGESTS_KEY) == 0)
            continue;
        set_digest(list, index, value->key, &header->file, value->bytes,
                   value->kind | (value->is_array ? RQ_GGUF_DIGEST_ARRAY : 0));
        if (!rq_hash_extent(&header->file, value->offset, value->bytes,
                            &list->items[index++].content, NULL, error))
            return false;
    }
    return true;
}

/* llama.cpp's tools drop the slowest axes where they are 1. */
static uint64_t hash_shape(const rq_shape *shape) {
    int first = 0;
    while (first < shape->rank && shape->dims[first] == 1)
        first++;
    return XXH3_64bits(shape->dims + first, (size_t)(shape->rank - first) * sizeof(uint64_t));
}

static bool digest_tensors(rq_gguf_digest_list *list, const rq_gguf_shards *shards, rq_arena *arena,
                           rq_error *error) {
    if (!make_labels(list, arena, error))
        return false;
    for (size_t i = 0, index = 0; i < shards->count; i++)
        for (size_t j = 0; j < shards->headers[i]->tensor_count; j++) {
            const rq_tensor *tensor = &shards->headers[i]->tensors[j];
            set_digest(list, index++, tensor->name, tensor->parts[0].file,
                       hash_shape(&tensor->shape), rq_gguf_id_of(tensor->encoding));
        }
    return true;
}

bool rq_gguf_digest_headers(rq_gguf_digests *digests, const rq_gguf_shards *shards, rq_arena *arena,
                            rq_error *error) {
    const rq_gguf_header *first = shards->headers[0];
    const rq_gguf_value *own = rq_gguf_find(first, RQ_GGUF_DIGESTS_KEY);
    const size_t keys = first->value_count - !!own, tensors = rq_gguf_count_tensors(shards);
    uint64_t *words = rq_arena_alloc(arena, rq_gguf_digest_words(shards->count, keys, tensors),
                                     sizeof *words, error);
    if (!words)
        return false;
    memcpy(&words[MARK], RQ_GGUF_DIGESTS_MARK, sizeof *words);
    words[SHARDS] = shards->count;
    words[KEYS] = keys;
    words[TENSORS] = tensors;
    point_into(digests, words);

    for (size_t i = 0; i < shards->count; i++)
        if (!hash_header(shards->headers[i], i ? NULL : own, &digests->headers[i], error))
            return false;
    return digest_keys(&digests->keys, first, arena, error) &&
           digest_tensors(&digests->tensors, shards, arena, error);
}

struct hashing {
    const rq_tensor **tensors;
    uint64_t *hashes;
    size_t first; /* of this member's tensors */
    rq_progress progress;
};

static uint64_t weigh(const void *context, size_t index) {
    return rq_gguf_data_bytes(((const struct hashing *)context)->tensors[index]);
}

static bool hash_tensor(void *context, size_t index, rq_error *error) {
    struct hashing *job = context;
    index += job->first;
    const rq_extent *data = &job->tensors[index]->parts[0];
    const uint64_t bytes = weigh(job, index);
    return rq_hash_extent(data->file, data->offset, bytes, &job->hashes[index], NULL, error) &&
           rq_progress_add(&job->progress, bytes, error);
}

const uint64_t *rq_gguf_hash_tensors(const rq_gguf_shards *shards, const rq_team *team,
                                     const rq_observer *observer, rq_arena *arena,
                                     rq_error *error) {
    const size_t count = rq_gguf_count_tensors(shards);
    struct hashing job = {rq_arena_alloc(arena, count, sizeof(rq_tensor *), error),
                          .hashes = rq_arena_alloc(arena, count, sizeof(uint64_t), error)};
    if (!job.tensors || !job.hashes)
        return NULL;
    for (size_t i = 0, index = 0; i < shards->count; i++)
        for (size_t j = 0; j < shards->headers[i]->tensor_count; j++)
            job.tensors[index++] = &shards->headers[i]->tensors[j];

    const rq_portion own = rq_team_portion(team, count, weigh, &job);
    job.first = own.first;
    job.progress = rq_progress_begin(observer, "hashing", own.weight);
    const bool ok = rq_parallel_for(own.end - own.first, hash_tensor, &job, error) &&
                    rq_team_merge(team, job.hashes, count * sizeof(uint64_t), error);
    return ok ? job.hashes : NULL;
}

static uint64_t seal_of(const uint64_t *words, size_t bytes) {
    return XXH3_64bits(words + SHARDS, bytes - SHARDS * sizeof *words);
}

void rq_gguf_seal_digests(rq_gguf_digests *digests) {
    digests->words[SEAL] = seal_of(digests->words, digests->bytes);
}

static bool is_words(const rq_gguf_value *value) {
    return value->is_array && value->kind == RQ_GGUF_U64 && value->count >= FIRST_HASH;
}

static bool is_marked(const uint64_t *words) {
    return memcmp(&words[MARK], RQ_GGUF_DIGESTS_MARK, sizeof *words) == 0;
}

static bool is_whole(const uint64_t *words, size_t count) {
    if (!is_marked(words) || words[SEAL] != seal_of(words, count * sizeof *words))
        return false;
    return words[SHARDS] && rq_max(words[SHARDS], rq_max(words[KEYS], words[TENSORS])) < count &&
           rq_gguf_digest_words(words[SHARDS], words[KEYS], words[TENSORS]) == count;
}

static bool find_misnamed(const rq_gguf_header *header, bool *found, rq_error *error) {
    for (size_t i = 0; !*found && i < header->value_count; i++) {
        uint64_t first = 0;
        if (is_words(&header->values[i]) &&
            !rq_file_read(&header->file, header->values[i].offset, sizeof first, &first, error))
            return false;
        *found = is_marked(&first);
    }
    return true;
}

bool rq_gguf_read_digests(rq_gguf_digests *digests, const rq_gguf_header *header, rq_arena *arena,
                          rq_error *error) {
    const rq_gguf_value *value = rq_gguf_find(header, RQ_GGUF_DIGESTS_KEY);
    *digests = (rq_gguf_digests){.is_damaged = value};
    if (!value)
        return find_misnamed(header, &digests->is_damaged, error);
    if (!is_words(value))
        return true;
    uint64_t *words = rq_arena_alloc(arena, value->count, sizeof *words, error);
    if (!words || !rq_file_read(&header->file, value->offset, value->bytes, words, error))
        return false;
    if (is_whole(words, value->count))
        point_into(digests, words);
    return true;
}

bool rq_gguf_same_headers(const rq_gguf_digests *a, const rq_gguf_digests *b) {
    return a->shard_count == b->shard_count &&
           memcmp(a->headers, b->headers, a->shard_count * sizeof *a->headers) == 0;
}
