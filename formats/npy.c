#include "formats/npy.h"

#include <string.h>

bool rq_npy_begin(rq_output *output, const char *path, rq_dtype dtype, const rq_shape *shape,
                  rq_error *error) {
    /* The magic, version 1.0, and the length of a description that pads the header to 256 bytes. */
    enum { LENGTH = 246 };
    static const unsigned char preamble[] = {0x93, 'N', 'U', 'M', 'P', 'Y', 1, 0, LENGTH, 0};
    const rq_label list = rq_shape_label(shape);
    char description[2 * LENGTH];
    snprintf(description, sizeof description,
             "{'descr': '<f%u', 'fortran_order': False, 'shape': (%.*s%s)}",
             rq_dtype_bits(dtype) / 8, (int)strlen(list.text) - 2, list.text + 1,
             shape->rank == 1 ? "," : "");

    if (!rq_output_begin(output, path, "\x93NUMPY", error))
        return false;
    fwrite(preamble, 1, sizeof preamble, output->file);
    fprintf(output->file, "%-*s\n", LENGTH - 1, description);
    return true;
}
