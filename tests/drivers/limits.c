/* Usage: limits ROOT
 *
 * Prints the processors and the bytes that the control groups under ROOT allow, or -1 for any. */
#include <stdio.h>

#include "base/cgroup.h"

int main(int argc, char **argv) {
    if (argc != 2)
        return 2;
    printf("%ld %ld\n", (long)rq_cgroup_processors(argv[1]), (long)rq_cgroup_memory(argv[1]));
    return 0;
}
