#include "convert/plan.h"

#include <limits.h>

#include "formats/names.h"
#include "quant/carry.h"

static const uint64_t max_file_bytes = 4ULL << 30;

struct item {
    const rq_tensor *source;
    long layer; /* -1 for the globals */
};

static int by_layer(const void *left, const void *right) {
    const struct item *a = left, *b = right;
    if (a->layer != b->layer)
        return (unsigned long)a->layer < (unsigned long)b->layer ? -1 : 1;
    return (a->source > b->source) - (a->source < b->source);
}

static size_t list_items(struct item *items, const rq_checkpoint *source,
                         const rq_choice *choices) {
    bool usual_names = false;
    for (size_t i = 0; i < source->tensor_count; i++)
        usual_names |= rq_layer_of(source->tensors[i].name, false) >= 0;
    size_t count = 0;
    for (size_t i = 0; i < source->tensor_count; i++)
        if (choices[i].is_stored)
            items[count++] = (struct item){&source->tensors[i],
                                           rq_layer_of(source->tensors[i].name, !usual_names)};
    qsort(items, count, sizeof *items, by_layer);
    return count;
}

/* Codes can be kept only the way round that they lie. The directory's reader turns them again. */
static bool stays_unturned(const rq_tensor *tensor, rq_encoding target) {
    const rq_tensor *unturned = tensor->unturned;
    return unturned && unturned->encoding.codec != &rq_plain &&
           (!target.codec || (target.codec == &rq_fp8 && unturned->encoding.codec == &rq_fp8));
}

static void list_tensors(rq_plan *plan, const struct item *items) {
    for (size_t i = 0; i < plan->tensor_count; i++) {
        const rq_tensor *tensor = items[i].source;
        const size_t index = (size_t)(tensor - plan->source->tensors);
        const rq_encoding encoding = plan->choices[index].encoding;
        rq_encoding kept = plan->choices[index].kept;
        if (!plan->recipe->target.held && stays_unturned(tensor, encoding)) {
            tensor = tensor->unturned;
            kept = rq_kept_encoding(tensor);
        }
        plan->origins[i] = (rq_origin){tensor, .kept = !encoding.codec, .index = index};
        plan->tensors[i] = (rq_listed_tensor){
            .name = tensor->name,
            .shape = tensor->shape,
            .encoding = encoding.codec ? encoding : kept,
            .stored = tensor->stored,
        };
    }
}

static rq_encoding kept_encoding_of(const rq_plan *plan, const rq_origin *origin) {
    return plan->recipe->target.held ? plan->choices[origin->index].kept
                                     : rq_kept_encoding(origin->tensor);
}

static bool is_rounded_again(const rq_plan *plan, const rq_origin *origin, rq_encoding encoding) {
    const rq_tensor *source = origin->tensor;
    return rq_tensor_is_quantized(source) && !rq_encoding_equal(encoding, source->encoding) &&
           !rq_encoding_equal(encoding, kept_encoding_of(plan, origin)) &&
           !rq_encoding_equal(encoding, rq_plain_encoding(RQ_F32)) &&
           !rq_carries(source->encoding, encoding);
}

static void warn_of_waste(const rq_plan *plan, const rq_observer *observer) {
    const rq_tensor *first_grown = NULL, *first_rounded = NULL;
    size_t grown = 0, rounded = 0;
    for (size_t i = 0; i < plan->tensor_count; i++) {
        const rq_origin *origin = &plan->origins[i];
        const rq_shape *shape = &origin->tensor->shape;
        const rq_encoding encoding = plan->tensors[i].encoding;
        const uint64_t kept_bytes = rq_encoded_bytes(kept_encoding_of(plan, origin), shape);
        if (rq_encoded_bytes(encoding, shape) > kept_bytes && !grown++)
            first_grown = origin->tensor;
        if (is_rounded_again(plan, origin, encoding) && !rounded++)
            first_rounded = origin->tensor;
    }
    if (grown)
        rq_warn(observer, "%zu of the tensors will grow, such as %s; --rule '%s=keep' keeps it",
                grown, first_grown->name, first_grown->name);
    if (!rounded)
        return;
    const rq_encoding fitting = rq_fitting_encoding(first_rounded->encoding);
    const bool is_foreign = plan->recipe->target.held;
    /* In an engine's folder, `keep` gives floats of the model's type. */
    const bool is_folder = rq_format_is_folder(plan->recipe->target.format);
    const rq_label exact = is_folder                                  ? (rq_label){"f32"}
                           : is_foreign || fitting.codec == &rq_plain ? (rq_label){"keep"}
                                                                      : rq_encoding_label(fitting);
    rq_warn(observer,
            "%zu of the tensors are already quantized and will be rounded again, such as %s (%s); "
            "%sthe encoding %s would change no value%s",
            rounded, first_rounded->name, rq_tensor_label(first_rounded).text,
            is_foreign ? "the two errors add up, so start from the original if you have it; " : "",
            exact.text, is_folder ? ", and requant-export keeps the codes that it can" : "");
}

static bool start_file(rq_plan *plan, long layer, size_t piece, size_t first, rq_arena *arena,
                       rq_error *error) {
    const char *stem = layer < 0 ? "globals" : rq_arena_printf(arena, error, "layer%02ld", layer);
    if (stem && piece > 1)
        stem = rq_arena_printf(arena, error, "%s-%zu", stem, piece);
    const char *name = stem ? rq_arena_printf(arena, error, "%s.safetensors", stem) : NULL;
    plan->files[plan->file_count++] =
        (rq_planned_file){name, layer, plan->tensors + first, plan->origins + first, 0};
    return name;
}

/* The globals' file is written even when it is empty: it marks the directory as ours. */
static bool assign_files(rq_plan *plan, const struct item *items, rq_arena *arena,
                         rq_error *error) {
    plan->files = rq_arena_alloc(arena, plan->tensor_count + 1, sizeof *plan->files, error);
    long layer = LONG_MIN;
    size_t piece = 1;
    if (!plan->files)
        return false;
    uint64_t used = 0;
    for (size_t i = 0; i < plan->tensor_count; i++) {
        rq_listed_tensor *tensor = &plan->tensors[i];
        const uint64_t bytes = rq_encoded_bytes(tensor->encoding, &tensor->shape);
        if (items[i].layer != layer || (used && used + bytes > max_file_bytes)) {
            piece = items[i].layer == layer ? piece + 1 : 1;
            layer = items[i].layer;
            used = 0;
            if (!start_file(plan, layer, piece, i, arena, error))
                return false;
        }
        rq_planned_file *file = &plan->files[plan->file_count - 1];
        file->count++;
        tensor->file = file->name;
        used += bytes;
    }
    return layer == -1 || start_file(plan, -1, 1, plan->tensor_count, arena, error);
}

bool rq_plan_make(rq_plan *plan, const rq_checkpoint *source, const rq_recipe *recipe,
                  const rq_observer *observer, rq_arena *arena, rq_error *error) {
    *plan =
        (rq_plan){.source = source, .recipe = recipe, .needs_cache_ranges = recipe->rounds_cache};
    struct item *items = rq_arena_alloc(arena, source->tensor_count, sizeof *items, error);
    plan->tensors = rq_arena_alloc(arena, source->tensor_count, sizeof *plan->tensors, error);
    plan->origins = rq_arena_alloc(arena, source->tensor_count, sizeof *plan->origins, error);
    if (!items || !plan->tensors || !plan->origins ||
        !(plan->choices = rq_choose(recipe, source, observer, arena, error)))
        return false;
    plan->tensor_count = list_items(items, source, plan->choices);
    list_tensors(plan, items);
    for (size_t i = 0; recipe->rounds_inputs && recipe->target.held && i < plan->tensor_count; i++)
        plan->needs_input_ranges |= plan->tensors[i].encoding.codec == &rq_nvfp4;
    warn_of_waste(plan, observer);
    return assign_files(plan, items, arena, error);
}

bool rq_plan_outline(const rq_plan *plan, rq_checkpoint *outline, rq_arena *arena,
                     rq_error *error) {
    *outline = *plan->source;
    outline->tensor_count = plan->tensor_count;
    if (!(outline->tensors = rq_arena_alloc(arena, plan->tensor_count, sizeof(rq_tensor), error)))
        return false;
    for (size_t i = 0; i < plan->tensor_count; i++) {
        rq_tensor *tensor = &outline->tensors[i];
        *tensor = *plan->origins[i].tensor;
        if (tensor->shape.rank > 1) {
            tensor->encoding = plan->tensors[i].encoding;
            tensor->xxh3 = plan->tensors[i].xxh3;
        }
    }
    return rq_checkpoint_sort(outline, error);
}

uint64_t rq_planned_file_bytes(const rq_planned_file *file) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < file->count; i++)
        bytes += rq_encoded_bytes(file->tensors[i].encoding, &file->tensors[i].shape);
    return bytes;
}

uint64_t rq_plan_bytes(const rq_plan *plan) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < plan->tensor_count; i++)
        bytes += rq_planned_bytes(plan, &plan->tensors[i]);
    return bytes;
}

uint64_t rq_plan_parameters(const rq_plan *plan) {
    uint64_t count = 0;
    for (size_t i = 0; i < plan->tensor_count; i++)
        count += rq_shape_count(&plan->tensors[i].shape);
    return count;
}

double rq_plan_bits_per_weight(const rq_plan *plan) {
    return 8 * (double)rq_plan_bytes(plan) / (double)rq_max(rq_plan_parameters(plan), 1);
}
