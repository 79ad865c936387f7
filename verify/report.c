#include "verify/report.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

bool rq_report_failure(rq_report *report, rq_failure failure, rq_error *error, const char *format,
                       ...) {
    char message[4096];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);

    bool ok;
#pragma omp critical(rq_report)
    {
        rq_failure *failures = rq_arena_grow(&report->arena, report->failures,
                                             report->failure_count, sizeof failure, error);
        failure.message = rq_arena_strdup(&report->arena, message, error);
        ok = failures && failure.message;
        if (ok) {
            failures[report->failure_count++] = failure;
            report->failures = failures;
        }
    }
    return ok;
}

bool rq_report_gap(rq_report *report, rq_error *error, const char *format, ...) {
    char phrase[4096];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(phrase, sizeof phrase, format, arguments);
    va_end(arguments);
    return rq_names_add(&report->verdict.not_measured, &report->arena, phrase, error);
}

bool rq_report_has_failed(const rq_report *report, const char *check) {
    for (size_t i = 0; i < report->failure_count; i++)
        if (strcmp(report->failures[i].check, check) == 0)
            return true;
    return false;
}

rq_label rq_failed_checks(const rq_report *report) {
    rq_label label = {""};
    for (size_t i = 0; i < report->failure_count; i++) {
        const char *check = report->failures[i].check;
        const size_t used = strlen(label.text);
        if (!i || strcmp(check, report->failures[i - 1].check) != 0)
            snprintf(label.text + used, sizeof label.text - used, "%s%s", i ? ", " : "", check);
    }
    return label;
}

static int by_subject(const void *left, const void *right) {
    const rq_failure *a = left, *b = right;
    int order = strcmp(a->check, b->check);
    if (!order && strcmp(a->check, "min-sqnr") == 0)
        order = rq_largest_first(-a->value, -b->value);
    return order ? order : strverscmp(a->message, b->message);
}

void rq_report_sort(rq_report *report) {
    if (report->failure_count)
        qsort(report->failures, report->failure_count, sizeof(rq_failure), by_subject);
}

static int by_tensor(const void *key, const void *entry) {
    const rq_tensor *a = key, *b = ((const rq_tensor_error *)entry)->tensor;
    return (a > b) - (a < b);
}

rq_tensor_error *rq_report_find(const rq_report *report, const rq_tensor *tensor) {
    return bsearch(tensor, report->tensors, report->tensor_count, sizeof *report->tensors,
                   by_tensor);
}
