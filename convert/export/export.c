#include "convert/export/export.h"

#include <string.h>

#include "convert/export/gguf.h"
#include "convert/export/stream.h"
#include "formats/gguf/gguf.h"
#include "formats/names.h"
#include "formats/output/destination.h"
#include "formats/output/staging.h"
#include "verify/integrity.h"

static const struct target {
    const char *name;
    rq_target *lay_out;
    bool is_file, is_f16;
} targets[] = {
    {"gguf", rq_lay_out_gguf, .is_file = true},
    {"hf", .lay_out = rq_lay_out_hf},
    {"mlx", .lay_out = rq_lay_out_mlx},
    {"compressed-tensors", .lay_out = rq_lay_out_compressed},
    {"packed", rq_lay_out_packed, .is_f16 = true},
    {"tiles", rq_lay_out_tiles, .is_f16 = true},
};

static const struct target *parse(const rq_export_request *request, rq_encoding *floats,
                                  rq_error *error) {
    const struct target *target = NULL;
    for (size_t i = 0; request->target && i < RQ_COUNT(targets); i++)
        if (strcmp(request->target, targets[i].name) == 0)
            target = &targets[i];
    *floats = target && target->is_f16 ? rq_plain_encoding(RQ_F16) : (rq_encoding){0};
    if (!target)
        rq_fail_usage(error, "--to must be hf, gguf, mlx, compressed-tensors, packed or tiles");
    else if (!target->is_file && rq_names_a_gguf(request->destination))
        rq_fail_usage(error, "%s: --to %s writes a directory, so leave out .gguf or --to",
                      request->destination, target->name);
    else if (request->dtype && !(rq_encoding_parse(request->dtype, floats, error) &&
                                 floats->codec == &rq_plain && rq_encoding_is_writable(*floats)))
        rq_fail_usage(error, "--dtype must be f32, f16 or bf16");
    else if (target->is_f16 && floats->option != RQ_F16)
        rq_fail_usage(error, "--to %s holds its floats as f16 only", target->name);
    else
        return target;
    return NULL;
}

bool rq_export_check(rq_export_request *request, rq_error *error) {
    if (!request->target && rq_names_a_gguf(request->destination))
        request->target = "gguf";
    return parse(request, &(rq_encoding){0}, error);
}

static bool same_file(const char *path, const struct stat *file) {
    struct stat status;
    return stat(path, &status) == 0 && status.st_dev == file->st_dev &&
           status.st_ino == file->st_ino;
}

static bool is_source(const rq_checkpoint *source, const struct stat *file) {
    for (size_t i = 0; i < source->tensor_count; i++) {
        const rq_tensor *tensor = &source->tensors[i];
        if ((!i || tensor->parts[0].file != tensor[-1].parts[0].file) &&
            same_file(rq_tensor_path(tensor), file))
            return true;
    }
    /* A split's first shard may hold nothing but the metadata. */
    return same_file(rq_checkpoint_sides(source).path, file);
}

static bool check_file(const rq_checkpoint *source, const rq_export_request *request,
                       rq_error *error) {
    const char *path = request->destination;
    struct stat status;
    if (!*path || rq_is_directory(path) || rq_ends_with(path, "/"))
        return rq_fail(error, "%s: a GGUF is one file; name it, as in model.gguf", path);
    if (!rq_exists(path))
        return true;
    if (stat(path, &status) == 0 && is_source(source, &status))
        return rq_fail(error, "%s: is the source; choose another destination", path);
    if (!rq_gguf_is_export(path))
        return rq_fail(error,
                       "%s: exists, and --force replaces only a GGUF that requant-export wrote; "
                       "choose another path, or move it away",
                       path);
    return request->force ||
           rq_fail(error, "%s: exists; choose another path, or --force to replace it", path);
}

static uint64_t total_bytes(const rq_export_plan *plan) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < plan->file_count; i++)
        bytes += plan->files[i].bytes;
    return bytes;
}

static bool write_file(rq_export_plan *plan, const rq_export_request *request, rq_error *error) {
    rq_staging staging;
    /* Checked again, since a long export gives the user time to put something there. */
    const bool ok =
        rq_staging_begin_file(&staging, request->destination, total_bytes(plan), error) &&
        rq_write_export(plan, staging.path, error) && check_file(plan->source, request, error) &&
        rq_staging_commit_file(&staging, plan->files[0].name, error);
    rq_staging_end(&staging);
    return ok;
}

static bool add_record(rq_export_plan *plan, rq_error *error) {
    rq_json_builder json = rq_json_begin();
    cJSON *names = rq_json_add_array(&json, json.root, RQ_EXPORT_KEY);
    cJSON *shards = rq_json_add_array(&json, json.root, RQ_SHARD_MARK);
    for (size_t i = 0; i < plan->file_count; i++) {
        rq_json_add_string(&json, names, NULL, plan->files[i].name);
        if (plan->files[i].is_shard)
            rq_json_add_string(&json, shards, NULL, plan->files[i].name);
    }
    return rq_export_add_json(plan, RQ_EXPORT_RECORD, &json, error);
}

static bool write_directory(rq_export_plan *plan, const rq_export_request *request,
                            rq_error *error) {
    if (!add_record(plan, error))
        return false;
    rq_staging staging;
    const bool ok = rq_staging_begin(&staging, request->destination, request->force,
                                     total_bytes(plan), error) &&
                    rq_write_export(plan, staging.path, error) &&
                    rq_staging_commit(&staging, plan->observer, error);
    rq_staging_end(&staging);
    return ok;
}

/* No export's config asks for these scales, and a target passes over tensors that have a form. */
static void set_form_of_scales(const rq_export_plan *plan, const char *form) {
    for (size_t i = 0; i < plan->source->tensor_count; i++)
        if (rq_is_activation_scale(plan->source, &plan->source->tensors[i]))
            plan->outcomes[i].form = form;
}

static bool lay_out(const struct target *target, rq_export_plan *plan, rq_error *error) {
    const rq_checkpoint *source = plan->source;
    rq_arena *arena = plan->arena;
    plan->outcomes = rq_arena_alloc(arena, source->tensor_count, sizeof(rq_outcome), error);
    if (!plan->outcomes || !rq_carried_plan(&plan->carried, source, plan->observer, arena, error))
        return false;
    for (size_t i = 0; i < source->tensor_count; i++)
        plan->outcomes[i].source = &source->tensors[i];
    set_form_of_scales(plan, "left out");
    const bool ok = target->lay_out(plan, error);
    set_form_of_scales(plan, NULL);
    return ok;
}

/* The tensors that something happened to. */
struct tally {
    size_t count;
    const rq_outcome *example;
};

static void warn_of_changes(const rq_export_plan *plan, const char *target) {
    struct tally dropped = {0}, grown = {0}, rounded = {0};
    for (size_t i = 0; i < plan->source->tensor_count; i++) {
        const rq_outcome *outcome = &plan->outcomes[i];
        if (!outcome->form && !dropped.count++)
            dropped.example = outcome;
        if (outcome->stats.noise > 0 &&
            (!rounded.count++ || rq_sqnr_db(&outcome->stats) < rq_sqnr_db(&rounded.example->stats)))
            rounded.example = outcome;
    }
    for (const rq_item *item = plan->items; item < plan->items + plan->item_count; item++)
        if (item->is_fallback && (item == plan->items || item->outcome != item[-1].outcome) &&
            !grown.count++)
            grown.example = item->outcome;
    if (dropped.count)
        rq_warn(plan->observer,
                "%zu of the tensors are left out, such as %s: %s has no use for them",
                dropped.count, dropped.example->source->name, target);
    if (grown.count)
        rq_warn(plan->observer,
                "%zu of the tensors became floats, such as %s (%s %s): %s has no codes for them",
                grown.count, grown.example->source->name,
                rq_tensor_label(grown.example->source).text,
                rq_shape_label(&grown.example->source->shape).text, target);
    if (rounded.count)
        rq_warn(plan->observer,
                "%zu of the tensors were rounded again, most of all %s, from %s to %s (%.2f dB)",
                rounded.count, rounded.example->source->name,
                rq_tensor_label(rounded.example->source).text, rounded.example->form,
                rq_sqnr_db(&rounded.example->stats));
}

static bool check_destination(const struct target *target, const rq_checkpoint *source,
                              const rq_export_request *request, rq_error *error) {
    if (target->is_file)
        return check_file(source, request, error);
    return rq_destination_check_apart(request->destination, source, error) &&
           rq_destination_check_export(request->destination, request->force, error);
}

const rq_outcome *rq_export_checkpoint(const rq_checkpoint *source,
                                       const rq_export_request *request, rq_carried *carried,
                                       const rq_observer *observer, rq_arena *arena,
                                       rq_error *error) {
    rq_export_plan plan = {source, .shard_bytes = request->shard_bytes, .observer = observer,
                           .arena = arena};
    const struct target *target = parse(request, &plan.floats, error);
    if (!target || !check_destination(target, source, request, error))
        return NULL;
    /* No export has hashes, so damage in the source would never be found again. */
    if (!rq_require_intact(NULL, source->path, observer, error))
        return NULL;
    if (!lay_out(target, &plan, error))
        return NULL;
    if (!(target->is_file ? write_file : write_directory)(&plan, request, error))
        return NULL;
    warn_of_changes(&plan, target->name);
    *carried = plan.carried;
    return plan.outcomes;
}
