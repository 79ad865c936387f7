#include "convert/export/job.h"

#include "formats/gguf/parts.h"
#include "formats/tensor_json.h"
#include "runtime/soundness.h"

rq_options rq_export_job_options(rq_export_job *job) {
    return (rq_options){{
        {"to", "TARGET",
         "hf, gguf (the default for X.gguf), mlx, compressed-tensors, packed or tiles",
         .text = &job->request.target, .choices = "hf gguf mlx compressed-tensors packed tiles"},
        {"dtype", "TYPE", "f32, f16 or bf16, for the tensors that are written as floats",
         .text = &job->request.dtype, .choices = "f32 f16 bf16"},
        {"shard-size", "SIZE", "of each file (default 4GiB, or no limit for a GGUF)",
         .size = &job->request.shard_bytes},
        {"modelfile", NULL, "also write NAME.Modelfile, for ollama create",
         .flag = &job->request.modelfile},
        {"force", NULL, "replace an earlier export at OUT", .flag = &job->request.force},
    }};
}

bool rq_export_job_run(rq_export_job *job, const rq_observer *observer, rq_error *error) {
    const double started = rq_now();
    if (!rq_export_check(&job->request, error) ||
        !(job->source = rq_checkpoint_open(job->source_path, error)))
        return false;
    rq_checkpoint_warn(job->source, observer);
    const bool writes_gguf = strcmp(job->request.target, "gguf") == 0;
    if (!rq_check_model(job->source, error) ||
        (writes_gguf && !rq_gguf_part(job->source, &job->arena, error)))
        return false;
    job->outcomes = rq_export_checkpoint(job->source, &job->request, &job->carried, observer,
                                         &job->arena, error);
    if (!job->outcomes)
        return false;
    for (size_t i = 0; i < job->source->tensor_count; i++)
        job->bytes += job->outcomes[i].bytes;
    job->seconds = rq_now() - started;
    return true;
}

void rq_export_job_to_json(const rq_export_job *job, rq_json_builder *json) {
    const rq_outcome *end = job->outcomes + job->source->tensor_count;
    rq_json_add_string(json, json->root, "format", job->request.target);
    rq_json_add_uint(json, json->root, "bytes", job->bytes);
    rq_json_add_number(json, json->root, "seconds", job->seconds);
    rq_carried_to_json(&job->carried, json);
    cJSON *tensors = rq_json_add_array(json, json->root, "tensors");
    cJSON *left_out = rq_json_add_array(json, json->root, "left_out");
    for (const rq_outcome *outcome = job->outcomes; outcome < end; outcome++) {
        if (!outcome->form) {
            rq_json_add_string(json, left_out, NULL, outcome->source->name);
            continue;
        }
        cJSON *item = rq_json_add_object(json, tensors, NULL);
        rq_json_add_string(json, item, "name", outcome->source->name);
        rq_json_add_string(json, item, "encoding", outcome->form);
        rq_json_add_uint(json, item, "bytes", outcome->bytes);
        rq_json_add_bool(json, item, "exact", outcome->stats.noise == 0);
        rq_stats_to_json(json, item, &outcome->stats);
    }
}

void rq_export_job_end(rq_export_job *job) {
    rq_checkpoint_close(job->source);
    rq_arena_free(&job->arena);
}
