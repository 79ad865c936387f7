/* Which instruction set's kernels run. */
#pragma once

#include "base/error.h"

typedef enum rq_isa {
    RQ_ISA_SCALAR,
    RQ_ISA_AVX2,   /* with FMA and F16C */
    RQ_ISA_AVX512, /* F, BW, DQ and VL */
    RQ_ISA_COUNT,
} rq_isa;

/* The best that this CPU has, capped by the environment's REQUANT_ISA. */
rq_isa rq_isa_best(void);

/* Only the CPU back end has a variant for it, which takes the place of its AVX-512 one. */
bool rq_isa_has_vnni(void);

/* Fails if REQUANT_ISA is set to a name that rq_isa_best would ignore. */
bool rq_isa_check_environment(rq_error *error);

const char *rq_isa_name(rq_isa isa);

/* The files in a simd/ folder are compiled once for each instruction set, and suffix their names
 * with it. These declare such a function, and list its variants in the order of rq_isa. */
#ifdef __x86_64__
#define RQ_DECLARE_SIMD(type, name) type name##_avx2, name##_avx512
#define RQ_VARIANTS(reference, name) \
    { reference, name##_avx2, name##_avx512 }
#else
#define RQ_DECLARE_SIMD(type, name) type name##_unused
#define RQ_VARIANTS(reference, name) \
    { reference }
#endif
