#include "formats/gguf/parts.h"

#include "formats/gguf/contents.h"
#include "formats/view.h"

static const struct parting {
    rq_module whole, parts[2];
    const char *suffix; /* of the parts */
} partings[] = {
    {RQ_GATE_UP, {RQ_GATE, RQ_UP}, ".weight"},
    {RQ_EXPERTS_GATE_UP, {RQ_EXPERTS_GATE, RQ_EXPERTS_UP}, ".weight"},
    {RQ_EXPERTS_GATE_UP_BIAS, {RQ_EXPERTS_GATE, RQ_EXPERTS_UP}, ".bias"},
    {RQ_LATENT_UP, {RQ_LATENT_KEYS, RQ_LATENT_VALUES}, ".weight"},
    {RQ_DELTA_QKVZ, {RQ_DELTA_QKV, RQ_DELTA_Z}, ".weight"},
};

static const struct parting *parting_of(rq_module whole) {
    for (size_t i = 0; i < RQ_COUNT(partings); i++)
        if (partings[i].whole == whole)
            return &partings[i];
    return NULL;
}

static const struct parting *parting_with(const rq_naming *naming, rq_address part) {
    for (const struct parting *p = partings; p < partings + RQ_COUNT(partings); p++)
        if ((p->parts[0] == part.module || p->parts[1] == part.module) &&
            strcmp(p->suffix, part.suffix) == 0 && rq_names_of(naming, p->whole))
            return p;
    return NULL;
}

static rq_address part_at(const struct parting *parting, size_t index, size_t layer) {
    return (rq_address){parting->parts[index], layer, parting->suffix};
}

static rq_address whole_at(const rq_naming *naming, const struct parting *parting, size_t layer) {
    const bool is_bare = rq_ends_with(rq_names_of(naming, parting->whole)->gguf, parting->suffix);
    return (rq_address){parting->whole, layer, is_bare ? "" : parting->suffix};
}

size_t rq_gguf_parts_of(const rq_family *family, rq_address whole, rq_address parts[2]) {
    const struct parting *parting = parting_of(whole.module);
    size_t count = 0;
    if (!parting || !(rq_names_of(family->naming, whole.module)->changes & RQ_GGUF_PARTED))
        return 0;
    for (size_t i = 0; i < 2; i++)
        if (parting->parts[i] != RQ_LATENT_KEYS)
            parts[count++] = part_at(parting, i, whole.layer);
    return count;
}

rq_address rq_gguf_whole_of(const rq_family *family, rq_address part) {
    const struct parting *parting = part.module ? parting_with(family->naming, part) : NULL;
    return parting && part.module != RQ_LATENT_KEYS ? whole_at(family->naming, parting, part.layer)
                                                    : (rq_address){RQ_NO_MODULE};
}

struct work {
    const rq_gguf_model *model;
    rq_arena *arena;
    rq_transposer *transposer;
};

/* The whole is in so many like groups of rows, each with a share of both parts. */
static size_t count_groups(const rq_gguf_model *model, rq_module whole, size_t first_rows) {
    if (whole == RQ_LATENT_UP)
        return model->sizes.heads;
    if (whole == RQ_DELTA_QKVZ)
        return model->sizes.key_heads;
    return model->family->naming->alternates ? first_rows : 1;
}

/* A group's runs of rows. The last is the second part's, and the others follow one another in the
 * first part. False where the rows do not come out even. */
static bool find_runs(rq_module whole, size_t groups, const size_t rows[2], size_t runs[4]) {
    if (!groups || !rows[0] || !rows[1] || rows[0] % groups || rows[1] % groups ||
        rows[0] + rows[1] > RQ_MAX_COLS)
        return false;
    const size_t first = rows[0] / groups, second = rows[1] / groups;
    const size_t key = whole == RQ_DELTA_QKVZ && first > second ? (first - second) / 2 : 0;
    memcpy(runs, (size_t[]){key, key, first - 2 * key, second}, 4 * sizeof *runs);
    return whole == RQ_LATENT_UP || runs[2] == second;
}

/* Gives the whole's row for each of the parts' rows, or with `inverse` the other way round. */
static const uint32_t *order_rows(const struct work *work, rq_module whole, const size_t rows[2],
                                  bool inverse, const rq_tensor *named, rq_error *error) {
    const size_t groups = count_groups(work->model, whole, rows[0]), total = rows[0] + rows[1];
    size_t runs[4];
    if (!find_runs(whole, groups, rows, runs)) {
        rq_fail(error, "%s: %s does not fit the model's sizes", rq_tensor_path(named), named->name);
        return NULL;
    }
    uint32_t *order = rq_arena_alloc(work->arena, total, sizeof *order, error);
    for (size_t run = 0, start = 0, place = 0; order && run < 4; start += runs[run++])
        for (size_t i = 0; i < groups * runs[run]; i++, place++) {
            const size_t row = i / runs[run] * (total / groups) + start + i % runs[run];
            order[inverse ? row : place] = (uint32_t)(inverse ? place : row);
        }
    return order;
}

/* Transposes each head's block of rows. */
static bool turn_heads(struct work *work, rq_tensor *tensor, rq_error *error) {
    const size_t heads = work->model->sizes.heads;
    const size_t rows = heads ? rq_tensor_rows(tensor) / heads : 0, cols = rq_tensor_cols(tensor);
    return rq_view_restacked(tensor, &(rq_shape){3, {heads, rows, cols}}, work->arena, error) &&
           rq_view_transposed(tensor, &work->transposer, work->arena, error) &&
           rq_view_restacked(tensor, &(rq_shape){2, {heads * cols, rows}}, work->arena, error);
}

/* An expert's bias is treated as a matrix with one column. */
static bool set_bias_rank(rq_tensor *tensor, int rank, rq_arena *arena, rq_error *error) {
    const uint64_t *dims = tensor->shape.dims;
    return rq_view_reshaped(tensor, &(rq_shape){rank, {dims[0], dims[1], rank == 3}}, arena, error);
}

static bool can_be_joined(const rq_tensor *first, const rq_tensor *second) {
    const rq_shape *shape = &first->shape;
    return shape->rank == second->shape.rank && rq_tensor_cols(first) == rq_tensor_cols(second) &&
           rq_can_transpose(first) && rq_can_transpose(second) &&
           (shape->rank == 2 || shape->dims[0] == second->shape.dims[0]);
}

/* `*whole` starts as the first part. */
static bool join(struct work *work, rq_module module, rq_tensor *whole, rq_tensor second,
                 rq_error *error) {
    rq_arena *arena = work->arena;
    const bool is_bias = module == RQ_EXPERTS_GATE_UP_BIAS;
    if (module == RQ_LATENT_UP && !turn_heads(work, whole, error))
        return false;
    if (is_bias &&
        !(set_bias_rank(whole, 3, arena, error) && set_bias_rank(&second, 3, arena, error)))
        return false;
    if (!can_be_joined(whole, &second))
        return rq_fail(error, "%s: %s does not fit %s", rq_tensor_path(whole), whole->name,
                       second.name);
    const size_t rows[2] = {rq_tensor_rows(whole), rq_tensor_rows(&second)};
    const uint32_t *order = order_rows(work, module, rows, true, whole, error);
    return order && rq_view_joined(whole, &second, arena, error) &&
           rq_view_rows(whole, order, rows[0] + rows[1], arena, error) &&
           (!is_bias || set_bias_rank(whole, 2, arena, error));
}

static const rq_tensor *find(const rq_checkpoint *list, const rq_naming *naming,
                             rq_address address) {
    return rq_checkpoint_find_logical(list, rq_name_at(naming, address).text);
}

/* False unless the file has both. */
static bool find_own_parts(const rq_gguf_model *model, const struct parting *parting, size_t layer,
                           const rq_tensor *parts[2]) {
    for (size_t i = 0; i < 2; i++)
        parts[i] = find(&model->unjoined, model->family->naming, part_at(parting, i, layer));
    return parts[0] && parts[1];
}

static bool add_joined(struct work *work, rq_checkpoint *checkpoint, const rq_tensor *tensor,
                       rq_error *error) {
    const rq_naming *naming = work->model->family->naming;
    const rq_address address = rq_parse_name(naming, tensor->name);
    const struct parting *parting = address.module ? parting_with(naming, address) : NULL;
    const rq_tensor *parts[2];
    if (!parting || !find_own_parts(work->model, parting, address.layer, parts))
        return rq_checkpoint_add(checkpoint, tensor, error);
    if (tensor != parts[0])
        return true;
    rq_tensor whole = *tensor;
    const rq_label name = rq_name_at(naming, whole_at(naming, parting, address.layer));
    return join(work, parting->whole, &whole, *parts[1], error) &&
           (whole.name = rq_arena_strdup(work->arena, name.text, error)) &&
           rq_checkpoint_add(checkpoint, &whole, error);
}

bool rq_gguf_join_parts(rq_checkpoint *checkpoint, rq_gguf_model *model, rq_error *error) {
    struct work work = {model, .arena = &checkpoint->arena};
    model->unjoined = *checkpoint;
    checkpoint->tensors = NULL;
    checkpoint->tensor_count = 0;
    for (size_t i = 0; i < model->unjoined.tensor_count; i++)
        if (!add_joined(&work, checkpoint, &model->unjoined.tensors[i], error))
            return false;
    model->has_parts = checkpoint->tensor_count < model->unjoined.tensor_count;
    return rq_checkpoint_sort(checkpoint, error);
}

bool rq_gguf_has_parts(const rq_checkpoint *checkpoint) {
    return rq_is_plain_gguf(checkpoint) &&
           ((const rq_gguf_model *)checkpoint->generated.state)->has_parts;
}

static bool cut(struct work *work, rq_tensor whole, rq_tensor parts[2], rq_error *error) {
    const rq_gguf_sizes *sizes = &work->model->sizes;
    const rq_module module = whole.module;
    const bool is_bias = module == RQ_EXPERTS_GATE_UP_BIAS;
    if (is_bias && !set_bias_rank(&whole, 3, work->arena, error))
        return false;
    const size_t total = rq_tensor_rows(&whole);
    const size_t second = module == RQ_LATENT_UP    ? sizes->heads * sizes->latent_value_dim
                          : module == RQ_DELTA_QKVZ ? sizes->value_heads * sizes->value_dim
                                                    : total / 2;
    const size_t rows[2] = {total - rq_min(second, total), second};
    const uint32_t *order = order_rows(work, module, rows, false, &whole, error);
    for (size_t i = 0; order && i < 2; i++) {
        parts[i] = whole;
        if (!rq_view_rows(&parts[i], order + i * rows[0], rows[i], work->arena, error) ||
            (is_bias && !set_bias_rank(&parts[i], 2, work->arena, error)))
            return false;
    }
    return order && (module != RQ_LATENT_UP || turn_heads(work, parts, error));
}

static bool is_cut(const rq_gguf_model *model, const rq_tensor *tensor) {
    return !model->header && rq_can_transpose(tensor) &&
           rq_names_of(model->family->naming, tensor->module)->changes & RQ_GGUF_PARTED;
}

/* Appends the tensor, or its parts. */
static bool add_parted(struct work *work, rq_checkpoint *parted, const rq_tensor *tensor,
                       rq_error *error) {
    const rq_gguf_model *model = work->model;
    const rq_naming *naming = model->family->naming;
    const struct parting *parting = parting_of(tensor->module);
    const size_t layer = rq_parse_name(naming, tensor->name).layer;
    rq_tensor *parts = parted->tensors + parted->tensor_count++;
    const rq_tensor *own[2];
    if (parting && model->has_parts && find_own_parts(model, parting, layer, own)) {
        parts[0] = *own[0];
        parts[1] = *own[1];
    } else if (!parting || !is_cut(model, tensor)) {
        *parts = *tensor;
        return true;
    } else if (!cut(work, *tensor, parts, error)) {
        return false;
    }
    parted->tensor_count++;
    for (size_t i = 0; i < 2; i++) {
        parts[i].module = parting->parts[i];
        parts[i].stored = tensor->stored;
        parts[i].whole = tensor->name;
        parts[i].name = rq_arena_strdup(work->arena,
                                        rq_name_at(naming, part_at(parting, i, layer)).text, error);
    }
    return parts[0].name && parts[1].name;
}

bool rq_gguf_part(rq_checkpoint *checkpoint, rq_arena *arena, rq_error *error) {
    const rq_gguf_model model = rq_is_plain_gguf(checkpoint)
                                    ? *(const rq_gguf_model *)checkpoint->generated.state
                                    : rq_gguf_model_for(checkpoint);
    if (model.header ? !model.has_parts : !model.layers)
        return true;
    struct work work = {&model, .arena = arena};
    const rq_tensor *tensors = checkpoint->tensors;
    const size_t count = checkpoint->tensor_count;
    checkpoint->tensor_count = 0;
    if (!(checkpoint->tensors = rq_arena_alloc(arena, 2 * count, sizeof *tensors, error)))
        return false;
    for (size_t i = 0; i < count; i++)
        if (!add_parted(&work, checkpoint, &tensors[i], error))
            return false;
    return rq_checkpoint_sort(checkpoint, error);
}
