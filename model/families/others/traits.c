#include "model/families/others/traits.h"

#include "base/text.h"
#include "model/families/others/table.h"
#include "model/family.h"

/* Takes from `other` each trait that is not stated yet. */
static void complete(rq_traits *traits, const rq_traits *other) {
#define TAKE(trait) (traits->trait = traits->trait ? traits->trait : other->trait)
    TAKE(experts);
    TAKE(has_sparse_moe_block);
    TAKE(has_conv1d);
    TAKE(is_flat);
    TAKE(inputs_first);
    TAKE(foreign_names);
    TAKE(tokenizer_class);
    TAKE(ignores_tokenizer_class);
    TAKE(has_lean_mix);
    TAKE(peft_turns_stacks);
    TAKE(mlx_shifts_norms);
    TAKE(compressed);
#undef TAKE
    if (traits->mlx.export_as == RQ_MLX_REFUSED)
        traits->mlx = other->mlx;
}

static rq_traits traits_named(const char *model_type) {
    rq_traits traits = {0};
    if (!model_type)
        return traits;
    for (const rq_family *const *family = rq_families; *family; family++) {
        const char *const names[] = {(*family)->model_type, (*family)->wrapper, NULL};
        if ((*family)->traits && rq_matches_any(model_type, names))
            traits = *(*family)->traits;
    }
    for (const rq_traits_row *row = rq_traits_table; row->model_types; row++)
        if (rq_matches_any(model_type, row->model_types))
            complete(&traits, &row->traits);
    return traits;
}

static rq_mlx_family mlx_family(rq_mlx_family whole, rq_mlx_family inner) {
    const rq_mlx_family refused = {RQ_MLX_REFUSED};
    if (whole.export_as == RQ_MLX_AS_INNER)
        return inner.may_be_inner ? inner : refused;
    if (whole.export_as == RQ_MLX_AS_RUN)
        return inner.export_as == RQ_MLX_AS_RUN ? inner : refused;
    return whole;
}

/* A multimodal model has two types. Its tensors follow the language model's, but engines choose
 * their code and their tokenizer by the whole's. */
rq_traits rq_traits_of(const cJSON *config) {
    static const rq_compressed_family takes_codes = {0};
    const rq_traits whole = traits_named(rq_json_string(config, "model_type"));
    rq_traits traits = traits_named(rq_config_architecture(config));
    traits.is_flat = whole.is_flat;
    traits.tokenizer_class = whole.tokenizer_class;
    traits.ignores_tokenizer_class = whole.ignores_tokenizer_class;
    traits.mlx = mlx_family(whole.mlx, traits.mlx);
    if (whole.compressed)
        traits.compressed = whole.compressed;
    if (!traits.compressed)
        traits.compressed = &takes_codes;
    return traits;
}
