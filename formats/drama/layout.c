#include "formats/drama/layout.h"

#include <string.h>

#include "formats/names.h"
#include "formats/view.h"
#include "model/config.h"

/* clang-format off */
enum size {
    NONE, ONE, HIDDEN, VOCABULARY, CANDIDATES,
    HEAD, QUERIES, GATED_QUERIES, KEYS,                    /* attention */
    CHANNELS, KERNEL, VALUE_HEADS, VALUE_HEAD, VALUES,     /* the delta net */
    EXPERTS, INNER, SHARED_INNER,
    SIZE_COUNT,
};

/* A stored tensor's rows are those of its pieces, in order. A vector has no columns. */
static const struct joined {
    const char *name;
    enum { PLAIN, PLUS_ONE, CONVOLUTION, STACK } kind;
    enum size cols;
    struct piece {
        const char *name;
        enum size rows;
    } pieces[5];
} table[] = {
    {"embed_tokens", PLAIN, HIDDEN, {{RQ_EMBEDDING_NAME, VOCABULARY}}},
    {"final_norm", PLUS_ONE, NONE, {{"model.norm.weight", HIDDEN}}},
    {"lm_head_cand", PLAIN, HIDDEN, {{RQ_PARTIAL_HEAD_NAME, CANDIDATES}}},

    {"input_norm", PLUS_ONE, NONE, {{"input_layernorm.weight", HIDDEN}}},
    {"post_norm", PLUS_ONE, NONE, {{"post_attention_layernorm.weight", HIDDEN}}},

    {"attn.qkv", PLAIN, HIDDEN, {{"self_attn.q_proj.weight", GATED_QUERIES},
                                 {"self_attn.k_proj.weight", KEYS},
                                 {"self_attn.v_proj.weight", KEYS}}},
    {"attn.o", PLAIN, QUERIES, {{"self_attn.o_proj.weight", HIDDEN}}},
    {"attn.q_norm", PLUS_ONE, NONE, {{"self_attn.q_norm.weight", HEAD}}},
    {"attn.k_norm", PLUS_ONE, NONE, {{"self_attn.k_norm.weight", HEAD}}},

    {"la.in_proj", PLAIN, HIDDEN, {{"linear_attn.in_proj_qkv.weight", CHANNELS},
                                   {"linear_attn.in_proj_z.weight", VALUES},
                                   {"linear_attn.in_proj_b.weight", VALUE_HEADS},
                                   {"linear_attn.in_proj_a.weight", VALUE_HEADS}}},
    {"la.out_proj", PLAIN, VALUES, {{"linear_attn.out_proj.weight", HIDDEN}}},
    {"la.conv_w", CONVOLUTION, KERNEL, {{"linear_attn.conv1d.weight", CHANNELS}}},
    {"la.A_log", PLAIN, NONE, {{"linear_attn.A_log", VALUE_HEADS}}},
    {"la.dt_bias", PLAIN, NONE, {{"linear_attn.dt_bias", VALUE_HEADS}}},
    {"la.norm", PLAIN, NONE, {{"linear_attn.norm.weight", VALUE_HEAD}}},

    {"moe.router", PLAIN, HIDDEN, {{"mlp.gate.weight", EXPERTS},
                                   {"mlp.shared_expert_gate.weight", ONE}}},
    {"moe.gate_up", STACK, HIDDEN, {{"mlp.experts.gate_proj.weight", INNER},
                                    {"mlp.experts.up_proj.weight", INNER}}},
    {"moe.down", STACK, INNER, {{"mlp.experts.down_proj.weight", HIDDEN}}},
    {"moe.shared_gate_up", PLAIN, HIDDEN, {{"mlp.shared_expert.gate_proj.weight", SHARED_INNER},
                                           {"mlp.shared_expert.up_proj.weight", SHARED_INNER}}},
    {"moe.shared_down", PLAIN, SHARED_INNER, {{"mlp.shared_expert.down_proj.weight", HIDDEN}}},
};
/* clang-format on */

struct rq_drama_layout {
    rq_checkpoint *checkpoint;
    size_t sizes[SIZE_COUNT];
};

static bool read_sizes(const cJSON *config, size_t *sizes, rq_error *error) {
    size_t heads, kv_heads, key_heads, key_head;
    const struct {
        const char *key;
        size_t *value;
    } keys[] = {
        {"hidden_size", &sizes[HIDDEN]},
        {"head_dim", &sizes[HEAD]},
        {"num_attention_heads", &heads},
        {"num_key_value_heads", &kv_heads},
        {"linear_conv_kernel_dim", &sizes[KERNEL]},
        {"linear_num_key_heads", &key_heads},
        {"linear_key_head_dim", &key_head},
        {"linear_num_value_heads", &sizes[VALUE_HEADS]},
        {"linear_value_head_dim", &sizes[VALUE_HEAD]},
        {"num_experts", &sizes[EXPERTS]},
        {"moe_intermediate_size", &sizes[INNER]},
        {"shared_expert_intermediate_size", &sizes[SHARED_INNER]},
    };
    for (size_t i = 0; i < RQ_COUNT(keys); i++)
        if (!rq_config_size(config, keys[i].key, 0, RQ_MAX_COLS, keys[i].value, error))
            return false;
    rq_head_tokens tokens;
    if (!rq_config_size(config, "vocab_size", 0, INT32_MAX, &sizes[VOCABULARY], error) ||
        !rq_config_head_tokens(config, &tokens, error))
        return false;
    sizes[ONE] = 1;
    sizes[CANDIDATES] = tokens.count;
    sizes[QUERIES] = heads * sizes[HEAD];
    sizes[GATED_QUERIES] = 2 * sizes[QUERIES];
    sizes[KEYS] = kv_heads * sizes[HEAD];
    sizes[VALUES] = sizes[VALUE_HEADS] * sizes[VALUE_HEAD];
    sizes[CHANNELS] = 2 * key_heads * key_head + sizes[VALUES];
    return rq_max(sizes[QUERIES], sizes[VALUES]) <= RQ_MAX_COLS ||
           rq_fail(error, "its heads are together wider than the limit of %d values", RQ_MAX_COLS);
}

rq_drama_layout *rq_drama_layout_new(rq_checkpoint *checkpoint, rq_error *error) {
    rq_drama_layout *layout = rq_arena_alloc(&checkpoint->arena, 1, sizeof *layout, error);
    if (!layout || !read_sizes(checkpoint->config, layout->sizes, error))
        return NULL;
    layout->checkpoint = checkpoint;
    return layout;
}

bool rq_drama_view_queries(rq_tensor *tensor, size_t heads, size_t head_dim, rq_arena *arena,
                           rq_error *error) {
    const size_t rows = 2 * heads * head_dim;
    uint32_t *order = rq_arena_alloc(arena, rows, sizeof *order, error);
    for (size_t row = 0; order && row < rows; row++) {
        const size_t run = row / head_dim;
        order[row] = (uint32_t)((run % 2 * heads + run / 2) * head_dim + row % head_dim);
    }
    return order && rq_view_rows(tensor, order, rows, arena, error);
}

static bool check_shape(const size_t *sizes, const struct joined *joined, rq_tensor *stored,
                        rq_error *error) {
    size_t rows = 0;
    for (const struct piece *piece = joined->pieces; piece->name; piece++)
        rows += sizes[piece->rows];
    const size_t cols = sizes[joined->cols];
    const rq_shape shape = joined->kind == STACK ? (rq_shape){3, {sizes[EXPERTS], rows, cols}}
                                                 : (rq_shape){cols ? 2 : 1, {rows, cols}};
    /* The parts of an odd width look like those of the next. */
    if (stored->encoding.codec == &rq_int4 && rq_tensor_cols(stored) == cols + cols % 2)
        stored->shape.dims[stored->shape.rank - 1] = cols;
    return rq_require_weights(stored, &shape, error);
}

static bool add_named(rq_checkpoint *checkpoint, const char *prefix, const char *name,
                      rq_tensor tensor, rq_error *error) {
    tensor.name = rq_arena_printf(&checkpoint->arena, error, "%s%s", prefix, name);
    return tensor.name && rq_checkpoint_add(checkpoint, &tensor, error);
}

bool rq_drama_add(rq_drama_layout *layout, const char *prefix, const rq_tensor *stored,
                  rq_error *error) {
    const struct joined *joined = table;
    while (strcmp(joined->name, stored->name) != 0)
        if (++joined == table + RQ_COUNT(table))
            return add_named(layout->checkpoint, prefix, stored->name, *stored, error);

    rq_arena *arena = &layout->checkpoint->arena;
    rq_tensor whole = *stored;
    bool ok = check_shape(layout->sizes, joined, &whole, error);
    size_t first = 0;
    for (const struct piece *piece = joined->pieces; ok && piece->name; piece++) {
        const size_t rows = layout->sizes[piece->rows];
        rq_tensor tensor = whole;
        if (piece->rows == GATED_QUERIES)
            ok = rq_drama_view_queries(&tensor, layout->sizes[QUERIES] / layout->sizes[HEAD],
                                       layout->sizes[HEAD], arena, error);
        else if (joined->pieces[1].name)
            ok = rq_view_slice(&tensor, first, rows, arena, error);
        else if (joined->kind == PLUS_ONE)
            ok = rq_view_floats(&tensor, rq_less_one, NULL, arena, error);
        else if (joined->kind == CONVOLUTION)
            ok = rq_view_reshaped(&tensor, &(rq_shape){3, {rows, 1, layout->sizes[KERNEL]}}, arena,
                                  error);
        ok = ok && add_named(layout->checkpoint, prefix, piece->name, tensor, error);
        first += rows;
    }
    return ok;
}
