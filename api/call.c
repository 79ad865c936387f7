#include "api/call.h"

#include <locale.h>
#include <stdlib.h>
#include <string.h>

#include "base/isa.h"
#include "base/threads.h"
#include "runtime/backend.h"

/* Progress comes with each band, and a callback may have to wait for an interpreter's lock. */
static const double quiet_seconds = 0.05;

static bool parse_word(const rq_options *table, const char *word, rq_arena *arena,
                       rq_error *error) {
    const size_t size = strcspn(word, "=");
    const char *value = word[size] ? word + size + 1 : NULL;
    for (const rq_option *option = table->rows; option->name; option++) {
        if (strlen(option->name) != size || memcmp(option->name, word, size) != 0)
            continue;
        if (!value != !option->value)
            return rq_fail_usage(error, "--%s %s value", option->name,
                                 value ? "takes no" : "needs a");
        return rq_option_store(option, value, arena, error);
    }
    return rq_fail_usage(error, "unknown option '%.*s'", (int)size, word);
}

bool rq_options_parse(const rq_options *table, const char *const *words, rq_arena *arena,
                      rq_error *error) {
    /* The program's own locale may write a half as 0,5. */
    const locale_t plain = newlocale(LC_ALL_MASK, "C", NULL);
    if (!plain)
        return rq_fail_memory(error);
    const locale_t own = uselocale(plain);
    bool ok = true;
    for (; ok && words && *words; words++)
        ok = parse_word(table, *words, arena, error);
    uselocale(own);
    freelocale(plain);
    return ok;
}

bool rq_hardware_parse(rq_hardware *hardware, bool takes_device, rq_options table,
                       const char *const *words, rq_arena *arena, rq_error *error) {
    *hardware = (rq_hardware){.device = "auto"};
    if (takes_device)
        rq_options_add(&table, (rq_option){"device", "D", .text = &hardware->device});
    rq_options_add(&table, (rq_option){"threads", "N", .count = &hardware->threads, .min = 1,
                                       .max = RQ_MAX_THREADS});
    return rq_options_parse(&table, words, arena, error) &&
           rq_backend_check_name(hardware->device, error) && rq_isa_check_environment(error);
}

/* The caller holds the lock. */
static void tell(rq_call *call, rq_event event, const char *text) {
    if (!call->cancelled)
        call->cancelled = !call->callback(call->context, event, text, call->done, call->total);
    call->last_called = rq_now();
}

static void on_progress(void *context, const char *stage, uint64_t done, uint64_t total) {
    rq_call *call = context;
    pthread_mutex_lock(&call->lock);
    const bool is_news = stage != call->stage || done != call->done || total != call->total;
    call->stage = stage;
    call->done = done;
    call->total = total;
    if (is_news && (!done || done == total))
        tell(call, RQ_PROGRESS, stage);
    pthread_mutex_unlock(&call->lock);
}

static void on_warning(void *context, const char *message) {
    rq_call *call = context;
    rq_warnings_add(&call->warnings, message);
    if (!call->callback)
        return;
    pthread_mutex_lock(&call->lock);
    tell(call, RQ_WARNING, message);
    pthread_mutex_unlock(&call->lock);
}

/* Repeats the last figures where there are no new ones, since only the callback can cancel. */
static bool is_cancelled(void *context) {
    rq_call *call = context;
    pthread_mutex_lock(&call->lock);
    if (call->stage && rq_now() - call->last_called >= quiet_seconds)
        tell(call, RQ_PROGRESS, call->stage);
    const bool cancelled = call->cancelled;
    pthread_mutex_unlock(&call->lock);
    return cancelled;
}

void rq_call_begin(rq_call *call, uint64_t threads, rq_callback *callback, void *context) {
    rq_reserve_standard_streams();
    *call = (rq_call){.observer = {.warning = on_warning, .context = call},
                      .warnings = rq_no_warnings(),
                      .callback = callback,
                      .context = context,
                      .lock = PTHREAD_MUTEX_INITIALIZER,
                      .callers_threads = rq_set_threads(threads)};
    if (callback) {
        call->observer.progress = on_progress;
        call->observer.cancelled = is_cancelled;
    }
}

void rq_call_end(rq_call *call) {
    rq_set_threads(call->callers_threads);
    call->observer = (rq_observer){0};
    rq_warnings_free(&call->warnings);
}

void *rq_hand_over(const void *data, size_t size, rq_error *error) {
    char *copy = calloc(size + 1, 1);
    if (!copy)
        rq_fail_memory(error);
    return copy && size ? memcpy(copy, data, size) : copy;
}

char *rq_hand_over_json(rq_json_builder *json, rq_error *error) {
    rq_arena arena = {0};
    const char *text = rq_json_finish(json, false, &arena, error);
    char *copy = text ? rq_hand_over(text, strlen(text), error) : NULL;
    rq_arena_free(&arena);
    return copy;
}

void rq_free(void *memory) {
    free(memory);
}
