/* A GGUF has Llama 3's rope scaling as a tensor of divisors. Other engines want its settings. */
#pragma once

#include "convert/export/config.h"

/* Does nothing where the source has no such tensor, and refuses one that no settings give. */
bool rq_restore_llama3(rq_config_edit *edit, const rq_checkpoint *source, rq_error *error);
