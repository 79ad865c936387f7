#include "tools/stop.h"

#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/arith.h"

/* A handler cannot format anything. */
static char message[256], json[256];
static const rq_output *_Atomic unfinished[2];

static void advise(int number) {
    for (size_t i = 0; i < RQ_COUNT(unfinished); i++) {
        const rq_output *output = unfinished[i];
        if (output && *output->temporary)
            unlink(output->temporary);
    }
    (void)!write(STDERR_FILENO, message, strlen(message));
    (void)!write(STDOUT_FILENO, json, strlen(json));
    signal(number, SIG_DFL);
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, number);
    pthread_sigmask(SIG_UNBLOCK, &set, NULL);
    raise(number);
    _exit(128 + number); /* a container's first process outlives its own signals */
}

void cli_advise_on_stop(const char *tool, const char *advice, bool as_json) {
    snprintf(message, sizeof message, "%s%s: %s\n", isatty(STDERR_FILENO) ? "\r\033[K" : "", tool,
             advice);
    if (as_json)
        snprintf(json, sizeof json, "{\"error\":\"%s\"}\n", advice);
    static const int numbers[] = {SIGINT, SIGTERM};
    for (size_t i = 0; i < RQ_COUNT(numbers); i++)
        if (signal(numbers[i], advise) == SIG_IGN) /* as a shell has it for a background job */
            signal(numbers[i], SIG_IGN);
}

void cli_discard_on_stop(const rq_output *output) {
    cli_discard_both_on_stop(output, NULL);
}

void cli_discard_both_on_stop(const rq_output *first, const rq_output *second) {
    unfinished[0] = first;
    unfinished[1] = second;
}
