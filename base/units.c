/* Which units this processor has. */
#include "base/units.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/isa.h"
#include "base/x86/units.h"

static rq_units bf16_units;

/* Linux lets a process use the tiles only once it has asked for them. */
static bool obtain_amx(void) {
    enum { AMX_BF16 = 1 << 22, AMX_TILE = 1 << 24, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && edx & AMX_BF16 && edx & AMX_TILE &&
           syscall(SYS_arch_prctl, (long)REQUEST_PERMISSION, (long)TILE_DATA) == 0;
}

static void choose_bf16_units(void) {
    bf16_units = rq_avx512_bf16;
    if (obtain_amx())
        bf16_units.multiply = rq_amx_multiply;
}

const rq_units *rq_f32_units(void) {
    return rq_isa_best() == RQ_ISA_AVX512 ? &rq_avx512_f32 : NULL;
}

const rq_units *rq_bf16_units(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (!rq_f32_units() || !__builtin_cpu_supports("avx512bf16"))
        return NULL;
    pthread_once(&once, choose_bf16_units);
    return &bf16_units;
}

bool rq_has_amx(void) {
    return rq_bf16_units() && bf16_units.multiply == rq_amx_multiply;
}
#else
bool rq_has_amx(void) {
    return false;
}

const rq_units *rq_f32_units(void) {
    return NULL;
}

const rq_units *rq_bf16_units(void) {
    return NULL;
}
#endif
