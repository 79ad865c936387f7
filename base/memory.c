#include "base/memory.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "base/arith.h"
#include "base/cgroup.h"
#include "base/text.h"

/* The bytes that a line of a kernel's file gives in KiB after `key`, or SIZE_MAX. */
static size_t bytes_in(const char *path, const char *key) {
    FILE *file = fopen(path, "re");
    size_t number = SIZE_MAX;
    char line[256], *end;
    while (file && fgets(line, sizeof line, file))
        if (rq_starts_with(line, key)) {
            const size_t value = strtoull(line + strlen(key), &end, 10);
            number = end > line + strlen(key) ? value * 1024 : number;
        }
    if (file)
        fclose(file);
    return number;
}

uint64_t rq_available_memory(void) {
    size_t least = bytes_in("/proc/meminfo", "MemAvailable:");
    least = rq_min(least, rq_cgroup_memory(""));
    struct rlimit limit;
    const size_t mapped = bytes_in("/proc/self/status", "VmSize:");
    if (getrlimit(RLIMIT_AS, &limit) == 0 && mapped < limit.rlim_cur)
        least = rq_min(least, limit.rlim_cur - mapped);
    return least;
}
