/* A chat's form as a template in Go's language, which is the one that every Ollama runs. */
#pragma once

#include <stdio.h>

#include "text/chat/form.h"

/* Writes it in ASCII, with never two quotes in a row. Today's date in a dated form
 * becomes that of each prompt. */
void rq_write_go_template(FILE *out, const rq_chat_form *form);
