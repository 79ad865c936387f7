#include "formats/npy.h"

#include <string.h>

#include "base/text.h"

/* The magic, version 1.0, and the length of a description that pads the header to 256 bytes. */
enum { LENGTH = 246 };
static const unsigned char preamble[] = {0x93, 'N', 'U', 'M', 'P', 'Y', 1, 0, LENGTH, 0};

/* The format has no place for a writer's name, so our mark is this length, with a description that
 * ends in ")}". NumPy would pad the same array's header to 128 bytes, and end it in "), }". */
static bool is_ours(const char *opening) {
    const char *description = opening + sizeof preamble;
    return memcmp(opening, preamble, sizeof preamble) == 0 &&
           rq_starts_with(description, "{'descr': '<f") && memmem(description, LENGTH, ")}  ", 4);
}

bool rq_npy_begin(rq_output *output, const char *path, rq_dtype dtype, const rq_shape *shape,
                  rq_error *error) {
    const rq_label list = rq_shape_label(shape);
    char description[2 * LENGTH];
    snprintf(description, sizeof description,
             "{'descr': '<f%u', 'fortran_order': False, 'shape': (%.*s%s)}",
             rq_dtype_bits(dtype) / 8, (int)strlen(list.text) - 2, list.text + 1,
             shape->rank == 1 ? "," : "");

    if (!rq_output_create(output, path, is_ours, error))
        return false;
    fwrite(preamble, 1, sizeof preamble, output->file);
    fprintf(output->file, "%-*s\n", LENGTH - 1, description);
    return true;
}
