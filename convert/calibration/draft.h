/* GOING: all of it is in quantized.h. */
#pragma once

#include "convert/calibration/moments.h"
#include "convert/calibration/quantized.h"

typedef rq_quantized rq_draft;
#define rq_draft_begin rq_quantize
#define rq_drafts_calibrate rq_calibrate
#define rq_drafts_can_improve rq_can_improve
