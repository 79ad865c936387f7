#include "tools/summary.h"

#include <math.h>

/* Spreads are taken about each call's own mean and then merged, so that no digits cancel. */
void cli_summarize(cli_summary *summary, const float *values, size_t count) {
    const double before = (double)(summary->count - summary->not_finite);
    double finite = 0, sum = 0, squares = 0;
    float min = INFINITY, max = -INFINITY;
    for (size_t i = 0; i < count; i++)
        if (isfinite(values[i])) {
            finite++;
            sum += values[i];
            summary->zeros += values[i] == 0;
            min = values[i] < min ? values[i] : min;
            max = values[i] > max ? values[i] : max;
        }
    summary->count += count;
    summary->not_finite += count - (size_t)finite;
    if (!finite)
        return;
    const double mean = sum / finite, shift = mean - summary->mean, total = before + finite;
    for (size_t i = 0; i < count; i++)
        if (isfinite(values[i]))
            squares += (values[i] - mean) * (values[i] - mean);
    squares += before * (summary->deviation * summary->deviation + shift * shift * finite / total);
    summary->deviation = sqrt(squares / total);
    summary->mean += shift * finite / total;
    summary->min = before ? fmin(summary->min, min) : min;
    summary->max = before ? fmax(summary->max, max) : max;
}
