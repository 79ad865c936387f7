#include "formats/adapter/parameters.h"

#include <string.h>

#include "formats/names.h"

#define EXPERTS ".experts."

/* What transformers renames on loading. An adapter may have either spelling, and so may a base. */
static const char *const respellings[][2] = {
    {".mlp.", ".block_sparse_moe."},
    {".mlp.", ".feed_forward."},
    {"lm_head.", "embed_out."},
    {".experts.gate_up_proj", ".input_linear.weight"},
    {".experts.down_proj", ".output_linear.weight"},
    {".experts.gate_up_proj", ".experts.fc1.weight"},
    {".experts.down_proj", ".experts.fc2.weight"},
    {"vision_tower.", "vision_tower.vision_model."},
};

enum projection { GATE, UP, DOWN, PROJECTIONS };
static const char *const projections[PROJECTIONS][2] = {
    {"gate_proj.weight", "w1.weight"},
    {"up_proj.weight", "w3.weight"},
    {"down_proj.weight", "w2.weight"},
};

/* A failure to allocate makes every later look-up find nothing, and is reported at the end. */
struct search {
    rq_checkpoint *base;
    rq_arena *arena;
    rq_error *error;
    bool failed;
};

#define spell(search, ...) \
    checked(search, rq_arena_printf((search)->arena, (search)->error, __VA_ARGS__))

static const char *checked(struct search *search, const char *text) {
    search->failed |= !text;
    return text ? text : "";
}

static rq_tensor *find_with_any_prefix(struct search *search, const char *name) {
    name = checked(search, rq_logical_name(search->arena, name, search->error));
    return (rq_tensor *)rq_checkpoint_find_any_prefix(search->base, name);
}

static rq_tensor *find_tensor(struct search *search, const char *name) {
    rq_tensor *found = find_with_any_prefix(search, name);
    for (size_t i = 0; !found && i < 2 * RQ_COUNT(respellings); i++) {
        const char *from = respellings[i / 2][i % 2], *to = respellings[i / 2][1 - i % 2];
        const char *at = strstr(name, from);
        if (at)
            found = find_with_any_prefix(
                search, spell(search, "%.*s%s%s", (int)(at - name), name, to, at + strlen(from)));
    }
    return found;
}

/* `prefix` ends with "experts.". The base may have a stack of them, or each on its own. */
static rq_piece_of_base find_expert(struct search *search, const char *prefix, size_t expert,
                                    enum projection projection) {
    rq_tensor *found =
        find_tensor(search, spell(search, "%s%s", prefix, projections[projection][0]));
    if (found && found->shape.rank == 3)
        return (rq_piece_of_base){expert < found->shape.dims[0] ? found : NULL, expert, expert, 0};
    found = NULL;
    for (size_t i = 0; !found && i < RQ_COUNT(*projections); i++)
        found = find_tensor(search,
                            spell(search, "%s%zu.%s", prefix, expert, projections[projection][i]));
    return (rq_piece_of_base){found && found->shape.rank == 2 ? found : NULL, 0, expert, 0};
}

static void add_piece(struct search *search, rq_parameter *parameter, rq_piece_of_base piece) {
    rq_piece_of_base *pieces = rq_arena_grow(search->arena, parameter->pieces, parameter->count,
                                             sizeof piece, search->error);
    search->failed |= !pieces;
    if (pieces)
        (parameter->pieces = pieces)[parameter->count++] = piece;
}

static void take_whole(struct search *search, rq_parameter *parameter, rq_tensor *tensor) {
    parameter->shape = tensor->shape;
    parameter->is_stack = rq_is_expert_stack(tensor);
    for (size_t i = 0; i < (parameter->is_stack ? tensor->shape.dims[0] : 1); i++)
        add_piece(search, parameter, (rq_piece_of_base){tensor, i, i, 0});
}

/* Each matrix of the parameter holds the rows of the projections from `first` to `last`. */
static void take_fused(struct search *search, rq_parameter *parameter, const char *prefix,
                       enum projection first, enum projection last) {
    const size_t parts = last - first + 1;
    size_t rows = 0, cols = 0;
    for (size_t i = 0; !search->failed; i++) {
        rq_piece_of_base piece = find_expert(search, prefix, i / parts, first + i % parts);
        if (!piece.tensor)
            break;
        if (i && (rq_tensor_rows(piece.tensor) != rows || rq_tensor_cols(piece.tensor) != cols))
            break;
        rows = rq_tensor_rows(piece.tensor);
        cols = rq_tensor_cols(piece.tensor);
        piece.first_row = i % parts * rows;
        add_piece(search, parameter, piece);
    }
    parameter->count -= parameter->count % parts;
    parameter->shape = (rq_shape){3, {parameter->count / parts, parts * rows, cols}};
    parameter->is_stack = true;
}

/* `rest` is as in "12.up_proj.weight". */
static void take_one_expert(struct search *search, rq_parameter *parameter, const char *prefix,
                            const char *rest) {
    char *dot;
    const size_t expert = strtoul(rest, &dot, 10);
    for (enum projection i = 0; dot > rest && *dot == '.' && i < PROJECTIONS; i++) {
        if (strcmp(dot + 1, projections[i][0]) != 0 && strcmp(dot + 1, projections[i][1]) != 0)
            continue;
        rq_piece_of_base piece = find_expert(search, prefix, expert, i);
        if (!piece.tensor)
            return;
        piece.expert = 0;
        parameter->shape =
            (rq_shape){2, {rq_tensor_rows(piece.tensor), rq_tensor_cols(piece.tensor)}};
        add_piece(search, parameter, piece);
    }
}

static void take_experts(struct search *search, rq_parameter *parameter, const char *name,
                         const char *rest) {
    const char *prefix = spell(search, "%.*s", (int)(rest - name), name);
    rq_tensor *module = find_tensor(search, spell(search, "%s.weight", name));
    if (module)
        take_whole(search, parameter, module);
    else if (strcmp(rest, "gate_up_proj") == 0)
        take_fused(search, parameter, prefix, GATE, UP);
    else if (strcmp(rest, "up_proj") == 0)
        take_fused(search, parameter, prefix, UP, UP);
    else if (strcmp(rest, "down_proj") == 0)
        take_fused(search, parameter, prefix, DOWN, DOWN);
    else
        take_one_expert(search, parameter, prefix, rest);
}

bool rq_find_parameter(rq_parameter *parameter, rq_checkpoint *base, const char *name,
                       rq_arena *arena, rq_error *error) {
    struct search search = {base, arena, error, false};
    rq_tensor *tensor = find_tensor(&search, name);
    const char *experts = strstr(name, EXPERTS);
    *parameter = (rq_parameter){0};
    if (tensor)
        take_whole(&search, parameter, tensor);
    else if (experts)
        take_experts(&search, parameter, name, experts + strlen(EXPERTS));
    return !search.failed;
}
