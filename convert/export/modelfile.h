/* An Ollama Modelfile for a GGUF: NAME.Modelfile, beside NAME.gguf. */
#pragma once

#include "base/observer.h"

/* Before the work: refuses a file that is in the way. Without `force`, that is any but an empty one
 * or one of ours that nobody has edited. */
bool rq_modelfile_check(const char *gguf_path, bool force, rq_error *error);

/* Takes all that it says from the finished GGUF. */
bool rq_modelfile_write(const char *gguf_path, bool force, const rq_observer *observer,
                        rq_error *error);
