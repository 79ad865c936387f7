#include "formats/gguf/shards.h"

#include <fnmatch.h>
#include <stdio.h>
#include <string.h>

#include "formats/gguf/gguf.h"

#define NUMBER "[0-9][0-9][0-9][0-9][0-9]"
enum { TAIL = sizeof "-00001-of-00003.gguf" - 1 };

bool rq_names_a_gguf(const char *path) {
    return fnmatch("*.gguf", path, FNM_CASEFOLD) == 0;
}

/* Like a shell, this passes over hidden files. */
static bool is_gguf_name(const char *name) {
    return *name != '.' && rq_names_a_gguf(name);
}

bool rq_gguf_recognize(const char *path, bool *recognized, rq_error *error) {
    if (!rq_is_directory(path)) {
        *recognized = is_gguf_name(rq_path_name(path)) || rq_gguf_has_magic(path);
        return true;
    }
    rq_arena arena = {0};
    rq_names listing = {0};
    bool gguf = false, safetensors = false;
    const bool ok = rq_list_directory(&listing, &arena, path, error);
    for (size_t i = 0; ok && i < listing.count; i++) {
        gguf |= is_gguf_name(listing.names[i]);
        safetensors |= fnmatch("*.safetensors", listing.names[i], FNM_PERIOD) == 0;
    }
    rq_arena_free(&arena);
    *recognized = gguf && !safetensors;
    return ok;
}

/* NAME-00001-of-00003.gguf, or a whole model. */
struct split {
    int stem; /* the length of NAME */
    size_t count;
};

bool rq_names_a_shard(const char *name) {
    return fnmatch("*-" NUMBER "-of-" NUMBER ".gguf", name, 0) == 0;
}

static int stem_length(const char *path) {
    return (int)(strlen(path) - (rq_names_a_gguf(path) ? strlen(".gguf") : 0));
}

bool rq_names_a_shard_of(const char *name, const char *whole) {
    const size_t stem = (size_t)stem_length(whole);
    return rq_names_a_shard(name) && strlen(name) == stem + TAIL && strncmp(name, whole, stem) == 0;
}

const char *rq_gguf_shard_path(const char *path, size_t index, size_t count, rq_arena *arena,
                               rq_error *error) {
    if (count == 1)
        return path;
    return rq_arena_printf(arena, error, "%.*s-%05zu-of-%05zu.gguf", stem_length(path), path,
                           index + 1, count);
}

static struct split split_of(const char *name) {
    const int length = (int)strlen(name);
    if (!rq_names_a_shard(name))
        return (struct split){is_gguf_name(name) ? length - (int)strlen(".gguf") : length, 1};
    const size_t count = strtoul(name + length - strlen("00003.gguf"), NULL, 10);
    return (struct split){length - TAIL, rq_max(count, 1)};
}

static bool same_split(const char *a, const char *b) {
    const struct split split = split_of(a);
    return split.count > 1 && split.count == split_of(b).count && split.stem == split_of(b).stem &&
           strncmp(a, b, (size_t)split.stem) == 0;
}

/* A vision projector counts only where there is nothing else. */
static const char *choose(const char *directory, rq_arena *arena, rq_error *error) {
    rq_names listing;
    if (!rq_list_directory(&listing, arena, directory, error))
        return NULL;
    const char *chosen = NULL;
    char candidates[400] = "";
    size_t count = 0;
    for (int projectors = 0; projectors <= 1 && !count; projectors++)
        for (size_t i = 0; i < listing.count; i++) {
            const char *name = listing.names[i];
            if (!is_gguf_name(name) || (strcasestr(name, "mmproj") && !projectors) ||
                (chosen && same_split(chosen, name)))
                continue;
            const size_t used = strlen(candidates);
            snprintf(candidates + used, sizeof candidates - used, "%s%s", used ? ", " : "", name);
            chosen = name;
            count++;
        }
    if (count == 1)
        return chosen;
    rq_fail(error, "%s: holds %zu GGUF models; name the file that you mean: %s", directory, count,
            candidates);
    return NULL;
}

static size_t split_key(const rq_gguf_header *header, const char *key, size_t fallback) {
    return rq_gguf_size(rq_gguf_find(header, key), fallback);
}

static bool read_shard(rq_gguf_shards *shards, size_t index, const char *path, rq_arena *arena,
                       rq_error *error) {
    if (shards->count > 1 && !rq_exists(path))
        return rq_fail(error, "%s: shard %zu of %zu is missing; download it again", path, index + 1,
                       shards->count);
    const rq_gguf_header *header = shards->headers[index] = rq_gguf_read_header(path, arena, error);
    if (!header)
        return false;
    /* llama-gguf-split leaves a count of zero in a file that it has merged. */
    const size_t count = rq_max(split_key(header, "split.count", 1), 1);
    const size_t number = split_key(header, "split.no", 0) + 1;
    return (count == shards->count && number == index + 1) ||
           rq_fail(error,
                   "%s: it is shard %zu of %zu, which its name does not say; shards are named as "
                   "in NAME-%05zu-of-%05zu.gguf",
                   path, number, count, number, count);
}

static bool check_tensor_count(const rq_gguf_shards *shards, rq_error *error) {
    size_t total = 0;
    for (size_t i = 0; i < shards->count; i++)
        total += shards->headers[i]->tensor_count;
    for (size_t i = 0; shards->count > 1 && i < shards->count; i++) {
        const size_t expected = split_key(shards->headers[i], "split.tensors.count", total);
        if (expected != total)
            return rq_fail(error,
                           "%s: its split has %zu tensors, but these shards hold %zu; they come "
                           "from different splits",
                           shards->headers[i]->file.path, expected, total);
    }
    return true;
}

bool rq_gguf_open_shards(rq_gguf_shards *shards, const char *path, rq_arena *arena,
                         rq_error *error) {
    const bool is_directory = rq_is_directory(path);
    if (!is_directory && !rq_file_stat(&(rq_file){0}, path, error))
        return false;
    const char *name = is_directory ? choose(path, arena, error) : rq_path_name(path);
    if (!name)
        return false;
    const struct split split = split_of(name);
    *shards = (rq_gguf_shards){
        .directory = is_directory ? path : rq_path_parent(arena, path, error),
        .name = rq_arena_printf(arena, error, "%.*s", split.stem, name),
        .headers = rq_arena_alloc(arena, split.count, sizeof(rq_gguf_header *), error),
        .count = split.count,
    };
    if (!shards->directory || !shards->name || !shards->headers)
        return false;
    for (size_t i = 0; i < split.count; i++) {
        if (split.count > 1)
            name = rq_arena_printf(arena, error, "%s-%05zu-of-%05zu.gguf", shards->name, i + 1,
                                   split.count);
        const char *shard = name ? rq_path_join(arena, shards->directory, name, error) : NULL;
        if (!shard || !read_shard(shards, i, shard, arena, error))
            return false;
    }
    return check_tensor_count(shards, error);
}
