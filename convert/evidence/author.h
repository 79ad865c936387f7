/* Has a model write windows of text, in batches. The genres take turns by window, and a window is
 * one sequence: whenever a text in it ends, loops or has run its length, the next start follows. */
#pragma once

#include "runtime/model.h"
#include "text/tokenizer/tokenizer.h"

/* Opens the int8 copy, says how long it will take, fills `text` and frees all again. `gpu` may be
 * NULL. The same arguments give the same text. */
bool rq_write_text(rq_tokens text, size_t window, const rq_checkpoint *source,
                   const rq_backend *gpu, const rq_observer *observer, rq_error *error);

/* About how long that takes on the CPU, with the model's context as the window. */
double rq_forecast_writing(const rq_model *model, size_t tokens);
