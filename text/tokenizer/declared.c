#include "text/tokenizer/declared.h"

#include <stdlib.h>
#include <string.h>

#include "base/name_list.h"
#include "base/text.h"

/* Bounds the work at each position of a text. */
enum { MAX_TOKEN_BYTES = 512 };

/* An entry of added_tokens_decoder or of added_tokens.json. Its id gives only its turn. */
typedef struct numbered {
    uint64_t id;
    const char *content;
    const cJSON *options;
    bool is_superseded;
} numbered;

typedef struct declarer {
    const rq_tokenizer_settings *settings;
    const rq_side_source *files;
    rq_vocabulary *vocabulary;
    rq_arena *arena, scratch;
    numbered *entries; /* by id */
    size_t entry_count;
    const char *entries_file;
} declarer;

static const cJSON *decoder_of(const rq_tokenizer_settings *settings) {
    return rq_json_get(settings->config, "added_tokens_decoder");
}

static const cJSON *numbered_tokens(const rq_tokenizer_settings *settings) {
    return settings->added ? settings->added : decoder_of(settings);
}

size_t rq_count_declared(const rq_declarations *declarations) {
    return (size_t)cJSON_GetArraySize(declarations->listed) +
           (size_t)cJSON_GetArraySize(numbered_tokens(declarations->settings)) +
           declarations->settings->special_count;
}

static bool is_set(const cJSON *options, const char *key) {
    return cJSON_IsTrue(rq_json_get(options, key));
}

/* Its options replace any that it had. */
static bool declare(declarer *job, const char *content, const cJSON *options, bool is_special,
                    rq_error *error) {
    if (!content || !*content || strlen(content) > MAX_TOKEN_BYTES)
        return rq_fail(error, "its content must be 1 to %d bytes of text", MAX_TOKEN_BYTES);
    int32_t id;
    if (!rq_vocabulary_add(job->vocabulary, rq_string_of(content), &id, job->arena, error))
        return false;
    rq_token *token = &job->vocabulary->tokens[id];
    token->is_declared = true;
    token->is_special |= is_special || is_set(options, "special");
    token->single_word = is_set(options, "single_word");
    token->lstrip = is_set(options, "lstrip");
    token->rstrip = is_set(options, "rstrip");
    token->normalized =
        rq_json_get(options, "normalized") ? is_set(options, "normalized") : !token->is_special;
    return true;
}

static rq_token *find(const declarer *job, const char *content) {
    const int32_t id = rq_vocabulary_find(job->vocabulary, rq_string_of(content));
    return id < 0 ? NULL : &job->vocabulary->tokens[id];
}

static int compare_ids(const void *left, const void *right) {
    const numbered *a = left, *b = right;
    return (a->id > b->id) - (a->id < b->id);
}

static bool read_entry(numbered *entry, const cJSON *item, bool is_by_id) {
    if (!is_by_id) {
        entry->content = item->string;
        return rq_json_uint(item, &entry->id);
    }
    char *end;
    *entry =
        (numbered){strtoull(item->string, &end, 10), rq_json_string(item, "content"), item, false};
    return end != item->string && !*end && entry->content;
}

static bool sort_entries(declarer *job, rq_error *error) {
    const cJSON *list = numbered_tokens(job->settings), *item;
    const bool is_by_id = !job->settings->added;
    job->entries_file = is_by_id ? "tokenizer_config.json" : "added_tokens.json";
    job->entries = rq_arena_alloc(&job->scratch, (size_t)cJSON_GetArraySize(list),
                                  sizeof *job->entries, error);
    if (!job->entries)
        return false;
    cJSON_ArrayForEach(item, list) {
        if (!item->string || !read_entry(&job->entries[job->entry_count++], item, is_by_id))
            return rq_fail(error, "each added token needs an id and a content") ||
                   rq_fail_in_side_file(job->files, job->entries_file, error);
    }
    qsort(job->entries, job->entry_count, sizeof *job->entries, compare_ids);
    return true;
}

/* Where two files give one id, tokenizer.json wins over added_tokens.json. But a class of a family
 * builds its own tokenizer, so added_tokens_decoder can rename a token. */
static bool add_listed_token(declarer *job, const cJSON *item, rq_error *error) {
    numbered key = {0}, *same_id = NULL;
    if (rq_json_uint(rq_json_get(item, "id"), &key.id))
        same_id = bsearch(&key, job->entries, job->entry_count, sizeof key, compare_ids);
    if (same_id && job->settings->added)
        same_id->is_superseded = true;
    else if (same_id && job->settings->own_class)
        item = same_id->options;
    return declare(job, rq_json_string(item, "content"), item, false, error);
}

static bool add_listed(declarer *job, const cJSON *list, rq_error *error) {
    if (list && !cJSON_IsArray(list))
        return rq_fail(error, "added_tokens is not a list");
    size_t number = 1;
    for (const cJSON *item = list ? list->child : NULL; item; item = item->next, number++)
        if (!add_listed_token(job, item, error))
            return rq_fail_in(error, "added token %zu", number);
    return true;
}

static bool add_entries(declarer *job, rq_error *error) {
    rq_names specials = {0};
    for (size_t i = 0; i < job->settings->special_count; i++)
        if (!rq_names_add(&specials, &job->scratch, job->settings->specials[i].content, error))
            return false;
    rq_names_sort(&specials);
    for (const numbered *entry = job->entries; entry < job->entries + job->entry_count; entry++)
        if (*entry->content && !entry->is_superseded &&
            !declare(job, entry->content, entry->options,
                     rq_names_contain(&specials, entry->content), error))
            return rq_fail_in(error, "the added token \"%.100s\"", entry->content);
    return true;
}

static bool add_special(declarer *job, const rq_special_token *special, rq_error *error) {
    static const char *const ends[] = {"[be]os_token", NULL};
    static const char *const gguf_roles[] = {"[be]os_token", "unk_token", "pad_token", NULL};
    const char *role = special->role ? special->role : "";
    rq_token *token = find(job, special->content);
    if (token && token->is_declared) {
        token->is_special = true;
        return true;
    }
    if (!token && !special->file)
        return true;
    /* The model never saw the id that it would get. */
    if (!token && rq_matches_any(role, ends))
        return rq_fail(error, "the %s \"%.100s\" is not in the vocabulary", role, special->content);
    /* A GGUF may give these roles to a token such as ",", which is no reason to split at it. */
    if (token && rq_matches_any(role, gguf_roles) && !rq_token_is_markup(token))
        return true;
    return declare(job, special->content, special->options, true, error) ||
           rq_fail_in(error, "the special token \"%.100s\"", special->content);
}

static bool add_all(declarer *job, const cJSON *listed, rq_error *error) {
    if (!sort_entries(job, error))
        return false;
    if (!add_listed(job, listed, error))
        return rq_fail_in_side_file(job->files, "tokenizer.json", error);
    if (!add_entries(job, error))
        return rq_fail_in_side_file(job->files, job->entries_file, error);
    for (size_t i = 0; i < job->settings->special_count; i++) {
        const rq_special_token *special = &job->settings->specials[i];
        if (!add_special(job, special, error))
            return special->file && rq_fail_in_side_file(job->files, special->file, error);
    }
    return true;
}

bool rq_add_declared(const rq_declarations *declarations, rq_vocabulary *vocabulary,
                     rq_arena *arena, rq_error *error) {
    declarer job = {declarations->settings, declarations->files, vocabulary, .arena = arena};
    const bool ok = add_all(&job, declarations->listed, error);
    rq_arena_free(&job.scratch);
    return ok;
}
