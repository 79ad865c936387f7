/* The tools' jobs, for a program. */
#include "api/call.h"
#include "convert/export/job.h"
#include "convert/job.h"
#include "verify/job.h"

static bool check_path(const char *path, rq_error *error) {
    return (path && *path) || rq_fail_usage(error, "a path is empty");
}

/* The result is empty unless the job `ran`. */
static bool finish(rq_call *call, bool ran, rq_json_builder *result, char **json, rq_error *error) {
    if (json && ran)
        rq_warnings_to_json(&call->warnings, result);
    rq_call_end(call);
    if (json && ran)
        return (*json = rq_hand_over_json(result, error));
    if (json)
        *json = NULL;
    cJSON_Delete(result->root);
    return ran;
}

bool rq_convert(const char *source, const char *destination, const char *const *options,
                rq_callback *callback, void *context, char **json, rq_error *error) {
    rq_convert_job job = {source, .conversion.destination = destination};
    rq_json_builder result = rq_json_begin();
    rq_hardware hardware;
    rq_call call;
    bool ok = rq_hardware_parse(&hardware, true, rq_convert_job_options(&job), options, &job.arena,
                                error) &&
              check_path(source, error) && check_path(destination, error);
    job.device = hardware.device;
    rq_call_begin(&call, ok ? hardware.threads : 0, callback, context);
    if ((ok = ok && rq_convert_job_run(&job, &call.observer, error)))
        rq_convert_job_to_json(&job, &result);
    ok = finish(&call, ok, &result, json, error);
    rq_convert_job_end(&job);
    return ok;
}

bool rq_verify(const char *model, const char *const *options, rq_callback *callback, void *context,
               char **json, rq_error *error) {
    return rq_verify_with(NULL, model, options, callback, context, json, error);
}

bool rq_verify_with(const rq_evaluator *evaluator, const char *model, const char *const *options,
                    rq_callback *callback, void *context, char **json, rq_error *error) {
    rq_verify_job job = {.evaluator = evaluator};
    rq_json_builder result = rq_json_begin();
    rq_hardware hardware = {0};
    rq_call call;
    rq_options table = rq_verify_job_options(&job);
    rq_options_add(&table, (rq_option){"model", "MODEL", .texts = &job.model_paths});
    if (evaluator)
        rq_options_add(
            &table, (rq_option){"min-cosine", "X", .number = &job.min_cosine, .min = -1, .max = 1});
    bool ok = check_path(model, error) &&
              rq_names_add(&job.model_paths, &job.arena, model, error) &&
              rq_hardware_parse(&hardware, true, table, options, &job.arena, error);
    for (size_t i = 1; ok && i < job.model_paths.count; i++)
        ok = check_path(job.model_paths.names[i], error);
    job.device = hardware.device;
    rq_call_begin(&call, ok ? hardware.threads : 0, callback, context);
    if ((ok = ok && rq_verify_job_run(&job, &call.observer, error)))
        rq_verify_job_to_json(&job, &result);
    const bool passed = ok && rq_verify_job_judge(&job, error);
    if (ok && !passed)
        rq_json_add_string(&result, result.root, "error", error->message);
    ok = finish(&call, ok, &result, json, error);
    rq_verify_job_end(&job);
    return ok && passed;
}

bool rq_export(const char *model, const char *destination, const char *const *options,
               rq_callback *callback, void *context, char **json, rq_error *error) {
    rq_export_job job = {model, .request.destination = destination};
    rq_json_builder result = rq_json_begin();
    rq_hardware hardware;
    rq_call call;
    bool ok = rq_hardware_parse(&hardware, false, rq_export_job_options(&job), options, &job.arena,
                                error) &&
              check_path(model, error) && check_path(destination, error);
    rq_call_begin(&call, ok ? hardware.threads : 0, callback, context);
    if ((ok = ok && rq_export_job_run(&job, &call.observer, error)))
        rq_export_job_to_json(&job, &result);
    ok = finish(&call, ok, &result, json, error);
    rq_export_job_end(&job);
    return ok;
}
