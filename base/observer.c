#include "base/observer.h"

#include <stdarg.h>
#include <stdio.h>
#include <time.h>

rq_progress rq_progress_begin(const rq_observer *observer, const char *stage, uint64_t total) {
    if (observer && observer->progress)
        observer->progress(observer->context, stage, 0, total);
    return (rq_progress){observer, stage, total, 0, PTHREAD_MUTEX_INITIALIZER};
}

bool rq_progress_add(rq_progress *progress, uint64_t bytes, rq_error *error) {
    const rq_observer *observer = progress->observer;
    if (observer && observer->progress) {
        pthread_mutex_lock(&progress->lock);
        progress->done += bytes;
        observer->progress(observer->context, progress->stage, progress->done, progress->total);
        pthread_mutex_unlock(&progress->lock);
    }
    return rq_proceed(observer, error);
}

bool rq_proceed(const rq_observer *observer, rq_error *error) {
    if (!observer || !observer->cancelled || !observer->cancelled(observer->context))
        return true;
    rq_error_set(error, RQ_CANCELLED, "cancelled");
    return false;
}

static void say(void (*listener)(void *, const char *), void *context, const char *format,
                va_list arguments) {
    char message[2048];
    vsnprintf(message, sizeof message, format, arguments);
    listener(context, message);
}

void rq_warn(const rq_observer *observer, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    if (observer && observer->warning)
        say(observer->warning, observer->context, format, arguments);
    va_end(arguments);
}

void rq_note(const rq_observer *observer, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    if (observer && observer->note)
        say(observer->note, observer->context, format, arguments);
    va_end(arguments);
}

double rq_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}
