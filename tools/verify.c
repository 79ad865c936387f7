/* requant-verify: is a model intact, how far is it from its source, and do the kernels agree? */
#include "tools/cli.h"
#include "tools/stop.h"
#include "tools/verify_summary.h"
#include "verify/job.h"

static rq_verify_job job;

static bool verify(cli *tool, rq_error *error) {
    job.model_paths = (rq_names){(const char **)tool->operands, tool->operand_count};
    job.device = tool->device;
    job.team = cli_team(&tool->ranks);
    cli_discard_on_stop(&job.page);
    bool ok = rq_verify_job_run(&job, &tool->observer, error);
    cli_meter_clear(&tool->meter);
    if (!ok)
        rq_json_add_bool(&tool->json, tool->json.root, "ok", false);
    else if (tool->wants_json)
        rq_verify_job_to_json(&job, &tool->json);
    else
        cli_print_summary(&job, tool->quiet);
    ok = ok && rq_verify_job_judge(&job, error);
    rq_verify_job_end(&job);
    return ok;
}

static const cli_example examples[] = {
    {"Check a converted model's hashes, as after a download.", "requant-verify model.gguf"},
    {"Measure what quantizing has cost, as the KL divergence on a text.",
     "requant-verify model.gguf --source my-model --text sample.txt --max-tokens 4096"},
    {"Rank several models, and write a report for a browser.",
     "requant-verify model.gguf small --source my-model --text sample.txt --report report.html"},
    {"Exit with 1 if the loss is over a limit.",
     "requant-verify small --source my-model --text sample.txt --max-kl 0.05"},
    {0},
};

int main(int argc, char **argv) {
    const rq_options options = rq_verify_job_options(&job);
    const cli_tool definition = {
        .name = "requant-verify",
        .operands = "MODEL...",
        .summary = "Checks that converted models are intact, and measures how far they are from "
                   "their source.",
        .examples = examples,
        .operand_count = 1,
        .repeats_operand = true,
        .options = options.rows,
        .takes_device = true,
        .spreads = true,
        .run = verify,
    };
    return cli_main(&definition, argc, argv);
}
