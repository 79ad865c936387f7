/* The public interface, on a safetensors file spelt out byte by byte. */
#include <requant.h>

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "tests/unit.h"

static const char header[] =
    "{\"model.language_model.cube\":{\"dtype\":\"F32\",\"shape\":[2,3,2],\"data_offsets\":[0,48]},"
    "\"half\":{\"dtype\":\"F16\",\"shape\":[2],\"data_offsets\":[48,52]},"
    "\"scalar\":{\"dtype\":\"BF16\",\"shape\":[],\"data_offsets\":[52,54]}}";
static const float cube[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11};
static const uint16_t halves[] = {0x3c00, 0xc100, 0x3fc0}; /* f16 1 and -2.5, bf16 1.5 */

static char directory[32], path[64];

static int open_checkpoint(void **state) {
    snprintf(directory, sizeof directory, "/tmp/requant-XXXXXX");
    assert_non_null(mkdtemp(directory));
    snprintf(path, sizeof path, "%s/model.safetensors", directory);
    FILE *file = fopen(path, "wb");
    assert_non_null(file);
    const uint64_t length = sizeof header - 1;
    fwrite(&length, sizeof length, 1, file);
    fwrite(header, length, 1, file);
    fwrite(cube, sizeof cube, 1, file);
    fwrite(halves, sizeof halves, 1, file);
    assert_int_equal(fclose(file), 0);
    *state = rq_checkpoint_open(directory, &(rq_error){0});
    return !*state;
}

static int close_checkpoint(void **state) {
    rq_checkpoint_close(*state);
    return unlink(path) || rmdir(directory);
}

static const rq_tensor *find(void **state, const char *name) {
    return rq_checkpoint_find(*state, name, &(rq_error){0});
}

static void assert_rows(const rq_tensor *tensor, uint64_t first, uint64_t count,
                        const float *expected, size_t values) {
    float actual[RQ_COUNT(cube) + 1];
    actual[values] = 99;
    assert_true(rq_tensor_read(tensor, first, count, actual, &(rq_error){0}));
    assert_memory_equal(actual, expected, values * sizeof *actual);
    assert_true(actual[values] == 99);
}

static void tensors_are_found_by_index_and_logical_name(void **state) {
    assert_int_equal(rq_checkpoint_tensor_count(*state), 3);
    for (size_t i = 0; i < 3; i++) {
        const rq_tensor *tensor = rq_checkpoint_tensor(*state, i);
        assert_ptr_equal(find(state, rq_tensor_name(tensor)), tensor);
    }
    assert_non_null(find(state, "model.cube"));
    assert_null(find(state, "model.cub"));
    assert_null(rq_checkpoint_tensor(*state, 3));
    assert_null(rq_checkpoint_tensor(*state, SIZE_MAX));
}

static void rows_are_numbered_through_the_leading_axes(void **state) {
    const rq_tensor *tensor = find(state, "model.cube");
    const uint64_t *dims, expected[] = {2, 3, 2};
    assert_int_equal(rq_tensor_shape(tensor, &dims), 3);
    assert_memory_equal(dims, expected, sizeof expected);
    for (uint64_t first = 0; first <= 6; first++)
        for (uint64_t count = 0; first + count <= 6; count++)
            assert_rows(tensor, first, count, cube + 2 * first, 2 * count);
}

static void a_vector_and_a_scalar_are_one_row(void **state) {
    const rq_tensor *scalar = find(state, "scalar");
    const uint64_t *dims;
    assert_int_equal(rq_tensor_shape(scalar, &dims), 0);
    assert_rows(scalar, 0, 1, (float[]){1.5f}, 1);
    assert_rows(find(state, "half"), 0, 1, (float[]){1, -2.5f}, 2);
}

static void rows_past_the_end_are_refused(void **state) {
    static const uint64_t ranges[][2] = {{0, 7}, {6, 1}, {7, 0}, {1, UINT64_MAX}, {UINT64_MAX, 2}};
    const rq_tensor *tensor = find(state, "model.cube");
    for (size_t i = 0; i < RQ_COUNT(ranges); i++) {
        rq_error error = {0};
        assert_false(rq_tensor_read(tensor, ranges[i][0], ranges[i][1], (float[2]){0}, &error));
        assert_int_equal(error.status, RQ_BAD_USAGE);
        assert_non_null(strstr(error.message, "model.cube"));
    }
}

static void threads_read_at_once(void **state) {
    const rq_tensor *tensor = find(state, "model.cube");
    int wrong = 0;
#pragma omp parallel for num_threads(4) reduction(+ : wrong)
    for (size_t i = 0; i < 6000; i++) {
        float row[2];
        wrong +=
            !rq_tensor_read(tensor, i % 6, 1, row, &(rq_error){0}) || row[0] != cube[i % 6 * 2];
    }
    assert_int_equal(wrong, 0);
}

static void a_file_that_shrinks_is_an_error(void **state) {
    assert_int_equal(truncate(path, 8 + sizeof header), 0);
    rq_error error = {0};
    assert_false(rq_tensor_read(find(state, "half"), 0, 1, (float[2]){0}, &error));
    assert_int_equal(error.status, RQ_BAD_INPUT);
    assert_non_null(strstr(error.message, path));
}

static void a_missing_path_is_named(void **state) {
    (void)state;
    char missing[64];
    snprintf(missing, sizeof missing, "%s/nowhere", directory);
    rq_error error = {0};
    assert_null(rq_checkpoint_open(missing, &error));
    assert_int_equal(error.status, RQ_BAD_INPUT);
    assert_non_null(strstr(error.message, missing));
    rq_checkpoint_close(NULL);
}

static void the_version_is_the_builds(void **state) {
    (void)state;
    assert_string_equal(rq_version(), RQ_VERSION);
}

#define WITH_CHECKPOINT(test) \
    cmocka_unit_test_setup_teardown(test, open_checkpoint, close_checkpoint)

int main(void) {
    const struct CMUnitTest tests[] = {
        WITH_CHECKPOINT(tensors_are_found_by_index_and_logical_name),
        WITH_CHECKPOINT(rows_are_numbered_through_the_leading_axes),
        WITH_CHECKPOINT(a_vector_and_a_scalar_are_one_row),
        WITH_CHECKPOINT(rows_past_the_end_are_refused),
        WITH_CHECKPOINT(threads_read_at_once),
        WITH_CHECKPOINT(a_file_that_shrinks_is_an_error),
        WITH_CHECKPOINT(a_missing_path_is_named),
        cmocka_unit_test(the_version_is_the_builds),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
