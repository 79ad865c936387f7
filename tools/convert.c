/* requant-convert: requantizes a checkpoint into a manifest-driven directory, or another engine's
 * files. */
#include <string.h>

#include "convert/evidence/duration.h"
#include "convert/job.h"
#include "tools/placement.h"
#include "tools/ranking.h"
#include "tools/stop.h"

static rq_convert_job job;
static uint64_t vram;
static char **arguments;

static void summarize(void) {
    const rq_plan *plan = &job.plan;
    const rq_conversion *conversion = &job.conversion;
    cli_ranking ranking = {0};
    for (size_t i = 0; i < plan->tensor_count; i++) {
        const rq_listed_tensor *tensor = &plan->tensors[i];
        cli_rank(&ranking, tensor->name, tensor->encoding, &tensor->stats);
        if (job.dry_run)
            cli_line(stdout, "%-10s %9s  %s", rq_encoding_label(tensor->encoding).text,
                     rq_size_label(rq_planned_bytes(plan, tensor)).text, tensor->name);
    }
    char outcome[64] = "nothing written";
    if (!job.dry_run)
        snprintf(outcome, sizeof outcome, "%sin %.2f s",
                 conversion->was_finished ? "already finished: checked " : "", job.seconds);
    cli_line(stdout, "%s: %s from %s, %.2f bits a weight, %s", conversion->destination,
             rq_size_label(conversion->layout ? conversion->file_bytes : rq_plan_bytes(plan)).text,
             rq_size_label(rq_checkpoint_bytes(plan->source)).text, rq_plan_bits_per_weight(plan),
             outcome);
    if (job.paths.count > 1 && conversion->files.gguf)
        cli_line(stdout, "split: %zu files, from %s", job.paths.count, job.paths.names[0]);
    if (conversion->resumed)
        cli_line(stdout, "resumed: %zu of %zu %s were finished", conversion->resumed,
                 plan->file_count, conversion->layout ? "parts" : "files");
    if (job.recipe.compress && !job.dry_run)
        cli_line(stdout, "compressed: %s in all", rq_size_label(conversion->file_bytes).text);
    cli_print_ranking(&ranking);
}

/* As a shell takes it. */
static void print_argument(FILE *out, const char *word) {
    const bool is_bare = *word && !strpbrk(word, " \t\n!\"#$&'()*;<>?[\\]^`{|}~");
    fputs(is_bare ? " " : " '", out);
    for (; *word; word++)
        fprintf(out, *word == '\'' ? "%c\\''" : "%c", *word);
    fputs(is_bare ? "" : "'", out);
}

static void advise_calibrating(cli *tool) {
    const double seconds = tool->quiet ? 0 : rq_convert_job_self_calibration_seconds(&job);
    char *words = NULL;
    size_t size;
    FILE *out = seconds ? open_memstream(&words, &size) : NULL;
    if (!out)
        return;
    for (char **word = arguments; *word; word++)
        if (strcmp(*word, "--dry-run") != 0 || vram)
            print_argument(out, *word);
    if (fclose(out) == 0) {
        cli_note(tool, "calibration would get more from this size, in about %s:",
                 rq_duration_label(seconds).text);
        cli_note(tool, "  requant-convert --self-calibrate%s%s",
                 job.dry_run || job.conversion.force ? "" : " --force", words);
    }
    free(words);
}

static bool report(cli *tool, rq_error *error) {
    cli_meter_clear(&tool->meter);
    if (tool->wants_json)
        rq_convert_job_to_json(&job, &tool->json);
    else if (job.dry_run || !tool->quiet)
        summarize();
    advise_calibrating(tool);
    rq_checkpoint outline;
    return !vram || (rq_plan_outline(&job.plan, &outline, &tool->arena, error) &&
                     cli_show_placement(tool, &outline, vram, job.texts.context, error));
}

static bool convert(cli *tool, rq_error *error) {
    if (vram && !job.dry_run)
        return rq_fail_usage(error, "--vram needs --dry-run");
    job.source_path = tool->operands[0];
    job.device = tool->device;
    job.conversion.destination = tool->operands[1];
    job.conversion.team = cli_team(&tool->ranks);
    if (!job.dry_run && rq_team_leads(job.conversion.team))
        cli_advise_on_stop("requant-convert",
                           "stopped; run the same command again to go on from the finished files",
                           tool->wants_json);
    const bool ok = rq_convert_job_run(&job, &tool->observer, error) && report(tool, error);
    rq_convert_job_end(&job);
    return ok;
}

static const cli_example examples[] = {
    {"Make a 4-bit GGUF for llama.cpp, and a Modelfile for Ollama.",
     "requant-convert my-model model.gguf --preset Q4_K_M --modelfile"},
    {"Lose less at the same size, by calibrating on text that the model writes. This is slower.",
     "requant-convert my-model better.gguf --preset Q4_K_M --self-calibrate --max-tokens 8192"},
    {"Make a model for vLLM, calibrated on a text of your own.",
     "requant-convert my-model for-vllm --to compressed-tensors --calibrate calibration.txt"},
    {"Make an 8-bit directory for requant-run and requant-serve.",
     "requant-convert my-model small --preset int8"},
    {"See which encodings would fit in 6 bits a weight, and write nothing.",
     "requant-convert my-model plan.gguf --target-bits 6 --dry-run"},
    {0},
};

int main(int argc, char **argv) {
    rq_options options = rq_convert_job_options(&job);
    rq_options_add(&options,
                   (rq_option){"vram", "SIZE",
                               "with --dry-run: show what would go on a GPU with this much memory",
                               .size = &vram});
    const cli_tool definition = {
        .name = "requant-convert",
        .operands = "SRC DST",
        .summary = cli_summary_with_encodings("Quantizes the checkpoint SRC, and writes DST as a "
                                              "directory, a GGUF, or a model for vLLM or MLX."),
        .examples = examples,
        .operand_count = 2,
        .options = options.rows,
        .takes_device = true,
        .spreads = true,
        .run = convert,
    };
    arguments = argv + 1;
    return cli_main(&definition, argc, argv);
}
