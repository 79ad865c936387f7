#include "verify/command.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static void add_option(rq_json_builder *json, cJSON *words, const char *name, const char *value) {
    rq_label flag;
    snprintf(flag.text, sizeof flag.text, "--%s", name);
    rq_json_add_string(json, words, NULL, flag.text);
    if (value)
        rq_json_add_string(json, words, NULL, value);
}

static void add_if_given(rq_json_builder *json, cJSON *words, const rq_option *option) {
    rq_label number = {""};
    if (option->count && *option->count)
        snprintf(number.text, sizeof number.text, "%" PRIu64, *option->count);
    if (option->number && !isnan(*option->number))
        snprintf(number.text, sizeof number.text, "%.15g", *option->number);
    if (*number.text)
        add_option(json, words, option->name, number.text);
    if (option->flag && *option->flag)
        add_option(json, words, option->name, NULL);
    if (option->text && *option->text)
        add_option(json, words, option->name, *option->text);
    for (size_t i = 0; option->texts && i < option->texts->count; i++)
        add_option(json, words, option->name, option->texts->names[i]);
}

void rq_command_to_json(rq_json_builder *json, cJSON *words, const rq_verify_job *job) {
    static const char *const in_python[] = {"python", "-m", "requant", "verify"};
    const char *evaluator = NULL;
    for (size_t i = 0; i < job->count && !evaluator; i++)
        evaluator = job->candidates[i].report.evaluator;
    for (size_t i = 0; evaluator && i < RQ_COUNT(in_python); i++)
        rq_json_add_string(json, words, NULL, in_python[i]);
    if (!evaluator)
        rq_json_add_string(json, words, NULL, "requant-verify");
    for (size_t i = 0; i < job->count; i++)
        rq_json_add_string(json, words, NULL, job->candidates[i].path);

    rq_verify_job given;
    rq_options options = rq_verify_job_options(&given);
    rq_options_add(&options, (rq_option){"min-cosine", .number = &given.min_cosine});
    given = *job;
    for (const rq_option *option = options.rows; option->name; option++)
        add_if_given(json, words, option);
    const char *device = evaluator ? evaluator : job->device;
    if (strcmp(device, "auto") != 0)
        add_option(json, words, "device", device);
}
