#include "base/observer.h"

#include <stdarg.h>
#include <stdio.h>
#include <time.h>

rq_progress rq_progress_begin(const rq_observer *observer, const char *stage, uint64_t total) {
    rq_progress progress = {observer, stage, total, 0};
    rq_progress_add(&progress, 0);
    return progress;
}

void rq_progress_add(rq_progress *progress, uint64_t bytes) {
    const rq_observer *observer = progress->observer;
    if (!observer || !observer->progress)
        return;
#pragma omp critical(rq_progress)
    {
        progress->done += bytes;
        observer->progress(observer->context, progress->stage, progress->done, progress->total);
    }
}

void rq_warn(const rq_observer *observer, const char *format, ...) {
    if (!observer || !observer->warning)
        return;
    char message[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    observer->warning(observer->context, message);
}

double rq_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}
