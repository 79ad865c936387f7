/* Preloaded, it makes every clock that of the process's own work. A program of one thread then
 * times itself as if it had the processor to itself, though not the caches or the memory. */
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *now) {
    (void)clock;
    return (int)syscall(SYS_clock_gettime, CLOCK_PROCESS_CPUTIME_ID, now);
}
