/* The models that we do not run, and that the Python package can run in transformers. */
#pragma once

#include "formats/checkpoint.h"

/* Whether its family or a setting does not run here, or it has no head. Transformers may lack it
 * too. */
bool rq_needs_transformers(const rq_checkpoint *checkpoint);

/* For such a model, ends the message with the package's command. It returns false. */
bool rq_fail_naming_transformers(const rq_checkpoint *checkpoint, const char *command,
                                 rq_error *error);
