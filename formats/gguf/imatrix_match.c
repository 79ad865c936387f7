/* From an importance matrix's names and columns, which are llama.cpp's, to a checkpoint's. */
#include "formats/gguf/imatrix.h"
#include "formats/gguf/model.h"
#include "formats/names.h"

rq_gguf_model rq_gguf_model_for(const rq_checkpoint *source) {
    rq_gguf_model model = {.checkpoint = source};
    const rq_family *family = rq_family_of(source->config);
    if (!family || !family->gguf.architecture)
        return model;
    model.family = family;
    model.changes = family->gguf.changes;
    rq_architecture a;
    if (rq_architecture_read_structure(&a, source->config, &(rq_error){0})) {
        model.layers = a.layers;
        model.sizes = rq_gguf_sizes_of(&a);
    }
    return model;
}

/* llama.cpp has these as a matrix for each head, and so has sums for each. */
static bool is_by_head(const rq_tensor *tensor) {
    return tensor->module >= RQ_LATENT_UP && tensor->module <= RQ_LATENT_VALUES;
}

static bool check_size(const rq_imatrix *imatrix, rq_imatrix_entry *entry, const rq_tensor *tensor,
                       rq_error *error) {
    const size_t cols = rq_tensor_cols(tensor);
    const uint64_t values = rq_shape_count(&tensor->shape) / rq_max(rq_tensor_rows(tensor), 1);
    entry->heads = is_by_head(tensor) && values ? entry->values / values : 0;
    if (entry->values == values * rq_max(entry->heads, 1) &&
        (!entry->cols || entry->cols == cols || entry->heads > 1))
        return true;
    const rq_shape given = entry->cols ? (rq_shape){2, {entry->values / entry->cols, entry->cols}}
                                       : (rq_shape){1, {entry->values}};
    return rq_fail(error, "%s: it is another model's: its sums for %s are %s, but %s is %s",
                   imatrix->file.path, entry->name, rq_shape_label(&given).text, tensor->name,
                   rq_shape_label(&tensor->shape).text);
}

static bool find_order(const rq_gguf_model *model, rq_imatrix_entry *entry, rq_arena *arena,
                       rq_error *error) {
    uint32_t *order = rq_arena_alloc(arena, entry->cols, sizeof *order, error);
    entry->order = order;
    return order && (rq_gguf_order(RQ_GGUF_VALUE_COLUMNS, &model->sizes, entry->cols, order) ||
                     rq_fail(error, "%s: %s does not fit the heads in the config",
                             model->checkpoint->path, entry->name));
}

static bool match_entry(rq_imatrix *imatrix, const rq_gguf_model *model, rq_imatrix_entry *entry,
                        rq_arena *arena, rq_error *error) {
    const rq_checkpoint *source = imatrix->source;
    rq_gguf_found found;
    if (!rq_gguf_find_tensors(model, entry->name, &found, arena, error))
        return false;
    if (!found.count && !found.is_unused) {
        const bool knows_names = model->family || strcmp(source->format, "gguf") == 0;
        return rq_fail(error, "%s: %s: it has %s, which %s lacks", imatrix->file.path,
                       knows_names ? "it is another model's"
                                   : "this family's names match only with its GGUF as the source",
                       entry->name, source->path);
    }
    for (size_t i = 0; i < found.count; i++) {
        if (!check_size(imatrix, entry, found.tensors[i], error))
            return false;
        entry->cols = rq_tensor_cols(found.tensors[i]);
        imatrix->by_tensor[found.tensors[i] - source->tensors] = entry;
    }
    return !(found.changes & RQ_GGUF_VALUE_COLUMNS) || find_order(model, entry, arena, error);
}

/* It is usual for the embedding and the head to be absent. */
static void warn_of_gaps(const rq_imatrix *imatrix, const rq_observer *observer) {
    const rq_checkpoint *source = imatrix->source;
    const char *first = NULL;
    size_t count = 0;
    for (size_t i = 0; i < source->tensor_count; i++)
        if (!imatrix->by_tensor[i] && rq_role_of(&source->tensors[i]) < RQ_EMBEDDING && !count++)
            first = source->tensors[i].name;
    if (count)
        rq_warn(observer, "%s lacks %zu of the matrices, such as %s, so those are not weighted",
                imatrix->file.path, count, first);
}

bool rq_imatrix_match(rq_imatrix *imatrix, const rq_checkpoint *source, const rq_observer *observer,
                      rq_arena *arena, rq_error *error) {
    const rq_gguf_model model = rq_gguf_model_for(source);
    imatrix->source = source;
    imatrix->by_tensor =
        rq_arena_alloc(arena, source->tensor_count, sizeof(rq_imatrix_entry *), error);
    if (!imatrix->by_tensor)
        return false;
    for (size_t i = 0; i < imatrix->count; i++)
        if (!match_entry(imatrix, &model, &imatrix->entries[i], arena, error))
            return false;
    warn_of_gaps(imatrix, observer);
    return true;
}
