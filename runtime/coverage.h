/* The models that we do not run, and that the Python package can run in transformers. */
#pragma once

#include "formats/checkpoint.h"

/* Whether a quantizer or an engine has arranged some of its tensors in a way of its own, which its
 * family does not name. */
bool rq_has_other_layout(const rq_checkpoint *checkpoint);

/* Whether its family, a setting or its layout does not run here, or it has no head. Transformers
 * may lack it too. */
bool rq_needs_transformers(const rq_checkpoint *checkpoint);

/* For such a model, ends the message with the package's command. It returns false. */
bool rq_fail_naming_transformers(const rq_checkpoint *checkpoint, const char *command,
                                 rq_error *error);
