#include "formats/npy.h"

#include <stdio.h>

bool rq_npy_write(const char *path, const float *values, size_t rows, size_t cols,
                  rq_error *error) {
    /* The magic, version 1.0, and the length of a description that pads the header to 128 bytes. */
    enum { DESCRIPTION_BYTES = 118 };
    static const unsigned char preamble[] = {0x93, 'N', 'U', 'M', 'P', 'Y', 1, 0, DESCRIPTION_BYTES,
                                             0};
    char description[DESCRIPTION_BYTES];
    snprintf(description, sizeof description,
             "{'descr': '<f4', 'fortran_order': False, 'shape': (%zu, %zu), }", rows, cols);

    FILE *file = fopen(path, "wbe");
    if (!file)
        return rq_fail_errno(error, path, "create");
    fwrite(preamble, 1, sizeof preamble, file);
    fprintf(file, "%-*s\n", DESCRIPTION_BYTES - 1, description);
    fwrite(values, sizeof *values, rows * cols, file);
    const bool failed = ferror(file);
    return (fclose(file) == 0 && !failed) || rq_fail_errno(error, path, "write");
}
