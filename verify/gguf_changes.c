#include "verify/gguf_changes.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "formats/gguf/cursor.h"
#include "formats/gguf/record.h"

/* Two lists of digests, matched by name. */
struct pairing {
    const rq_gguf_digest_list *recorded, *found;
    const rq_gguf_digest **sorted;   /* the recorded ones: by name, and once paired by content */
    const rq_gguf_digest **partners; /* of each that is found; NULL for a new name */
    size_t lost;                     /* of those that are recorded */
    const rq_gguf_digest *first_lost[64];
};

struct tally {
    size_t count;
    const char *example;
};

struct findings {
    rq_report *report;
    struct tally new_keys, edited_keys, new_tensors, encoded_tensors;
    size_t lost_keys, lost_tensors, intact_tensors;
    bool is_reordered;
};

static void count(struct tally *tally, const char *name) {
    if (!tally->count++)
        tally->example = name;
}

static int by_name(const void *left, const void *right) {
    const rq_gguf_digest *const *a = left, *const *b = right;
    return ((*a)->name > (*b)->name) - ((*a)->name < (*b)->name);
}

static int by_content(const void *left, const void *right) {
    const rq_gguf_digest *const *a = left, *const *b = right;
    return ((*a)->content > (*b)->content) - ((*a)->content < (*b)->content);
}

static const rq_gguf_digest *look_up(const struct pairing *pairing, const rq_gguf_digest *like,
                                     int (*order)(const void *, const void *)) {
    const rq_gguf_digest *const *found =
        bsearch(&like, pairing->sorted, pairing->recorded->count, sizeof(void *), order);
    return found ? *found : NULL;
}

static bool pair_up(struct pairing *pairing, rq_arena *arena, rq_error *error) {
    const rq_gguf_digest_list *recorded = pairing->recorded, *found = pairing->found;
    const rq_gguf_digest **sorted = pairing->sorted =
        rq_arena_alloc(arena, recorded->count, sizeof(void *), error);
    pairing->partners = rq_arena_alloc(arena, found->count, sizeof(void *), error);
    bool *is_kept = rq_arena_alloc(arena, recorded->count, sizeof(bool), error);
    if (!sorted || !pairing->partners || !is_kept)
        return false;
    for (size_t i = 0; i < recorded->count; i++)
        sorted[i] = &recorded->items[i];

    qsort(sorted, recorded->count, sizeof(void *), by_name);
    for (size_t i = 0; i < found->count; i++) {
        /* Its place settles it where two names have one hash. */
        const bool in_place =
            i < recorded->count && recorded->items[i].name == found->items[i].name;
        pairing->partners[i] =
            in_place ? &recorded->items[i] : look_up(pairing, &found->items[i], by_name);
        if (pairing->partners[i])
            is_kept[pairing->partners[i] - recorded->items] = true;
    }
    for (size_t i = 0; i < recorded->count; i++)
        if (!is_kept[i] && pairing->lost++ < RQ_COUNT(pairing->first_lost))
            pairing->first_lost[pairing->lost - 1] = &recorded->items[i];
    qsort(sorted, recorded->count, sizeof(void *), by_content);
    return true;
}

static bool are_alike(const rq_gguf_digest *a, const rq_gguf_digest *b) {
    return a && a->form == b->form && a->content == b->content;
}

/* Whether one with a new name is a lost one in all else. */
static bool is_misnamed(const struct pairing *pairing, size_t index) {
    for (size_t i = 0; i < rq_min(pairing->lost, RQ_COUNT(pairing->first_lost)); i++)
        if (are_alike(pairing->first_lost[i], &pairing->found->items[index]))
            return true;
    return false;
}

static bool report_key(struct findings *findings, const struct pairing *keys, size_t index,
                       const char *check, const char *fault, rq_error *error) {
    const char *path = keys->found->paths[index];
    return rq_report_failure(findings->report, (rq_failure){check, .file = rq_path_name(path)},
                             error, "%s: the key %s %s", path, keys->found->names[index], fault);
}

/* A number or a few words, which an editor may replace with others of the same size. */
static bool is_lone_value(const rq_gguf_digest *key) {
    return !(key->form & RQ_GGUF_DIGEST_ARRAY) &&
           rq_gguf_digest_extent(key) <= RQ_GGUF_MAX_TEXT_BYTES;
}

static bool judge_key(struct findings *findings, const struct pairing *keys, size_t index,
                      bool has_moved, rq_error *error) {
    const rq_gguf_digest *own = &keys->found->items[index], *partner = keys->partners[index];
    const char *name = keys->found->names[index];
    if (are_alike(partner, own))
        return true;
    if (!partner) {
        if (is_misnamed(keys, index))
            return report_key(findings, keys, index, "hash", "is damaged: it had another name",
                              error);
        count(&findings->new_keys, name);
        return true;
    }
    const bool is_ours = rq_gguf_is_record_key(name);
    if (!is_ours && (has_moved || rq_gguf_digest_extent(own) != rq_gguf_digest_extent(partner))) {
        count(&findings->edited_keys, name);
        return true;
    }
    if (is_ours || !is_lone_value(own))
        return report_key(findings, keys, index, "hash", "is damaged: its hash is not the record's",
                          error);
    count(&findings->edited_keys, name);
    return report_key(findings, keys, index, RQ_EDIT_OR_DAMAGE,
                      "has another value than requant wrote, by an edit or by damage", error);
}

static bool judge_keys(struct findings *findings, const struct pairing *keys, rq_error *error) {
    const rq_gguf_digest *latest = keys->recorded->items;
    for (size_t i = 0; i < keys->found->count; i++) {
        const rq_gguf_digest *partner = keys->partners[i];
        const bool has_moved = partner && partner < latest;
        if (partner && !has_moved)
            latest = partner;
        findings->is_reordered |= has_moved;
        if (!judge_key(findings, keys, i, has_moved, error))
            return false;
    }
    findings->lost_keys = keys->lost;
    return true;
}

/* Gives what is damaged in it, or NULL. */
static const char *judge_tensor(struct findings *findings, const struct pairing *tensors,
                                size_t index) {
    const rq_gguf_digest *own = &tensors->found->items[index], *partner = tensors->partners[index];
    const char *name = tensors->found->names[index];
    /* Where layers were pruned, the later ones took their names. */
    const bool is_pruned = tensors->found->count < tensors->recorded->count;
    if (are_alike(partner, own) ||
        (partner && is_pruned && are_alike(look_up(tensors, own, by_content), own))) {
        findings->intact_tensors++;
        return NULL;
    }
    if (!partner) {
        count(&findings->new_tensors, name);
        return is_misnamed(tensors, index) ? "name" : NULL;
    }
    if (rq_gguf_digest_extent(own) != rq_gguf_digest_extent(partner))
        return "shape";
    if (own->form == partner->form)
        return "hash";
    if (own->content == partner->content)
        return "type";
    count(&findings->encoded_tensors, name);
    return NULL;
}

static bool judge_tensors(struct findings *findings, const struct pairing *tensors,
                          rq_error *error) {
    findings->lost_tensors = tensors->lost;
    for (size_t i = 0; i < tensors->found->count; i++) {
        const char *fault = judge_tensor(findings, tensors, i);
        const char *path = tensors->found->paths[i], *name = tensors->found->names[i];
        const rq_failure failure = {"hash", rq_path_name(path), .tensor = name};
        if (fault &&
            !rq_report_failure(findings->report, failure, error,
                               "%s: %s is damaged: its %s is not the record's", path, name, fault))
            return false;
    }
    return true;
}

static void tell(char *text, size_t room, struct tally tally, const char *noun, const char *verb) {
    const size_t used = strlen(text);
    if (tally.count)
        snprintf(text + used, room - used, "%zu %s%s %s%s%s%s%s, ", tally.count, noun,
                 tally.count > 1 ? "s" : "", verb, tally.example ? " (" : "",
                 tally.example && tally.count > 1 ? "such as " : "",
                 tally.example ? tally.example : "", tally.example ? ")" : "");
}

/* `*is_explained` is false where the digests show nothing that makes a header differ. */
static const char *describe(const struct findings *findings, const rq_gguf_digests *recorded,
                            const rq_gguf_digests *found, bool *is_explained, rq_error *error) {
    char text[2048] = "";
    if (found->shard_count != recorded->shard_count)
        snprintf(text, sizeof text, "%zu file%s made of %zu, ", found->shard_count,
                 found->shard_count > 1 ? "s" : "", recorded->shard_count);
    tell(text, sizeof text, findings->edited_keys, "key", "changed");
    tell(text, sizeof text, findings->new_keys, "key", "added");
    tell(text, sizeof text, (struct tally){.count = findings->lost_keys}, "key", "removed");
    tell(text, sizeof text, findings->encoded_tensors, "tensor", "encoded anew");
    tell(text, sizeof text, findings->new_tensors, "tensor", "added");
    tell(text, sizeof text, (struct tally){.count = findings->lost_tensors}, "tensor", "removed");
    *is_explained = *text || findings->is_reordered;
    const char *other = *text ? "" : findings->is_reordered ? "keys reordered, " : "its header, ";
    rq_arena *arena = &findings->report->arena;
    if (findings->intact_tensors == found->tensors.count)
        return rq_arena_printf(arena, error, "%s%sall %zu tensors intact", text, other,
                               found->tensors.count);
    return rq_arena_printf(arena, error, "%s%s%zu of %zu tensors intact", text, other,
                           findings->intact_tensors, found->tensors.count);
}

bool rq_judge_changes(rq_report *report, const rq_gguf_digests *recorded,
                      const rq_gguf_digests *found, rq_error *error) {
    struct findings findings = {.report = report};
    struct pairing keys = {&recorded->keys, .found = &found->keys};
    struct pairing tensors = {&recorded->tensors, .found = &found->tensors};
    if (!pair_up(&keys, &report->arena, error) || !pair_up(&tensors, &report->arena, error))
        return false;
    if (!judge_keys(&findings, &keys, error) || !judge_tensors(&findings, &tensors, error))
        return false;
    if (rq_gguf_same_headers(recorded, found))
        return true;

    bool is_explained;
    if (!(report->changes = describe(&findings, recorded, found, &is_explained, error)))
        return false;
    const char *path = report->record.shards.headers[0]->file.path;
    return is_explained || report->failure_count ||
           rq_report_failure(report, (rq_failure){RQ_EDIT_OR_DAMAGE, .file = rq_path_name(path)},
                             error,
                             "%s: its header is not as requant wrote it, though each key and "
                             "tensor is",
                             path);
}
