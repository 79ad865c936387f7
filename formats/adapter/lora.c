/* From each module's pair of factors to the updates of the base's matrices. */
#include <string.h>

#include "formats/adapter/merging.h"
#include "formats/adapter/update.h"
#include "formats/names.h"
#include "formats/view.h"
#include "model/families/others/traits.h"

#define WRAPPED ".base_layer"

/* A is [rank, in] and B is [out, rank]. An embedding's inputs are its tokens, which are rows. */
static const struct form {
    const char *a, *b;
    bool is_embedding;
} forms[] = {
    {".lora_A.weight", ".lora_B.weight", false},
    {".lora_embedding_A", ".lora_embedding_B", true},
};

struct module {
    rq_merging *work;
    rq_arena arena;
    const struct form *form;
    const char *prefix; /* of its tensors' names */
    const char *name;   /* that rank_pattern and alpha_pattern match */
    const rq_tensor *a, *b, *bias, *magnitudes;
    rq_parameter parameter;
    size_t rank;
    float scale;
};

/* Marks the module's tensor of this ending as used, and copies it into the base's arena. */
static bool claim(struct module *module, const char *ending, const rq_tensor **claimed,
                  rq_error *error) {
    rq_merging *work = module->work;
    const char *name = rq_arena_printf(&module->arena, error, "%s%s", module->prefix, ending);
    const rq_tensor *found = name ? rq_checkpoint_find_logical(&work->adapter.folder, name) : NULL;
    if (!found)
        return name;
    if (!rq_encoding_is_real(found->encoding))
        return rq_fail(error, "%s: %s is %s, and must be of floats", rq_tensor_path(found), name,
                       rq_tensor_label(found).text);
    work->used[found - work->adapter.folder.tensors] = true;
    rq_tensor *copy = rq_arena_alloc(&work->base->arena, 1, sizeof *copy, error);
    if (copy)
        *copy = *found;
    return (*claimed = copy);
}

static bool claim_tensors(struct module *module, rq_error *error) {
    const rq_adapter *adapter = &module->work->adapter;
    if (!claim(module, module->form->a, &module->a, error) ||
        !claim(module, module->form->b, &module->b, error) ||
        !claim(module, ".lora_B.bias", &module->bias, error))
        return false;
    if (adapter->settings.dora &&
        (!claim(module, ".lora_magnitude_vector", &module->magnitudes, error) ||
         (!module->magnitudes &&
          !claim(module, ".lora_magnitude_vector.weight", &module->magnitudes, error))))
        return false;
    const char *missing = !module->b                                      ? module->form->b
                          : adapter->settings.dora && !module->magnitudes ? ".lora_magnitude_vector"
                                                                          : NULL;
    return !missing ||
           rq_fail(error, "%s: it lacks %s%s", adapter->folder.path, module->prefix, missing);
}

/* For target_parameters, PEFT wraps a module once for each of them, in the module's own order. So
 * the number of wrappers in a name counts back from the last. */
static bool find_parameter(struct module *module, rq_error *error) {
    static const char *const last_first[] = {"weight", "down_proj", "up_proj", "gate_up_proj"};
    rq_merging *work = module->work;
    char *bare = rq_arena_strdup(&module->arena, module->prefix, error);
    size_t depth = 0;
    for (; bare && rq_ends_with(bare, WRAPPED); depth++)
        bare[strlen(bare) - strlen(WRAPPED)] = '\0';
    for (size_t i = 0; bare && i < RQ_COUNT(last_first); i++) {
        module->name = rq_arena_printf(&module->arena, error, "%s.%s", bare, last_first[i]);
        if (!module->name)
            return false;
        if (!rq_lora_targets_parameter(&work->adapter.settings, module->name))
            continue;
        if (!rq_find_parameter(&module->parameter, work->base, module->name, &module->arena, error))
            return false;
        if (module->parameter.count && !depth--)
            return true;
    }
    module->name = module->prefix;
    const char *weight = rq_arena_printf(&module->arena, error, "%s.weight", module->prefix);
    return bare && weight &&
           rq_require_parameter(work, &module->parameter, weight, module->a, &module->arena, error);
}

static bool expect(const struct module *module, const rq_tensor *tensor, const rq_shape *shape,
                   rq_error *error) {
    return rq_shape_equal(&tensor->shape, shape) ||
           rq_fail(error, "%s: %s is %s, where a rank of %zu and the %s of %s call for %s",
                   rq_tensor_path(tensor), tensor->name, rq_shape_label(&tensor->shape).text,
                   module->rank, rq_shape_label(&module->parameter.shape).text,
                   module->work->base->path, rq_shape_label(shape).text);
}

/* PEFT takes a stack for [out, in] unless its module says otherwise. Llama 4's is [in, out] and
 * does not say so, and there A and B change places, as in an embedding. */
static bool is_turned(const struct module *module) {
    return module->form->is_embedding ||
           (module->parameter.is_stack &&
            rq_traits_of(module->work->base->config).peft_turns_stacks);
}

/* A stack's experts lie side by side in the ranks. A convolution's kernel is all in A. */
static bool check_shapes(const struct module *module, rq_error *error) {
    const rq_parameter *parameter = &module->parameter;
    const uint64_t *dims = parameter->shape.dims;
    rq_shape a = parameter->shape;
    if (a.rank < 2 || !rq_shape_count(&a) ||
        !rq_encoding_is_real(parameter->pieces->tensor->encoding) ||
        (module->form->is_embedding && a.rank != 2))
        return rq_fail(error, "%s: %s is no matrix of weights in %s", rq_tensor_path(module->a),
                       module->name, module->work->base->path);
    if (parameter->is_stack)
        a = (rq_shape){2, {dims[1], dims[2]}};
    if (is_turned(module))
        a = (rq_shape){2, {a.dims[1], a.dims[0]}};
    const size_t outputs = a.dims[0], ranks = module->rank * (parameter->is_stack ? dims[0] : 1);
    const rq_shape b = {a.rank, {outputs, ranks, 1, 1, 1, 1, 1, 1}};
    a.dims[0] = ranks;
    if (!expect(module, module->a, &a, error) || !expect(module, module->b, &b, error))
        return false;
    if (module->magnitudes &&
        (parameter->is_stack || rq_shape_count(&module->magnitudes->shape) != outputs))
        return rq_fail(error, "%s: %s must hold one magnitude for each of %zu outputs",
                       rq_tensor_path(module->a), module->magnitudes->name, outputs);
    return !module->bias || expect(module, module->bias, &(rq_shape){1, {outputs}}, error);
}

/* A has its experts one after another, and B has them innermost. */
static rq_update update_for(const struct module *module, const rq_piece_of_base *piece) {
    const size_t experts = module->parameter.is_stack ? module->parameter.shape.dims[0] : 1;
    const size_t ranks = module->rank * experts, inputs = rq_shape_count(&module->a->shape) / ranks;
    const bool turned = is_turned(module);
    const size_t in_a = turned ? piece->first_row : 0, in_b = turned ? 0 : piece->first_row;
    const rq_factor a = {module->a, piece->expert * module->rank * inputs + in_a, inputs, 1};
    const rq_factor b = {module->b, in_b * ranks + piece->expert, ranks, experts};
    return (rq_update){turned ? rq_factor_transposed(a) : b,
                       turned ? rq_factor_transposed(b) : a,
                       module->rank,
                       module->scale,
                       module->magnitudes,
                       .by_column = turned};
}

/* `updates` has an array for each of the base's tensors that has any. */
static bool put(rq_merging *work, rq_update **updates, const rq_piece_of_base *piece,
                rq_update update, rq_error *error) {
    const rq_tensor *tensor = piece->tensor;
    rq_update **own = &updates[tensor - work->base->tensors];
    const size_t matrices = rq_is_expert_stack(tensor) ? tensor->shape.dims[0] : 1;
    if (!*own && !(*own = rq_arena_alloc(&work->base->arena, matrices, sizeof update, error)))
        return false;
    if (piece->matrix >= matrices || (*own)[piece->matrix].rank)
        return rq_fail(error, "%s: it has a second update for %s", work->adapter.folder.path,
                       tensor->name);
    (*own)[piece->matrix] = update;
    return rq_note_change(work, tensor, error);
}

/* lora_bias adds to the base's bias, which is an update of rank one. */
static bool put_bias(struct module *module, rq_update **updates, rq_error *error) {
    const char *name = rq_arena_printf(&module->arena, error, "%s.bias", module->prefix);
    rq_parameter bias;
    if (!name ||
        !rq_require_parameter(module->work, &bias, name, module->bias, &module->arena, error) ||
        !expect(module, module->bias, &bias.shape, error))
        return false;
    const rq_update update = {
        .right = {module->bias, 0, bias.shape.dims[0], 1}, .rank = 1, .scale = module->scale};
    return put(module->work, updates, bias.pieces, update, error);
}

static bool add_module(struct module *module, rq_update **updates, rq_error *error) {
    const rq_adapter *adapter = &module->work->adapter;
    if (!claim_tensors(module, error) || !find_parameter(module, error))
        return false;
    if (!rq_lora_scaling(&adapter->settings, module->name, &module->rank, &module->scale, error))
        return rq_fail_in(error, "%s", adapter->config_path);
    if (!check_shapes(module, error))
        return false;
    for (size_t i = 0; i < module->parameter.count; i++) {
        const rq_piece_of_base *piece = &module->parameter.pieces[i];
        if (!put(module->work, updates, piece, update_for(module, piece), error))
            return false;
    }
    return !module->bias || put_bias(module, updates, error);
}

/* A convolution is updated as the matrix [out, all the rest]. */
static bool apply(rq_tensor *tensor, const rq_update *updates, rq_arena *arena, rq_error *error) {
    const rq_shape shape = tensor->shape;
    if (shape.rank <= 2 || rq_is_expert_stack(tensor))
        return rq_view_updated(tensor, updates, arena, error);
    const rq_shape matrix = {2, {shape.dims[0], rq_shape_count(&shape) / shape.dims[0]}};
    return rq_view_reshaped(tensor, &matrix, arena, error) &&
           rq_view_updated(tensor, updates, arena, error) &&
           rq_view_reshaped(tensor, &shape, arena, error);
}

static const struct form *form_of(const rq_tensor *tensor) {
    for (size_t i = 0; i < RQ_COUNT(forms); i++)
        if (rq_ends_with(tensor->name, forms[i].a))
            return &forms[i];
    return NULL;
}

bool rq_add_lora_updates(rq_merging *work, rq_error *error) {
    rq_checkpoint *base = work->base;
    const rq_checkpoint *folder = &work->adapter.folder;
    rq_update **updates =
        rq_arena_alloc(&work->arena, base->tensor_count, sizeof(rq_update *), error);
    bool ok = updates;
    for (size_t i = 0; ok && i < folder->tensor_count; i++) {
        const char *name = folder->tensors[i].name;
        struct module module = {work, .form = form_of(&folder->tensors[i])};
        if (!module.form)
            continue;
        module.prefix = rq_arena_printf(&module.arena, error, "%.*s",
                                        (int)(strlen(name) - strlen(module.form->a)), name);
        ok = module.prefix && add_module(&module, updates, error);
        rq_arena_free(&module.arena);
    }
    for (size_t i = 0; ok && i < base->tensor_count; i++)
        ok = !updates[i] || apply(&base->tensors[i], updates[i], &base->arena, error);
    return ok;
}
