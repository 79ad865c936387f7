/* Statistics of values that arrive a few at a time. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* Starts zeroed. All but the first two fields cover only finite values. */
typedef struct cli_summary {
    uint64_t count, not_finite, zeros;
    double min, max, mean, deviation;
} cli_summary;

void cli_summarize(cli_summary *summary, const float *values, size_t count);
