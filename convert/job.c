#include "convert/job.h"

#include <string.h>

#include "convert/budget.h"
#include "convert/recipe_file.h"
#include "formats/adapter/source.h"
#include "formats/gguf/gguf.h"
#include "formats/output/destination.h"
#include "formats/tensor_json.h"
#include "runtime/soundness.h"

rq_options rq_convert_job_options(rq_convert_job *job) {
    return (rq_options){{
        {"preset", "P", "mixed (the default), int8, int4, fp8 or unary",
         .text = &job->recipe.preset, .choices = "mixed int8 int4 fp8 unary"},
        {"rule", "GLOB=ENCODING",
         "as in '*.mlp.*=int4:g32' or 'lm_head*=keep'; the last match wins",
         .texts = &job->recipe.rule_texts},
        {"method", "M", "search (the default) fits each scale; rtn takes it from the extremes",
         .text = &job->recipe.method_name, .choices = "search rtn"},
        {"lora", "ADAPTER", "merge this PEFT adapter into SRC; several are merged in turn",
         .texts = &job->adapters},
        {"calibrate", "TEXT",
         "round each layer so that its outputs on this text, or JSONL, stay close; repeatable",
         .texts = &job->texts.paths},
        {"self-calibrate", NULL, "the same on text that the model writes itself",
         .flag = &job->texts.model_writes},
        {"imatrix", "FILE", "weigh scales and budgets by llama.cpp's importance matrix",
         .text = &job->imatrix_path},
        {"max-tokens", "N", "of all the texts together (default 32768)",
         .count = &job->texts.max_tokens, .min = 2},
        {"context", "N", "the length of their windows (default 512), or the context for --vram",
         .count = &job->texts.context, .min = 2},
        {"target-size", "SIZE", "choose each tensor's encoding to fit this, such as 4.5GiB",
         .size = &job->target_size},
        {"target-bits", "B", "the same in bits a weight", .number = &job->target_bits, .min = 1,
         .max = 64},
        {"recipe", "X.json", "start from a saved recipe", .text = &job->recipe_path},
        {"save-recipe", "X.json", "save the recipe, with what a budget chose",
         .text = &job->saved_path},
        {"compress", NULL, "deflate the files, for storage and transfer",
         .flag = &job->recipe.compress},
        {"dry-run", NULL, "print the plan, and write nothing", .flag = &job->dry_run},
        {"force", NULL, "replace a converted model at DST", .flag = &job->conversion.force},
    }};
}

static bool calibrates(const rq_convert_job *job) {
    return job->texts.paths.count || job->texts.model_writes;
}

static bool has_budget(const rq_convert_job *job) {
    return job->target_size || job->target_bits;
}

static bool check_usage(const rq_convert_job *job, const rq_observer *observer, rq_error *error) {
    const char *destination = job->conversion.destination;
    if (rq_names_a_gguf(destination))
        return rq_fail_usage(error,
                             "%s: conversion writes a directory, which then exports as a GGUF: run "
                             "`requant-convert SRC DIR`, then `requant-export DIR %s`",
                             destination, destination);
    if (job->target_size && job->target_bits)
        return rq_fail_usage(error, "give --target-size or --target-bits, not both");
    if (job->imatrix_path && calibrates(job))
        return rq_fail_usage(error, "give --imatrix or calibrate, not both: a text tells all that "
                                    "an importance matrix does");
    if (strcmp(job->device, "cuda") == 0 && !calibrates(job))
        return rq_fail_usage(error, "--device cuda needs --calibrate or --self-calibrate");
    if (job->texts.max_tokens && !calibrates(job))
        return rq_fail_usage(error, "--max-tokens needs --calibrate or --self-calibrate");
    if (job->texts.context && !calibrates(job) && !job->dry_run)
        return rq_fail_usage(
            error, "--context needs --calibrate or --self-calibrate, or --dry-run and --vram");
    if (has_budget(job) && job->recipe.preset)
        rq_warn(observer, "--preset changes nothing under a budget; --rule does");
    return true;
}

/* Before a budget's measurements, which take a while. A model may be this plan's own. */
static bool check_destination(const rq_convert_job *job, const rq_observer *observer,
                              rq_error *error) {
    const char *destination = job->conversion.destination;
    const bool force = job->conversion.force;
    const bool may_be_finished =
        !job->dry_run && !force && rq_destination_has_manifest(destination);
    if (rq_destination_check_apart(destination, job->source, error) &&
        (may_be_finished || rq_destination_check(destination, force, error)))
        return true;
    if (job->dry_run)
        rq_warn(observer, "%s", error->message);
    return job->dry_run;
}

/* A text takes time, so it is gathered only where something will come of it. */
static bool gather_evidence(rq_convert_job *job, const rq_backend *gpu, const rq_observer *observer,
                            rq_error *error) {
    if (job->imatrix_path) {
        if (job->recipe.method == RQ_RTN)
            return rq_fail_usage(error, "--imatrix guides the search for scales, which rtn skips");
        return rq_imatrix_open(&job->imatrix, job->imatrix_path, &job->arena, error) &&
               rq_imatrix_match(&job->imatrix, job->source, observer, &job->arena, error);
    }
    if (!calibrates(job) || !rq_team_leads(job->conversion.team))
        return true;
    const rq_text_use use = {job->source, gpu, job->conversion.destination,
                             .only_checked = job->dry_run && !has_budget(job)};
    return rq_texts_gather(&job->texts, &use, observer, &job->arena, error);
}

static bool make_plan(rq_convert_job *job, const rq_observer *observer, rq_error *error) {
    /* Only on request, since the GPU's sums round differently and so give other codes. */
    const bool wants_gpu = strcmp(job->device, "cuda") == 0;
    const rq_backend *gpu = wants_gpu ? rq_backend_choose(job->device, observer, error) : NULL;
    if ((wants_gpu && !gpu) || !gather_evidence(job, gpu, observer, error))
        return false;
    const rq_corpus *corpus = job->texts.corpus.tokens.count ? &job->texts.corpus : NULL;
    const rq_imatrix *imatrix = job->imatrix_path ? &job->imatrix : NULL;
    if (has_budget(job) &&
        !rq_spend_budget(&job->recipe, job->source, job->target_size, job->target_bits, corpus,
                         imatrix, observer, &job->arena, error))
        return false;
    if (!rq_plan_make(&job->plan, job->source, &job->recipe, observer, &job->arena, error))
        return false;
    job->plan.corpus = calibrates(job) ? &job->texts.corpus : NULL;
    job->plan.own_text = job->texts.own.tokens.count ? &job->texts.own : NULL;
    job->plan.gpu = gpu;
    job->plan.imatrix = imatrix;
    return !job->saved_path || !rq_team_leads(job->conversion.team) ||
           rq_recipe_save(&job->recipe, job->saved_path, error);
}

static bool open_source(rq_convert_job *job, const rq_observer *observer, rq_error *error) {
    if (!(job->source = rq_source_open(job->source_path, &job->adapters, error)))
        return false;
    rq_checkpoint_warn(job->source, observer);
    return rq_check_model(job->source, error) &&
           rq_carried_plan(&job->carried, job->source, observer, &job->arena, error);
}

bool rq_convert_job_run(rq_convert_job *job, const rq_observer *observer, rq_error *error) {
    const double started = rq_now();
    const bool ok =
        check_usage(job, observer, error) &&
        (!job->recipe_path || rq_recipe_load(&job->recipe, job->recipe_path, &job->arena, error)) &&
        rq_recipe_parse(&job->recipe, &job->arena, error) && open_source(job, observer, error) &&
        check_destination(job, observer, error) && make_plan(job, observer, error) &&
        (job->dry_run || rq_convert_plan(&job->plan, &job->conversion, observer, error));
    job->seconds = rq_now() - started;
    return ok;
}

double rq_convert_job_self_calibration_seconds(const rq_convert_job *job) {
    const bool guessed = has_budget(job) && !calibrates(job) && !job->imatrix_path;
    return guessed ? rq_self_calibration_seconds(job->source) : 0;
}

void rq_convert_job_to_json(const rq_convert_job *job, rq_json_builder *json) {
    const rq_plan *plan = &job->plan;
    const rq_conversion *conversion = &job->conversion;
    rq_json_add_uint(json, json->root, "bytes", rq_plan_bytes(plan));
    rq_json_add_number(json, json->root, "bits_per_weight", rq_plan_bits_per_weight(plan));
    rq_json_add_number(json, json->root, "seconds", job->seconds);
    if (job->texts.model_writes)
        rq_json_add_number(json, json->root, "writing_seconds", job->texts.own.seconds);
    rq_json_add_bool(json, json->root, "dry_run", job->dry_run);
    if (!job->dry_run) {
        rq_json_add_uint(json, json->root, "file_bytes", conversion->file_bytes);
        rq_json_add_uint(json, json->root, "resumed_files", conversion->resumed);
        rq_json_add_bool(json, json->root, "was_finished", conversion->was_finished);
    }
    rq_carried_to_json(&job->carried, json);
    cJSON *tensors = rq_json_add_array(json, json->root, "tensors");
    for (size_t i = 0; i < plan->tensor_count; i++) {
        const rq_listed_tensor *tensor = &plan->tensors[i];
        cJSON *item = rq_json_add_object(json, tensors, NULL);
        rq_json_add_string(json, item, "name", tensor->name);
        rq_json_add_string(json, item, "encoding", rq_encoding_label(tensor->encoding).text);
        rq_json_add_uint(json, item, "bytes", rq_encoded_bytes(tensor->encoding, &tensor->shape));
        if (!job->dry_run) /* a null would claim that the tensor is exact */
            rq_stats_to_json(json, item, &tensor->stats);
    }
}

void rq_convert_job_end(rq_convert_job *job) {
    rq_checkpoint_close(job->source);
    rq_arena_free(&job->arena);
}
