/* The files of this folder are compiled for x86-64 alone, with the flags of all these units. */
#pragma once

#include "base/units.h"

extern const rq_units rq_avx512_f32, rq_avx512_bf16;

/* On what rq_avx512_bf16 has packed. */
rq_panel_product rq_amx_multiply;
