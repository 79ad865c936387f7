/* A function that can fail returns false or NULL, and fills in its last argument. */
#pragma once

#include "requant.h"

#define RQ_PRINTF(format_at) __attribute__((format(printf, format_at, (format_at) + 1)))

RQ_PRINTF(3) void rq_error_set(rq_error *error, rq_status status, const char *format, ...);

/* Puts "<text>: " before the message, for a caller that knows the file or the tensor. */
RQ_PRINTF(2) void rq_error_prefix(rq_error *error, const char *format, ...);

/* Sets "<path>: cannot <action>: <the reason in errno>". */
void rq_error_set_errno(rq_error *error, const char *path, const char *action);

/* A function rather than a literal, so that the macros below also stand alone as statements. */
static inline bool rq_false(void) {
    return false;
}

/* Each is false, for `return rq_fail(...)`. */
#define rq_fail(error, ...) (rq_error_set(error, RQ_BAD_INPUT, __VA_ARGS__), rq_false())
#define rq_fail_usage(error, ...) (rq_error_set(error, RQ_BAD_USAGE, __VA_ARGS__), rq_false())
#define rq_fail_errno(error, path, action) (rq_error_set_errno(error, path, action), rq_false())
#define rq_fail_in(error, ...) (rq_error_prefix(error, __VA_ARGS__), rq_false())
#define rq_fail_memory(error) rq_fail(error, "out of memory")
