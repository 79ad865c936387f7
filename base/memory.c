#include "base/memory.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "base/arith.h"
#include "base/text.h"

/* The number after `key` on a line of a kernel's file, or SIZE_MAX. */
static size_t number_in(const char *path, const char *key, size_t unit) {
    FILE *file = fopen(path, "re");
    size_t number = SIZE_MAX;
    char line[256], *end;
    while (file && fgets(line, sizeof line, file))
        if (rq_starts_with(line, key)) {
            const size_t value = strtoull(line + strlen(key), &end, 10);
            number = end > line + strlen(key) ? value * unit : number;
        }
    if (file)
        fclose(file);
    return number;
}

uint64_t rq_available_memory(void) {
    size_t least = number_in("/proc/meminfo", "MemAvailable:", 1024);
    least = rq_min(least, number_in("/sys/fs/cgroup/memory.max", "", 1));
    least = rq_min(least, number_in("/sys/fs/cgroup/memory/memory.limit_in_bytes", "", 1));
    struct rlimit limit;
    const size_t mapped = number_in("/proc/self/status", "VmSize:", 1024);
    if (getrlimit(RLIMIT_AS, &limit) == 0 && mapped < limit.rlim_cur)
        least = rq_min(least, limit.rlim_cur - mapped);
    return least;
}
