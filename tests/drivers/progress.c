/* Usage: progress SRC DST TEXT TOKENS BITS
 *
 * Calibrates to a budget, with DST beside SRC, and prints each step of progress as STAGE DONE TOTAL
 * FILES, where the last is how many layers' files have been begun. The public callback would thin
 * the steps out by time. */
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>

#include "convert/job.h"

static void print_step(void *pattern, const char *stage, uint64_t done, uint64_t total) {
    glob_t files = {0};
    glob(pattern, 0, NULL, &files);
    printf("%s %ju %ju %zu\n", stage, (uintmax_t)done, (uintmax_t)total, files.gl_pathc);
    globfree(&files);
}

int main(int argc, char **argv) {
    if (argc != 6)
        return RQ_BAD_USAGE;
    rq_convert_job job = {.source_path = argv[1],
                          .conversion.destination = argv[2],
                          .device = "cpu",
                          .texts.paths = {(const char **)argv + 3, 1},
                          .texts.max_tokens = strtoul(argv[4], NULL, 10),
                          .target_bits = strtod(argv[5], NULL)};
    rq_error error;
    char *pattern =
        rq_arena_printf(&job.arena, &error, "%s/../.*-partial/layer*.safetensors", argv[1]);
    const bool ok =
        pattern && rq_convert_job_run(&job, &(rq_observer){print_step, .context = pattern}, &error);
    rq_convert_job_end(&job);
    if (!ok)
        fprintf(stderr, "%s\n", error.message);
    return !ok;
}
