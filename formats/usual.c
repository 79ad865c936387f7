#include "formats/usual.h"

#include <string.h>

#include "formats/config.h"
#include "formats/names.h"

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

/* A GGUF's Mixtral is listed with Llama's name for the block. */
static const char *usual_name(rq_checkpoint *checkpoint, const char *logical, rq_nesting nesting,
                              rq_error *error) {
    const char *block = strstr(logical, ".mlp.");
    if (block && rq_json_string_is(checkpoint->config, "model_type", "mixtral"))
        return rq_arena_printf(&checkpoint->arena, error, "%.*s.block_sparse_moe%s",
                               (int)(block - logical), logical, block + strlen(".mlp"));
    return rq_stored_name(&checkpoint->arena, logical, nesting, error);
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

bool rq_assume_usual_storage(rq_checkpoint *checkpoint, rq_error *error) {
    const bool own_names = strcmp(checkpoint->format, "mlx") == 0;
    const rq_nesting nesting = nesting_of(checkpoint);
    const struct experts *experts = experts_of(checkpoint->config);
    rq_arena *arena = &checkpoint->arena;
    for (size_t i = 0; i < checkpoint->tensor_count; i++) {
        rq_tensor *tensor = &checkpoint->tensors[i];
        const bool unknown = own_names || !tensor->stored.name;
        if (unknown)
            tensor->stored =
                (rq_stored){.name = usual_name(checkpoint, tensor->name, nesting, error)};
        if (!tensor->stored.name || ((unknown || !loads_as_stored(tensor, experts)) &&
                                     !assume_experts(tensor, experts, arena, error)))
            return false;
    }
    return true;
}
