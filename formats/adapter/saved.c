/* The tensors that an adapter holds whole: modules_to_save, trained biases, and embeddings that
 * were resized. Each takes the place of the base's. */
#include <string.h>

#include "formats/adapter/merging.h"
#include "formats/names.h"
#include "formats/view.h"

/* PEFT's wrappers put a part into a name. Under the first two lies the base's own tensor, which a
 * tied head shares, and which a trained copy then hides. */
static const char *const wrappers[] = {".base_layer.", ".original_module.", ".modules_to_save."};

static bool is_base_own(const rq_tensor *saved) {
    return strstr(saved->name, wrappers[0]) || strstr(saved->name, wrappers[1]);
}

static char *unwrapped(const char *name, rq_arena *arena, rq_error *error) {
    char *copy = rq_arena_strdup(arena, name, error);
    for (size_t i = 0; copy && i < RQ_COUNT(wrappers); i++)
        for (char *at; (at = strstr(copy, wrappers[i]));) {
            const char *rest = at + strlen(wrappers[i]) - 1;
            memmove(at, rest, strlen(rest) + 1);
        }
    return copy;
}

static void replace(rq_tensor *tensor, rq_tensor saved) {
    saved.name = tensor->name;
    saved.stored = tensor->stored;
    *tensor = saved;
}

/* Whether it is an embedding, a head or a head's bias with another number of tokens. */
static bool resizes(const rq_merging *work, const rq_tensor *tensor, const rq_tensor *saved) {
    rq_shape resized = tensor->shape;
    resized.dims[0] = saved->shape.dims[0];
    return (rq_role_of(tensor) == RQ_EMBEDDING || strcmp(tensor->name, "lm_head.bias") == 0) &&
           (tensor->shape.dims[0] == work->vocabulary || work->new_vocabulary) &&
           saved->shape.dims[0] != tensor->shape.dims[0] && rq_shape_count(&resized) &&
           rq_shape_equal(&resized, &saved->shape);
}

/* A loaded model holds most matrices as its files do, and the shape tells of the others. */
static bool lies_transposed(const rq_parameter *parameter, const rq_tensor *saved) {
    const rq_tensor wanted = {.shape = parameter->shape};
    return parameter->pieces->tensor->stored.transposed && rq_can_transpose(saved) &&
           rq_tensor_rows(saved) == rq_tensor_cols(&wanted);
}

static bool replace_experts(rq_merging *work, const rq_parameter *parameter, const rq_tensor *saved,
                            rq_error *error) {
    for (size_t i = 0; i < parameter->count; i++) {
        const rq_piece_of_base *piece = &parameter->pieces[i];
        if (piece->matrix) /* a stack is replaced whole, at its first */
            continue;
        rq_tensor part =
            piece->tensor->shape.rank == 3 ? *saved : rq_tensor_matrix(saved, piece->expert);
        if (!rq_view_slice(&part, piece->first_row, rq_tensor_rows(piece->tensor),
                           &work->base->arena, error))
            return false;
        replace(piece->tensor, part);
    }
    return true;
}

static bool take(rq_merging *work, rq_tensor saved, bool shared, rq_transposer **transposer,
                 rq_error *error) {
    const char *name = unwrapped(saved.name, &work->arena, error);
    rq_parameter parameter;
    if (!name || !rq_require_parameter(work, &parameter, name, &saved, &work->arena, error))
        return false;
    rq_tensor *tensor = parameter.pieces->tensor;
    if (!rq_note_change(work, tensor, error) ||
        (lies_transposed(&parameter, &saved) &&
         !rq_view_transposed(&saved, transposer, &work->base->arena, error)))
        return false;

    if (rq_dtype_is_code(saved.encoding.option) ||
        rq_encoding_is_real(saved.encoding) != rq_encoding_is_real(tensor->encoding))
        return rq_fail(error, "%s: %s is %s, which cannot replace the base's values",
                       rq_tensor_path(&saved), saved.name, rq_tensor_label(&saved).text);
    if (resizes(work, tensor, &saved))
        work->new_vocabulary = saved.shape.dims[0];
    else if (!rq_shape_equal(&saved.shape, &parameter.shape))
        return rq_fail(error, "%s: %s is %s, and %s in %s", rq_tensor_path(&saved), saved.name,
                       rq_shape_label(&saved.shape).text, rq_shape_label(&parameter.shape).text,
                       work->base->path);
    if (parameter.is_stack)
        return replace_experts(work, &parameter, &saved, error);
    if (tensor->shape.rank != saved.shape.rank)
        return rq_fail(error, "%s: %s would replace one expert of a stack, which does not merge",
                       rq_tensor_path(&saved), saved.name);

    replace(tensor, saved);
    if (shared && work->tied && (tensor == work->embedding || tensor == work->head))
        replace(tensor == work->head ? work->embedding : work->head, saved);
    return true;
}

/* With a LoRA on only one of the two, PEFT saves only that one's new rows. */
static bool check_resized_together(const rq_merging *work, rq_error *error) {
    for (size_t i = 0; work->new_vocabulary && i < work->base->tensor_count; i++) {
        const rq_tensor *tensor = &work->base->tensors[i];
        if (rq_role_of(tensor) == RQ_EMBEDDING && tensor->shape.dims[0] == work->vocabulary)
            return rq_fail(error,
                           "%s: it has %zu tokens, but leaves %s with %zu; save that whole too, as "
                           "modules_to_save does",
                           work->adapter.folder.path, (size_t)work->new_vocabulary, tensor->name,
                           (size_t)work->vocabulary);
    }
    return true;
}

bool rq_take_saved_tensors(rq_merging *work, rq_error *error) {
    const rq_checkpoint *folder = &work->adapter.folder;
    const bool keeps_tie =
        cJSON_IsTrue(rq_json_get(work->adapter.settings.json, "ensure_weight_tying"));
    rq_transposer *transposer = NULL;
    for (int copies = 0; copies <= 1; copies++)
        for (size_t i = 0; i < folder->tensor_count; i++) {
            const rq_tensor *saved = &folder->tensors[i];
            if (strstr(saved->name, ".lora_") || is_base_own(saved) == copies)
                continue;
            if (!take(work, *saved, !copies || keeps_tie, &transposer, error))
                return false;
            work->used[i] = true;
        }
    return check_resized_together(work, error);
}
