#include "runtime/coverage.h"

#include "formats/names.h"
#include "model/family.h"
#include "runtime/model.h"

/* As an embedding model or a classifier does, in a family that otherwise runs. */
static bool lacks_head(const rq_checkpoint *checkpoint) {
    if (rq_checkpoint_find_tied(checkpoint, RQ_HEAD_NAME) ||
        rq_checkpoint_find_logical(checkpoint, RQ_PARTIAL_HEAD_NAME))
        return false;
    rq_model *model = rq_model_open(checkpoint, 0, &(rq_error){0});
    const bool runs = model;
    rq_model_close(model);
    return !runs;
}

bool rq_needs_transformers(const rq_checkpoint *checkpoint) {
    rq_architecture architecture;
    /* A GGUF of an unknown architecture keeps names that transformers cannot place. */
    if (!rq_config_architecture(checkpoint->config) ||
        rq_checkpoint_find_logical(checkpoint, "token_embd.weight"))
        return false;
    return !rq_architecture_read(&architecture, checkpoint->config, &(rq_error){0}) ||
           lacks_head(checkpoint);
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
