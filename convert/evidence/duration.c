#include "convert/evidence/duration.h"

#include <math.h>
#include <stdio.h>

#include "base/threads.h"
#include "runtime/effort.h"

/* Of a thread, in a second: work as runtime/effort.h counts it, and bytes read from memory, which
 * no more than a few threads get at once. */
static const double work_rate = 8e10, memory_rate = 1e10, memory_threads = 6;
/* Calibration costs about so many passes for each token, and so much work for each weight. */
static const double passes = 5, weight_work = 900, weight_products = 3;

static double pass_work(const rq_model *model) {
    double work = 0;
    for (size_t layer = 0; layer < model->architecture.layers; layer++)
        work += rq_token_work(&model->architecture, layer, RQ_BOTH_BLOCKS, model->context);
    return work;
}

static double seconds_of(double work) {
    return work / work_rate / (double)rq_threads();
}

double rq_writing_seconds(const rq_model *model, uint64_t bytes, size_t tokens, size_t batch) {
    const rq_architecture *a = &model->architecture;
    const double reading = (double)bytes * (double)rq_ceil_div(tokens, batch);
    const double token_work = pass_work(model) + (double)(a->hidden * a->candidates);
    return fmax(reading / memory_rate / fmin((double)rq_threads(), memory_threads),
                seconds_of((double)tokens * token_work));
}

double rq_calibration_seconds(const rq_model *model, size_t tokens) {
    const double each = weight_work + weight_products * (double)model->architecture.hidden;
    return seconds_of(passes * (double)tokens * pass_work(model) +
                      each * (double)rq_checkpoint_parameters(model->checkpoint));
}

rq_label rq_duration_label(double seconds) {
    rq_label label;
    if (seconds < 90)
        snprintf(label.text, sizeof label.text, "%.0f seconds", 5 * ceil(seconds / 5));
    else if (seconds < 90 * 60)
        snprintf(label.text, sizeof label.text, "%.0f minutes", ceil(seconds / 60));
    else
        snprintf(label.text, sizeof label.text, "%.1f hours", seconds / 3600);
    return label;
}
