#include "convert/job.h"

#include <string.h>

#include "convert/budget.h"
#include "convert/recipe_file.h"
#include "formats/adapter/source.h"
#include "formats/gguf/gguf.h"
#include "formats/output/destination.h"
#include "formats/tensor_json.h"
#include "runtime/model.h"
#include "runtime/soundness.h"

enum { CALIBRATION_WINDOW = 512, CALIBRATION_TOKENS = 64 * CALIBRATION_WINDOW };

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
         "round each layer so that its outputs on this text, or JSONL, stay close",
         .text = &job->text_path},
        {"max-tokens", "N", "of that text (default 32768)", .count = &job->max_tokens, .min = 2},
        {"context", "N", "the length of its windows (default 512), or the context for --vram",
         .count = &job->context, .min = 2},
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

static bool check_usage(const rq_convert_job *job, const rq_observer *observer, rq_error *error) {
    const char *destination = job->conversion.destination;
    if (rq_names_a_gguf(destination))
        return rq_fail_usage(error,
                             "%s: conversion writes a directory, which then exports as a GGUF: run "
                             "`requant-convert SRC DIR`, then `requant-export DIR %s`",
                             destination, destination);
    if (job->target_size && job->target_bits)
        return rq_fail_usage(error, "give --target-size or --target-bits, not both");
    if (strcmp(job->device, "cuda") == 0 && !job->text_path)
        return rq_fail_usage(error, "--device cuda needs --calibrate");
    if (job->max_tokens && !job->text_path)
        return rq_fail_usage(error, "--max-tokens needs --calibrate");
    if (job->context && !job->text_path && !job->dry_run)
        return rq_fail_usage(error, "--context needs --calibrate, or --dry-run and --vram");
    if ((job->target_size || job->target_bits) && job->recipe.preset)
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

static bool read_text(rq_convert_job *job, rq_error *error) {
    rq_model *model = rq_model_open(job->source, job->context, error);
    const rq_side_source files = rq_checkpoint_sides(job->source);
    rq_tokenizer *tokenizer = model ? rq_tokenizer_open(&files, error) : NULL;
    const rq_reading text = {job->text_path, &files, tokenizer,
                             job->max_tokens ? job->max_tokens : CALIBRATION_TOKENS};
    const bool ok =
        tokenizer &&
        rq_corpus_load(&job->corpus, &text,
                       job->context ? job->context : rq_min(model->context, CALIBRATION_WINDOW),
                       &job->arena, error);
    rq_tokenizer_close(tokenizer);
    rq_model_close(model);
    return ok || rq_fail_in(error, "--calibrate");
}

static bool make_plan(rq_convert_job *job, const rq_observer *observer, rq_error *error) {
    const rq_corpus *corpus = job->text_path ? &job->corpus : NULL;
    const bool has_budget = job->target_size || job->target_bits;
    /* Only on request, since the GPU's sums round differently and so give other codes. */
    const bool wants_gpu = strcmp(job->device, "cuda") == 0;
    const rq_backend *gpu = wants_gpu ? rq_backend_choose(job->device, observer, error) : NULL;
    if ((wants_gpu && !gpu) || (corpus && !read_text(job, error)) ||
        (has_budget && !rq_spend_budget(&job->recipe, job->source, job->target_size,
                                        job->target_bits, corpus, observer, &job->arena, error)) ||
        !rq_plan_make(&job->plan, job->source, &job->recipe, observer, &job->arena, error))
        return false;
    job->plan.corpus = corpus;
    job->plan.gpu = gpu;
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

void rq_convert_job_to_json(const rq_convert_job *job, rq_json_builder *json) {
    const rq_plan *plan = &job->plan;
    const rq_conversion *conversion = &job->conversion;
    rq_json_add_uint(json, json->root, "bytes", rq_plan_bytes(plan));
    rq_json_add_number(json, json->root, "bits_per_weight", rq_plan_bits_per_weight(plan));
    rq_json_add_number(json, json->root, "seconds", job->seconds);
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
