#include "base/isa.h"

#include <stdlib.h>
#include <string.h>

const char *rq_isa_name(rq_isa isa) {
    static const char *const names[RQ_ISA_COUNT] = {"scalar", "avx2", "avx512"};
    return names[isa];
}

static rq_isa detect(void) {
#ifdef __x86_64__
    /* Every CPU with AVX2 and FMA has F16C, which not every compiler can ask for. */
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma"))
        return RQ_ISA_SCALAR;
    if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") ||
        !__builtin_cpu_supports("avx512vl"))
        return RQ_ISA_AVX2;
    return RQ_ISA_AVX512;
#else
    return RQ_ISA_SCALAR;
#endif
}

bool rq_isa_has_vnni(void) {
#ifdef __x86_64__
    return __builtin_cpu_supports("avx512vnni");
#else
    return false;
#endif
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
           rq_fail_usage(error, "REQUANT_ISA must be scalar, avx2 or avx512");
}
