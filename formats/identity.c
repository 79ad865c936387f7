#include "formats/identity.h"

#include <fnmatch.h>
#include <stdio.h>
#include <string.h>

#include "formats/gguf/shards.h"
#include "formats/hf/front_matter.h"

enum { MAX_FRONT_MATTER = 64 << 10, MAX_BASE_MODELS = 64 };

/* "ORG/NAME" from itself or its URL, or NULL. Trainers often leave a local path in its place. */
static const char *as_repository(const char *text) {
    if (text && rq_starts_with(text, RQ_HUB_URL))
        text += strlen(RQ_HUB_URL);
    const char *pattern = "[[:alnum:]]*([[:alnum:]_.-])/[[:alnum:]]*([[:alnum:]_.-])";
    return text && fnmatch(pattern, text, FNM_EXTMATCH) == 0 ? text : NULL;
}

static bool add_base_model(rq_identity *identity, const char *text, rq_arena *arena,
                           rq_error *error) {
    const char *repository = as_repository(text);
    return !repository || rq_names_add(&identity->base_models, arena, repository, error);
}

static const char *text_at(const rq_gguf_header *header, const char *key) {
    return rq_gguf_text(rq_gguf_find(header, key));
}

static bool read_list(rq_names *list, const rq_gguf_header *header, const char *key,
                      rq_arena *arena, rq_error *error) {
    const rq_gguf_value *value = rq_gguf_find(header, key);
    if (!value || value->kind != RQ_GGUF_STRING)
        return true;
    const char **items = rq_gguf_load_strings(header, value, arena, error);
    for (size_t i = 0; items && i < value->count; i++)
        if (items[i] && !rq_names_add(list, arena, items[i], error))
            return false;
    return items;
}

static bool read_keys(rq_identity *identity, const char *path, rq_arena *arena, rq_error *error) {
    rq_gguf_shards shards;
    if (!rq_gguf_open_shards(&shards, path, arena, error))
        return false;
    const rq_gguf_header *header = shards.headers[0];
    identity->repository = as_repository(text_at(header, "general.source.repo_url"));
    identity->license = text_at(header, "general.license");
    identity->license_name = text_at(header, "general.license.name");
    identity->license_link = text_at(header, "general.license.link");
    const size_t count = rq_gguf_size(rq_gguf_find(header, "general.base_model.count"), 0);
    for (size_t i = 0; i < rq_min(count, MAX_BASE_MODELS); i++) {
        char key[64];
        snprintf(key, sizeof key, "general.base_model.%zu.repo_url", i);
        if (!add_base_model(identity, text_at(header, key), arena, error))
            return false;
    }
    return read_list(&identity->tags, header, "general.tags", arena, error) &&
           read_list(&identity->languages, header, "general.languages", arena, error);
}

/* The cache keeps a repository in models--ORG--NAME/snapshots/COMMIT. */
static bool find_repository(rq_identity *identity, const char *directory, rq_arena *arena,
                            rq_error *error) {
    char *path = rq_path_resolve(arena, directory, error);
    char *start = path ? strstr(path, "/models--") : NULL;
    char *end = start ? strstr(start, "/snapshots/") : NULL;
    if (!end)
        return path;
    *end = '\0';
    start += strlen("/models--");
    char *dashes = strstr(start, "--");
    if (dashes) {
        *dashes = '/';
        memmove(dashes + 1, dashes + 2, strlen(dashes + 1));
        identity->repository = as_repository(start);
    }
    return true;
}

static bool read_front_matter(rq_identity *identity, const char *card, rq_arena *arena,
                              rq_error *error) {
    rq_names license = {0}, name = {0}, link = {0}, bases = {0};
    const struct {
        const char *key;
        rq_names *values;
    } wanted[] = {
        {"license", &license},
        {"license_name", &name},
        {"license_link", &link},
        {"base_model", &bases},
        {"tags", &identity->tags},
        {"pipeline_tag", &identity->tags},
        {"language", &identity->languages},
    };
    for (size_t i = 0; i < RQ_COUNT(wanted); i++)
        if (!rq_front_matter_values(card, wanted[i].key, wanted[i].values, arena, error))
            return false;

    /* Of several licences, none may go unsaid. */
    for (size_t i = 0; i < license.count; i++)
        if (!(identity->license =
                  rq_arena_printf(arena, error, "%s%s%s", i ? identity->license : "", i ? "," : "",
                                  license.names[i])))
            return false;
    identity->license_name = name.count ? name.names[0] : NULL;
    if (link.count && fnmatch("http?(s)://*", link.names[0], FNM_EXTMATCH) == 0)
        identity->license_link = link.names[0];
    for (size_t i = 0; i < rq_min(bases.count, MAX_BASE_MODELS); i++)
        if (!add_base_model(identity, bases.names[i], arena, error))
            return false;
    return true;
}

static bool read_card(rq_identity *identity, const char *directory, rq_arena *arena,
                      rq_error *error) {
    const char *path = rq_path_join(arena, directory, "README.md", error);
    rq_file file;
    if (!path || !rq_file_stat(&file, path, &(rq_error){0}))
        return path;
    const size_t size = rq_min(file.size, MAX_FRONT_MATTER);
    char *card = rq_arena_alloc(arena, size + 1, 1, error);
    if (!card || !rq_file_read(&file, 0, size, card, error))
        return false;
    rq_utf8_scrub(card);
    return read_front_matter(identity, card, arena, error);
}

bool rq_identify(rq_identity *identity, const rq_checkpoint *checkpoint, rq_arena *arena,
                 rq_error *error) {
    *identity = (rq_identity){0};
    const char *directory = checkpoint->directory;
    if (strcmp(checkpoint->format, "gguf") == 0) {
        if (!read_keys(identity, checkpoint->path, arena, error))
            return false;
    } else if (!find_repository(identity, directory, arena, error) ||
               !read_card(identity, directory, arena, error)) {
        return false;
    }
    if (!checkpoint->adapters.count || !identity->repository)
        return true;
    /* With an adapter it is no longer that model, but one made from it. */
    const char *base = identity->repository;
    identity->repository = NULL;
    identity->base_models = (rq_names){0};
    return add_base_model(identity, base, arena, error);
}
