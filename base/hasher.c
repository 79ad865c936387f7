#include "base/hasher.h"

#include <string.h>
#include <xxhash.h>

/* The constants of XXH3's specification. */
const uint8_t rq_xxh3_secret[] = {
    0xB8, 0xFE, 0x6C, 0x39, 0x23, 0xA4, 0x4B, 0xBE, 0x7C, 0x01, 0x81, 0x2C, 0xF7, 0x21, 0xAD, 0x1C,
    0xDE, 0xD4, 0x6D, 0xE9, 0x83, 0x90, 0x97, 0xDB, 0x72, 0x40, 0xA4, 0xA4, 0xB7, 0xB3, 0x67, 0x1F,
    0xCB, 0x79, 0xE6, 0x4E, 0xCC, 0xC0, 0xE5, 0x78, 0x82, 0x5A, 0xD0, 0x7D, 0xCC, 0xFF, 0x72, 0x21,
    0xB8, 0x08, 0x46, 0x74, 0xF7, 0x43, 0x24, 0x8E, 0xE0, 0x35, 0x90, 0xE6, 0x81, 0x3A, 0x26, 0x4C,
    0x3C, 0x28, 0x52, 0xBB, 0x91, 0xC3, 0x00, 0xCB, 0x88, 0xD0, 0x65, 0x8B, 0x1B, 0x53, 0x2E, 0xA3,
    0x71, 0x64, 0x48, 0x97, 0xA2, 0x0D, 0xF9, 0x4E, 0x38, 0x19, 0xEF, 0x46, 0xA9, 0xDE, 0xAC, 0xD8,
    0xA8, 0xFA, 0x76, 0x3F, 0xE3, 0x9C, 0x34, 0x3F, 0xF9, 0xDC, 0xBB, 0xC7, 0xC7, 0x0B, 0x4F, 0x1D,
    0x8A, 0x51, 0xE0, 0x4B, 0xCD, 0xB4, 0x59, 0x31, 0xC8, 0x9F, 0x7E, 0xC9, 0xD9, 0x78, 0x73, 0x64,
    0xEA, 0xC5, 0xAC, 0x83, 0x34, 0xD3, 0xEB, 0xC3, 0xC5, 0x81, 0xA0, 0xFF, 0xFA, 0x13, 0x63, 0xEB,
    0x17, 0x0D, 0xDD, 0x51, 0xB7, 0xF0, 0xDA, 0x49, 0xD3, 0x16, 0x55, 0x26, 0x29, 0xD4, 0x68, 0x9E,
    0x2B, 0x16, 0xBE, 0x58, 0x7D, 0x47, 0xA1, 0xFC, 0x8F, 0xF8, 0xB8, 0xD1, 0x7A, 0xD0, 0x31, 0xCE,
    0x45, 0xCB, 0x3A, 0x8F, 0x95, 0x16, 0x04, 0x28, 0xAF, 0xD7, 0xFB, 0xCA, 0xBB, 0x4B, 0x40, 0x7E,
};
static const uint64_t first_sums[RQ_STRIPE_WORDS] = {
    0xC2B2AE3D,         0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9,
    0x85EBCA77C2B2AE63, 0x85EBCA77,         0x27D4EB2F165667C5, 0x9E3779B1,
};
static const uint64_t size_factor = 0x9E3779B185EBCA87, avalanche_factor = 0x165667919E3779F9;
enum { LAST_STRIPE_KEY = RQ_SCRAMBLE_KEY - 7, MERGE_KEY = 11 };

static uint64_t word_at(const uint8_t *bytes, size_t index) {
    uint64_t word;
    memcpy(&word, bytes + index * sizeof word, sizeof word);
    return word;
}

static void add_stripe(uint64_t *sums, const uint8_t *stripe, const uint8_t *key) {
    for (size_t i = 0; i < RQ_STRIPE_WORDS; i++) {
        const uint64_t keyed = word_at(stripe, i) ^ word_at(key, i);
        sums[i] += (keyed & UINT32_MAX) * (keyed >> 32) + word_at(stripe, i ^ 1);
    }
}

static void add_stripes(uint64_t sums[RQ_STRIPE_WORDS], const uint8_t *data, uint64_t first,
                        size_t count) {
    for (size_t done = 0; done < count; done++) {
        const size_t place = (first + done) % RQ_BLOCK_STRIPES;
        add_stripe(sums, data + done * RQ_STRIPE_BYTES, rq_xxh3_secret + 8 * place);
        for (size_t i = 0; place == RQ_BLOCK_STRIPES - 1 && i < RQ_STRIPE_WORDS; i++)
            sums[i] = (sums[i] ^ sums[i] >> 47 ^ word_at(rq_xxh3_secret + RQ_SCRAMBLE_KEY, i)) *
                      RQ_SCRAMBLE_FACTOR;
    }
}

static void take_stripes(rq_hasher *hasher, const uint8_t *data, size_t count) {
    static rq_stripes_kernel *const variants[RQ_ISA_COUNT] =
        RQ_VARIANTS(add_stripes, rq_add_stripes);
    if (!count)
        return;
    if (!hasher->stripes) {
        hasher->isa = rq_isa_best();
        memcpy(hasher->sums, first_sums, sizeof first_sums);
    }
    variants[hasher->isa](hasher->sums, data, hasher->stripes, count);
    hasher->stripes += count;
    memcpy(hasher->bytes, data + (count - 1) * RQ_STRIPE_BYTES, RQ_STRIPE_BYTES);
}

void rq_hasher_add(rq_hasher *hasher, const void *data, size_t size) {
    uint8_t *held = hasher->bytes + RQ_STRIPE_BYTES;
    const uint8_t *rest = data;
    if (hasher->held + size > RQ_HELD_BYTES) {
        const size_t filling = -hasher->held % RQ_STRIPE_BYTES;
        memcpy(held + hasher->held, rest, filling);
        take_stripes(hasher, held, (hasher->held + filling) / RQ_STRIPE_BYTES);
        hasher->held = 0;
        const size_t count = (size - filling - 1) / RQ_STRIPE_BYTES;
        take_stripes(hasher, rest + filling, count);
        rest += filling + count * RQ_STRIPE_BYTES;
        size -= filling + count * RQ_STRIPE_BYTES;
    }
    if (size)
        memcpy(held + hasher->held, rest, size);
    hasher->held += size;
}

uint64_t rq_hasher_digest(const rq_hasher *hasher) {
    const uint8_t *held = hasher->bytes + RQ_STRIPE_BYTES, *key = rq_xxh3_secret + MERGE_KEY;
    if (!hasher->stripes)
        return XXH3_64bits(held, hasher->held);
    uint64_t sums[RQ_STRIPE_WORDS];
    memcpy(sums, hasher->sums, sizeof sums);
    add_stripes(sums, held, hasher->stripes, (hasher->held - 1) / RQ_STRIPE_BYTES);
    add_stripe(sums, hasher->bytes + hasher->held, rq_xxh3_secret + LAST_STRIPE_KEY);

    uint64_t hash = (hasher->stripes * RQ_STRIPE_BYTES + hasher->held) * size_factor;
    for (size_t i = 0; i < RQ_STRIPE_WORDS; i += 2) {
        const __uint128_t product =
            (__uint128_t)(sums[i] ^ word_at(key, i)) * (sums[i + 1] ^ word_at(key, i + 1));
        hash += (uint64_t)product ^ (uint64_t)(product >> 64);
    }
    hash = (hash ^ hash >> 37) * avalanche_factor;
    return hash ^ hash >> 32;
}

uint64_t rq_hash_bytes(const void *data, size_t size) {
    rq_hasher hasher = {0};
    rq_hasher_add(&hasher, data, size);
    return rq_hasher_digest(&hasher);
}
