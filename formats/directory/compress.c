#include "formats/directory/compress.h"

#include <string.h>
#include <zlib.h>

#include "base/hash.h"
#include "base/parallel.h"
#include "formats/directory/chunks.h"

enum { STREAM_ROOM = RQ_CHUNK_BYTES + RQ_CHUNK_BYTES / 4 };

struct chunk {
    const rq_entry *entry;
    uint64_t start; /* in that entry */
};

struct deflated {
    rq_scratch scratch;
    size_t size;
};

/* The file is its header, then every part's ends, then every part's streams. */
struct job {
    rq_arena arena;
    rq_file plain;
    rq_safetensors header;
    int fd;
    const char *path;
    struct chunk *chunks;
    uint64_t *ends; /* of each chunk, from the start of its part */
    size_t chunk_count;
    uint64_t written;
    struct deflated *deflated; /* by thread */
};

static size_t chunks_in(const rq_entry *entry) {
    return rq_ceil_div(entry->bytes, RQ_CHUNK_BYTES);
}

static size_t size_of(const struct chunk *chunk) {
    return rq_min(chunk->entry->bytes - chunk->start, RQ_CHUNK_BYTES);
}

/* Each end starts at the most that it can be, so that the header has room for its digits. */
static bool list_chunks(struct job *job, rq_error *error) {
    const rq_entry *entries = job->header.entries, *last = entries + job->header.count;
    for (const rq_entry *entry = entries; entry < last; entry++) {
        if (strlen(entry->name) + strlen(RQ_ENDS_SUFFIX) > RQ_MAX_NAME_BYTES ||
            rq_safetensors_find(&job->header, entry->name, RQ_ENDS_SUFFIX))
            return rq_fail(error, "%.200s: a compressed model cannot hold this name", entry->name);
        job->chunk_count += chunks_in(entry);
    }
    job->chunks = rq_arena_alloc(&job->arena, job->chunk_count, sizeof *job->chunks, error);
    job->ends = rq_arena_alloc(&job->arena, job->chunk_count, sizeof *job->ends, error);
    if (!job->chunks || !job->ends)
        return false;
    size_t count = 0;
    for (const rq_entry *entry = entries; entry < last; entry++)
        for (size_t i = 0; i < chunks_in(entry); i++) {
            job->chunks[count] = (struct chunk){entry, i * RQ_CHUNK_BYTES};
            job->ends[count++] = (i + 1) * STREAM_ROOM;
        }
    return true;
}

static void add_vector(rq_json_builder *json, const char *name, rq_dtype dtype, uint64_t count,
                       uint64_t *offset) {
    const rq_entry entry = {name, dtype, {1, {count}}, .bytes = count * rq_dtype_bits(dtype) / 8};
    rq_entry_to_json(json, &entry, *offset);
    *offset += entry.bytes;
}

static const char *header_text(struct job *job, rq_error *error) {
    rq_json_builder json = rq_json_begin();
    cJSON *metadata = rq_json_add_object(&json, json.root, "__metadata__");
    for (const cJSON *item = job->header.metadata->child; item; item = item->next)
        rq_json_add_string(&json, metadata, item->string, item->valuestring);

    uint64_t ends_offset = 0, streams_offset = job->chunk_count * sizeof *job->ends;
    for (size_t i = 0, chunks = 0; i < job->header.count; i++) {
        const rq_entry *entry = &job->header.entries[i];
        char ends_name[RQ_MAX_NAME_BYTES + 1];
        stpcpy(stpcpy(ends_name, entry->name), RQ_ENDS_SUFFIX);
        chunks += chunks_in(entry);
        add_vector(&json, ends_name, RQ_U64, chunks_in(entry), &ends_offset);
        add_vector(&json, entry->name, RQ_U8, entry->bytes ? job->ends[chunks - 1] : 0,
                   &streams_offset);
    }
    return rq_json_finish(&json, false, &job->arena, error);
}

/* Weights do not repeat, so looking for matches costs time, and bits too. */
static bool deflate_chunk(void *input, size_t size, void *output, size_t *output_size,
                          rq_error *error) {
    z_stream stream = {input, (uInt)size, .next_out = output, .avail_out = STREAM_ROOM};
    if (deflateInit2(&stream, Z_BEST_SPEED, Z_DEFLATED, MAX_WBITS, MAX_MEM_LEVEL, Z_HUFFMAN_ONLY) !=
        Z_OK)
        return rq_fail_memory(error);
    const int status = deflate(&stream, Z_FINISH);
    *output_size = stream.total_out;
    deflateEnd(&stream);
    return status == Z_STREAM_END || rq_fail(error, "zlib failed: %s", zError(status));
}

static bool compress_chunk(void *context, size_t index, rq_error *error) {
    struct job *job = context;
    const struct chunk *chunk = &job->chunks[index];
    struct deflated *own = &job->deflated[rq_thread_index()];
    if (!rq_scratch_reserve(&own->scratch, RQ_CHUNK_BYTES + STREAM_ROOM, error))
        return false;
    char *input = (char *)own->scratch.data + STREAM_ROOM;
    return rq_file_read(&job->plain, chunk->entry->offset + chunk->start, size_of(chunk), input,
                        error) &&
           deflate_chunk(input, size_of(chunk), own->scratch.data, &own->size, error);
}

/* A stream's place depends on those before it, so the writing waits its turn. */
static bool write_chunk(void *context, size_t index, rq_error *error) {
    struct job *job = context;
    const struct deflated *own = &job->deflated[rq_thread_index()];
    const uint64_t place = job->written;
    job->ends[index] = (job->chunks[index].start ? job->ends[index - 1] : 0) + own->size;
    job->written += own->size;
    return rq_write_at(job->fd, job->path, place, own->size, own->scratch.data, error);
}

static bool compress_chunks(struct job *job, rq_error *error) {
    const size_t threads = rq_threads();
    if (!(job->deflated = rq_arena_alloc(&job->arena, threads, sizeof *job->deflated, error)))
        return false;
    const bool ok = rq_parallel_ordered(job->chunk_count, compress_chunk, write_chunk, job, error);
    for (size_t i = 0; i < threads; i++)
        rq_scratch_free(&job->deflated[i].scratch);
    return ok;
}

static bool write_file(struct job *job, rq_error *error) {
    const char *text = list_chunks(job, error) ? header_text(job, error) : NULL;
    if (!text)
        return false;
    const uint64_t header_size = rq_header_size(text);
    const size_t ends_size = job->chunk_count * sizeof *job->ends;
    job->written = header_size + ends_size;
    if (!compress_chunks(job, error) || !(text = header_text(job, error)))
        return false;
    const char *header = rq_header_bytes(text, header_size, job->path, &job->arena, error);
    return header && rq_write_at(job->fd, job->path, 0, header_size, header, error) &&
           rq_write_at(job->fd, job->path, header_size, ends_size, job->ends, error);
}

bool rq_compress_file(const char *plain_path, int fd, const char *path, rq_listed_file *listed,
                      rq_error *error) {
    struct job job = {.fd = fd, .path = path};
    rq_file file;
    const bool ok = rq_file_stat(&job.plain, plain_path, error) &&
                    rq_safetensors_read(&job.header, &job.plain, error) &&
                    write_file(&job, error) && rq_file_stat(&file, path, error) &&
                    rq_hash_extent(&file, 0, job.written, &listed->xxh3, NULL, error);
    listed->bytes = job.written;
    rq_safetensors_free(&job.header);
    rq_arena_free(&job.arena);
    return ok;
}
