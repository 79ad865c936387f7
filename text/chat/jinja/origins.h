/* Where each byte of a run's text came from. No byte changes or is freed during a run, so origins
 * are kept by address, and a part of a string has its own for nothing. Zero is the template. */
#pragma once

#include "text/chat/jinja/run.h"
#include "text/tokenizer/unicode.h"

uint8_t rq_origin_get(rq_jinja *run, const char *byte);
/* For text that has just been written. */
void rq_origin_set(rq_jinja *run, rq_string text, uint8_t origin);
/* Copies the bytes with their origins, and returns `to`. */
char *rq_copy_text(rq_jinja *run, char *to, rq_string text);
/* Writes one for each byte, over zeros. */
void rq_origins_read(rq_jinja *run, rq_string text, uint8_t *origins);
