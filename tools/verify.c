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

int main(int argc, char **argv) {
    const rq_options options = rq_verify_job_options(&job);
    const cli_tool definition = {
        .name = "requant-verify",
        .operands = "MODEL...",
        .summary = "Checks each converted model's files against their hashes, and what the options "
                   "add.",
        .operand_count = 1,
        .repeats_operand = true,
        .options = options.rows,
        .takes_device = true,
        .spreads = true,
        .run = verify,
    };
    return cli_main(&definition, argc, argv);
}
