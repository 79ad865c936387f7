/* The limits of a container: the least that the process's control groups, of either version, and
 * their ancestors allow. Each is SIZE_MAX where there is none. `root` comes before /proc and /sys,
 * and is "" outside tests. */
#pragma once

#include <stddef.h>

/* Its quota of time, rounded up to whole processors. */
size_t rq_cgroup_processors(const char *root);
size_t rq_cgroup_memory(const char *root);
