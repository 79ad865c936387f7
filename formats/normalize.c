#include "formats/normalize.h"

#include <string.h>

#include "formats/names.h"
#include "formats/orientation.h"
#include "formats/usual.h"
#include "model/family.h"

/* What a base model, saved without a head, has before its names. NULL for any other model. */
static const char *bare_prefix(const rq_checkpoint *checkpoint) {
    if (rq_checkpoint_find_logical(checkpoint, RQ_EMBEDDING_NAME))
        return NULL;
    if (rq_checkpoint_find_logical(checkpoint, "embed_tokens.weight"))
        return "";
    return rq_checkpoint_find_logical(checkpoint, "language_model.embed_tokens.weight")
               ? "language_model."
               : NULL;
}

static bool restore_prefix(rq_checkpoint *checkpoint, rq_error *error) {
    static const char *const language[] = {"layers.*", "embed_tokens.*", "norm.*", NULL};
    const char *prefix = bare_prefix(checkpoint);
    if (!prefix)
        return true;
    for (size_t i = 0; i < checkpoint->tensor_count; i++) {
        rq_tensor *tensor = &checkpoint->tensors[i];
        if (!rq_starts_with(tensor->name, prefix))
            continue;
        const char *rest = tensor->name + strlen(prefix);
        if ((*prefix || rq_matches_any(rest, language)) &&
            !(tensor->name = rq_arena_printf(&checkpoint->arena, error, "model.%s", rest)))
            return false;
    }
    return rq_checkpoint_sort(checkpoint, error);
}

static void assign_modules(rq_checkpoint *checkpoint) {
    const rq_family *family = rq_family_of(checkpoint->config);
    for (size_t i = 0; family && i < checkpoint->tensor_count; i++) {
        rq_tensor *tensor = &checkpoint->tensors[i];
        tensor->module = rq_parse_name(family->naming, tensor->name).module;
    }
}

bool rq_checkpoint_normalize(rq_checkpoint *checkpoint, rq_error *error) {
    if (!rq_assume_usual_storage(checkpoint, error) || !restore_prefix(checkpoint, error))
        return false;
    assign_modules(checkpoint);
    return rq_orient(checkpoint, error);
}
