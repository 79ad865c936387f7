#include "formats/usual.h"

#include <string.h>

#include "formats/names.h"
#include "model/config.h"

#define EXPERTS ".experts."

static const char *const projections[] = {"gate_proj.weight", "up_proj.weight", "down_proj.weight"};

/* What follows "experts." in the stored names of the three projections. */
static const struct experts {
    const char *families[9];
    rq_stored forms[3];
} usual_experts[] = {
    {{"mixtral", "phimoe", "minimax", "minimax_m2", "lfm2_moe"},
     {{"*.w1.weight", .share = RQ_BY_EXPERT},
      {"*.w3.weight", .share = RQ_BY_EXPERT},
      {"*.w2.weight", .share = RQ_BY_EXPERT}}},
    {{"qwen3_vl_moe*", "hy_v4*", "inkling*", "lara_mini", "minimax_m3*", "mistral4", "muse_spark*",
      "zaya"},
     {{"gate_up_proj", .share = RQ_GATE_HALF},
      {"gate_up_proj", .share = RQ_UP_HALF},
      {"down_proj", .share = RQ_WHOLE}}},
    {{"*"},
     {{"*.gate_proj.weight", .share = RQ_BY_EXPERT},
      {"*.up_proj.weight", .share = RQ_BY_EXPERT},
      {"*.down_proj.weight", .share = RQ_BY_EXPERT}}},
};

static const struct experts *experts_of(const cJSON *config) {
    const char *family = rq_config_architecture(config);
    const struct experts *experts = usual_experts;
    while (!rq_matches_any(family ? family : "", experts->families))
        experts++;
    return experts;
}

/* The other towers' names mostly tell where a multimodal model keeps its language model. */
static rq_nesting nesting_of(const rq_checkpoint *checkpoint) {
    static const char *const flat[] = {
        "*_assistant", "diffusion_gemma", "llava_onevision1_5", "pp_formulanet",
        "*_thinker",   "deepseek_ocr2",   "dots3_note",         "ernie4_5_vl_moe",
        "hunyuan_vl",  "hy_v4_vl",        "paddleocr_vl",       "qwen2_vl",
        "qwen2_5_vl",  "step3p7",         "unlimited_ocr",      NULL};
    static const char *const beside[] = {"vision_tower.*",          "vision_model.*",
                                         "audio_tower.*",           "vision_embed_tokens.*",
                                         "multi_modal_projector.*", NULL};
    const char *type = rq_json_string(checkpoint->config, "model_type");
    if (!rq_json_get(checkpoint->config, "text_config") || (type && rq_matches_any(type, flat)))
        return RQ_NOT_NESTED;
    for (size_t i = 0; i < checkpoint->tensor_count; i++)
        if (rq_matches_any(checkpoint->tensors[i].name, beside))
            return RQ_NESTED_OUTSIDE;
    return RQ_NESTED_INSIDE;
}

/* Changes only what follows "experts." in the stored name. */
static bool assume_experts(rq_tensor *tensor, const struct experts *experts, rq_arena *arena,
                           rq_error *error) {
    const char *name = tensor->stored.name, *rest = strstr(tensor->name, EXPERTS);
    const char *stored_rest = strstr(name, EXPERTS);
    if (!rest || !stored_rest || !rq_is_expert_stack(tensor))
        return true;
    for (size_t i = 0; i < RQ_COUNT(projections); i++)
        if (strcmp(rest + strlen(EXPERTS), projections[i]) == 0) {
            tensor->stored.share = experts->forms[i].share;
            tensor->stored.name =
                rq_arena_printf(arena, error, "%.*s" EXPERTS "%s", (int)(stored_rest - name), name,
                                experts->forms[i].name);
        }
    return tensor->stored.name;
}

/* Quantizers take fused experts apart, or make a module's weight of a whole stack. As floats,
 * transformers would load neither. */
static bool loads_as_stored(const rq_tensor *tensor, const struct experts *experts) {
    if (tensor->stored.share == RQ_BY_EXPERT)
        return experts->forms[0].share == RQ_BY_EXPERT;
    return !rq_ends_with(tensor->stored.name, ".weight") || tensor->stored.transposed ||
           !rq_is_routed_stack(tensor);
}

static bool is_unrecorded(const rq_checkpoint *checkpoint, const rq_tensor *tensor) {
    return strcmp(checkpoint->format, "mlx") == 0 || !tensor->stored.name;
}

/* The first expert takes the stack's place. */
static bool split_stack(rq_checkpoint *checkpoint, size_t index, const char *single,
                        rq_error *error) {
    const rq_tensor stack = checkpoint->tensors[index];
    const int prefix = (int)(strstr(stack.name, EXPERTS) - stack.name);
    for (size_t i = 0; i < stack.shape.dims[0]; i++) {
        rq_tensor expert = rq_tensor_matrix(&stack, i);
        expert.name = rq_arena_printf(&checkpoint->arena, error, "%.*s" EXPERTS "%zu.%s.weight",
                                      prefix, stack.name, i, single);
        if (!expert.name || (i && !rq_checkpoint_add(checkpoint, &expert, error)))
            return false;
        if (!i)
            checkpoint->tensors[index] = expert;
    }
    return true;
}

/* Mixtral and its kin have a name of their own for the block, and keep their experts singly. */
static bool restore_mixtral(rq_checkpoint *checkpoint, rq_error *error) {
    static const char *const families[] = {"mixtral", "phimoe", "minimax", "minimax_m2", NULL};
    static const char *const singles[] = {"w1", "w3", "w2"};
    const char *family = rq_config_architecture(checkpoint->config);
    if (!family || !rq_matches_any(family, families))
        return true;
    for (size_t i = 0, count = checkpoint->tensor_count; i < count; i++) {
        rq_tensor *tensor = &checkpoint->tensors[i];
        const char *name = tensor->name, *block = strstr(name, ".mlp.");
        if (!is_unrecorded(checkpoint, tensor))
            continue;
        if (block &&
            !(tensor->name = rq_arena_printf(&checkpoint->arena, error, "%.*s.block_sparse_moe%s",
                                             (int)(block - name), name, block + strlen(".mlp"))))
            return false;
        const char *rest = rq_is_expert_stack(tensor) ? strstr(tensor->name, EXPERTS) : NULL;
        for (size_t j = 0; rest && j < RQ_COUNT(projections); j++)
            if (strcmp(rest + strlen(EXPERTS), projections[j]) == 0 &&
                !split_stack(checkpoint, i, singles[j], error))
                return false;
    }
    return rq_checkpoint_sort(checkpoint, error);
}

bool rq_assume_usual_storage(rq_checkpoint *checkpoint, rq_error *error) {
    if (!restore_mixtral(checkpoint, error))
        return false;
    const rq_nesting nesting = nesting_of(checkpoint);
    const struct experts *experts = experts_of(checkpoint->config);
    rq_arena *arena = &checkpoint->arena;
    for (size_t i = 0; i < checkpoint->tensor_count; i++) {
        rq_tensor *tensor = &checkpoint->tensors[i];
        const bool unknown = is_unrecorded(checkpoint, tensor);
        if (unknown)
            tensor->stored =
                (rq_stored){.name = rq_stored_name(arena, tensor->name, nesting, error)};
        if (!tensor->stored.name || ((unknown || !loads_as_stored(tensor, experts)) &&
                                     !assume_experts(tensor, experts, arena, error)))
            return false;
    }
    return true;
}
