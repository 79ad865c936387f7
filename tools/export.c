/* requant-export: writes a checkpoint in the form that another engine loads. */
#include "convert/export/export.h"

#include "formats/manifest.h"
#include "tools/cli.h"

static rq_export_request request = {.shard_bytes = 4ULL << 30};

static const cli_option options[] = {
    {"to", "TARGET", "hf, gguf, mlx, compressed-tensors, packed or tiles", .text = &request.target},
    {"dtype", "TYPE", "f32, f16 or bf16, for the tensors that are written as floats",
     .text = &request.dtype},
    {"shard-size", "SIZE", "of each safetensors file (default 4GiB)", .size = &request.shard_bytes},
    {"force", NULL, "replace an earlier export at OUT", .flag = &request.force},
    {0},
};

static void report_as_json(rq_json_builder *json, const rq_outcome *outcomes, size_t count) {
    cJSON *tensors = rq_json_add_array(json, json->root, "tensors");
    cJSON *left_out = rq_json_add_array(json, json->root, "left_out");
    for (const rq_outcome *outcome = outcomes; outcome < outcomes + count; outcome++) {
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

static void report(cli *tool, const rq_outcome *outcomes, size_t count, double seconds) {
    uint64_t bytes = 0;
    size_t written = 0, exact = 0;
    for (const rq_outcome *outcome = outcomes; outcome < outcomes + count; outcome++) {
        bytes += outcome->bytes;
        written += outcome->form != NULL;
        exact += outcome->form && outcome->stats.noise == 0;
    }
    cli_meter_clear(&tool->meter);
    if (tool->wants_json) {
        rq_json_add_string(&tool->json, tool->json.root, "format", request.target);
        rq_json_add_uint(&tool->json, tool->json.root, "bytes", bytes);
        rq_json_add_number(&tool->json, tool->json.root, "seconds", seconds);
        report_as_json(&tool->json, outcomes, count);
        return;
    }
    cli_line(stdout, "%s: %s in %.2f s; %zu of %zu tensors keep every value", request.destination,
             rq_size_label(bytes).text, seconds, exact, written);
    for (const rq_outcome *outcome = outcomes; outcome < outcomes + count; outcome++)
        if (outcome->stats.noise > 0)
            cli_line(stdout, "  %6.2f dB  %-10s %s", rq_sqnr_db(&outcome->stats), outcome->form,
                     outcome->source->name);
}

static bool export_model(cli *tool, rq_error *error) {
    const double started = rq_now();
    request.destination = tool->operands[1];
    if (!rq_export_check(&request, error))
        return false;
    rq_checkpoint *source = rq_checkpoint_open(tool->operands[0], error);
    const rq_outcome *outcomes =
        source ? rq_export(source, &request, &tool->observer, &tool->arena, error) : NULL;
    if (outcomes)
        report(tool, outcomes, source->tensor_count, rq_now() - started);
    rq_checkpoint_close(source);
    return outcomes;
}

int main(int argc, char **argv) {
    static const cli_tool definition = {
        .name = "requant-export",
        .operands = "MODEL OUT --to TARGET",
        .summary = "Writes the checkpoint MODEL in the form that another engine loads. Codes are\n"
                   "carried over where the grids fit, and each tensor that changes is listed.",
        .operand_count = 2,
        .options = options,
        .run = export_model,
    };
    return cli_main(&definition, argc, argv);
}
