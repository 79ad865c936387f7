#include "serve/parameters.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "base/arith.h"
#include "serve/task.h"

enum { DEFAULT_COMPLETION_TOKENS = 16 }; /* as in OpenAI's API */

/* At most one of the targets is set. With none, the parameter asks for nothing. */
typedef struct parameter {
    const char *name;
    rq_endpoint only; /* 0 if both have it */
    bool *flag;
    uint64_t *count;
    double *number;
    double min, max;
    const cJSON **item;
    bool (*read)(rq_parameters *parameters, const cJSON *item, rq_refusal *refusal);
    const char *idle; /* for a feature that we lack: the JSON of the value that turns it off */
} parameter;

bool rq_whole_number(const cJSON *item, double max, uint64_t *value) {
    const double number = cJSON_IsRaw(item) ? item->valuedouble : NAN;
    if (!(number >= 0 && number <= max) || number != floor(number))
        return false;
    *value = (uint64_t)number;
    return true;
}

/* From its spelling, since a double would round it. A negative one wraps around. */
static bool read_seed(rq_parameters *parameters, const cJSON *item, rq_refusal *refusal) {
    char *end = NULL;
    errno = 0;
    if (cJSON_IsRaw(item))
        parameters->sampling.seed = strtoull(item->valuestring, &end, 10);
    return (end && !*end && !errno) ||
           rq_refuse_parameter(refusal, item->string, "must be a whole number of 64 bits");
}

static bool read_stream_options(rq_parameters *parameters, const cJSON *item, rq_refusal *refusal) {
    bool ok = cJSON_IsObject(item);
    for (const cJSON *option = item->child; ok && option; option = option->next)
        if (strcmp(option->string, "include_usage") == 0 && cJSON_IsTrue(option))
            parameters->streams_usage = true;
        else
            ok = cJSON_IsFalse(option) || cJSON_IsNull(option);
    return ok || rq_refuse_parameter(refusal, item->string, "only include_usage is supported");
}

static bool read_tool_choice(rq_parameters *parameters, const cJSON *item, rq_refusal *refusal) {
    const char *choice = cJSON_IsString(item) ? item->valuestring : "";
    parameters->withholds_tools = strcmp(choice, "none") == 0;
    return parameters->withholds_tools || strcmp(choice, "auto") == 0 ||
           rq_refuse_parameter(refusal, item->string,
                               "only \"auto\" and \"none\" are supported: no call can be forced");
}

static bool is_idle(const cJSON *item, const char *idle) {
    if (cJSON_IsRaw(item))
        return strchr("01", *idle) && item->valuedouble == *idle - '0';
    char printed[64];
    return cJSON_PrintPreallocated((cJSON *)item, printed, sizeof printed, false) &&
           strcmp(printed, idle) == 0;
}

static bool read_number(const parameter *row, const cJSON *item, rq_refusal *refusal) {
    const bool ok = cJSON_IsRaw(item) && item->valuedouble >= row->min &&
                    (row->count ? rq_whole_number(item, row->max, row->count)
                                : (*row->number = item->valuedouble) <= row->max);
    return ok || rq_refuse_parameter(refusal, row->name, "must be a %snumber from %.15g to %.15g",
                                     row->count ? "whole " : "", row->min, row->max);
}

static bool store(rq_parameters *parameters, const parameter *row, const cJSON *item,
                  rq_refusal *refusal) {
    if (row->read)
        return row->read(parameters, item, refusal);
    if (row->count || row->number)
        return read_number(row, item, refusal);
    if (row->idle && !is_idle(item, row->idle))
        return rq_refuse_parameter(refusal, row->name, "only %s is supported", row->idle);
    if (row->flag && !cJSON_IsBool(item))
        return rq_refuse_parameter(refusal, row->name, "must be true or false");
    if (row->flag)
        *row->flag = cJSON_IsTrue(item);
    if (row->item)
        *row->item = item;
    return true;
}

static bool read_item(rq_parameters *p, rq_endpoint endpoint, const cJSON *item,
                      rq_refusal *refusal) {
    rq_sampling_choices *sampling = &p->sampling;
    const parameter table[] = {
        {"model", .item = &p->model},
        {"prompt", RQ_COMPLETIONS, .item = &p->prompt},
        {"echo", RQ_COMPLETIONS, .flag = &p->echoes},
        {"messages", RQ_CHAT, .item = &p->messages},
        {"tools", RQ_CHAT, .item = &p->tools},
        {"tool_choice", RQ_CHAT, .read = read_tool_choice},
        {"parallel_tool_calls", RQ_CHAT, .flag = &p->allows_many_calls},
        {"reasoning_effort", RQ_CHAT, .item = &p->effort},
        {"chat_template_kwargs", RQ_CHAT, .item = &p->variables},

        {"max_tokens", .count = &p->max_tokens, .max = INT32_MAX},
        {"max_completion_tokens", RQ_CHAT, .count = &p->max_tokens, .max = INT32_MAX},
        {"stop", .item = &p->stop},
        {"ignore_eos", .flag = &p->ignores_eos},
        {"n", .count = &p->n, .min = 1, .max = RQ_MAX_CHOICES},
        {"stream", .flag = &p->streams},
        {"stream_options", .read = read_stream_options},
        {"logprobs", RQ_COMPLETIONS, .count = &p->alternatives, .max = RQ_MAX_ALTERNATIVES},
        {"logprobs", RQ_CHAT, .flag = &p->wants_logprobs},
        {"top_logprobs", RQ_CHAT, .count = &p->alternatives, .max = RQ_MAX_ALTERNATIVES},

        {"seed", .read = read_seed},
        {"temperature", .number = &sampling->temperature, .max = 2},
        {"top_p", .number = &sampling->top_p, .max = 1},
        {"top_k", .count = &sampling->top_k, .max = UINT32_MAX},
        {"min_p", .number = &sampling->min_p, .max = 1},
        {"repetition_penalty", .number = &sampling->repetition_penalty, .min = 1e-3, .max = 1e3},

        {"frequency_penalty", .idle = "0"},
        {"presence_penalty", .idle = "0"},
        {"logit_bias", .idle = "{}"},
        {"best_of", RQ_COMPLETIONS, .idle = "1"},
        {"suffix", RQ_COMPLETIONS, .idle = "\"\""},
        {"response_format", RQ_CHAT, .idle = "{\"type\":\"text\"}"},
        {"modalities", RQ_CHAT, .idle = "[\"text\"]"},
        {"store", RQ_CHAT, .idle = "false"},
        {.name = "user"},
    };
    for (const parameter *row = table; row < table + RQ_COUNT(table); row++)
        if (strcmp(row->name, item->string) == 0 && (!row->only || row->only == endpoint))
            return store(p, row, item, refusal);
    return rq_refuse_parameter(refusal, item->string, "this parameter is not supported");
}

bool rq_parameters_read(rq_parameters *parameters, const rq_service *service, rq_endpoint endpoint,
                        const cJSON *body, rq_refusal *refusal) {
    *parameters = (rq_parameters){
        .sampling = service->sampling,
        .max_tokens = endpoint == RQ_CHAT ? UINT64_MAX : DEFAULT_COMPLETION_TOKENS,
        .n = 1,
        .allows_many_calls = true,
    };
    if (getrandom(&parameters->sampling.seed, sizeof parameters->sampling.seed, 0) < 0)
        return rq_refuse(refusal, 500, NULL, "cannot draw a seed");
    for (const cJSON *item = body->child; item; item = item->next)
        if (!cJSON_IsNull(item) && !read_item(parameters, endpoint, item, refusal))
            return false;
    if (endpoint == RQ_COMPLETIONS)
        parameters->wants_logprobs = rq_json_get(body, "logprobs");
    return parameters->wants_logprobs || !parameters->alternatives ||
           rq_refuse_parameter(refusal, "top_logprobs", "needs \"logprobs\": true");
}
