/* Stands in for libFuzzer's main: runs each file that is named, and prints its name first. */
#include <stdio.h>

#include "base/file.h"
#include "tests/fuzz/target.h"

int main(int argc, char **argv) {
    LLVMFuzzerInitialize(&argc, &argv);
    for (int i = 1; i < argc; i++) {
        if (*argv[i] == '-')
            continue;
        fprintf(stderr, "%s\n", argv[i]);
        rq_arena arena = {0};
        rq_error error;
        size_t size;
        const char *data = rq_read_whole(&arena, argv[i], SIZE_MAX, &size, &error);
        if (data)
            LLVMFuzzerTestOneInput((const uint8_t *)data, size);
        rq_arena_free(&arena);
        if (!data)
            return RQ_BAD_INPUT;
    }
    return RQ_OK;
}
