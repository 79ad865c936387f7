/* --to compressed-tensors: symmetric int4 and int8 packed in words, and FP8 in blocks. */
#include "convert/export/compressed.h"

#include <stdio.h>
#include <string.h>

#include "convert/export/codes.h"
#include "convert/export/hf.h"
#include "convert/export/shards.h"
#include "formats/names.h"

struct job {
    rq_dtype dtype;           /* the model's, in which engines hold scales too */
    const rq_scheme *schemes; /* by the source's tensors */
};

static bool pack_words(const rq_item *item, const rq_band *band, size_t row, const uint8_t *codes,
                       uint8_t *const shares[RQ_MAX_PARTS]) {
    rq_pack_row(codes, band->cols, item->levels, shares[0]);
    for (size_t i = 0; i < band->cols / item->group; i++)
        rq_put_scale(shares[1], item->pieces[1].entry.dtype, i,
                     rq_grid_at(band, row, i * item->group, item->levels).scale);
    return true;
}

static bool store_integers(rq_export_plan *plan, rq_item *item, rq_scheme scheme, rq_dtype dtype,
                           rq_error *error) {
    const char *name = item->tensor.name;
    const size_t rows = rq_tensor_rows(&item->tensor), cols = rq_tensor_cols(&item->tensor);
    uint64_t *shape = rq_arena_alloc(plan->arena, 2, sizeof *shape, error);
    if (!shape)
        return false;
    item->pieces[2].constant = memcpy(shape, item->tensor.shape.dims, 2 * sizeof *shape);
    item->encoding = rq_carrier_for(item->tensor.encoding, cols, scheme.group, 0).encoding;
    item->group = scheme.group;
    item->pack = pack_words;
    item->levels = 1U << scheme.bits;
    return rq_add_piece(plan, item, name, "_packed", RQ_I32,
                        (rq_shape){2, {rows, cols * scheme.bits / 32}}, error) &&
           rq_add_piece(plan, item, name, "_scale", dtype,
                        (rq_shape){2, {rows, cols / scheme.group}}, error) &&
           rq_add_piece(plan, item, name, "_shape", RQ_I64, (rq_shape){1, {2}}, error);
}

static bool store_fp8(rq_export_plan *plan, rq_item *item, rq_error *error) {
    const rq_tensor *tensor = &item->tensor;
    item->encoding = tensor->encoding;
    return rq_add_piece(plan, item, tensor->name, "", RQ_F8_E4M3, tensor->shape, error) &&
           rq_add_piece(plan, item, tensor->name, "_scale", RQ_F32,
                        rq_part_shape(item->encoding, 1, &tensor->shape), error);
}

static bool add_tensor(rq_export_plan *plan, rq_item *item, void *context, rq_error *error) {
    const struct job *job = context;
    const rq_scheme scheme = job->schemes[item->outcome - plan->outcomes];
    if (scheme.kind == RQ_SCHEME_FLOATS) {
        item->is_fallback = rq_tensor_is_quantized(item->outcome->source);
        return rq_export_add_floats(plan, item, job->dtype, error);
    }
    if (scheme.kind == RQ_SCHEME_FP8)
        return store_fp8(plan, item, error) && rq_export_add_item(plan, item, "fp8:block", error);
    char form[32];
    snprintf(form, sizeof form, "compressed:%u:g%u", scheme.bits, scheme.group);
    return store_integers(plan, item, scheme, job->dtype, error) &&
           rq_export_add_item(plan, item, form, error);
}

/* Each is then a linear layer of its own. */
static bool experts_have_codes(const rq_checkpoint *source, const rq_scheme *schemes) {
    for (size_t i = 0; i < source->tensor_count; i++)
        if (rq_is_routed_stack(&source->tensors[i]) && schemes[i].kind != RQ_SCHEME_FLOATS)
            return true;
    return false;
}

bool rq_lay_out_compressed(rq_export_plan *plan, rq_error *error) {
    struct job job = {rq_model_dtype(plan), rq_choose_schemes(plan, error)};
    if (!job.schemes)
        return false;
    rq_config_edit edit;
    const bool ok = rq_config_begin(&edit, plan, job.dtype, error) &&
                    rq_export_add_stored(plan, experts_have_codes(plan->source, job.schemes),
                                         add_tensor, &job, error) &&
                    rq_export_add_shards(plan, "pt", error) &&
                    rq_describe_schemes(&edit, plan, job.schemes, error);
    return rq_export_add_config(plan, &edit, ok, error);
}
