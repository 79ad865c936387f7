#include "runtime/coverage.h"

#include "model/architecture.h"
#include "model/family.h"

bool rq_needs_transformers(const rq_checkpoint *checkpoint) {
    rq_architecture architecture;
    /* A GGUF of an unknown architecture keeps names that transformers cannot place. */
    return rq_config_architecture(checkpoint->config) &&
           !rq_checkpoint_find_logical(checkpoint, "token_embd.weight") &&
           !rq_architecture_read(&architecture, checkpoint->config, &(rq_error){0});
}

bool rq_fail_naming_transformers(const rq_checkpoint *checkpoint, const char *command,
                                 rq_error *error) {
    const rq_error cause = *error;
    if (rq_needs_transformers(checkpoint))
        rq_error_set(error, cause.status,
                     "%s; if transformers loads it, install requant[torch] and run python -m "
                     "requant %s",
                     cause.message, command);
    return false;
}
