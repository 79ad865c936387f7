/* tokenizer.json's regular expressions are written for Oniguruma, and run here on PCRE2. */
#pragma once

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include "base/error.h"

/* Refuses syntax that may mean something else to PCRE2. Free the result with pcre2_code_free. */
pcre2_code *rq_pattern_compile(const char *pattern, rq_error *error);

/* Sets the message for one of PCRE2's error codes, and is false. */
bool rq_pattern_fail(int code, rq_error *error);
