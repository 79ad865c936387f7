#include "convert/searching.h"

#include <time.h>

#include "base/threads.h"
#include "convert/evidence/duration.h"
#include "quant/trellis/search.h"
#include "runtime/corpus.h"

static bool is_searched(const rq_planned_file *file, size_t i) {
    const rq_encoding encoding = file->tensors[i].encoding;
    return rq_encoding_is_rotated(encoding) && !file->origins[i].kept &&
           !rq_encoding_equal(encoding, file->origins[i].tensor->encoding);
}

bool rq_plan_has_trellis(const rq_plan *plan) {
    for (size_t i = 0; i < plan->tensor_count; i++)
        if (rq_encoding_is_rotated(plan->tensors[i].encoding))
            return true;
    return false;
}

static double thread_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

/* The search takes as long whatever the values are. Its first round only touches the memory. */
static double time_stream(const rq_trellis *trellis) {
    const size_t count = rq_isa_best() == RQ_ISA_SCALAR ? 1 : RQ_SEARCHED;
    rq_arena arena = {0};
    rq_search *search = rq_arena_buffer(&arena, 1, rq_search_bytes(trellis), &(rq_error){0});
    double seconds = 0;
    for (int round = 0; search && round < 2; round++) {
        const double started = thread_seconds();
        rq_search_rings(trellis, search, count, rq_isa_best());
        seconds = thread_seconds() - started;
    }
    rq_arena_free(&arena);
    return seconds / (double)count;
}

double rq_search_seconds(const rq_planned_file *file, rq_search_rates *rates) {
    double seconds = 0;
    for (size_t i = 0; i < file->count; i++) {
        if (!is_searched(file, i))
            continue;
        const rq_listed_tensor *tensor = &file->tensors[i];
        const rq_trellis *trellis = tensor->encoding.codec->trellis;
        const uint64_t streams = rq_part_bytes(tensor->encoding, 0, &tensor->shape) /
                                 (rq_stream_words(trellis->bits) * sizeof(uint32_t));
        if (rates->seconds[trellis->bits] == 0)
            rates->seconds[trellis->bits] = time_stream(trellis);
        seconds += (double)streams * rates->seconds[trellis->bits];
    }
    return seconds / (double)rq_threads();
}

void rq_announce_search(const rq_plan *plan, double seconds, const rq_observer *observer) {
    enum { WORTH_A_WORD = 1 };
    if (plan->gpu || seconds < WORTH_A_WORD)
        return;
    rq_model *model =
        plan->corpus ? rq_model_open(plan->source, plan->corpus->window, &(rq_error){0}) : NULL;
    if (model)
        rq_note(observer, "the search for trellis codes will take about %s, and calibration %s",
                rq_duration_label(seconds).text,
                rq_duration_label(rq_calibration_seconds(model, plan->corpus->tokens.count)).text);
    else
        rq_note(observer, "the search for trellis codes will take about %s",
                rq_duration_label(seconds).text);
    rq_model_close(model);
}

const rq_quantized *rq_search_on_device(const rq_planned_file *file, const rq_algebra *algebra,
                                        bool *unsound, rq_arena *arena, rq_error *error) {
    rq_quantized *all = rq_arena_alloc(arena, file->count, sizeof *all, error);
    for (size_t i = 0; all && i < file->count; i++)
        if (is_searched(file, i) &&
            !(rq_quantize(&all[i], file->origins[i].tensor, file->tensors[i].encoding, 0, RQ_SEARCH,
                          arena, error) &&
              rq_finish_quantizing(&all[i], algebra, error))) {
            *unsound = all[i].unsound;
            return NULL;
        }
    return all;
}
