#include "convert/export/export.h"

#include <string.h>

#include "convert/export/changes.h"
#include "convert/export/gguf.h"
#include "convert/export/modelfile.h"
#include "convert/export/record.h"
#include "convert/export/stream.h"
#include "formats/gguf/gguf.h"
#include "formats/output/destination.h"
#include "formats/output/gguf_destination.h"
#include "verify/integrity.h"

static const struct target {
    const char *name;
    rq_layout_step *lay_out;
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
    else if (request->modelfile && !target->is_file)
        rq_fail_usage(error, "--modelfile needs --to gguf");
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

static rq_gguf_destination gguf_destination(const rq_checkpoint *source,
                                            const rq_export_request *request, size_t shards) {
    return (rq_gguf_destination){request->destination, source, shards, request->force};
}

static bool write_gguf(rq_export_plan *plan, const rq_export_request *request, rq_error *error) {
    const rq_gguf_destination destination =
        gguf_destination(plan->source, request, plan->file_count);
    rq_staging staging;
    rq_export_files files;
    bool ok =
        rq_staging_begin_files(&staging, request->destination, error) &&
        rq_gguf_destination_recover(&destination, &staging, error) &&
        rq_gguf_destination_prepare(&destination, &staging, NULL, rq_export_bytes(plan), error);
    ok = ok && rq_write_export(&files, plan, staging.path, error) &&
         rq_gguf_seal_files(&files, NULL, error);
    ok = ok && rq_gguf_destination_commit(&destination, &staging, error);
    rq_staging_end(&staging);
    if (!ok || !request->modelfile)
        return ok;
    const char *first = rq_gguf_destination_path(&destination, 0, plan->arena, error);
    return first && rq_modelfile_write(first, request->force, plan->observer, error);
}

static bool write_directory(rq_export_plan *plan, const rq_export_request *request,
                            rq_error *error) {
    rq_json_builder record = rq_record_begin(plan);
    if (!rq_export_add_json(plan, RQ_EXPORT_RECORD, &record, error))
        return false;
    rq_staging staging;
    const bool ok = rq_staging_begin(&staging, request->destination, request->force,
                                     rq_export_bytes(plan), error) &&
                    rq_write_export(&(rq_export_files){0}, plan, staging.path, error) &&
                    rq_staging_commit(&staging, plan->observer, error);
    rq_staging_end(&staging);
    return ok;
}

static bool check_destination(const struct target *target, const rq_checkpoint *source,
                              const rq_export_request *request, rq_error *error) {
    if (target->is_file) {
        /* Shards may be those of a run that was killed, which shows once their number is known. */
        rq_gguf_destination destination = gguf_destination(source, request, !request->shard_bytes);
        destination.force |= request->shard_bytes != 0;
        return rq_gguf_destination_check(&destination, error) &&
               (!request->modelfile ||
                rq_modelfile_check(request->destination, request->force, error));
    }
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
    /* Damage in the source would never be found again. */
    if (!rq_require_intact(NULL, source->path, observer, error))
        return NULL;
    if (!rq_carried_plan(&plan.carried, source, observer, arena, error) ||
        !rq_export_lay_out(&plan, target->lay_out, error))
        return NULL;
    if (!(target->is_file ? write_gguf : write_directory)(&plan, request, error))
        return NULL;
    rq_warn_of_omissions(&plan, target->name);
    rq_warn_of_changes(&plan, target->name, request->destination);
    *carried = plan.carried;
    return plan.outcomes;
}
