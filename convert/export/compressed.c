/* --to compressed-tensors: int4 and int8 packed in words, FP8 and FP4. */
#include "convert/export/compressed.h"

#include <stdio.h>
#include <string.h>

#include "convert/export/codes.h"
#include "convert/export/hf.h"
#include "convert/export/shards.h"
#include "formats/names.h"
#include "model/family.h"
#include "quant/fp4/fp4.h"

/* The pieces, in their order. */
enum { CODES, SCALES, SHAPE, ZERO_POINTS, GLOBAL_SCALE = 2 };
enum { ZEROS_IN_WORD = 8 };

struct job {
    rq_dtype dtype;           /* the model's, in which engines hold scales too */
    const rq_scheme *schemes; /* by the source's tensors */
};

static bool has_zero_points(const rq_item *item) {
    return item->encoding.codec == &rq_int4_asymmetric;
}

/* Zero points are packed down the rows. */
static unsigned zero_shift(const rq_band *band, size_t row) {
    return (band->first_row + row) % ZEROS_IN_WORD * 4;
}

static bool pack_grids(const rq_item *item, const rq_band *band, size_t row, const uint8_t *codes,
                       uint8_t *const *shares) {
    (void)codes;
    for (size_t i = 0; i < band->cols / item->group; i++) {
        const rq_grid grid = rq_grid_at(band, row, i * item->group, item->levels);
        rq_put_scale(shares[SCALES], item->pieces[SCALES].entry.dtype, i, grid.scale);
        if (has_zero_points(item))
            ((uint32_t *)shares[ZERO_POINTS])[i] |=
                (uint32_t)rq_nearest_code(-grid.lowest * rq_inverse(grid.scale), 0, 15)
                << zero_shift(band, row);
    }
    return true;
}

static void unpack_grids(const rq_item *item, const rq_band *band, size_t row,
                         uint8_t *const *shares) {
    for (size_t i = 0; i < band->cols / item->group; i++) {
        const float scale = rq_get_scale(shares[SCALES], item->pieces[SCALES].entry.dtype, i);
        const unsigned zero =
            has_zero_points(item)
                ? ((uint32_t *)shares[ZERO_POINTS])[i] >> zero_shift(band, row) & 15
                : item->levels / 2;
        band->encoding.codec->set_grid(band, row, i * item->group,
                                       (rq_grid){scale, -(float)zero * scale});
    }
}

static bool pack_global(const rq_item *item, const rq_band *band, size_t row, const uint8_t *codes,
                        uint8_t *const *shares) {
    (void)item, (void)codes;
    *(float *)shares[GLOBAL_SCALE] = *rq_fp4_global(band, row);
    return true;
}

static void unpack_global(const rq_item *item, const rq_band *band, size_t row,
                          uint8_t *const *shares) {
    (void)item;
    *rq_fp4_global(band, row) = *(float *)shares[GLOBAL_SCALE];
}

/* A piece with a row for each of the item's, named by what follows ".weight". */
static bool add_rows(const rq_export_plan *plan, rq_item *item, const char *suffix, rq_dtype dtype,
                     size_t width, rq_error *error) {
    return rq_add_piece(plan, item, item->tensor.name, suffix, dtype,
                        (rq_shape){2, {rq_tensor_rows(&item->tensor), width}}, error);
}

/* Its name has `suffix` in place of the item's `ending`. */
static bool add_number(const rq_export_plan *plan, rq_item *item, const char *ending,
                       const char *suffix, rq_dtype dtype, rq_error *error) {
    const char *name = item->tensor.name;
    const char *stem =
        rq_arena_printf(plan->arena, error, "%.*s", (int)(strlen(name) - strlen(ending)), name);
    return stem && rq_add_piece(plan, item, stem, suffix, dtype, (rq_shape){1, {1}}, error);
}

/* Codes that lie as the scheme has them need no carrier. */
static rq_encoding integer_encoding(rq_encoding own, size_t cols, rq_scheme scheme) {
    const rq_lattice lattice = rq_lattice_of(own);
    const rq_anchor anchor = scheme.kind == RQ_SCHEME_ZERO_POINTS ? RQ_ZERO_POINT : RQ_SIGNED;
    const bool suits = rq_has_grouped_integers(own) && lattice.anchor == anchor &&
                       lattice.bits == scheme.bits && lattice.group == scheme.group;
    return suits ? own : rq_carrier_for(own, cols, scheme.group, 0).encoding;
}

static bool store_integers(rq_export_plan *plan, rq_item *item, rq_scheme scheme, rq_dtype dtype,
                           rq_error *error) {
    const char *name = item->tensor.name;
    const size_t rows = rq_tensor_rows(&item->tensor), cols = rq_tensor_cols(&item->tensor);
    uint64_t *shape = rq_arena_alloc(plan->arena, 2, sizeof *shape, error);
    if (!shape)
        return false;
    item->pieces[SHAPE].constant = memcpy(shape, item->tensor.shape.dims, 2 * sizeof *shape);
    item->encoding = integer_encoding(item->encoding, cols, scheme);
    item->group = scheme.group;
    item->levels = 1U << scheme.bits;
    item->has_stream = true;
    item->pack = pack_grids;
    item->unpack = unpack_grids;
    if (!add_rows(plan, item, "_packed", RQ_I32, cols * scheme.bits / 32, error) ||
        !add_rows(plan, item, "_scale", dtype, cols / scheme.group, error) ||
        !rq_add_piece(plan, item, name, "_shape", RQ_I64, (rq_shape){1, {2}}, error))
        return false;
    if (!has_zero_points(item))
        return true;
    item->pieces[ZERO_POINTS].rows_shared = ZEROS_IN_WORD;
    return rq_add_piece(plan, item, name, "_zero_point", RQ_I32,
                        (rq_shape){2, {rq_ceil_div(rows, ZEROS_IN_WORD), cols / scheme.group}},
                        error);
}

static bool store_fp8(rq_export_plan *plan, rq_item *item, rq_error *error) {
    const rq_tensor *tensor = &item->tensor;
    if (!add_rows(plan, item, "", RQ_F8_E4M3, rq_tensor_cols(tensor), error))
        return false;
    return item->encoding.codec == &rq_fp8_channel
               ? add_rows(plan, item, "_scale", RQ_F32, 1, error)
               : rq_add_piece(plan, item, tensor->name, "_scale", RQ_F32,
                              rq_part_shape(item->encoding, 1, &tensor->shape), error);
}

static bool store_fp4(rq_export_plan *plan, rq_item *item, rq_error *error) {
    const rq_codec *codec = item->encoding.codec;
    const size_t cols = rq_tensor_cols(&item->tensor);
    if (!add_rows(plan, item, "_packed", RQ_U8, cols / 2, error) ||
        !add_rows(plan, item, "_scale", codec->parts[1].dtype, cols / codec->block, error))
        return false;
    if (codec == &rq_mxfp4)
        return true;
    item->copied_parts = GLOBAL_SCALE;
    item->pack = pack_global;
    item->unpack = unpack_global;
    item->pieces[GLOBAL_SCALE].rows_shared = rq_tensor_rows(&item->tensor);
    if (!add_number(plan, item, "", "_global_scale", RQ_F32, error))
        return false;
    if (!plan->rounds_inputs)
        return true;
    item->pieces[item->piece_count].origin = RQ_INPUT_SCALE;
    return add_number(plan, item, "weight", "input_global_scale", RQ_F32, error);
}

static bool store(rq_export_plan *plan, rq_item *item, rq_scheme scheme, rq_dtype dtype,
                  rq_error *error) {
    const rq_tensor *source = item->outcome->source;
    item->encoding = rq_export_encoding(plan, source);
    switch (scheme.kind) {
    case RQ_SCHEME_FLOATS:
        item->is_fallback = rq_tensor_is_quantized(source);
        return rq_store_as(plan, item, rq_floats_for(plan, source, dtype), error);
    case RQ_SCHEME_INTEGERS:
    case RQ_SCHEME_ZERO_POINTS:
        return store_integers(plan, item, scheme, dtype, error);
    default:
        return (scheme.bits == 8 ? store_fp8 : store_fp4)(plan, item, error);
    }
}

/* It belongs to the attention, and goes with the projection whose results it scales. */
static bool add_cache_scale(rq_export_plan *plan, rq_item *item, rq_dtype dtype, rq_error *error) {
    const rq_tensor *source = item->outcome->source;
    const bool is_key = source->module == RQ_KEY;
    const char *ending = is_key ? "k_proj.weight" : "v_proj.weight";
    if (!plan->rounds_cache || (!is_key && source->module != RQ_VALUE) ||
        !rq_ends_with(item->tensor.name, ending))
        return true;
    item->pieces[item->piece_count].origin = RQ_CACHE_SCALE;
    return add_number(plan, item, ending, is_key ? "k_scale" : "v_scale", dtype, error);
}

/* What keeps some attention from having both those projections, or NULL. */
static const char *cache_obstacle(const rq_architecture *a) {
    if (a->latent.rank)
        return "latent attention";
    if (rq_names_of(a->family->naming, RQ_QUERY_KEY_VALUE))
        return "one projection for queries, keys and values";
    for (const rq_layer_kind *kind = a->kinds; kind < a->kinds + a->layers; kind++)
        if (kind->borrows || kind->keys_are_values)
            return kind->borrows ? "num_kv_shared_layers" : "attention_k_eq_v";
    return NULL;
}

static bool check_cache(const rq_checkpoint *source, rq_error *error) {
    rq_architecture architecture;
    if (!rq_architecture_read_structure(&architecture, source->config, error))
        return rq_fail_in(error, "%s", source->path);
    const char *obstacle = cache_obstacle(&architecture);
    return !obstacle ||
           rq_fail_usage(error, "%s: --kv-cache has no scales for a model with %s; leave it out",
                         source->path, obstacle);
}

static bool add_tensor(rq_export_plan *plan, rq_item *item, void *context, rq_error *error) {
    const struct job *job = context;
    const rq_scheme scheme = job->schemes[item->outcome - plan->outcomes];
    item->may_quantize = rq_may_have_codes(plan->source, item->outcome->source);
    if (!store(plan, item, scheme, job->dtype, error) ||
        !add_cache_scale(plan, item, job->dtype, error))
        return false;
    char integers[32];
    snprintf(integers, sizeof integers, "compressed:%u:g%u", scheme.bits, scheme.group);
    const char *form = item->has_stream                      ? integers
                       : scheme.kind == RQ_SCHEME_FP8_BLOCKS ? "fp8:block"
                                                             : NULL;
    return rq_export_add_item(plan, item, form, error);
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
    if (!job.schemes || (plan->rounds_cache && !check_cache(plan->source, error)))
        return false;
    rq_config_edit edit;
    const bool ok = rq_config_begin(&edit, plan, job.dtype, error) &&
                    rq_export_add_stored(plan, experts_have_codes(plan->source, job.schemes),
                                         add_tensor, &job, error) &&
                    rq_export_add_shards(plan, "pt", error) &&
                    rq_describe_schemes(&edit, plan, job.schemes, error);
    return rq_export_add_config(plan, &edit, ok, error);
}
