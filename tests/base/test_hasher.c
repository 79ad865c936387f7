/* Our XXH3 against libxxhash's. */
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "base/arith.h"
#include "base/hasher.h"
#include "base/random.h"
#include "tests/unit.h"

enum { LONGEST = 3300 }; /* past three blocks */

static void check_size(const uint8_t *source, size_t size, rq_random *random) {
    uint8_t *data = memcpy(malloc(size + 1), source, size + 1); /* read from its second byte */
    const uint64_t expected = XXH3_64bits(data + 1, size);
    assert_true(rq_hash_bytes(data + 1, size) == expected);
    for (size_t longest = 3; longest < LONGEST; longest *= 9) {
        rq_hasher hasher = {0};
        for (size_t done = 0, piece; done < size; done += piece) {
            piece = rq_min(rq_random_bits(random) % longest, size - done);
            rq_hasher_add(&hasher, data + 1 + done, piece);
        }
        assert_true(rq_hasher_digest(&hasher) == expected);
    }
    free(data);
}

static void any_size_in_any_pieces_has_the_librarys_hash(void **state) {
    (void)state;
    rq_random random = {1};
    uint8_t source[LONGEST + 1];
    for (size_t i = 0; i < sizeof source; i++)
        source[i] = (uint8_t)rq_random_bits(&random);
    const rq_isa best = rq_isa_best();
    for (rq_isa isa = RQ_ISA_SCALAR; isa <= best; isa++) {
        setenv("REQUANT_ISA", rq_isa_name(isa), 1);
        for (size_t size = 0; size <= LONGEST; size++)
            check_size(source, size, &random);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_size_in_any_pieces_has_the_librarys_hash),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
