#include "runtime/coverage.h"

#include "formats/names.h"
#include "formats/usual.h"
#include "model/families/others/traits.h"
#include "model/family.h"
#include "runtime/model.h"

/* Early GGUFs have a tensor for each expert, and those keep their names. */
bool rq_has_other_layout(const rq_checkpoint *checkpoint) {
    bool has_experts = false, has_stacks = false;
    for (size_t i = 0; i < checkpoint->tensor_count; i++) {
        const rq_tensor *tensor = &checkpoint->tensors[i];
        has_experts |= rq_role_of(tensor) == RQ_EXPERT ||
                       rq_matches_any(tensor->name, RQ_PATTERNS("blk.*.ffn_up.0.weight"));
        has_stacks |= tensor->module == RQ_EXPERTS_UP || tensor->module == RQ_EXPERTS_GATE_UP;
    }
    return (has_experts && !has_stacks) || rq_find_foreign_tensor(checkpoint);
}

/* As an embedding model or a classifier does, in a family that otherwise runs. */
static bool lacks_head(const rq_checkpoint *checkpoint) {
    return !rq_checkpoint_find_tied(checkpoint, RQ_HEAD_NAME) &&
           !rq_checkpoint_find_logical(checkpoint, RQ_PARTIAL_HEAD_NAME);
}

static bool runs(const rq_checkpoint *checkpoint) {
    rq_model *model = rq_model_open(checkpoint, 0, &(rq_error){0});
    const bool opened = model;
    rq_model_close(model);
    return opened;
}

bool rq_needs_transformers(const rq_checkpoint *checkpoint) {
    rq_architecture architecture;
    /* A GGUF of an unknown architecture keeps names that transformers cannot place. */
    if (!rq_config_architecture(checkpoint->config) ||
        rq_checkpoint_find_logical(checkpoint, "token_embd.weight"))
        return false;
    return !rq_architecture_read(&architecture, checkpoint->config, &(rq_error){0}) ||
           ((lacks_head(checkpoint) || rq_has_other_layout(checkpoint)) && !runs(checkpoint));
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
