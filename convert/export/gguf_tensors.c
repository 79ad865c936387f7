/* Each tensor that the model runs with: its GGUF name, order and type. */
#include <string.h>

#include "convert/export/codes.h"
#include "convert/export/gguf.h"
#include "formats/names.h"
#include "formats/view.h"
#include "model/families/gguf_floats.h"
#include "quant/gguf/gguf.h"
#include "quant/gguf/twin.h"

enum { BLOCK = 32 };

bool rq_gguf_may_quantize(const char *architecture, const rq_tensor *tensor) {
    const size_t cols = rq_tensor_cols(tensor);
    const bool is_matrix = tensor->shape.rank <= 3 && rq_shape_count(&tensor->shape) > cols &&
                           cols <= RQ_MAX_COLS && rq_encoding_is_real(tensor->encoding);
    return is_matrix && !rq_gguf_keeps_floats(architecture, tensor->name);
}

bool rq_gguf_arrange(rq_arrangement *arrangement, const rq_tensor *source, unsigned changes,
                     const rq_gguf_sizes *sizes, rq_arena *arena, rq_error *error) {
    const unsigned move = changes & RQ_GGUF_MOVES;
    const size_t index = arrangement->count++;
    arrangement->sources[index] = source;
    if (!move || (move & RQ_GGUF_TILED && sizes->key_heads == sizes->value_heads))
        return true;
    const size_t count =
        move == RQ_GGUF_VALUE_COLUMNS ? rq_tensor_cols(source) : source->shape.dims[0];
    uint32_t *origins = rq_arena_alloc(arena, 2 * count, sizeof *origins, error);
    if (!origins)
        return false;
    uint32_t *places = origins + count;
    if (!rq_gguf_order(move, sizes, count, places))
        return rq_fail(error, "%s: %s is %s, which does not fit the model's heads",
                       rq_tensor_path(source), source->name, rq_shape_label(&source->shape).text);
    for (size_t i = 0; i < count; i++)
        origins[places[i]] = (uint32_t)i;
    if (move == RQ_GGUF_VALUE_COLUMNS) {
        arrangement->columns = origins;
        arrangement->run = sizes->value_dim;
    } else {
        arrangement->rows[index] = origins;
    }
    return true;
}

static bool rearrange(const rq_gguf_export *job, rq_item *item, unsigned changes, rq_error *error) {
    const rq_gguf_sizes sizes = rq_gguf_sizes_of(&job->model->architecture);
    rq_arena *arena = job->plan->arena;
    rq_arrangement *moved = &item->arrangement;
    rq_tensor *tensor = &item->tensor;
    const uint64_t *dims = tensor->shape.dims;
    if (changes & RQ_GGUF_SQUEEZED &&
        !rq_view_reshaped(tensor, &(rq_shape){2, {dims[0], dims[2]}}, arena, error))
        return false;
    if (!rq_gguf_arrange(moved, item->outcome->source, changes, &sizes, arena, error))
        return false;
    if (!moved->columns)
        return !moved->rows[0] || rq_view_rows(tensor, moved->rows[0], dims[0], arena, error);
    /* Our groups may span heads, but the blocks that are packed from them do not. */
    if (rq_part_count(tensor->encoding) > 1 && moved->run % BLOCK == 0)
        return (item->columns = moved->columns);
    return rq_view_columns(tensor, moved->columns, moved->run, arena, error);
}

/* Folding a 1 or an exponential into a vector loses digits, which count as the export's error. */
static bool fold(const rq_gguf_export *job, rq_item *item, unsigned changes, rq_error *error) {
    const rq_gguf_folding *folding = rq_gguf_folding_of(changes);
    const size_t count = rq_tensor_cols(&item->tensor);
    if (!folding)
        return true;
    float *values = rq_arena_alloc(job->plan->arena, 2 * count, sizeof *values, error);
    if (!values || !rq_decode_tensor(&item->tensor, values, rq_isa_best(), error))
        return false;
    for (size_t i = 0; i < count; i++)
        values[count + i] = folding->undo(folding->fold(values[i]));
    rq_measure(&item->outcome->stats, values, values + count, 1, count, rq_isa_best());
    return rq_view_floats(&item->tensor, folding->fold, NULL, job->plan->arena, error);
}

static bool pack_blocks(const rq_item *item, const rq_band *band, size_t row, const uint8_t *codes,
                        uint8_t *const *shares) {
    const rq_gguf_type *type = rq_gguf_type_of(item->type);
    for (size_t k = 0; k < band->cols; k += type->values) {
        const size_t from = item->columns ? item->columns[k] : k;
        const rq_grid grid = rq_grid_at(band, row, from, item->levels);
        type->pack(&(rq_gguf_fields){grid.scale, -grid.lowest, .codes = codes + from},
                   shares[0] + k / type->values * type->bytes);
    }
    return true;
}

/* A GGUF lists a tensor's own shape, and not its blocks'. */
static void set_type(rq_item *item, unsigned type) {
    const rq_shape *shape = &item->tensor.shape;
    item->type = type;
    item->has_gguf_columns = true;
    item->piece_count = 1;
    item->pieces[0].entry = (rq_entry){item->tensor.name, RQ_U8, *shape,
                                       .bytes = rq_encoded_bytes(rq_gguf_encoding(type), shape)};
    if (item->heads)
        item->pieces[0].entry.shape =
            (rq_shape){3, {item->heads, shape->dims[0] / item->heads, shape->dims[1]}};
}

bool rq_gguf_store_as(const rq_export_plan *plan, rq_item *item, rq_encoding encoding,
                      rq_error *error) {
    if (item->columns && !rq_view_floats(&item->tensor, NULL, item->columns, plan->arena, error))
        return false;
    item->columns = NULL;
    item->pack = NULL;
    item->encoding = encoding;
    set_type(item, rq_gguf_id_of(encoding));
    return true;
}

/* False where GGUF has no type for them. */
static bool store_codes(const rq_gguf_export *job, rq_item *item) {
    const rq_encoding source = item->tensor.encoding;
    const size_t cols = rq_tensor_cols(&item->tensor);
    if (!rq_takes_codes(item->tensor.encoding, rq_tensor_cols(&item->tensor)))
        return false;
    const rq_carrier carrier = rq_carrier_for(source, cols, BLOCK, 5);
    if (job->plan->is_exact && !rq_encoding_equal(source, carrier.encoding) &&
        !rq_carries(source, carrier.encoding))
        return false;
    const size_t run = item->columns ? item->arrangement.run : cols;
    const rq_gguf_type *type = rq_gguf_type_for_codes(carrier.levels, carrier.centred, run);
    item->encoding = carrier.encoding;
    item->pack = pack_blocks;
    item->levels = type->levels;
    set_type(item, type->id);
    return true;
}

static bool choose_type(const rq_gguf_export *job, rq_item *item, rq_error *error) {
    const rq_tensor *tensor = &item->tensor, *source = item->outcome->source;
    const rq_role role = rq_role_of(source);
    rq_encoding encoding = rq_floats_for(job->plan, source, RQ_F32);
    /* llama.cpp takes vectors, biases and convolutions only as f32, and gives routers no less. */
    if (role == RQ_OTHER || strstr(tensor->name, "_inp") || rq_ends_with(tensor->name, ".bias") ||
        encoding.option == RQ_F64) {
        encoding = rq_plain_encoding(RQ_F32);
    } else if (tensor->encoding.codec->gguf) {
        encoding = tensor->encoding;
    } else if (rq_tensor_is_quantized(source)) {
        if (store_codes(job, item))
            return true;
        item->is_fallback = true;
    }
    return rq_gguf_store_as(job->plan, item, encoding, error);
}

static bool add_tensor(const rq_gguf_export *job, const rq_slot *slot, rq_error *error) {
    const rq_naming *naming = job->model->architecture.family->naming;
    rq_address address = rq_parse_name(naming, slot->tensor->name);
    address.module = slot->module;
    const rq_module_names *names = rq_names_of(naming, address.module);
    const unsigned changes = names->changes & job->family->changes;

    rq_item item = rq_item_of(job->plan, slot->tensor);
    rq_arena *arena = job->plan->arena;
    const rq_encoding twin = rq_twin_of(item.tensor.encoding);
    if (!item.tensor.encoding.codec->gguf && twin.codec->gguf &&
        !rq_view_carried(&item.tensor, twin, arena, error))
        return false;
    if (slot->module == RQ_LATENT_KEYS || slot->module == RQ_LATENT_VALUES)
        item.heads = job->model->architecture.heads;
    item.tensor.name = rq_arena_strdup(arena, rq_gguf_name_at(naming, address).text, error);
    if (!item.tensor.name || !rearrange(job, &item, changes, error) ||
        !fold(job, &item, changes, error) || !choose_type(job, &item, error))
        return false;
    item.may_quantize = rq_gguf_may_quantize(job->family->architecture, &item.tensor);
    return rq_export_add_item(job->plan, &item, rq_encoding_label(rq_gguf_encoding(item.type)).text,
                              error);
}

static bool check_head(const rq_gguf_export *job, rq_error *error) {
    const rq_weights *weights = &job->model->weights;
    const bool is_own = weights->head_tensor != weights->embedding_tensor &&
                        !rq_item_of(job->plan, weights->head_tensor).outcome->form;
    return !(is_own ? job->family->needs_tied_head : job->family->needs_own_head) ||
           rq_fail(error, "%s: llama.cpp does not run %s in this family; " RQ_OTHER_TARGETS,
                   job->plan->source->path, is_own ? "a head of its own" : "a tied head");
}

bool rq_gguf_lay_out_tensors(rq_gguf_export *job, rq_error *error) {
    const rq_weights *weights = &job->model->weights;
    const rq_tensor *divisors =
        rq_checkpoint_find_logical(job->plan->source, RQ_ROPE_DIVISORS_NAME);
    bool ok = rq_refuse_classifier(job->plan, error) && rq_skip_implied(job->plan, error) &&
              check_head(job, error);
    if (ok && divisors) {
        rq_item item = rq_item_of(job->plan, divisors);
        ok = rearrange(job, &item, 0, error) && choose_type(job, &item, error) &&
             rq_export_add_item(job->plan, &item, NULL, error);
    }
    for (const rq_slot *slot = weights->slots; ok && slot < weights->slots + weights->slot_count;
         slot++)
        if (!rq_item_of(job->plan, slot->tensor).outcome->form)
            ok = add_tensor(job, slot, error);
    return ok;
}
