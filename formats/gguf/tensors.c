/* From stored tensors to logical ones. Whatever has no rule keeps its name and its values. */
#include <stdio.h>
#include <string.h>

#include "formats/gguf/parts.h"
#include "formats/gguf/undo.h"
#include "formats/names.h"
#include "formats/view.h"

struct translation {
    rq_checkpoint *checkpoint;
    const rq_gguf_model *model;
    rq_gguf_undoer undoer;
};

/* "blk.LAYER.MODULE.SUFFIX", taken apart. */
struct place {
    long layer; /* -1 for a global */
    const char *rest;
};

static struct place place_of(const char *name) {
    const long layer = rq_starts_with(name, "blk.") ? rq_layer_of(name, true) : -1;
    char prefix[32];
    const int length = snprintf(prefix, sizeof prefix, "blk.%ld.", layer);
    return layer >= 0 && rq_starts_with(name, prefix) ? (struct place){layer, name + length}
                                                      : (struct place){-1, name};
}

static bool can_be_at(const rq_gguf_model *model, rq_module module, long layer) {
    if (rq_module_is_predictor(module))
        return layer >= 0 && (size_t)layer == model->layers;
    return rq_module_is_in_layer(module) == (layer >= 0);
}

static const char *suffix_after(const rq_module_names *names, const char *rest) {
    const char *suffix = rq_module_suffix(rest, names->gguf);
    return !suffix && names->ollama ? rq_module_suffix(rest, names->ollama) : suffix;
}

/* A family's own names come before those that it inherits. */
static rq_address address_of(const rq_gguf_model *model, struct place place) {
    const rq_naming *naming = model->family->naming;
    for (const rq_naming *level = naming; level; level = level->base)
        for (rq_module module = RQ_NO_MODULE + 1; module < RQ_MODULE_COUNT; module++) {
            const rq_module_names *names = &level->modules[module];
            if (names != rq_names_of(naming, module) || !can_be_at(model, module, place.layer))
                continue;
            const char *suffix = suffix_after(names, place.rest);
            if (suffix)
                return (rq_address){module, (size_t)place.layer, suffix};
        }
    return (rq_address){RQ_NO_MODULE};
}

/* The layers past the model's own are for multi-token prediction. */
static const char *logical_name(const rq_gguf_model *model, rq_address address, rq_arena *arena,
                                rq_error *error) {
    const rq_naming *naming = model->family->naming;
    if (rq_module_is_in_layer(address.module) && model->layers && address.layer >= model->layers &&
        !model->family->gguf.predictors_are_layers)
        return rq_arena_printf(arena, error, "mtp.layers.%zu.%s%s", address.layer - model->layers,
                               rq_names_of(naming, address.module)->hf, address.suffix);
    return rq_arena_strdup(arena, rq_name_at(naming, address).text, error);
}

/* For what only such a layer has, where it is numbered with the others. Any other name stays. */
static const char *predictor_name(const rq_gguf_model *model, const char *name, rq_arena *arena,
                                  rq_error *error) {
    const struct place place = place_of(name);
    const rq_naming *naming = model->family->naming;
    if (!model->family->gguf.predictors_are_layers || !rq_starts_with(place.rest, "nextn."))
        return name;
    char *logical = rq_arena_printf(arena, error, "%s%s%ld%s", naming->prefix, naming->layers,
                                    place.layer, place.rest + strlen("nextn"));
    char *head = logical ? strstr(logical, ".shared_head_") : NULL;
    if (head)
        head[strlen(".shared_head")] = '.';
    return logical;
}

/* GGUF may drop the leading axis where there is one expert, or one row of gates. */
static bool restore_rank(rq_tensor *tensor, rq_module module, rq_arena *arena, rq_error *error) {
    const uint64_t *dims = tensor->shape.dims;
    /* It stacks these by head. Their rows follow one another all the same. */
    if ((module == RQ_LATENT_KEYS || module == RQ_LATENT_VALUES) && tensor->shape.rank == 3)
        return rq_view_restacked(tensor, &(rq_shape){2, {dims[0] * dims[1], dims[2]}}, arena,
                                 error);
    const rq_role role = rq_module_role(module);
    const int rank = role == RQ_EXPERT ? 3 : role == RQ_DELICATE ? 2 : 0;
    if (tensor->shape.rank != rank - 1 || !rq_ends_with(tensor->name, ".weight"))
        return true;
    rq_shape shape = {rank, {1}};
    memcpy(shape.dims + 1, dims, (size_t)(rank - 1) * sizeof(uint64_t));
    return rq_view_reshaped(tensor, &shape, arena, error);
}

static bool add_logical(struct translation *work, rq_tensor tensor, rq_error *error) {
    const rq_gguf_model *model = work->model;
    rq_arena *arena = &work->checkpoint->arena;
    const rq_address address = address_of(model, place_of(tensor.name));
    const rq_module_names *names = rq_names_of(model->family->naming, address.module);
    unsigned changes = names ? names->changes & model->changes : 0;
    if (rq_ends_with(tensor.name, ".bias"))
        changes &= ~RQ_GGUF_VALUE_COLUMNS;
    if (names && rq_gguf_can_undo(&work->undoer, changes)) {
        if (!restore_rank(&tensor, address.module, arena, error) ||
            !rq_gguf_undo(&work->undoer, &tensor, changes, error))
            return false;
        tensor.name = logical_name(model, address, arena, error);
    } else {
        tensor.name = predictor_name(model, tensor.name, arena, error);
    }
    return tensor.name && rq_checkpoint_add(work->checkpoint, &tensor, error);
}

/* The stored tensor named by the first `length` bytes of `name` and then `ending`. */
static const rq_tensor *relative(const struct translation *work, const char *name, size_t length,
                                 const char *ending) {
    char full[512];
    snprintf(full, sizeof full, "%.*s%s", (int)length, name, ending);
    return rq_checkpoint_find_logical(&work->model->stored, full);
}

/* Some files join the rows of projections that share an input. */
enum fusion { GATE_UP, BETA_ALPHA, QKV_GATE, QKV, NOT_FUSED };

static const struct {
    const char *whole, *pieces[RQ_GGUF_MAX_PIECES];
} fusions[] = {
    [GATE_UP] = {"ffn_gate_up_exps", {"ffn_gate_exps", "ffn_up_exps"}},
    [BETA_ALPHA] = {"ssm_beta_alpha", {"ssm_beta", "ssm_alpha"}},
    [QKV_GATE] = {"attn_qkv_gate", {"attn_qkv", "attn_gate"}},
    [QKV] = {"attn_qkv", {"attn_q", "attn_k", "attn_v"}},
    [NOT_FUSED] = {0},
};

static enum fusion fusion_of(const char *name) {
    enum fusion fusion = GATE_UP;
    while (fusion < NOT_FUSED && !rq_module_suffix(place_of(name).rest, fusions[fusion].whole))
        fusion++;
    return fusion;
}

static size_t count_pieces(enum fusion fusion) {
    return fusions[fusion].pieces[2] ? 3 : fusion == NOT_FUSED ? 0 : 2;
}

static const char *piece_name(const char *name, enum fusion fusion, size_t piece, rq_arena *arena,
                              rq_error *error) {
    const char *rest = place_of(name).rest;
    return rq_arena_printf(arena, error, "%.*s%s%s", (int)(rest - name), name,
                           fusions[fusion].pieces[piece], rest + strlen(fusions[fusion].whole));
}

/* Of each piece but the first; zero where the tensor stays whole. */
static size_t count_later_rows(const struct translation *work, const rq_tensor *tensor,
                               enum fusion fusion, size_t rows) {
    const char *rest = place_of(tensor->name).rest;
    const rq_gguf_sizes *sizes = &work->model->sizes;
    /* attn_qkv stays whole in a delta net, and where transformers has it so too. */
    const bool splits =
        !rq_names_of(work->model->family->naming, RQ_QUERY_KEY_VALUE) &&
        relative(work, tensor->name, (size_t)(rest - tensor->name), "attn_output.weight");
    const rq_module_names *experts = rq_names_of(work->model->family->naming, RQ_EXPERTS_GATE_UP);
    const size_t later_rows[] = {
        [GATE_UP] = !experts || experts->changes & RQ_GGUF_PARTED ? rows / 2 : 0,
        [BETA_ALPHA] = rows / 2,
        [QKV_GATE] = sizes->value_heads * sizes->value_dim,
        [QKV] = splits * sizes->kv_heads * sizes->head_dim,
        [NOT_FUSED] = 0,
    };
    return later_rows[fusion];
}

static bool add_pieces(struct translation *work, const rq_tensor *tensor, rq_error *error) {
    rq_arena *arena = &work->checkpoint->arena;
    const size_t rows = tensor->shape.rank == 1 ? rq_tensor_cols(tensor) : rq_tensor_rows(tensor);
    const enum fusion fusion = fusion_of(tensor->name);
    const size_t count = count_pieces(fusion);
    const size_t later_rows = count_later_rows(work, tensor, fusion, rows);
    if (!count || !later_rows)
        return add_logical(work, *tensor, error);
    if (later_rows > (rows - !!rows) / (count - 1))
        return rq_fail(error, "%s: %s has too few rows for the heads in the metadata",
                       rq_tensor_path(tensor), tensor->name);
    for (size_t i = 0, first = 0; i < count; i++) {
        const size_t end = rows - (count - 1 - i) * later_rows;
        rq_tensor piece = *tensor;
        piece.name = piece_name(tensor->name, fusion, i, arena, error);
        if (!piece.name || !rq_view_slice(&piece, first, end - first, arena, error) ||
            !add_logical(work, piece, error))
            return false;
        first = end;
    }
    return true;
}

/* X.scale multiplies X.weight: NVFP4's second level of scaling. Some families have a module of that
 * name, which is no such thing. */
static bool is_scale(const struct translation *work, const char *name) {
    return rq_ends_with(name, ".scale") && !address_of(work->model, place_of(name)).module &&
           relative(work, name, strlen(name) - strlen(".scale"), ".weight");
}

static bool translate(struct translation *work, rq_tensor tensor, rq_error *error) {
    const char *name = tensor.name;
    if (is_scale(work, name) || rq_gguf_is_rope_setting(work->model, name))
        return true;
    const rq_tensor *scales = rq_ends_with(name, ".weight")
                                  ? relative(work, name, strlen(name) - strlen(".weight"), ".scale")
                                  : NULL;
    if (scales && is_scale(work, scales->name) &&
        !rq_view_scaled(&tensor, scales, &work->checkpoint->arena, error))
        return false;
    return add_pieces(work, &tensor, error);
}

bool rq_gguf_translate_tensors(rq_checkpoint *checkpoint, const rq_gguf_model *model,
                               rq_error *error) {
    struct translation work = {checkpoint, model, {&model->sizes, .arena = &checkpoint->arena}};
    checkpoint->tensors = NULL;
    checkpoint->tensor_count = 0;
    for (size_t i = 0; i < model->stored.tensor_count; i++)
        if (!rq_checkpoint_add_stored(checkpoint, &model->stored.tensors[i], error) ||
            !translate(&work, model->stored.tensors[i], error))
            return false;
    return rq_checkpoint_sort(checkpoint, error);
}

/* A stack of experts may be a module's weight or a parameter by itself. */
static const rq_tensor *find_module(const rq_checkpoint *checkpoint, rq_address address) {
    const rq_tensor *tensor = rq_checkpoint_find_at(checkpoint, address);
    if (tensor || rq_module_role(address.module) != RQ_EXPERT ||
        strcmp(address.suffix, ".bias") == 0)
        return tensor;
    address.suffix = *address.suffix ? "" : ".weight";
    return rq_checkpoint_find_at(checkpoint, address);
}

/* The checkpoint may have whole what the name is a part of, or the other way round. */
static void find_kin(const rq_gguf_model *model, rq_address address, rq_gguf_found *found) {
    rq_address kin[2] = {rq_gguf_whole_of(model->family, address)};
    const size_t count = kin->module ? 1 : rq_gguf_parts_of(model->family, address, kin);
    for (size_t i = 0; i < count && found->count < RQ_GGUF_MAX_PIECES; i++)
        if ((found->tensors[found->count] = find_module(model->checkpoint, kin[i])))
            found->count++;
    found->is_unused |= address.module == RQ_LATENT_KEYS;
}

static bool find_whole(const rq_gguf_model *model, const char *name, rq_gguf_found *found,
                       rq_arena *arena, rq_error *error) {
    const rq_address address =
        model->family ? address_of(model, place_of(name)) : (rq_address){RQ_NO_MODULE};
    const char *logical = address.module  ? logical_name(model, address, arena, error)
                          : model->family ? predictor_name(model, name, arena, error)
                                          : name;
    if (!logical)
        return false;
    const rq_tensor *tensor = rq_checkpoint_find_tied(model->checkpoint, logical);
    if (!tensor && address.module)
        tensor = find_module(model->checkpoint, address);
    if (!tensor)
        tensor = rq_checkpoint_find_logical(model->checkpoint, name);
    else if (address.module)
        found->changes |=
            rq_names_of(model->family->naming, address.module)->changes & model->changes;
    if (tensor)
        found->tensors[found->count++] = tensor;
    else if (address.module)
        find_kin(model, address, found);
    return true;
}

bool rq_gguf_find_tensors(const rq_gguf_model *model, const char *name, rq_gguf_found *found,
                          rq_arena *arena, rq_error *error) {
    *found = (rq_gguf_found){0};
    if (!find_whole(model, name, found, arena, error))
        return false;
    const enum fusion fusion = found->count ? NOT_FUSED : fusion_of(name);
    for (size_t i = 0; i < count_pieces(fusion); i++) {
        const char *piece = piece_name(name, fusion, i, arena, error);
        if (!piece || !find_whole(model, piece, found, arena, error))
            return false;
    }
    return true;
}
