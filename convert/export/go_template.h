/* A chat's form as a template in Go's language, which is the one that every Ollama runs. */
#pragma once

#include <stdio.h>

#include "convert/export/chat_form.h"

/* Writes it in ASCII, with never two quotes in a row. With `is_dated`, today's date in the form
 * becomes that of each prompt. */
void rq_write_go_template(FILE *out, const rq_chat_form *form, bool is_dated);
