/* Tells whether a source is still the one that was converted. */
#pragma once

#include "convert/plan.h"
#include "convert/transcode.h"

/* A tensor's fingerprint is the sum of these over its bands as the source stores them, so
 * converting takes it on the way, in any order. */
uint64_t rq_band_fingerprint(const rq_band *band, const rq_window *window);

/* Of a run of the plan's tensors, from what converting left in their origins. */
uint64_t rq_plan_fingerprint(const rq_plan *plan, size_t first, size_t count);

/* The same, from reading the source. `feeds` is NULL, or says how converting reads each of the
 * plan's tensors. */
bool rq_source_fingerprint(const rq_plan *plan, const rq_feed *feeds, size_t first, size_t count,
                           rq_progress *progress, uint64_t *fingerprint, rq_error *error);

/* A hash of the paths of the source and its adapters, and of the sizes and times of the files
 * beside them. While that stays the same, so do the fingerprints. */
bool rq_source_stamp(const rq_checkpoint *source, uint64_t *stamp, rq_error *error);
