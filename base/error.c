#include "base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void rq_error_set(rq_error *error, rq_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    error->status = status;
}

void rq_error_prefix(rq_error *error, const char *format, ...) {
    const rq_error cause = *error;
    char prefix[sizeof error->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(prefix, sizeof prefix, format, arguments);
    va_end(arguments);
    rq_error_set(error, cause.status, "%s: %s", prefix, cause.message);
}

void rq_error_set_errno(rq_error *error, const char *path, const char *action) {
    char reason[128];
    rq_error_set(error, RQ_BAD_INPUT, "%s: cannot %s: %s", path, action,
                 strerror_r(errno, reason, sizeof reason));
}
