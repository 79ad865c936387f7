#include "tools/cli.h"

#include <signal.h>
#include <stdarg.h>
#include <string.h>

#include "base/openblas.h"
#include "base/threads.h"
#include "tools/stop.h"

void cli_note(cli *tool, const char *format, ...) {
    char note[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(note, sizeof note, format, arguments);
    va_end(arguments);
    cli_meter_clear(&tool->meter);
    if (!tool->quiet)
        cli_line(stderr, "%s", note);
}

/* The leader speaks for all, except that a rank gives its own reason for failing. */
static bool join_ranks(cli *tool, rq_error *error) {
    if (!cli_ranks_join(&tool->ranks, error))
        return false;
    if (rq_team_leads(cli_team(&tool->ranks)))
        return true;
    tool->quiet = true;
    tool->observer = (rq_observer){0};
    return freopen("/dev/null", "w", stdout) || rq_fail_errno(error, "/dev/null", "open");
}

static bool parse_and_run(const cli_tool *definition, cli *tool, int argc, char **argv,
                          rq_error *error) {
    bool help = false, version = false;
    const char *help_form = NULL;
    uint64_t threads = 0;
    const rq_option device[] = {{"device", "D", "auto (the default), cpu, cuda or reference",
                                 .text = &tool->device, .choices = "auto cpu cuda reference"},
                                {0}};
    const rq_option common[] = {
        {"json", NULL, "print the result as one JSON object", .flag = &tool->wants_json},
        {"threads", "N", "default: one for each processor, within a container's quota",
         .count = &threads, .min = 1, .max = RQ_MAX_THREADS},
        {"quiet", NULL, "no progress or notes", 'q', .flag = &tool->quiet},
        {"help", NULL, "print this page", 'h', .flag = &help},
        {"help-as", "FORM", "print it for man, or as completions for bash, zsh or fish",
         .text = &help_form, .choices = "man bash zsh fish"},
        {"version", NULL, "print the version", .flag = &version},
        {0},
    };
    const rq_option *tables[] = {definition->options, device + !definition->takes_device, common,
                                 NULL};
    rq_names operands = {0};
    if (!cli_parse(tables, argc, argv, &operands, &tool->arena, error))
        return false;
    if (help || help_form) {
        tool->wants_json = false;
        const cli_help page = {definition->name, definition->operands, definition->summary,
                               definition->examples, tables};
        return cli_print_help(&page, help_form ? help_form : "text", error);
    }
    if (version) {
        rq_json_add_string(&tool->json, tool->json.root, "version", rq_version());
        return tool->wants_json || printf("%s %s\n", definition->name, rq_version());
    }
    if (operands.count < definition->operand_count ||
        (operands.count > definition->operand_count && !definition->repeats_operand))
        return rq_fail_usage(error, "expected %s, and got %zu arguments", definition->operands,
                             operands.count);
    for (size_t i = 0; i < operands.count; i++)
        if (!*operands.names[i])
            return rq_fail_usage(error, "a path is empty");
    rq_set_threads(threads);
    tool->operands = operands.names;
    tool->operand_count = operands.count;
    tool->meter.quiet = tool->quiet;
    tool->observer = cli_observer(&tool->meter);
    if (!rq_isa_check_environment(error) || !rq_backend_check_name(tool->device, error) ||
        (definition->spreads && !join_ranks(tool, error)))
        return false;
    if (rq_team_leads(cli_team(&tool->ranks)))
        cli_advise_on_stop(definition->name, "stopped", tool->wants_json);
    return definition->run(tool, error);
}

static int complain(const cli_tool *definition, const rq_error *error) {
    cli_line(stderr, "%s: %s", definition->name, error->message);
    if (error->status == RQ_BAD_USAGE)
        cli_line(stderr, "%s --help lists the options.", definition->name);
    return (int)error->status;
}

bool cli_print_result(cli *tool, rq_error *error) {
    if (tool->has_printed)
        return true;
    tool->has_printed = true;
    if (tool->operands)
        rq_warnings_to_json(&tool->meter.warnings, &tool->json);
    const char *text = rq_json_finish(&tool->json, false, &tool->arena, error);
    if (text && tool->wants_json)
        puts(text);
    return text && ((fflush(stdout) == 0 && !ferror(stdout)) ||
                    rq_fail_errno(error, "standard output", "write"));
}

int cli_main(const cli_tool *definition, int argc, char **argv) {
    rq_reserve_standard_streams();
    rq_dismiss_blas_threads();
    signal(SIGXFSZ, SIG_IGN); /* a file size limit is then an error like any other */
    setvbuf(stderr, NULL, _IOLBF, 0);
    cli tool = {.device = "auto",
                .json = rq_json_begin(),
                .meter = {.tool = definition->name, .warnings = rq_no_warnings()}};
    rq_error error;
    int code = 0;
    if (!parse_and_run(definition, &tool, argc, argv, &error)) {
        cli_meter_clear(&tool.meter);
        fflush(stdout);
        rq_json_add_string(&tool.json, tool.json.root, "error", error.message);
        code = complain(definition, &error);
    }
    if (!cli_print_result(&tool, &error))
        code = complain(definition, &error);
    if (code == RQ_OK || code == RQ_CHECK_FAILED)
        cli_ranks_leave(&tool.ranks);
    rq_warnings_free(&tool.meter.warnings);
    rq_arena_free(&tool.arena);
    return code;
}
