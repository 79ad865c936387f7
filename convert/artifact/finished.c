#include "convert/artifact/finished.h"

#include <string.h>

#include "convert/artifact/describe.h"
#include "convert/fingerprint.h"
#include "verify/integrity.h"

/* What a tensor becomes where its values do not fit the planned encoding. Release 0.1.0, which has
 * no `stored`, also kept tensors whose role it did not know. */
static bool is_fallback(const rq_listed_tensor *found, const rq_tensor *source) {
    return found->stored.name && (rq_encoding_equal(found->encoding, rq_kept_encoding(source)) ||
                                  rq_encoding_equal(found->encoding, rq_plain_encoding(RQ_F32)));
}

/* Copies into `ours` what only converting can tell. Where something is absent, the texts of the
 * two manifests will differ. */
static void take_results(rq_manifest *ours, const rq_plan *plan, const rq_manifest *theirs) {
    ours->fingerprint = theirs->fingerprint;
    for (size_t i = 0; i < plan->file_count; i++) {
        const rq_listed_file *file = rq_manifest_find_file(theirs, plan->files[i].name);
        if (file)
            ours->files[ours->file_count++] = *file;
    }
    for (size_t i = 0; i < plan->tensor_count; i++) {
        const rq_listed_tensor *planned = &plan->tensors[i];
        const rq_listed_tensor *found = rq_manifest_find_tensor(theirs, planned);
        const bool fits = found && rq_shape_equal(&found->shape, &planned->shape) &&
                          (rq_encoding_equal(found->encoding, planned->encoding) ||
                           is_fallback(found, plan->origins[i].tensor));
        ours->tensors[i] = fits ? *found : *planned;
        ours->tensors[i].name = planned->name;
        ours->tensors[i].file = planned->file;
    }
}

static bool compare_manifests(rq_manifest *ours, const rq_plan *plan, const char *path, bool *same,
                              rq_arena *arena, rq_error *why, rq_error *error) {
    rq_manifest theirs;
    *same = false;
    if (!rq_manifest_read(&theirs, arena, path, why))
        return true;
    rq_fail(why, "it is not this source in this recipe");
    rq_carried carried;
    if (!rq_carried_plan(&carried, plan->source, NULL, arena, error) ||
        !rq_describe_plan(ours, plan, &carried, NULL, NULL, arena, error) ||
        !(ours->tensors = rq_arena_alloc(arena, plan->tensor_count, sizeof *ours->tensors, error)))
        return false;
    take_results(ours, plan, &theirs);
    const char *expected = rq_manifest_text(ours, arena, error);
    const char *found =
        expected ? rq_read_whole(arena, path, RQ_MAX_JSON_BYTES, &(size_t){0}, error) : NULL;
    *same = found && strcmp(found, expected) == 0;
    return found;
}

/* The cheapest test comes first. */
static bool check(const rq_plan *plan, const char *destination, const rq_observer *observer,
                  uint64_t *file_bytes, rq_arena *arena, rq_error *why, rq_error *error) {
    const char *path = rq_path_join(arena, destination, RQ_MANIFEST_NAME, error);
    rq_manifest manifest;
    bool same;
    if (!path || !compare_manifests(&manifest, plan, path, &same, arena, why, error))
        return false;
    if (!same || !rq_require_intact(NULL, destination, observer, why))
        return rq_proceed(observer, error);

    rq_plan adopted = *plan;
    adopted.tensors = manifest.tensors;
    rq_progress progress =
        rq_progress_begin(observer, "comparing", rq_checkpoint_bytes(plan->source));
    uint64_t fingerprint;
    if (!rq_source_fingerprint(&adopted, NULL, 0, plan->tensor_count, &progress, &fingerprint,
                               error))
        return false;
    rq_fail(why, "the source's weights have changed since it was converted");
    if (fingerprint == manifest.fingerprint) {
        memcpy(plan->tensors, manifest.tensors, plan->tensor_count * sizeof *plan->tensors);
        *file_bytes = rq_manifest_file_bytes(&manifest);
    }
    return true;
}

bool rq_check_finished(const rq_plan *plan, const char *destination, const rq_observer *observer,
                       uint64_t *file_bytes, rq_error *why, rq_error *error) {
    rq_arena arena = {0};
    *file_bytes = 0;
    const bool ok = check(plan, destination, observer, file_bytes, &arena, why, error);
    rq_arena_free(&arena);
    return ok;
}
