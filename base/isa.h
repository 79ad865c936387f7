/* Which instruction set's kernels run. */
#pragma once

#include "base/error.h"

/* The files in a simd/ folder are compiled once for each instruction set, and suffix their names
 * with it. RQ_DECLARE_SIMD declares such a function, and RQ_VARIANTS lists its variants in the
 * order of rq_isa. The CPU back end alone has one more, for a dot product of bytes. */
#if defined(__x86_64__)
typedef enum rq_isa {
    RQ_ISA_SCALAR,
    RQ_ISA_AVX2,   /* with FMA and F16C */
    RQ_ISA_AVX512, /* F, BW, DQ and VL */
    RQ_ISA_COUNT,
} rq_isa;
#define RQ_DECLARE_SIMD(type, name) type name##_avx2, name##_avx512
#define RQ_VARIANTS(reference, name) \
    { reference, name##_avx2, name##_avx512 }
#define RQ_BYTE_DOT_VARIANT(name) name##_vnni
#elif defined(__aarch64__)
typedef enum rq_isa { RQ_ISA_SCALAR, RQ_ISA_NEON, RQ_ISA_COUNT } rq_isa;
#define RQ_DECLARE_SIMD(type, name) type name##_neon
#define RQ_VARIANTS(reference, name) \
    { reference, name##_neon }
#define RQ_BYTE_DOT_VARIANT(name) name##_dotprod
#else
typedef enum rq_isa { RQ_ISA_SCALAR, RQ_ISA_COUNT } rq_isa;
#define RQ_DECLARE_SIMD(type, name) type name##_unused
#define RQ_VARIANTS(reference, name) \
    { reference }
#endif

/* The best that this CPU has, capped by the environment's REQUANT_ISA. */
rq_isa rq_isa_best(void);

/* Whether this CPU adds that dot product to `isa`: VNNI to AVX-512, or SDOT to NEON. */
bool rq_isa_has_byte_dot(rq_isa isa);

/* Fails if REQUANT_ISA is set to a name that rq_isa_best would ignore. */
bool rq_isa_check_environment(rq_error *error);

const char *rq_isa_name(rq_isa isa);
