#include "convert/export/plan.h"

#include <string.h>

#include "formats/names.h"
#include "formats/tied.h"
#include "model/family.h"

/* No export's config asks for these scales, and a target passes over tensors that have a form. */
static void set_form_of_scales(const rq_export_plan *plan, const char *form) {
    for (size_t i = 0; i < plan->source->tensor_count; i++)
        if (rq_is_activation_scale(plan->source, &plan->source->tensors[i]))
            plan->outcomes[i].form = form;
}

bool rq_export_lay_out(rq_export_plan *plan, rq_layout_step *target, rq_error *error) {
    const rq_checkpoint *source = plan->source;
    rq_arena *arena = plan->arena;
    plan->outcomes = rq_arena_alloc(arena, source->tensor_count, sizeof(rq_outcome), error);
    if (!plan->outcomes)
        return false;
    for (size_t i = 0; i < source->tensor_count; i++)
        plan->outcomes[i].source = &source->tensors[i];
    set_form_of_scales(plan, "left out");
    const bool ok = target(plan, error);
    set_form_of_scales(plan, NULL);
    return ok;
}

uint64_t rq_export_bytes(const rq_export_plan *plan) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < plan->file_count; i++)
        bytes += plan->files[i].bytes;
    return bytes;
}

rq_item rq_item_of(const rq_export_plan *plan, const rq_tensor *tensor) {
    return (rq_item){*tensor, .outcome = &plan->outcomes[tensor - plan->source->tensors]};
}

bool rq_add_piece(const rq_export_plan *plan, rq_item *item, const char *stem, const char *suffix,
                  rq_dtype dtype, rq_shape shape, rq_error *error) {
    const char *name = rq_arena_printf(plan->arena, error, "%s%s", stem, suffix);
    item->pieces[item->piece_count++].entry =
        (rq_entry){name, dtype, shape, .bytes = rq_shape_count(&shape) * rq_dtype_bits(dtype) / 8};
    return name;
}

bool rq_store_as(const rq_export_plan *plan, rq_item *item, rq_encoding encoding, rq_error *error) {
    item->encoding = encoding;
    for (int part = 0; part < rq_part_count(encoding); part++) {
        const rq_part layout = rq_part_of(encoding, part, 0);
        if (!rq_add_piece(plan, item, item->tensor.name, layout.suffix, layout.dtype,
                          rq_part_shape(encoding, part, &item->tensor.shape), error))
            return false;
    }
    return true;
}

bool rq_export_add_item(rq_export_plan *plan, const rq_item *item, const char *form,
                        rq_error *error) {
    rq_outcome *outcome = item->outcome;
    rq_item *items = rq_arena_grow(plan->arena, plan->items, plan->item_count, sizeof *item, error);
    if (!items)
        return false;
    plan->items = items;
    items[plan->item_count++] = *item;
    const bool first = !outcome->bytes;
    for (int i = 0; i < item->piece_count; i++)
        outcome->bytes += item->pieces[i].entry.bytes;
    if (first)
        outcome->form = rq_arena_strdup(
            plan->arena, form ? form : rq_encoding_label(item->encoding).text, error);
    if (item->partner) {
        item->partner->form = outcome->form;
        item->partner->bytes = outcome->bytes / 2;
        outcome->bytes -= item->partner->bytes;
    }
    return outcome->form;
}

rq_export_file *rq_export_add_file(rq_export_plan *plan, const char *name, const void *head,
                                   size_t head_bytes, rq_error *error) {
    rq_export_file *files =
        rq_arena_grow(plan->arena, plan->files, plan->file_count, sizeof *files, error);
    if (!files)
        return NULL;
    plan->files = files;
    files[plan->file_count] = (rq_export_file){name, head, head_bytes, .bytes = head_bytes};
    return &files[plan->file_count++];
}

bool rq_export_add_json(rq_export_plan *plan, const char *name, rq_json_builder *json,
                        rq_error *error) {
    const char *text = rq_json_finish(json, true, plan->arena, error);
    return text && rq_export_add_file(plan, name, text, strlen(text), error);
}

/* The source's own would be outdated, or in the way of one of the `count` that the target wrote. */
static bool is_replaced(const rq_export_plan *plan, size_t count, const char *name) {
    static const char *const outdated[] = {"config.json", "*quant*_config.json", NULL};
    for (size_t i = 0; i < count; i++)
        if (strcmp(plan->files[i].name, name) == 0)
            return true;
    return !strchr(name, '/') && rq_matches_any(name, outdated);
}

static bool add_side_file(rq_export_plan *plan, const char *name, rq_error *error) {
    rq_side_file *file = rq_arena_alloc(plan->arena, 1, sizeof *file, error);
    if (!file || !rq_side_find(&plan->carried.source, name, plan->arena, file, error))
        return false;
    if (file->why_absent)
        rq_warn(plan->observer, "%s is left out: %s", name, file->why_absent);
    if (!rq_side_is_found(file))
        return true;
    rq_export_file *added = rq_export_add_file(plan, name, NULL, file->size, error);
    return added && (added->copy_of = file);
}

bool rq_export_add_side_files(rq_export_plan *plan, rq_error *error) {
    const rq_names *names = &plan->carried.names;
    const size_t written = plan->file_count;
    for (size_t i = 0; i < names->count; i++)
        if (!is_replaced(plan, written, names->names[i]) &&
            !add_side_file(plan, names->names[i], error))
            return false;
    return true;
}

rq_encoding rq_floats_for(const rq_export_plan *plan, const rq_tensor *tensor, rq_dtype otherwise) {
    const bool plain = !rq_tensor_is_quantized(tensor);
    if (plain && (!rq_encoding_is_real(tensor->encoding) || rq_may_be_infinite(tensor)))
        return tensor->encoding;
    if (plan->floats.codec)
        return plan->floats;
    if (plan->encodings && !rq_export_has_codes(plan, tensor))
        return rq_export_encoding(plan, tensor);
    return plain ? tensor->encoding : rq_plain_encoding(otherwise);
}

bool rq_export_add_floats(rq_export_plan *plan, rq_item *item, rq_dtype otherwise,
                          rq_error *error) {
    return rq_store_as(plan, item, rq_floats_for(plan, item->outcome->source, otherwise), error) &&
           rq_export_add_item(plan, item, NULL, error);
}

bool rq_check_names(const rq_export_plan *plan, rq_error *error) {
    const char **names =
        rq_arena_alloc(plan->arena, plan->item_count, RQ_MAX_PIECES * sizeof *names, error);
    if (!names)
        return false;
    size_t count = 0;
    for (size_t i = 0; i < plan->item_count; i++)
        for (int j = 0; j < plan->items[i].piece_count; j++)
            names[count++] = plan->items[i].pieces[j].entry.name;
    const char *repeat = rq_names_sort(&(rq_names){names, count});
    return !repeat || rq_fail(error, "%s: two of its tensors would be stored as %s",
                              plan->source->path, repeat);
}

bool rq_refuse_gguf_names(const rq_export_plan *plan, rq_error *error) {
    const rq_checkpoint *source = plan->source;
    const char *architecture = rq_config_architecture(source->config);
    return !rq_checkpoint_find_logical(source, "token_embd.weight") ||
           rq_fail(error, "%s: its tensors have GGUF's names, and we know no others for %s",
                   source->path, architecture ? architecture : "its architecture");
}

bool rq_refuse_classifier(const rq_export_plan *plan, rq_error *error) {
    static const char *const heads[] = {"score.*", "classifier.*", "qa_outputs.*",
                                        "cls.*",   "dense_[23].*", NULL};
    const rq_checkpoint *source = plan->source;
    for (size_t i = 0; i < source->tensor_count; i++)
        if (rq_matches_any(source->tensors[i].name, heads))
            return rq_fail(error,
                           "%s: this target would leave out %s, which gives the model's "
                           "result; " RQ_OTHER_TARGETS,
                           source->path, source->tensors[i].name);
    return true;
}

bool rq_skip_implied(const rq_export_plan *plan, rq_error *error) {
    const rq_checkpoint *source = plan->source;
    rq_second_head head;
    if (!rq_find_second_head(source, &head, error))
        return false;
    const rq_tensor *implied[] = {
        head.repeats ? head.tensor : NULL,
        rq_checkpoint_find_logical(source, RQ_ROPE_DIVISORS_NAME),
    };
    for (size_t i = 0; i < RQ_COUNT(implied); i++)
        if (implied[i])
            rq_item_of(plan, implied[i]).outcome->form = "implied";
    return true;
}
