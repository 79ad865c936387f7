#include "base/cgroup.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/arith.h"

/* A controller's files lie in the one hierarchy of version 2, or in its own of version 1. */
struct controller {
    const char *name;
    size_t (*limit)(const char *group, int version);
};

static FILE *open_in(const char *directory, const char *name) {
    char path[PATH_MAX];
    return snprintf(path, sizeof path, "%s/%s", directory, name) < PATH_MAX ? fopen(path, "re")
                                                                            : NULL;
}

/* One of the numbers on a file's line. Zero stands for "max", -1 and a missing file. */
static size_t number_in(const char *group, const char *name, int position) {
    FILE *file = open_in(group, name);
    char line[64] = "", *next = line;
    if (file && !fgets(line, sizeof line, file))
        *line = '\0';
    if (file)
        fclose(file);
    long long number = 0;
    for (int i = 0; i <= position; i++)
        number = strtoll(next, &next, 10);
    return number > 0 ? (size_t)number : 0;
}

static size_t processors_of(const char *group, int version) {
    const size_t quota = number_in(group, version == 2 ? "cpu.max" : "cpu.cfs_quota_us", 0);
    const size_t period =
        version == 2 ? number_in(group, "cpu.max", 1) : number_in(group, "cpu.cfs_period_us", 0);
    return quota && period ? rq_ceil_div(quota, period) : SIZE_MAX;
}

static size_t memory_of(const char *group, int version) {
    const size_t bytes = number_in(group, version == 2 ? "memory.max" : "memory.limit_in_bytes", 0);
    return bytes ? bytes : SIZE_MAX;
}

/* A container may see its own group at the top of the hierarchy, and none of the path above it. */
static size_t least_along(const char *root, struct controller controller, int version,
                          const char *path) {
    char group[PATH_MAX];
    const int size = snprintf(group, sizeof group, "%s/sys/fs/cgroup/%s%s", root,
                              version == 1 ? controller.name : "", path);
    if (size >= PATH_MAX)
        return SIZE_MAX;
    size_t least = controller.limit(group, version);
    for (char *below = group + size - strlen(path), *slash; (slash = strrchr(below, '/'));) {
        *slash = '\0';
        least = rq_min(least, controller.limit(group, version));
    }
    return least;
}

/* Each line is NUMBER:CONTROLLER,...:PATH, and version 2's names no controller. */
static size_t least_limit(const char *root, struct controller controller) {
    FILE *file = open_in(root, "proc/self/cgroup");
    size_t least = SIZE_MAX;
    for (char line[PATH_MAX]; file && fgets(line, sizeof line, file);) {
        char *rest = line;
        strsep(&rest, ":");
        char *names = strsep(&rest, ":");
        const char *path = strsep(&rest, "\n");
        if (path && !*names)
            least = rq_min(least, least_along(root, controller, 2, path));
        while (path && names)
            if (strcmp(strsep(&names, ","), controller.name) == 0)
                least = rq_min(least, least_along(root, controller, 1, path));
    }
    if (file)
        fclose(file);
    return least;
}

size_t rq_cgroup_processors(const char *root) {
    return least_limit(root, (struct controller){"cpu", processors_of});
}

size_t rq_cgroup_memory(const char *root) {
    return least_limit(root, (struct controller){"memory", memory_of});
}
