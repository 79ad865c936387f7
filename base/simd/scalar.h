/* vector.h's floats in plain C, one lane wide, for a kernel that is its own reference. avx512.h
 * says what each operation does. */
#pragma once

#include "base/half.h"

enum { LANES = 1 };

typedef float vf __attribute__((vector_size(4)));
typedef int32_t vi __attribute__((vector_size(4)));
typedef uint16_t vh __attribute__((vector_size(2)));

/* clang-format off */
static inline vf vf_splat(float x) { return (vf){x}; }
static inline vf vf_load(const float *from) { return (vf){*from}; }
static inline void vf_store(float *to, vf x) { *to = x[0]; }
static inline vf vf_fma(vf a, vf b, vf c) { return (vf){fmaf(a[0], b[0], c[0])}; }
static inline vf vf_if_less(vf a, vf b, vf then, vf otherwise) { return a[0] < b[0] ? then : otherwise; }
static inline vf vf_min(vf a, vf b) { return vf_if_less(a, b, a, b); }
static inline vf vf_max(vf a, vf b) { return vf_if_less(b, a, a, b); }
static inline vf vf_abs(vf x) { return (vf){fabsf(x[0])}; }
static inline vf vf_round(vf x) { return (vf){rintf(x[0])}; }
static inline vf vf_ceil(vf x) { return (vf){ceilf(x[0])}; }
static inline vf vf_look_up(const float table[16], vi index) { return (vf){table[index[0]]}; }
static inline void vf_transpose(vf rows[LANES]) { (void)rows; }

static inline vi vi_round(vf x) { return (vi){(int32_t)rintf(x[0])}; }
static inline void vi_store_low_bytes(void *to, vi x) { *(uint8_t *)to = (uint8_t)x[0]; }

static inline vh vh_load_i8(const void *from) { return (vh){(uint16_t)*(const int8_t *)from}; }
static inline vf vf_widen(vh x) { return (vf){rq_f16_to_float(x[0])}; }
static inline vh vf_narrow(vf x) { return (vh){rq_float_to_f16(x[0])}; }
/* clang-format on */
