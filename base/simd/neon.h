/* vector.h on NEON. avx512.h says what each operation does. */
#pragma once

#include <arm_neon.h>

/* The build says which, since a compiler's default target may already have the dot product. */
#ifdef RQ_DOTPROD
#define RQ_SIMD(name) name##_dotprod
#else
#define RQ_SIMD(name) name##_neon
#endif
#define RQ_SIMD_ISA RQ_ISA_NEON
enum { LANES = 4, SHORT_LANES = 2 * LANES, REGISTERS = 32 };

typedef float32x4_t vf;
typedef float64x2_t vd;
typedef int32x4_t vi;
typedef uint16x4_t vh;
typedef uint16_t vs __attribute__((vector_size(4 * LANES), may_alias));

/* In the low bytes of a vector. Nothing past them is read. */
static inline uint8x8_t load_bytes(const void *from, size_t count) {
    uint32_t word = 0;
    memcpy(&word, from, count);
    return vreinterpret_u8_u32(vdup_n_u32(word));
}

/* clang-format off */
static inline vf vf_splat(float x) { return vdupq_n_f32(x); }
static inline vf vf_load(const float *from) { return vld1q_f32(from); }
static inline void vf_store(float *to, vf x) { vst1q_f32(to, x); }
static inline vf vf_fma(vf a, vf b, vf c) { return vfmaq_f32(c, a, b); }
static inline vf vf_abs(vf x) { return vabsq_f32(x); }
static inline vf vf_round(vf x) { return vrndnq_f32(x); }
static inline vf vf_ceil(vf x) { return vrndpq_f32(x); }
static inline vf vf_from_int(vi x) { return vcvtq_f32_s32(x); }
static inline float vf_sum(vf x) { return vaddvq_f32(x); }
static inline float vf_largest(vf x) { return vmaxvq_f32(x); }

static inline vi vi_splat(int32_t x) { return vdupq_n_s32(x); }
static inline vi vi_load(const void *from) { return (vi)vld1q_u8(from); }
static inline vi vi_round(vf x) { return vcvtnq_s32_f32(x); }
static inline vi vi_max(vi a, vi b) { return vmaxq_s32(a, b); }
static inline vi vi_from_u16(vh x) { return (vi)vmovl_u16(x); }
static inline vh vh_load_i8(const void *from) { return (vh)vget_low_s16(vmovl_s8((int8x8_t)load_bytes(from, LANES))); }
static inline vi vi_load_i8(const void *from) { return vmovl_s16((int16x4_t)vh_load_i8(from)); }
static inline vi vi_load_u8(const void *from) { return vi_from_u16(vget_low_u16(vmovl_u8(load_bytes(from, LANES)))); }

static inline vf vf_widen(vh x) { return vcvt_f32_f16((float16x4_t)x); }
static inline vh vf_narrow(vf x) { return (vh)vcvt_f16_f32(x); }
static inline vf vf_load_bf16(const void *from) { return (vf)vshll_n_u16((vh)vld1_u8(from), 16); }

static inline vs vs_load_i8(const void *from) { return (vs)vmovl_s8(vld1_s8(from)); }
static inline vs vs_splat(uint16_t x) { return (vs)vdupq_n_u16(x); }
static inline vs vs_min(vs a, vs b) { return (vs)vminq_u16((uint16x8_t)a, (uint16x8_t)b); }
static inline vs vs_add_saturating(vs a, vs b) { return (vs)vqaddq_u16((uint16x8_t)a, (uint16x8_t)b); }
static inline void vs_store_low_bytes(void *to, vs x) { vst1_u8(to, vmovn_u16((uint16x8_t)x)); }

static inline vd vd_low(vf x) { return vcvt_f64_f32(vget_low_f32(x)); }
static inline vd vd_high(vf x) { return vcvt_high_f64_f32(x); }
static inline vd vd_fma(vd a, vd b, vd c) { return vfmaq_f64(c, a, b); }
/* clang-format on */

static inline vf vf_if_less(vf a, vf b, vf then, vf otherwise) {
    return vbslq_f32(vcltq_f32(a, b), then, otherwise);
}

/* NEON's own minimum and maximum treat NaN and −0 in other ways, which would change bytes. */
static inline vf vf_min(vf a, vf b) {
    return vf_if_less(a, b, a, b);
}

static inline vf vf_max(vf a, vf b) {
    return vf_if_less(b, a, a, b);
}

static inline unsigned vf_negative_lanes(vf x) {
    return vaddvq_u32(vcltzq_f32(x) & (uint32x4_t){1, 2, 4, 8});
}

static inline vf vf_negate_lanes(vf x, unsigned lanes) {
    const vi signs = vshlq_s32(vi_splat((int32_t)lanes), (vi){31, 30, 29, 28}) & INT32_MIN;
    return (vf)((vi)x ^ signs);
}

static inline void vi_store_low_bytes(void *to, vi x) {
    const uint8x8_t bytes = vqtbl1_u8((uint8x16_t)x, (uint8x8_t){0, 4, 8, 12});
    memcpy(to, &bytes, LANES);
}

static inline vi vi_load_nibbles(const void *from) {
    const vi word = vdupq_lane_s32((int32x2_t)load_bytes(from, LANES / 2), 0);
    return vshlq_s32(word, (vi){0, -4, -8, -12}) & 15;
}

static inline void vi_store_nibbles(void *to, vi x) {
    const int32_t word = vaddvq_s32(vshlq_s32(x, (vi){0, 4, 8, 12}));
    memcpy(to, &word, LANES / 2);
}

static inline vf vf_look_up(const float table[16], vi index) {
    const uint8x16x4_t bytes = vld1q_u8_x4((const uint8_t *)table);
    return (vf)vqtbl4q_u8(bytes, (uint8x16_t)(index * 0x04040404 + 0x03020100));
}

static inline void look_up_16_bytes(int8_t *codes, const int8_t table[16]) {
    vst1q_s8(codes, vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)vld1q_s8(codes)));
}

static inline vi vi_look_up_bytes(vi codes, const int8_t table[16]) {
    return (vi)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)codes);
}

enum { DOT_I8_BIAS = 0 };
static inline vi vi_dot_i8(vi sums, vi codes, vi inputs) {
    const int8x16_t a = (int8x16_t)codes, b = (int8x16_t)inputs;
#ifdef RQ_DOTPROD
    return vdotq_s32(sums, a, b);
#else
    /* No input is −128, so a pair of products fits 16 bits. */
    return vpadalq_s16(sums,
                       vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
#endif
}

static inline vi vi_dot_u6(vi sums, vi codes, vi inputs) {
    return vi_dot_i8(sums, codes, inputs);
}

static inline vi vi_dot_u4(vi sums, vi codes, vi inputs) {
    return vi_dot_i8(sums, codes, inputs);
}

static inline vi vi_finish_u4(vi sums) {
    return sums;
}

static inline void vf_transpose(vf rows[LANES]) {
    const float32x4x2_t even = vzipq_f32(rows[0], rows[2]), odd = vzipq_f32(rows[1], rows[3]);
    for (size_t half = 0; half < 2; half++) {
        rows[2 * half] = vzip1q_f32(even.val[half], odd.val[half]);
        rows[2 * half + 1] = vzip2q_f32(even.val[half], odd.val[half]);
    }
}
