/* A plan as compressed-tensors or MLX. Which tensors have codes decides their names, so each plan
 * is laid out anew. */
#include "convert/export/changes.h"
#include "convert/export/compressed.h"
#include "convert/export/config.h"
#include "convert/export/record.h"
#include "convert/layout.h"
#include "formats/fusion.h"
#include "formats/names.h"
#include "model/families/others/traits.h"
#include "quant/codec.h"

static size_t index_of(const rq_export_plan *files, const rq_tensor *tensor) {
    return (size_t)(tensor - files->source->tensors);
}

static bool find_holders(rq_export_plan *files, rq_error *error) {
    size_t *holders =
        rq_arena_alloc(files->arena, files->source->tensor_count, sizeof *holders, error);
    for (size_t i = files->item_count; holders && i-- > 0;) {
        rq_item *item = &files->items[i];
        rq_arrangement *arrangement = &item->arrangement;
        arrangement->sources[arrangement->count++] = item->outcome->source;
        if (item->partner)
            arrangement->sources[arrangement->count++] = item->partner->source;
        for (size_t j = 0; j < arrangement->count; j++)
            holders[index_of(files, arrangement->sources[j])] = i;
    }
    return (files->holders = holders);
}

static bool lay_out(rq_export_plan *files, rq_format format, rq_error *error) {
    return rq_export_lay_out(
               files, format == RQ_MLX_FORMAT ? rq_lay_out_mlx : rq_lay_out_compressed, error) &&
           find_holders(files, error);
}

/* An export would widen what the engines cannot load together. Here that would round it again. */
static bool check_exact(const rq_plan *plan, const rq_export_plan *files, rq_error *error) {
    for (size_t i = 0; i < plan->tensor_count; i++) {
        const rq_listed_tensor *tensor = &plan->tensors[i];
        if (!rq_encoding_equal(rq_holder_of(files, plan->origins[i].tensor)->encoding,
                               tensor->encoding))
            return rq_fail_usage(error,
                                 "%s: engines cannot load %s (%s %s) with the matrices that they "
                                 "fuse it with; --preset fp8-dynamic takes any shape",
                                 plan->source->path, tensor->name,
                                 rq_encoding_label(tensor->encoding).text,
                                 rq_shape_label(&tensor->shape).text);
    }
    return true;
}

static bool lay_out_plan(const rq_layout *layout, const rq_plan *plan, const rq_observer *observer,
                         rq_export_plan *files, rq_arena *arena, rq_error *error) {
    const rq_export_plan *kept = &layout->kept;
    rq_encoding *encodings =
        rq_arena_alloc(arena, plan->source->tensor_count, sizeof *encodings, error);
    if (!encodings)
        return false;
    for (size_t i = 0; i < plan->source->tensor_count; i++)
        encodings[i] = kept->encodings[i];
    for (size_t i = 0; i < plan->tensor_count; i++)
        encodings[plan->origins[i].index] = plan->tensors[i].encoding;
    *files = (rq_export_plan){kept->source,
                              kept->carried,
                              .shard_bytes = kept->shard_bytes,
                              .observer = observer,
                              .arena = arena,
                              .encodings = encodings,
                              .rounds_inputs = plan->needs_input_ranges,
                              .rounds_cache = plan->needs_cache_ranges};
    return lay_out(files, plan->recipe->target.format, error) && check_exact(plan, files, error);
}

static bool apply(const rq_layout *layout, const rq_plan *plan, rq_export_plan *files,
                  rq_arena *arena, rq_error *error) {
    if (!lay_out_plan(layout, plan, layout->kept.observer, files, arena, error))
        return false;
    rq_warn_of_omissions(files, rq_format_noun(plan->recipe->target.format));
    return true;
}

static bool measure(void *layout, const rq_plan *plan, bool bare, uint64_t *bytes,
                    rq_error *error) {
    (void)bare;
    rq_arena arena = {0};
    rq_export_plan files;
    const bool ok = lay_out_plan(layout, plan, NULL, &files, &arena, error);
    *bytes = ok ? rq_export_bytes(&files) + rq_record_room(&files) : 0;
    rq_arena_free(&arena);
    return ok;
}

static size_t common_divisor(size_t a, size_t b) {
    return b ? common_divisor(b, a % b) : a;
}

/* What the tensors that must share an encoding have in common: the one that leads them. */
static const rq_tensor *leader_of(const rq_checkpoint *source, const rq_held *held, size_t index,
                                  rq_format format, const rq_tensor **first_joined) {
    const rq_tensor *tensor = &source->tensors[index];
    const bool is_expert = rq_role_of(tensor) == RQ_EXPERT;
    const bool joins_all = format == RQ_COMPRESSED_FORMAT &&
                           (is_expert || rq_compressed_family_of(source->config)->has_one_scheme);
    if (!held[index].is_fixed && joins_all)
        return *first_joined = *first_joined ? *first_joined : tensor;
    const rq_fusion fusion = rq_fusion_of(source, tensor);
    for (size_t i = 0; format == RQ_COMPRESSED_FORMAT && i < fusion.count; i++)
        index = rq_min(index, fusion.members[i]);
    return &source->tensors[index];
}

/* A group is fixed if any member is, and takes only what all their widths do. */
static void join_groups(const rq_checkpoint *source, rq_held *held, rq_format format) {
    const rq_tensor *first_joined = NULL;
    for (size_t i = 0; i < source->tensor_count; i++) {
        held[i].leader = leader_of(source, held, i, format, &first_joined);
        rq_held *first = &held[held[i].leader - source->tensors];
        first->is_fixed |= held[i].is_fixed;
        first->run = common_divisor(first->run, rq_tensor_cols(&source->tensors[i]));
    }
    for (size_t i = 0; i < source->tensor_count; i++) {
        const rq_held *first = &held[held[i].leader - source->tensors];
        held[i].is_fixed =
            first->is_fixed || (format == RQ_MLX_FORMAT && first->run % RQ_MIN_GROUP);
        held[i].run = first->run;
    }
}

bool rq_folder_layout_open(rq_layout *layout, rq_target *target, rq_error *error) {
    rq_export_plan *kept = &layout->kept;
    const rq_checkpoint *source = kept->source;
    const rq_observer *observer = kept->observer;
    const rq_dtype dtype = rq_model_dtype(kept);
    rq_held *held = rq_arena_alloc(kept->arena, source->tensor_count, sizeof *held, error);
    rq_encoding *floats = rq_arena_alloc(kept->arena, source->tensor_count, sizeof *floats, error);
    if (!held || !floats)
        return false;
    for (size_t i = 0; i < source->tensor_count; i++) {
        floats[i] = rq_floats_for(kept, &source->tensors[i], dtype);
        held[i] = (rq_held){.kept = floats[i], .is_fixed = true};
    }
    kept->encodings = floats;
    kept->observer = NULL; /* what there is to say comes with the plan's own layout */
    if (!lay_out(kept, target->format, error))
        return false;
    kept->observer = observer;
    for (const rq_item *item = kept->items + kept->item_count; item-- > kept->items;)
        for (size_t i = 0; i < item->arrangement.count; i++) {
            rq_held *own = &held[index_of(kept, item->arrangement.sources[i])];
            own->name = item->tensor.name;
            own->is_fixed = !item->may_quantize;
            own->needs_codes = target->format == RQ_COMPRESSED_FORMAT &&
                               rq_is_stored_singly(item->arrangement.sources[i]);
        }
    join_groups(source, held, target->format);
    layout->apply = apply;
    *target =
        (rq_target){target->format, held, .has_bf16_scales = dtype != RQ_F16, measure, layout};
    return true;
}
