/* --to compressed-tensors: symmetric int4 and int8 packed in words, and FP8 in blocks. */
#include <stdio.h>
#include <string.h>

#include "convert/export/codes.h"
#include "convert/export/config.h"
#include "convert/export/hf.h"
#include "convert/export/shards.h"
#include "formats/names.h"
#include "quant/fp8.h"

/* The bits and the group, of which there are 2 × 3, or FP8. */
enum { MAX_SCHEMES = 7 };

struct scheme {
    unsigned bits, group; /* both zero for FP8 */
};

struct job {
    rq_dtype dtype;
    unsigned expert_group; /* engines fuse a layer's experts, so all must have the same */
    struct scheme schemes[MAX_SCHEMES];
    rq_names targets[MAX_SCHEMES], ignored;
    size_t scheme_count;
};

/* Only a linear layer's weights are quantized, and engines take the head as floats. */
static bool has_codes(const rq_tensor *tensor) {
    return rq_tensor_is_quantized(tensor) && rq_ends_with(tensor->name, ".weight") &&
           (rq_role_of(tensor) == RQ_LINEAR || rq_is_routed_stack(tensor)) &&
           (tensor->encoding.codec == &rq_fp8 || rq_takes_codes(tensor));
}

static bool has_integers(const rq_tensor *tensor) {
    return has_codes(tensor) && tensor->encoding.codec != &rq_fp8;
}

static rq_carrier carrier_of(const rq_tensor *tensor, unsigned largest_group) {
    return rq_carrier_for(tensor->encoding, rq_tensor_cols(tensor), largest_group, 0);
}

static bool pack_words(const rq_item *item, const rq_band *band, size_t row, const uint8_t *codes,
                       uint8_t *const shares[RQ_MAX_PARTS]) {
    rq_pack_row(codes, band->cols, item->levels, shares[0]);
    for (size_t i = 0; i < band->cols / item->group; i++)
        rq_put_scale(shares[1], item->pieces[1].entry.dtype, i,
                     rq_grid_at(band, row, i * item->group, item->levels).scale);
    return true;
}

static bool store_integers(rq_shipment *shipment, rq_item *item, struct scheme scheme,
                           rq_error *error) {
    const char *name = item->tensor.name;
    const size_t rows = rq_tensor_rows(&item->tensor), cols = rq_tensor_cols(&item->tensor);
    uint64_t *shape = rq_arena_alloc(shipment->arena, 2, sizeof *shape, error);
    if (!shape)
        return false;
    item->pieces[2].constant = memcpy(shape, item->tensor.shape.dims, 2 * sizeof *shape);
    item->group = scheme.group;
    item->pack = pack_words;
    item->levels = 1U << scheme.bits;
    return rq_add_piece(shipment, item, name, "_packed", RQ_I32,
                        (rq_shape){2, {rows, cols * scheme.bits / 32}}, error) &&
           rq_add_piece(shipment, item, name, "_scale", rq_scale_dtype(shipment->floats),
                        (rq_shape){2, {rows, cols / scheme.group}}, error) &&
           rq_add_piece(shipment, item, name, "_shape", RQ_I64, (rq_shape){1, {2}}, error);
}

static bool store_fp8(rq_shipment *shipment, rq_item *item, rq_error *error) {
    const rq_tensor *tensor = &item->tensor;
    item->encoding = tensor->encoding;
    return rq_add_piece(shipment, item, tensor->name, "", RQ_F8_E4M3, tensor->shape, error) &&
           rq_add_piece(shipment, item, tensor->name, "_scale", RQ_F32,
                        rq_part_shape(item->encoding, 1, &tensor->shape), error);
}

static rq_names *targets_of(struct job *job, struct scheme scheme) {
    size_t i = 0;
    while (i < job->scheme_count && memcmp(&job->schemes[i], &scheme, sizeof scheme) != 0)
        i++;
    job->scheme_count = rq_max(job->scheme_count, i + 1);
    job->schemes[i] = scheme;
    return &job->targets[i];
}

/* One pattern stands for all of a stack's experts. */
static bool list_module(rq_names *list, const rq_item *item, rq_arena *arena, rq_error *error) {
    const char *name = item->tensor.name, *experts = strstr(name, RQ_EXPERTS);
    if (!rq_ends_with(name, ".weight") || item->tensor.shape.rank != 2 || item->tensor.first_matrix)
        return true;
    const int length = (int)(strlen(name) - strlen(".weight"));
    const int number = experts ? (int)(experts + strlen(RQ_EXPERTS) - name) : 0;
    const char *module = rq_is_routed_stack(item->outcome->source)
                             ? rq_arena_printf(arena, error, "re:%.*s\\d+%.*s$", number, name,
                                               length - number - 1, name + number + 1)
                             : rq_arena_printf(arena, error, "%.*s", length, name);
    return module && rq_names_add(list, arena, module, error);
}

static bool ship(rq_shipment *shipment, rq_item *item, void *context, rq_error *error) {
    struct job *job = context;
    const rq_tensor *source = item->outcome->source;
    if (!has_codes(source)) {
        item->is_fallback = rq_tensor_is_quantized(source);
        return list_module(&job->ignored, item, shipment->arena, error) &&
               rq_ship_floats(shipment, item, job->dtype, error);
    }
    struct scheme scheme = {0};
    char form[32] = "fp8:block";
    if (has_integers(source)) {
        const rq_carrier carrier =
            carrier_of(source, rq_is_routed_stack(source) ? job->expert_group : RQ_MAX_GROUP);
        item->encoding = carrier.encoding;
        scheme = (struct scheme){carrier.bits <= 4 ? 4 : 8, carrier.group};
        snprintf(form, sizeof form, "compressed:%u:g%u", scheme.bits, scheme.group);
    }
    return list_module(targets_of(job, scheme), item, shipment->arena, error) &&
           (scheme.bits ? store_integers(shipment, item, scheme, error)
                        : store_fp8(shipment, item, error)) &&
           rq_ship_item(shipment, item, form, error);
}

static const char *format_of(struct scheme scheme) {
    return scheme.bits ? "pack-quantized" : "float-quantized";
}

static void add_names(rq_json_builder *json, cJSON *parent, const char *key, const rq_names *list) {
    cJSON *array = rq_json_add_array(json, parent, key);
    for (size_t i = 0; i < list->count; i++)
        rq_json_add_string(json, array, NULL, list->names[i]);
}

static void add_weights(rq_json_builder *json, cJSON *group, struct scheme scheme) {
    cJSON *weights = rq_json_add_object(json, group, "weights");
    rq_json_add_uint(json, weights, "num_bits", scheme.bits ? scheme.bits : 8);
    rq_json_add_string(json, weights, "type", scheme.bits ? "int" : "float");
    rq_json_add_bool(json, weights, "symmetric", true);
    rq_json_add_bool(json, weights, "dynamic", false);
    rq_json_add_string(json, weights, "strategy", scheme.bits ? "group" : "block");
    if (scheme.bits) {
        rq_json_add_uint(json, weights, "group_size", scheme.group);
        return;
    }
    cJSON *block = rq_json_add_array(json, weights, "block_structure");
    for (int side = 0; side < 2; side++)
        rq_json_add_uint(json, block, NULL, RQ_FP8_BLOCK);
}

static void describe(rq_json_builder *json, const struct job *job) {
    static const char *every_linear[] = {"Linear"};
    cJSON *settings = rq_json_add_object(json, json->root, "quantization_config");
    cJSON *groups = rq_json_add_object(json, settings, "config_groups");
    const char *format = format_of(job->schemes[0]);
    for (size_t i = 0; i < job->scheme_count; i++) {
        char key[32];
        snprintf(key, sizeof key, "group_%zu", i);
        cJSON *group = rq_json_add_object(json, groups, key);
        add_names(json, group, "targets",
                  job->scheme_count == 1 ? &(rq_names){every_linear, 1} : &job->targets[i]);
        rq_json_add_string(json, group, "format", format_of(job->schemes[i]));
        add_weights(json, group, job->schemes[i]);
        if (strcmp(format, format_of(job->schemes[i])) != 0)
            format = "mixed-precision";
    }
    rq_json_add_string(json, settings, "quant_method", "compressed-tensors");
    rq_json_add_string(json, settings, "format", format);
    rq_json_add_string(json, settings, "quantization_status", "compressed");
    add_names(json, settings, "ignore", &job->ignored);
}

static void survey(const rq_shipment *shipment, struct job *job) {
    const rq_tensor *offset = NULL;
    bool has_scales = false;
    for (size_t i = 0; i < shipment->source->tensor_count; i++) {
        const rq_tensor *tensor = &shipment->source->tensors[i];
        if (!has_integers(tensor))
            continue;
        has_scales = true;
        if (rq_is_routed_stack(tensor))
            job->expert_group = carrier_of(tensor, job->expert_group).group;
        if (rq_lattice_of(tensor->encoding).anchor == RQ_OFFSET)
            offset = tensor;
    }
    if (has_scales && !shipment->floats.codec)
        job->dtype = RQ_F16;
    if (has_scales && job->dtype == RQ_BF16)
        rq_warn(shipment->observer,
                "the scales are f16, and an engine that runs in bf16 rounds them");
    if (offset)
        rq_warn(shipment->observer,
                "compressed-tensors has no offsets, so %s becomes int8; a conversion with --rule "
                "'*_proj.weight=int4:g128:sym' exports as int4",
                rq_tensor_label(offset).text);
}

bool rq_ship_compressed(rq_shipment *shipment, rq_error *error) {
    struct job job = {rq_model_dtype(shipment), .expert_group = RQ_MAX_GROUP};
    survey(shipment, &job);
    rq_config_edit edit;
    /* A tied head has no tensor, but is a linear layer all the same. */
    const bool ok = rq_config_begin(&edit, shipment, job.dtype, error) &&
                    rq_names_add(&job.ignored, shipment->arena, "lm_head", error) &&
                    rq_ship_hf_tensors(shipment, ship, &job, error) &&
                    rq_ship_shards(shipment, "pt", error);
    rq_names_sort(&job.ignored);
    if (ok && job.scheme_count)
        describe(&edit.json, &job);
    else if (ok)
        rq_warn(shipment->observer, "no linear layer has codes, so this is a plain float model");
    return rq_ship_config(shipment, &edit, ok, error);
}
