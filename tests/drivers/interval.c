/* interval COUNT: reads samples of COUNT windows, each as three doubles: its positions and two
 * models' mean KL. Writes each sample's difference and bounds, likewise. */
#include <stdio.h>
#include <stdlib.h>

#include "verify/interval.h"

int main(int argc, char **argv) {
    const size_t count = argc == 2 ? strtoull(argv[1], NULL, 10) : 0;
    rq_window_error *first = count ? calloc(2 * count, sizeof *first) : NULL;
    if (!first)
        return 2;
    rq_window_error *second = first + count;
    double given[3];
    for (size_t i = 0; fread(given, sizeof given, 1, stdin); i = (i + 1) % count) {
        first[i] = (rq_window_error){(size_t)given[0], given[1]};
        second[i] = (rq_window_error){(size_t)given[0], given[2]};
        if (i + 1 == count) {
            const rq_interval found = rq_paired_interval(first, second, count);
            fwrite(&found, sizeof found, 1, stdout);
        }
    }
    free(first);
    return 0;
}
