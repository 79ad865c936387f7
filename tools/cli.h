/* What all tools share: the common options, the JSON result, and the exit code. */
#pragma once

#include "base/json.h"
#include "runtime/backend.h"
#include "tools/help.h"
#include "tools/options.h"
#include "tools/ranks.h"
#include "tools/terminal.h"

typedef struct cli {
    const char *const *operands;
    size_t operand_count;
    bool wants_json, quiet;
    const char *device;
    rq_json_builder json; /* printed if --json asks for it, even after a failure */
    bool has_printed;
    rq_observer observer;
    cli_meter meter;
    rq_arena arena;
    cli_ranks ranks;
} cli;

typedef struct cli_tool {
    const char *name, *operands, *summary;
    const cli_example *examples; /* ends with an empty one */
    size_t operand_count;
    bool repeats_operand; /* so that there may be more */
    const rq_option *options;
    bool takes_device;
    bool spreads; /* over the ranks of mpirun */
    bool (*run)(cli *tool, rq_error *error);
} cli_tool;

int cli_main(const cli_tool *definition, int argc, char **argv);

/* For a tool that goes on after its result. Otherwise that is printed at the end. */
bool cli_print_result(cli *tool, rq_error *error);

/* A line on standard error, unless --quiet. */
RQ_PRINTF(2) void cli_note(cli *tool, const char *format, ...);
