#include "base/isa.h"

#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>

#if defined(__x86_64__)
static const char *const names[RQ_ISA_COUNT] = {"scalar", "avx2", "avx512"};
static const char names_in_words[] = "scalar, avx2 or avx512";

static rq_isa detect(void) {
    /* Every CPU with AVX2 and FMA has F16C, which not every compiler can ask for. */
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma"))
        return RQ_ISA_SCALAR;
    if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") ||
        !__builtin_cpu_supports("avx512vl"))
        return RQ_ISA_AVX2;
    return RQ_ISA_AVX512;
}

bool rq_isa_has_byte_dot(rq_isa isa) {
    return isa == RQ_ISA_AVX512 && __builtin_cpu_supports("avx512vnni");
}
#elif defined(__aarch64__)
static const char *const names[RQ_ISA_COUNT] = {"scalar", "neon"};
static const char names_in_words[] = "scalar or neon";

static rq_isa detect(void) {
    return RQ_ISA_NEON;
}

bool rq_isa_has_byte_dot(rq_isa isa) {
    return isa == RQ_ISA_NEON && getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
}
#else
static const char *const names[RQ_ISA_COUNT] = {"scalar"};
static const char names_in_words[] = "scalar";

static rq_isa detect(void) {
    return RQ_ISA_SCALAR;
}
#endif

const char *rq_isa_name(rq_isa isa) {
    return names[isa];
}

/* RQ_ISA_COUNT for an unknown name. */
static rq_isa environment_cap(void) {
    const char *name = getenv("REQUANT_ISA");
    if (!name || !*name)
        return RQ_ISA_COUNT - 1;
    rq_isa isa = RQ_ISA_SCALAR;
    while (isa < RQ_ISA_COUNT && strcmp(name, rq_isa_name(isa)) != 0)
        isa++;
    return isa;
}

rq_isa rq_isa_best(void) {
    const rq_isa found = detect(), cap = environment_cap();
    return found < cap ? found : cap;
}

bool rq_isa_check_environment(rq_error *error) {
    return environment_cap() < RQ_ISA_COUNT ||
           rq_fail_usage(error, "REQUANT_ISA must be %s", names_in_words);
}
