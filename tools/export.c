/* requant-export: writes a checkpoint in the form that another engine loads. */
#include "convert/export/job.h"
#include "tools/cli.h"
#include "tools/stop.h"

static rq_export_job job;

static void summarize(void) {
    const rq_outcome *end = job.outcomes + job.source->tensor_count;
    size_t written = 0, exact = 0;
    for (const rq_outcome *outcome = job.outcomes; outcome < end; outcome++) {
        written += outcome->form != NULL;
        exact += outcome->form && outcome->stats.noise == 0;
    }
    cli_line(stdout, "%s: %s in %.2f s; %zu of %zu tensors keep every value",
             job.request.destination, rq_size_label(job.bytes).text, job.seconds, exact, written);
    for (const rq_outcome *outcome = job.outcomes; outcome < end; outcome++)
        if (outcome->stats.noise > 0)
            cli_line(stdout, "  %6.2f dB  %-10s %s", rq_sqnr_db(&outcome->stats), outcome->form,
                     outcome->source->name);
}

static bool export_model(cli *tool, rq_error *error) {
    job.source_path = tool->operands[0];
    job.request.destination = tool->operands[1];
    cli_advise_on_stop("requant-export",
                       "stopped; run it again, or delete the .requant-partial folder beside OUT",
                       tool->wants_json);
    const bool ok = rq_export_job_run(&job, &tool->observer, error);
    cli_meter_clear(&tool->meter);
    if (ok && tool->wants_json)
        rq_export_job_to_json(&job, &tool->json);
    else if (ok && !tool->quiet)
        summarize();
    rq_export_job_end(&job);
    return ok;
}

static const cli_example examples[] = {
    {"Turn a GGUF into floats that transformers loads.",
     "requant-export model.gguf as-floats --to hf"},
    {"Take a converted directory to llama.cpp and Ollama.",
     "requant-export small small.gguf --modelfile"},
    {"Take it to mlx-lm.", "requant-export small for-mlx --to mlx"},
    {0},
};

int main(int argc, char **argv) {
    const rq_options options = rq_export_job_options(&job);
    const cli_tool definition = {
        .name = "requant-export",
        .operands = "MODEL OUT",
        .summary = "Writes the checkpoint MODEL in the format of another engine. Quantized weights "
                   "keep their values where that format can hold them, and each tensor that "
                   "changes is listed. To quantize a model, use requant-convert.",
        .examples = examples,
        .operand_count = 2,
        .options = options.rows,
        .run = export_model,
    };
    return cli_main(&definition, argc, argv);
}
