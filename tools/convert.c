/* requant-convert: requantizes a checkpoint into a manifest-driven directory. */
#include "convert/convert.h"

#include <string.h>

#include "convert/budget/budget.h"
#include "convert/recipe_file.h"
#include "formats/destination.h"
#include "tools/placement.h"
#include "tools/ranking.h"
#include "tools/stop.h"

enum { CALIBRATION_WINDOW = 512, CALIBRATION_TOKENS = 64 * CALIBRATION_WINDOW };

static rq_recipe recipe;
static const char *text_path, *recipe_path, *saved_path;
static uint64_t max_tokens, context, target_size, vram;
static double target_bits;
static bool dry_run, force;

static const cli_option options[] = {
    {"preset", "P", "mixed (the default), int8, int4, fp8 or unary", .text = &recipe.preset},
    {"rule", "GLOB=ENCODING", "as in '*.mlp.*=int4:g32' or 'lm_head*=keep'; the last match wins",
     .texts = &recipe.rule_texts},
    {"method", "M", "search (the default) fits each scale; rtn takes it from the extremes",
     .text = &recipe.method_name},
    {"calibrate", "TEXT", "round each layer so that its outputs on this text stay close",
     .text = &text_path},
    {"max-tokens", "N", "of that text (default 32768)", .count = &max_tokens, .min = 2},
    {"context", "N", "the length of its windows (default 512), or the context for --vram",
     .count = &context, .min = 2},
    {"target-size", "SIZE", "choose each tensor's encoding to fit this, such as 4.5GiB",
     .size = &target_size},
    {"target-bits", "B", "the same in bits a weight", .number = &target_bits, .min = 1, .max = 64},
    {"recipe", "X.json", "start from a saved recipe", .text = &recipe_path},
    {"save-recipe", "X.json", "save the recipe, with what a budget chose", .text = &saved_path},
    {"compress", NULL, "deflate the files, for storage and transfer", .flag = &recipe.compress},
    {"dry-run", NULL, "print the plan, and write nothing", .flag = &dry_run},
    {"vram", "SIZE", "with --dry-run: show what would go on a GPU with this much memory",
     .size = &vram},
    {"force", NULL, "replace a converted model at DST", .flag = &force},
    {0},
};

static double bits_per_weight(const rq_plan *plan) {
    return 8 * (double)rq_plan_bytes(plan) / (double)rq_max(rq_plan_parameters(plan), 1);
}

static void summarize_as_json(rq_json_builder *json, const rq_plan *plan,
                              const rq_conversion *conversion, double seconds) {
    rq_json_add_uint(json, json->root, "bytes", rq_plan_bytes(plan));
    rq_json_add_number(json, json->root, "bits_per_weight", bits_per_weight(plan));
    rq_json_add_number(json, json->root, "seconds", seconds);
    rq_json_add_bool(json, json->root, "dry_run", dry_run);
    if (!dry_run) {
        rq_json_add_uint(json, json->root, "file_bytes", conversion->file_bytes);
        rq_json_add_uint(json, json->root, "resumed_files", conversion->resumed);
        rq_json_add_bool(json, json->root, "was_finished", conversion->was_finished);
    }
    cJSON *tensors = rq_json_add_array(json, json->root, "tensors");
    for (size_t i = 0; i < plan->tensor_count; i++) {
        const rq_listed_tensor *tensor = &plan->tensors[i];
        cJSON *item = rq_json_add_object(json, tensors, NULL);
        rq_json_add_string(json, item, "name", tensor->name);
        rq_json_add_string(json, item, "encoding", rq_encoding_label(tensor->encoding).text);
        rq_json_add_uint(json, item, "bytes", rq_encoded_bytes(tensor->encoding, &tensor->shape));
        if (!dry_run) /* a null would claim that the tensor is exact */
            rq_stats_to_json(json, item, &tensor->stats);
    }
}

static void summarize_as_text(const rq_plan *plan, const rq_conversion *conversion,
                              double seconds) {
    cli_ranking ranking = {0};
    for (size_t i = 0; i < plan->tensor_count; i++) {
        const rq_listed_tensor *tensor = &plan->tensors[i];
        cli_rank(&ranking, tensor->name, tensor->encoding, &tensor->stats);
        if (dry_run)
            cli_line(stdout, "%-10s %9s  %s", rq_encoding_label(tensor->encoding).text,
                     rq_size_label(rq_encoded_bytes(tensor->encoding, &tensor->shape)).text,
                     tensor->name);
    }
    char outcome[64] = "nothing written";
    if (!dry_run)
        snprintf(outcome, sizeof outcome, "%sin %.2f s",
                 conversion->was_finished ? "already finished: checked " : "", seconds);
    cli_line(stdout, "%s: %s from %s, %.2f bits a weight, %s", conversion->destination,
             rq_size_label(rq_plan_bytes(plan)).text,
             rq_size_label(rq_checkpoint_bytes(plan->source)).text, bits_per_weight(plan), outcome);
    if (conversion->resumed)
        cli_line(stdout, "resumed: %zu of %zu files were finished", conversion->resumed,
                 plan->file_count);
    if (recipe.compress && !dry_run)
        cli_line(stdout, "compressed: %s in all", rq_size_label(conversion->file_bytes).text);
    cli_print_ranking(&ranking);
}

static bool read_text(cli *tool, const rq_checkpoint *source, rq_corpus *corpus, rq_error *error) {
    rq_model *model = rq_model_open(source, context, error);
    const rq_side_source files = rq_checkpoint_sides(source);
    rq_tokenizer *tokenizer = model ? rq_tokenizer_open(&files, error) : NULL;
    const bool ok =
        tokenizer &&
        rq_corpus_read(corpus, text_path, tokenizer, max_tokens ? max_tokens : CALIBRATION_TOKENS,
                       context ? context : rq_min(model->context, CALIBRATION_WINDOW), &tool->arena,
                       error);
    rq_tokenizer_close(tokenizer);
    rq_model_close(model);
    return ok || rq_fail_in(error, "--calibrate");
}

static bool make_plan(cli *tool, const rq_checkpoint *source, rq_corpus *corpus, rq_plan *plan,
                      rq_error *error) {
    const rq_observer *observer = &tool->observer;
    /* Only on request, since the GPU's sums round differently and so give other codes. */
    const bool wants_gpu = strcmp(tool->device, "cuda") == 0;
    const rq_backend *gpu = wants_gpu ? cli_backend(tool, error) : NULL;
    if ((wants_gpu && !gpu) || (corpus && !read_text(tool, source, corpus, error)) ||
        ((target_size || target_bits) && !rq_spend_budget(&recipe, source, target_size, target_bits,
                                                          corpus, observer, &tool->arena, error)) ||
        !rq_plan_make(plan, source, &recipe, observer, &tool->arena, error))
        return false;
    plan->corpus = corpus;
    plan->gpu = gpu;
    return !saved_path || !rq_team_leads(cli_team(&tool->ranks)) ||
           rq_recipe_save(&recipe, saved_path, error);
}

static bool convert_source(cli *tool, const rq_checkpoint *source, double started,
                           rq_error *error) {
    const char *destination = tool->operands[1];
    rq_conversion conversion = {destination, force, .team = cli_team(&tool->ranks)};
    /* Before a budget's measurements, which take a while. A model may be this plan's own. */
    const bool may_be_finished = !dry_run && !force && rq_destination_has_manifest(destination);
    if (!rq_destination_check_apart(destination, source, error) ||
        !(may_be_finished || rq_destination_check(destination, force, error))) {
        if (!dry_run)
            return false;
        rq_warn(&tool->observer, "%s", error->message);
    }
    rq_corpus corpus;
    rq_plan plan;
    if (!make_plan(tool, source, text_path ? &corpus : NULL, &plan, error) ||
        (!dry_run && !rq_convert(&plan, &conversion, &tool->observer, error)))
        return false;

    cli_meter_clear(&tool->meter);
    if (tool->wants_json)
        summarize_as_json(&tool->json, &plan, &conversion, rq_now() - started);
    else
        summarize_as_text(&plan, &conversion, rq_now() - started);
    rq_checkpoint outline;
    return !vram || (rq_plan_outline(&plan, &outline, &tool->arena, error) &&
                     cli_show_placement(tool, &outline, vram, context, error));
}

static bool convert(cli *tool, rq_error *error) {
    const double started = rq_now();
    if (target_size && target_bits)
        return rq_fail_usage(error, "give --target-size or --target-bits, not both");
    if (vram && !dry_run)
        return rq_fail_usage(error, "--vram needs --dry-run");
    if (strcmp(tool->device, "cuda") == 0 && !text_path)
        return rq_fail_usage(error, "--device cuda needs --calibrate");
    if ((target_size || target_bits) && recipe.preset)
        rq_warn(&tool->observer, "--preset changes nothing under a budget; --rule does");
    if (max_tokens && !text_path)
        return rq_fail_usage(error, "--max-tokens needs --calibrate");
    if ((recipe_path && !rq_recipe_load(&recipe, recipe_path, &tool->arena, error)) ||
        !rq_recipe_parse(&recipe, &tool->arena, error))
        return false;
    if (!dry_run && rq_team_leads(cli_team(&tool->ranks)))
        cli_advise_on_stop("requant-convert",
                           "stopped; run the same command again to go on from the finished files",
                           tool->wants_json);
    rq_checkpoint *source = rq_checkpoint_open(tool->operands[0], error);
    const bool ok = source && convert_source(tool, source, started, error);
    rq_checkpoint_close(source);
    return ok;
}

int main(int argc, char **argv) {
    static const cli_tool definition = {
        .name = "requant-convert",
        .operands = "SRC DST",
        .summary =
            "Requantizes the checkpoint SRC into the directory DST.\n"
            "Encodings: int3, int4, int5, int6 and int8 (each with :g32, :g64 or :g128),\n"
            "int4:g128:sym (also g32 and g64), fp8, unary (with :1 to :255), f32, f16, bf16\n"
            "and keep.",
        .operand_count = 2,
        .options = options,
        .takes_device = true,
        .spreads = true,
        .run = convert,
    };
    return cli_main(&definition, argc, argv);
}
