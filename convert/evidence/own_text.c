#include "convert/evidence/own_text.h"

#include <fcntl.h>
#include <unistd.h>

#include "base/hash.h"
#include "convert/evidence/author.h"
#include "convert/fingerprint.h"
#include "formats/output/staging.h"

/* It holds a seal and then the tokens. Like the journal's records, it is never synced. */
#define KEPT_NAME "own-text"

static size_t bytes_of(const rq_own_text *text) {
    return text->tokens.count * sizeof *text->tokens.ids;
}

static uint64_t seal_of(const rq_own_text *text) {
    return XXH3_64bits_withSeed(text->tokens.ids, bytes_of(text), text->key);
}

/* Whatever keeps it from being read only means that it is written again. */
static bool recover(const rq_own_text *text, const char *destination) {
    rq_error ignored;
    rq_staging staging;
    rq_file file;
    uint64_t seal;
    const char *path = rq_staging_locate(&staging, destination, false, &ignored)
                           ? rq_path_join(&staging.arena, staging.journal, KEPT_NAME, &ignored)
                           : NULL;
    const bool was_read =
        path && rq_file_stat(&file, path, &ignored) &&
        rq_file_read(&file, 0, sizeof seal, &seal, &ignored) &&
        rq_file_read(&file, sizeof seal, bytes_of(text), text->tokens.ids, &ignored);
    rq_staging_end(&staging);
    return was_read && seal == seal_of(text);
}

bool rq_own_text_get(rq_own_text *text, size_t count, size_t window, const rq_text_use *use,
                     const rq_observer *observer, rq_arena *arena, rq_error *error) {
    uint64_t facts[] = {0, window, use->gpu != NULL};
    *text = (rq_own_text){.tokens = {rq_arena_alloc(arena, count, sizeof(int32_t), error), count}};
    if (!text->tokens.ids || !rq_source_stamp(use->source, &facts[0], error))
        return false;
    text->key = rq_hash_text(XXH3_64bits(facts, sizeof facts), rq_version());
    if (recover(text, use->destination)) {
        rq_note(observer, "the model's text is that of the interrupted run");
        return true;
    }
    const double started = rq_now();
    const bool ok = rq_write_text(text->tokens, window, use->source, use->gpu, observer, error);
    text->seconds = rq_now() - started;
    return ok;
}

static bool write_kept(const rq_own_text *text, const char *path, rq_error *error) {
    const uint64_t seal = seal_of(text);
    const int fd = open(path, O_WRONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
    if (fd < 0)
        return rq_fail_errno(error, path, "create");
    const bool ok = rq_write_at(fd, path, 0, sizeof seal, &seal, error) &&
                    rq_write_at(fd, path, sizeof seal, bytes_of(text), text->tokens.ids, error);
    close(fd);
    return ok;
}

bool rq_own_text_keep(const rq_own_text *text, const char *journal, rq_error *error) {
    rq_arena arena = {0};
    const char *path = rq_path_join(&arena, journal, KEPT_NAME, error);
    const bool ok = path && write_kept(text, path, error);
    rq_arena_free(&arena);
    return ok;
}
