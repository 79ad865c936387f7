/* requant-inspect: what a checkpoint holds, or the values in a part of it. */
#include <inttypes.h>
#include <string.h>

#include "formats/checkpoint.h"
#include "formats/listing.h"
#include "model/family.h"
#include "tools/excerpt.h"
#include "tools/placement.h"

static cli_excerpt excerpt = {.expert = CLI_ALL_EXPERTS};
static uint64_t vram, context;

static const rq_option options[] = {
    {"tensor", "NAME", "read this tensor, and print its statistics", .text = &excerpt.tensor},
    {"expert", "E", "only this expert of a stack", .count = &excerpt.expert, .max = 1e15},
    {"rows", "0,5,9-12", "only these rows; a range includes its end", .text = &excerpt.rows},
    {"tile", "ROW,COL", "only the 512 x 256 tile that starts here", .text = &excerpt.tile},
    {"dtype", "T", "f32 (the default) or f16", .text = &excerpt.dtype, .choices = "f32 f16"},
    {"out", "X.npy", "write the values for NumPy", .text = &excerpt.out},
    {"vram", "SIZE", "also show what would go on a GPU with this much memory", .size = &vram},
    {"context", "N", "for --vram; default: the model's limit, at most 8192", .count = &context,
     .min = 1},
    {0},
};

static rq_label error_label(const rq_stats *recorded) {
    rq_label label = {""};
    if (recorded && recorded->noise != 0)
        snprintf(label.text, sizeof label.text, " %6.2f dB", rq_sqnr_db(recorded));
    return label;
}

static void list_as_text(const rq_checkpoint *checkpoint, const rq_gguf_record *record) {
    size_t width = 0;
    for (size_t i = 0; i < checkpoint->tensor_count; i++)
        width = rq_max(width, rq_min(strlen(checkpoint->tensors[i].name), 72));
    for (size_t i = 0; i < checkpoint->tensor_count; i++) {
        const rq_tensor *tensor = &checkpoint->tensors[i];
        cli_line(stdout, "%-*s  %-18s %-10s %9s%s", (int)width, tensor->name,
                 rq_shape_label(&tensor->shape).text, rq_tensor_label(tensor).text,
                 rq_size_label(rq_tensor_bytes(tensor)).text,
                 error_label(rq_gguf_recorded_error(record, tensor)).text);
    }
    if (record->version)
        cli_line(stdout, "written by: %s", rq_gguf_record_label(record).text);
    const char *architecture = rq_config_architecture(checkpoint->config);
    cli_line(stdout, "%s: %s, %s, %zu tensors, %" PRIu64 " parameters, %s", checkpoint->name,
             checkpoint->format, architecture ? architecture : "unknown architecture",
             checkpoint->tensor_count, rq_checkpoint_parameters(checkpoint),
             rq_size_label(rq_checkpoint_bytes(checkpoint)).text);
}

static bool list(cli *tool, rq_checkpoint *checkpoint, rq_error *error) {
    rq_gguf_record record;
    if (!rq_gguf_record_of(&record, checkpoint, &checkpoint->arena, error))
        return false;
    if (tool->wants_json)
        rq_checkpoint_to_json(&tool->json, checkpoint, &record);
    else
        list_as_text(checkpoint, &record);
    return true;
}

static bool inspect(cli *tool, rq_error *error) {
    const char *narrowing = cli_excerpt_flag(&excerpt);
    if (narrowing && !excerpt.tensor)
        return rq_fail_usage(error, "%s needs --tensor", narrowing);
    if (context && !vram)
        return rq_fail_usage(error, "--context needs --vram");
    if (vram && excerpt.tensor)
        return rq_fail_usage(error, "give --vram or --tensor, not both");
    rq_checkpoint *checkpoint = rq_checkpoint_open(tool->operands[0], error);
    if (!checkpoint)
        return false;
    rq_checkpoint_warn(checkpoint, &tool->observer);
    bool ok = excerpt.tensor ? cli_show_excerpt(tool, checkpoint, &excerpt, error)
                             : list(tool, checkpoint, error);
    ok = ok && (!vram || cli_show_placement(tool, checkpoint, vram, context, error));
    rq_checkpoint_close(checkpoint);
    return ok;
}

static const cli_example examples[] = {
    {"List the tensors, with their shapes, encodings and sizes.", "requant-inspect my-model"},
    {"Save four rows of a tensor for NumPy.",
     "requant-inspect my-model --tensor model.embed_tokens.weight --rows 0-3 --out rows.npy"},
    {"See how much of a model would fit on a GPU with 8 GB.",
     "requant-inspect model.gguf --vram 8GB"},
    {0},
};

int main(int argc, char **argv) {
    static const cli_tool definition = {
        .name = "requant-inspect",
        .operands = "SRC",
        .summary =
            "Lists a checkpoint's tensors, from its headers alone, or reads a part of one tensor.",
        .examples = examples,
        .operand_count = 1,
        .options = options,
        .run = inspect,
    };
    return cli_main(&definition, argc, argv);
}
