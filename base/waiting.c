#include "base/waiting.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/arith.h"
#include "base/observer.h"

/* A few times what it costs to sleep and be woken. */
static const double spin_seconds = 100e-6;

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static bool changes_soon(rq_awaited *awaited, uint32_t seen) {
    enum { SPINS_A_READING = 64 };
    for (double deadline = 0;;) {
        for (int spin = 0; spin < SPINS_A_READING; spin++, relax())
            if (atomic_load(&awaited->value) != seen)
                return true;
        if (!deadline)
            deadline = rq_now() + spin_seconds;
        else if (rq_now() > deadline)
            return false;
    }
}

uint32_t rq_await_change(rq_awaited *awaited, uint32_t seen) {
    uint32_t value;
    while ((value = atomic_load(&awaited->value)) == seen)
        if (!changes_soon(awaited, seen)) {
            awaited->sleepers++;
            syscall(SYS_futex, &awaited->value, FUTEX_WAIT_PRIVATE, seen, NULL);
            awaited->sleepers--;
        }
    return value;
}

void rq_await(rq_awaited *awaited, uint32_t wanted) {
    for (uint32_t value = atomic_load(&awaited->value); value != wanted;)
        value = rq_await_change(awaited, value);
}

void rq_wake(rq_awaited *awaited, uint32_t count) {
    if (atomic_load(&awaited->sleepers))
        syscall(SYS_futex, &awaited->value, FUTEX_WAKE_PRIVATE, (int)rq_min(count, INT32_MAX));
}
