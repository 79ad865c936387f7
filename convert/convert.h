/* Carries out a plan: writes the converted directory and moves it into place. */
#pragma once

#include "convert/plan.h"

/* On failure the destination is as it was. */
bool rq_convert(const rq_plan *plan, const char *destination, bool force,
                const rq_observer *observer, rq_error *error);
