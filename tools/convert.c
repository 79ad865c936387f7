/* requant-convert: requantizes a checkpoint into a manifest-driven directory. */
#include "convert/convert.h"

#include "formats/destination.h"
#include "tools/cli.h"
#include "tools/ranking.h"

static rq_recipe recipe = {.preset = "mixed", .method_name = "search"};
static bool dry_run, force;

static const cli_option options[] = {
    {"preset", "P", "mixed (the default), int8, int4, fp8 or unary", .text = &recipe.preset},
    {"rule", "GLOB=ENCODING", "as in '*.mlp.*=int4:g32' or 'lm_head*=keep'; the last match wins",
     .texts = &recipe.rule_texts},
    {"method", "M", "search (the default) fits each scale; rtn takes it from the extremes",
     .text = &recipe.method_name},
    {"dry-run", NULL, "print the plan, and write nothing", .flag = &dry_run},
    {"force", NULL, "replace a converted model at DST", .flag = &force},
    {0},
};

static double bits_per_weight(const rq_plan *plan) {
    return 8 * (double)rq_plan_bytes(plan) / (double)rq_max(rq_plan_parameters(plan), 1);
}

static void summarize_as_json(rq_json_builder *json, const rq_plan *plan, double seconds) {
    rq_json_add_uint(json, json->root, "bytes", rq_plan_bytes(plan));
    rq_json_add_number(json, json->root, "bits_per_weight", bits_per_weight(plan));
    rq_json_add_number(json, json->root, "seconds", seconds);
    rq_json_add_bool(json, json->root, "dry_run", dry_run);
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

static void summarize_as_text(const rq_plan *plan, const char *destination, double seconds) {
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
        snprintf(outcome, sizeof outcome, "in %.2f s", seconds);
    cli_line(stdout, "%s: %s from %s, %.2f bits a weight, %s", destination,
             rq_size_label(rq_plan_bytes(plan)).text,
             rq_size_label(rq_checkpoint_bytes(plan->source)).text, bits_per_weight(plan), outcome);
    cli_print_ranking(&ranking);
}

static bool convert_source(cli *tool, const rq_checkpoint *source, double started,
                           rq_error *error) {
    const char *destination = tool->operands[1];
    rq_plan plan;
    if (!rq_plan_make(&plan, source, &recipe, &tool->observer, &tool->arena, error))
        return false;
    if (!dry_run && !rq_convert(&plan, destination, force, &tool->observer, error))
        return false;
    if (dry_run && !(rq_destination_check_apart(destination, source, error) &&
                     rq_destination_check(destination, force, error)))
        rq_warn(&tool->observer, "%s", error->message);

    cli_meter_clear(&tool->meter);
    if (tool->wants_json)
        summarize_as_json(&tool->json, &plan, rq_now() - started);
    else
        summarize_as_text(&plan, destination, rq_now() - started);
    return true;
}

static bool convert(cli *tool, rq_error *error) {
    const double started = rq_now();
    if (!rq_recipe_parse(&recipe, &tool->arena, error))
        return false;
    rq_checkpoint *source = rq_checkpoint_open(tool->operands[0], error);
    const bool ok = source && convert_source(tool, source, started, error);
    rq_checkpoint_close(source);
    return ok;
}

int main(int argc, char **argv) {
    static const cli_tool definition = {
        .name = "requant-convert",
        .operands = "SRC DST",
        .summary = "Requantizes the checkpoint SRC into the directory DST.\n"
                   "Encodings: int8 and int4 (each with :g32, :g64 or :g128), fp8, unary (with :1 "
                   "to :255),\nf32, f16, bf16 and keep.",
        .operand_count = 2,
        .options = options,
        .run = convert,
    };
    return cli_main(&definition, argc, argv);
}
