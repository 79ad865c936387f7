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
        failure.message = rq_arena_printf(&report->arena, error, "%s", message);
        ok = failures && failure.message;
        if (ok) {
            failures[report->failure_count++] = failure;
            report->failures = failures;
        }
    }
    return ok;
}

static int by_subject(const void *left, const void *right) {
    const rq_failure *a = left, *b = right;
    const int order = strcmp(a->check, b->check);
    return order ? order : strverscmp(a->message, b->message);
}

void rq_report_sort(rq_report *report) {
    if (report->failure_count)
        qsort(report->failures, report->failure_count, sizeof(rq_failure), by_subject);
}
