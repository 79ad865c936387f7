/* Usage: decode MODEL OUT
 *
 * Reads every tensor through the public interface. Its values go to OUT as f32, and its name and
 * shape to a line of standard output. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include <requant.h>

/* Odd, so that reads start and end inside blocks of rows. */
enum { ROWS_AT_ONCE = 37 };

static bool decode(const rq_tensor *tensor, FILE *out, rq_error *error) {
    const uint64_t *dims;
    const int rank = rq_tensor_shape(tensor, &dims);
    uint64_t rows = 1, cols = 1;
    printf("%s", rq_tensor_name(tensor));
    for (int axis = 0; axis < rank; axis++) {
        printf("\t%" PRIu64, dims[axis]);
        rows *= cols;
        cols = dims[axis];
    }
    printf("\n");
    if (!cols)
        return true;

    float *values = calloc(ROWS_AT_ONCE * cols, sizeof *values);
    bool ok = values;
    for (uint64_t row = 0; ok && row < rows; row += ROWS_AT_ONCE) {
        const uint64_t count = rows - row < ROWS_AT_ONCE ? rows - row : ROWS_AT_ONCE;
        ok = rq_tensor_read(tensor, row, count, values, error) &&
             fwrite(values, cols * sizeof *values, count, out) == count;
    }
    free(values);
    return ok;
}

int main(int argc, char **argv) {
    FILE *out = argc == 3 ? fopen(argv[2], "wb") : NULL;
    if (!out)
        return RQ_BAD_USAGE;
    rq_error error = {RQ_BAD_INPUT, "out of memory or disk"};
    rq_checkpoint *checkpoint = rq_checkpoint_open(argv[1], &error);
    bool ok = checkpoint;
    for (size_t i = 0; ok && i < rq_checkpoint_tensor_count(checkpoint); i++)
        ok = decode(rq_checkpoint_tensor(checkpoint, i), out, &error);
    rq_checkpoint_close(checkpoint);
    if (fclose(out) == 0 && ok)
        return RQ_OK;
    fprintf(stderr, "%s\n", error.message);
    return error.status;
}
