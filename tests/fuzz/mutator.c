/* cJSON is a system library and shows libFuzzer no coverage, so few blind mutations of a document
 * get past it. Half of the time, this swaps one number or string for another value instead. */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/arith.h"
#include "tests/fuzz/target.h"

/* clang-format off */
static const char *const values[] = {
    "0", "1", "2", "3", "4", "7", "8", "16", "31", "32", "33", "64", "128", "255", "256", "513",
    "1024", "4096", "65536", "1048576", "1073741824", "2147483647", "2147483648", "4294967296",
    "281474976710656", "9007199254740992", "-1", "0.5", "1e-300", "1e300", "Infinity", "NaN",
    "true", "false", "null", "[]", "{}", "[0]", "[[1]]", "\"\"", "\"\\u0000\"", "\"..\"",
};
/* clang-format on */

struct span {
    size_t start, size;
};

/* The first number, or string without an escape, that starts after `at`. */
static struct span next_value(const uint8_t *data, size_t size, size_t at) {
    for (at++; at < size; at++) {
        if (!data[at - 1] || !strchr(":,[{ \t", data[at - 1]))
            continue;
        size_t end = at;
        while (end < size && isdigit(data[end]))
            end++;
        const uint8_t *quote = data[at] == '"' ? memchr(data + at + 1, '"', size - at - 1) : NULL;
        if (quote || end > at)
            return (struct span){at, (quote ? (size_t)(quote + 1 - data) : end) - at};
    }
    return (struct span){0};
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed) {
    const struct span old = next_value(data, size, (size_t)rand_r(&seed) % (size + 1));
    const struct span other = next_value(data, size, (size_t)rand_r(&seed) % (size + 1));
    char value[128] = {0};
    if (rand_r(&seed) % 2)
        memcpy(value, data + other.start, rq_min(other.size, sizeof value - 1));
    else
        stpcpy(value, values[(size_t)rand_r(&seed) % RQ_COUNT(values)]);
    const size_t length = strlen(value), rest = size - old.start - old.size;
    if (rand_r(&seed) % 2 || !old.size || old.start + length + rest > max_size)
        return LLVMFuzzerMutate(data, size, max_size);
    memmove(data + old.start + length, data + old.start + old.size, rest);
    mempcpy(data + old.start, value, length);
    return old.start + length + rest;
}
