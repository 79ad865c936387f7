#include "convert/job.h"

#include <string.h>
#include <strings.h>

#include "convert/budget.h"
#include "convert/export/modelfile.h"
#include "convert/export/record.h"
#include "convert/recipe_file.h"
#include "convert/searching.h"
#include "formats/adapter/source.h"
#include "formats/gguf/contents.h"
#include "formats/gguf/gguf.h"
#include "formats/gguf/parts.h"
#include "formats/output/destination.h"
#include "formats/output/gguf_destination.h"
#include "formats/tensor_json.h"
#include "runtime/soundness.h"

rq_options rq_convert_job_options(rq_convert_job *job) {
    return (rq_options){{
        {"to", "TARGET",
         "gguf (the default for X.gguf), compressed-tensors or mlx, in place of our directory",
         .text = &job->to, .choices = "gguf compressed-tensors mlx"},
        {"preset", "P",
         RQ_PRESET_NAMES ", or llama.cpp's: " RQ_MIX_NAMES
                         "; the default is mixed, or by target Q4_K_M, w4a16 or int4",
         .text = &job->recipe.preset, .choices = RQ_PRESET_NAMES " " RQ_MIX_NAMES},
        {"rule", "GLOB=ENCODING",
         "as in '*.mlp.*=int4:g32', 'blk.0.*=Q6_K' or 'lm_head*=keep'; the last match wins",
         .texts = &job->recipe.rule_texts},
        {"method", "M",
         "search (the default) fits each scale; rtn takes it from the extremes, and keeps a budget "
         "from trellis codes",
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
        {"kv-cache", "TYPE",
         "fp8: calibrate scales for a cache of that type, for compressed-tensors",
         .text = &job->cache_type, .choices = "fp8"},
        {"target-size", "SIZE",
         "choose each tensor's encoding to fit this, such as 4.5GiB; with --to, it bounds all the "
         "files",
         .size = &job->target_size},
        {"target-bits", "B", "the same in bits a weight", .number = &job->target_bits, .min = 1,
         .max = 64},
        {"recipe", "X.json", "start from a saved recipe, or from the types of a GGUF",
         .text = &job->recipe_path},
        {"save-recipe", "X.json", "save the recipe, with what a budget chose",
         .text = &job->saved_path},
        {"compress", NULL, "deflate the files, for storage and transfer",
         .flag = &job->recipe.compress},
        {"shard-size", "SIZE", "with --to: split the weights into files of this size",
         .size = &job->shard_size},
        {"modelfile", NULL, "also write NAME.Modelfile, for ollama create",
         .flag = &job->modelfile},
        {"dry-run", NULL, "print the plan, and write nothing", .flag = &job->dry_run},
        {"force", NULL, "replace a converted model at DST", .flag = &job->conversion.force},
    }};
}

static bool calibrates(const rq_convert_job *job) {
    return job->texts.paths.count || job->texts.model_writes;
}

static bool has_size(const rq_convert_job *job) {
    return job->target_size || job->target_bits;
}

static bool has_budget(const rq_convert_job *job) {
    return has_size(job) || rq_recipe_has_budget(&job->recipe);
}

static bool writes_gguf(const rq_convert_job *job) {
    return job->recipe.target.format == RQ_GGUF_FORMAT;
}

static bool writes_folder(const rq_convert_job *job) {
    return rq_format_is_folder(job->recipe.target.format);
}

static bool choose_format(rq_convert_job *job, rq_error *error) {
    const char *destination = job->conversion.destination;
    const char *to = job->to ? job->to : rq_names_a_gguf(destination) ? "gguf" : NULL;
    rq_format *format = &job->recipe.target.format;
    if (to && strcmp(to, "gguf") == 0)
        *format = RQ_GGUF_FORMAT;
    else if (to && strcmp(to, "compressed-tensors") == 0)
        *format = RQ_COMPRESSED_FORMAT;
    else if (to && strcmp(to, "mlx") == 0)
        *format = RQ_MLX_FORMAT;
    else if (to)
        return rq_fail_usage(error, "--to must be gguf, compressed-tensors or mlx; for another "
                                    "target, convert to a directory "
                                    "and run requant-export on that");
    if (writes_folder(job) && rq_names_a_gguf(destination))
        return rq_fail_usage(error, "%s: --to %s writes a directory, so leave out .gguf or --to",
                             destination, to);
    if (job->modelfile && !writes_gguf(job))
        return rq_fail_usage(error, "--modelfile needs --to gguf, or a DST that ends in .gguf");
    return to || !job->shard_size ||
           rq_fail_usage(error, "--shard-size needs --to, or a DST that ends in .gguf");
}

/* An engine that rounds inputs or its cache needs their ranges, which only a text gives. */
static bool check_ranges(const rq_convert_job *job, const rq_observer *observer, rq_error *error) {
    const bool is_compressed = job->recipe.target.format == RQ_COMPRESSED_FORMAT;
    if (job->cache_type && strcasecmp(job->cache_type, "fp8") != 0)
        return rq_fail_usage(error, "--kv-cache must be fp8");
    if (job->cache_type && !(is_compressed && calibrates(job)))
        return rq_fail_usage(
            error, "--kv-cache needs --to compressed-tensors, and --calibrate or --self-calibrate");
    if (!job->recipe.rounds_inputs)
        return true;
    if (!is_compressed)
        rq_note(observer,
                "our own runtime does not round inputs to FP4, so this is --preset nvfp4a16");
    return !is_compressed || calibrates(job) ||
           rq_fail_usage(error, "--preset nvfp4 rounds inputs too, so it needs --calibrate or "
                                "--self-calibrate; nvfp4a16 needs no text");
}

static bool check_usage(const rq_convert_job *job, const rq_observer *observer, rq_error *error) {
    if (job->target_size && job->target_bits)
        return rq_fail_usage(error, "give --target-size or --target-bits, not both");
    if (job->imatrix_path && calibrates(job))
        return rq_fail_usage(error, "give --imatrix or calibrate, not both: a text tells all that "
                                    "an importance matrix does");
    if (job->texts.max_tokens && !calibrates(job))
        return rq_fail_usage(error, "--max-tokens needs --calibrate or --self-calibrate");
    if (job->texts.context && !calibrates(job) && !job->dry_run)
        return rq_fail_usage(
            error, "--context needs --calibrate or --self-calibrate, or --dry-run and --vram");
    if (has_size(job) && job->recipe.preset)
        rq_warn(observer, "--preset changes nothing under a budget; --rule does");
    return true;
}

static rq_gguf_destination gguf_destination(const rq_convert_job *job, size_t shards) {
    return (rq_gguf_destination){job->conversion.destination, job->source, shards,
                                 job->conversion.force};
}

static bool check_gguf(const rq_convert_job *job, rq_error *error) {
    rq_gguf_destination destination = gguf_destination(job, !job->shard_size);
    destination.force |= !job->dry_run;
    return rq_gguf_destination_check(&destination, error) &&
           (!job->modelfile || rq_modelfile_check(destination.path, job->conversion.force, error));
}

static bool check_directory(const rq_convert_job *job, rq_error *error) {
    const char *destination = job->conversion.destination;
    const bool force = job->conversion.force;
    const char *mark = writes_folder(job) ? RQ_EXPORT_RECORD : RQ_MANIFEST_NAME;
    const bool may_be_finished = !job->dry_run && !force && rq_destination_has(destination, mark);
    return rq_destination_check_apart(destination, job->source, error) &&
           (may_be_finished ||
            (writes_folder(job) ? rq_destination_check_export
                                : rq_destination_check)(destination, force, error));
}

/* Before a budget's measurements, which take a while. A model may be this plan's own. */
static bool check_destination(const rq_convert_job *job, const rq_observer *observer,
                              rq_error *error) {
    if (writes_gguf(job) ? check_gguf(job, error) : check_directory(job, error))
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

static bool open_layout(rq_convert_job *job, const rq_observer *observer, rq_error *error) {
    job->layout = (rq_layout){{job->source, job->carried, .shard_bytes = job->shard_size,
                               .observer = observer, .arena = &job->arena},
                              .is_calibrated = calibrates(job)};
    job->conversion.layout = &job->layout;
    return (writes_gguf(job) ? rq_gguf_layout_open
                             : rq_folder_layout_open)(&job->layout, &job->recipe.target, error);
}

/* Before a budget adds its rules. */
static void describe_recipe(rq_convert_job *job) {
    const rq_corpus *corpus = &job->texts.corpus;
    job->layout.imatrix = job->imatrix_path ? &job->imatrix : NULL;
    job->layout.recipe = (rq_gguf_recipe){
        .tool = "requant-convert",
        .source = job->source->name,
        .rules = job->recipe.rule_texts,
        .target_bytes = job->target_size,
        .adapters = job->source->adapters.count,
        .calibration_xxh3 = corpus->xxh3,
        .calibration_tokens = corpus->tokens.count,
        .calibration_window = corpus->window,
        .own_tokens = job->texts.own.tokens.count,
        .passages = rq_sample_passages(corpus->tokens.ids, corpus->tokens.count),
        .imatrix_xxh3 = job->imatrix.xxh3,
    };
    /* A dry run may spare the model its writing, and still counts the keys that would tell of it.
     */
    rq_gguf_recipe *recipe = &job->layout.recipe;
    if (job->texts.model_writes && !recipe->own_tokens)
        recipe->own_tokens = recipe->calibration_tokens = recipe->calibration_xxh3 = 1;
}

static bool lay_out_files(rq_convert_job *job, rq_error *error) {
    rq_conversion *conversion = &job->conversion;
    const rq_export_plan *files = &conversion->files;
    if (!job->layout.apply(&job->layout, &job->plan, &conversion->files, &job->arena, error))
        return false;
    conversion->file_bytes = rq_export_bytes(files) + (files->gguf ? 0 : rq_record_room(files));
    const rq_gguf_destination destination = gguf_destination(job, files->file_count);
    for (size_t i = 0; i < files->file_count; i++) {
        const char *path =
            files->gguf ? rq_gguf_destination_path(&destination, i, &job->arena, error)
                        : rq_path_join(&job->arena, destination.path, files->files[i].name, error);
        if (!path || !rq_names_add(&job->paths, &job->arena, path, error))
            return false;
    }
    return true;
}

static bool take_gpu_for_search(rq_convert_job *job, const rq_observer *observer, rq_error *error) {
    if (strcmp(job->device, "cuda") != 0 || calibrates(job))
        return true;
    if (job->imatrix_path || !rq_plan_has_trellis(&job->plan))
        return rq_fail_usage(error, "--device cuda needs --calibrate or --self-calibrate, or "
                                    "trellis codes without --imatrix");
    return (job->plan.gpu = rq_backend_choose(job->device, observer, error));
}

static bool make_plan(rq_convert_job *job, const rq_observer *observer, rq_error *error) {
    /* Only on request, since the GPU's sums round differently and so give other codes. */
    const bool wants_gpu = strcmp(job->device, "cuda") == 0 && calibrates(job);
    const rq_backend *gpu = wants_gpu ? rq_backend_choose(job->device, observer, error) : NULL;
    if ((wants_gpu && !gpu) || !gather_evidence(job, gpu, observer, error))
        return false;
    const rq_corpus *corpus = job->texts.corpus.tokens.count ? &job->texts.corpus : NULL;
    const rq_imatrix *imatrix = job->imatrix_path ? &job->imatrix : NULL;
    if (writes_gguf(job))
        describe_recipe(job);
    if (!rq_spend_budget(&job->recipe, job->source, job->target_size, job->target_bits, corpus,
                         imatrix, observer, &job->arena, error))
        return false;
    if (!rq_plan_make(&job->plan, job->source, &job->recipe, observer, &job->arena, error))
        return false;
    job->plan.corpus = calibrates(job) ? &job->texts.corpus : NULL;
    job->plan.own_text = job->texts.own.tokens.count ? &job->texts.own : NULL;
    job->plan.gpu = gpu;
    job->plan.imatrix = imatrix;
    if (!take_gpu_for_search(job, observer, error) ||
        (job->conversion.layout && !lay_out_files(job, error)))
        return false;
    return !job->saved_path || !rq_team_leads(job->conversion.team) ||
           rq_recipe_save(&job->recipe, job->saved_path, error);
}

static bool open_source(rq_convert_job *job, const rq_observer *observer, rq_error *error) {
    if (!(job->source = rq_source_open(job->source_path, &job->adapters, error)))
        return false;
    rq_checkpoint_warn(job->source, observer);
    /* What a GGUF's own keys and tensors mean is llama.cpp's business. */
    if (writes_gguf(job) && rq_is_plain_gguf(job->source))
        return rq_gguf_part(job->source, &job->arena, error);
    return rq_check_model(job->source, error) &&
           (!writes_gguf(job) || rq_gguf_part(job->source, &job->arena, error)) &&
           rq_carried_plan(&job->carried, job->source, observer, &job->arena, error);
}

static bool read_options(rq_convert_job *job, const rq_observer *observer, rq_error *error) {
    if (!choose_format(job, error) || !check_usage(job, observer, error))
        return false;
    if (job->recipe_path && !rq_recipe_load(&job->recipe, job->recipe_path, &job->arena, error))
        return false;
    if (job->recipe.compress && (writes_gguf(job) || writes_folder(job)))
        return rq_fail_usage(error, "%s cannot be compressed; leave out --compress",
                             writes_gguf(job) ? "a GGUF" : "an engine's files");
    job->recipe.rounds_cache = job->cache_type;
    return rq_recipe_parse(&job->recipe, &job->arena, error) && check_ranges(job, observer, error);
}

static bool run(rq_convert_job *job, const rq_observer *observer, rq_error *error) {
    if (!read_options(job, observer, error) || !open_source(job, observer, error) ||
        !check_destination(job, observer, error))
        return false;
    if (((writes_gguf(job) || writes_folder(job)) && !open_layout(job, observer, error)) ||
        !make_plan(job, observer, error))
        return false;
    if (job->dry_run) {
        rq_search_rates rates = {0};
        for (size_t i = 0; i < job->plan.file_count; i++)
            job->search_seconds += rq_search_seconds(&job->plan.files[i], &rates);
        rq_announce_search(&job->plan, job->search_seconds, observer);
        return true;
    }
    if (!rq_convert_plan(&job->plan, &job->conversion, observer, error))
        return false;
    return !job->modelfile || !rq_team_leads(job->conversion.team) ||
           rq_modelfile_write(job->paths.names[0], job->conversion.force, observer, error);
}

bool rq_convert_job_run(rq_convert_job *job, const rq_observer *observer, rq_error *error) {
    const double started = rq_now();
    const bool ok = run(job, observer, error);
    job->seconds = rq_now() - started;
    return ok;
}

double rq_convert_job_self_calibration_seconds(const rq_convert_job *job) {
    const bool guessed = has_budget(job) && !calibrates(job) && !job->imatrix_path;
    return guessed ? rq_self_calibration_seconds(job->source) : 0;
}

static void layout_to_json(const rq_convert_job *job, rq_json_builder *json) {
    cJSON *files = rq_json_add_array(json, json->root, "files");
    for (size_t i = 0; i < job->paths.count; i++)
        rq_json_add_string(json, files, NULL, job->paths.names[i]);
    cJSON *left_out = rq_json_add_array(json, json->root, "left_out");
    for (size_t i = 0; i < job->source->tensor_count; i++)
        if (!job->layout.kept.outcomes[i].form)
            rq_json_add_string(json, left_out, NULL, job->source->tensors[i].name);
}

void rq_convert_job_to_json(const rq_convert_job *job, rq_json_builder *json) {
    const rq_plan *plan = &job->plan;
    const rq_conversion *conversion = &job->conversion;
    rq_json_add_uint(json, json->root, "bytes", rq_plan_bytes(plan));
    rq_json_add_number(json, json->root, "bits_per_weight", rq_plan_bits_per_weight(plan));
    rq_json_add_number(json, json->root, "seconds", job->seconds);
    if (job->texts.model_writes)
        rq_json_add_number(json, json->root, "writing_seconds", job->texts.own.seconds);
    if (job->search_seconds > 0)
        rq_json_add_number(json, json->root, "search_seconds", job->search_seconds);
    rq_json_add_bool(json, json->root, "dry_run", job->dry_run);
    if (!job->dry_run || conversion->layout)
        rq_json_add_uint(json, json->root, "file_bytes", conversion->file_bytes);
    if (!job->dry_run) {
        rq_json_add_uint(json, json->root, "resumed_files", conversion->resumed);
        rq_json_add_bool(json, json->root, "was_finished", conversion->was_finished);
    }
    if (conversion->layout)
        layout_to_json(job, json);
    rq_carried_to_json(&job->carried, json);
    cJSON *tensors = rq_json_add_array(json, json->root, "tensors");
    for (size_t i = 0; i < plan->tensor_count; i++) {
        const rq_listed_tensor *tensor = &plan->tensors[i];
        cJSON *item = rq_json_add_object(json, tensors, NULL);
        rq_json_add_string(json, item, "name", tensor->name);
        rq_json_add_string(json, item, "encoding", rq_encoding_label(tensor->encoding).text);
        rq_json_add_uint(json, item, "bytes", rq_planned_bytes(plan, tensor));
        if (!job->dry_run) /* a null would claim that the tensor is exact */
            rq_stats_to_json(json, item, &tensor->stats);
    }
}

void rq_convert_job_end(rq_convert_job *job) {
    rq_checkpoint_close(job->source);
    rq_arena_free(&job->arena);
}
