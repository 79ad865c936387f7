/* The few conversion rules that buy the most accuracy for their bytes. */
#pragma once

#include "verify/report.h"

/* Fills in the advice of `report->model` from its ranking, best buy first. No two rules name the
 * same tensor. They add at most a tenth to the model's size, unless the best buy alone is more. */
bool rq_advise(rq_report *report, rq_error *error);
