/* libFuzzer's interface, which has no C header. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/arena.h"

/* NOLINTBEGIN(readability-identifier-naming) */
int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t max_size);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed);
/* NOLINTEND(readability-identifier-naming) */

/* Aborts unless it holds. */
void require(bool condition, const char *what);

/* The target of request.c. */
void use_request(const char *directory, rq_arena *arena);
