/* The rope's settings in config.json, from the metadata and from the tensors that hold some. */
#include <math.h>

#include "formats/gguf/model.h"
#include "formats/names.h"

#define ORIGINAL_CONTEXT "rope.scaling.original_context_length"

enum { MAX_PAIRS = RQ_MAX_HEAD_DIM / 2 };

/* Qwen3.5's rope has three axes. GGUF pads their sizes to four. */
static bool add_rope_sections(const rq_gguf_model *model, rq_json_builder *json, cJSON *scaling,
                              rq_arena *arena, rq_error *error) {
    const rq_gguf_value *value = rq_gguf_setting(model, "rope.dimension_sections");
    if (!value || value->count < 3 || value->count > 4)
        return true;
    const double *sections = rq_gguf_load_numbers(model->header, value, arena, error);
    cJSON *list = rq_json_add_array(json, scaling, "mrope_section");
    for (size_t i = 0; sections && i < 3; i++)
        rq_json_add_number(json, list, NULL, sections[i]);
    rq_json_add_bool(json, scaling, "mrope_interleaved", true);
    return sections;
}

struct scaling {
    const char *type;
    double factor;
    double gain; /* of queries and keys, beyond the one that YaRN has by itself */
};

static double setting_or(const rq_gguf_model *model, const char *key, double fallback) {
    const rq_gguf_value *value = rq_gguf_setting(model, key);
    return value && value->number > 0 ? rq_gguf_decimal(value) : fallback;
}

/* As llama.cpp runs these families: it takes no gain from the keys that start with "yarn_". */
static struct scaling scaling_of(const rq_gguf_model *model) {
    struct scaling scaling = {
        rq_gguf_text(rq_gguf_setting(model, "rope.scaling.type")),
        setting_or(model, "rope.scaling.factor", setting_or(model, "rope.scale_linear", 1)),
        setting_or(model, "rope.scaling.attn_factor", 1),
    };
    if (!scaling.type)
        scaling.type = "linear";
    /* Only YaRN has a gain in a config, and with a factor of 1 it does nothing else. */
    if (strcmp(scaling.type, "none") == 0 ||
        (strcmp(scaling.type, "linear") == 0 && scaling.factor == 1))
        return (struct scaling){scaling.gain == 1 ? "default" : "yarn", 1, scaling.gain};
    return scaling;
}

static const rq_tensor *stored(const rq_gguf_model *model, const char *name) {
    return rq_checkpoint_find_logical(&model->stored, name);
}

static bool has_longrope(const rq_gguf_model *model) {
    return model->family->gguf.longrope && stored(model, RQ_GGUF_SHORT_FACTORS) &&
           stored(model, RQ_GGUF_LONG_FACTORS);
}

bool rq_gguf_is_rope_setting(const rq_gguf_model *model, const char *tensor) {
    if (strcmp(tensor, RQ_ROPE_DIVISORS_NAME) == 0)
        return model->family->gguf.proportional_rope;
    return has_longrope(model) && (strcmp(tensor, RQ_GGUF_SHORT_FACTORS) == 0 ||
                                   strcmp(tensor, RQ_GGUF_LONG_FACTORS) == 0);
}

/* Gives how many there are, or zero on failure. */
static size_t read_divisors(const rq_tensor *tensor, float divisors[MAX_PAIRS], rq_error *error) {
    const uint64_t count = rq_shape_count(&tensor->shape);
    if (!count || count > MAX_PAIRS || !rq_encoding_is_real(tensor->encoding))
        return rq_fail(error, "%s: %s must hold from 1 to %d numbers", rq_tensor_path(tensor),
                       tensor->name, MAX_PAIRS);
    return rq_decode_tensor(tensor, divisors, RQ_ISA_SCALAR, error) ? count : 0;
}

static bool add_factors(const rq_tensor *tensor, rq_json_builder *json, cJSON *list,
                        rq_error *error) {
    float factors[MAX_PAIRS];
    const size_t count = read_divisors(tensor, factors, error);
    for (size_t i = 0; i < count; i++)
        rq_json_add_float(
            json, list, NULL,
            rq_gguf_decimal(&(rq_gguf_value){.kind = RQ_GGUF_F32, .number = factors[i]}));
    return count;
}

static bool add_longrope(const rq_gguf_model *model, rq_json_builder *json, rq_error *error) {
    const double context = setting_or(model, "context_length", 1);
    const double original = setting_or(model, ORIGINAL_CONTEXT, context);
    rq_json_add_number(json, json->root, "original_max_position_embeddings", original);
    cJSON *settings = rq_json_add_object(json, json->root, "rope_scaling");
    rq_json_add_string(json, settings, "rope_type", "longrope");
    rq_json_add_float(json, settings, "factor", fmax(context / original, 1));
    rq_json_add_float(json, settings, "attention_factor",
                      setting_or(model, "rope.scaling.attn_factor", 1));
    return add_factors(stored(model, RQ_GGUF_SHORT_FACTORS), json,
                       rq_json_add_array(json, settings, "short_factor"), error) &&
           add_factors(stored(model, RQ_GGUF_LONG_FACTORS), json,
                       rq_json_add_array(json, settings, "long_factor"), error);
}

/* Its readers multiply and round down, so it must not be a last bit too small. */
static void add_share(rq_json_builder *json, cJSON *parent, size_t part, size_t whole) {
    const double share = (double)part / (double)whole;
    rq_json_add_float(json, parent, "partial_rotary_factor",
                      share * (double)whole < (double)part ? share + 1e-9 : share);
}

/* The first pairs have one divisor, and the others stand still. */
static bool add_proportional(const rq_tensor *tensor, rq_json_builder *json, rq_error *error) {
    float divisors[MAX_PAIRS];
    const size_t count = read_divisors(tensor, divisors, error);
    size_t turning = 0;
    while (turning < count && fabsf(divisors[turning] / divisors[0] - 1) < 1e-6f)
        turning++;
    for (size_t i = turning; i < count; i++)
        if (divisors[i] != RQ_GGUF_STILL)
            return rq_fail(error, "%s: %s is not supported: it is no proportional rope",
                           rq_tensor_path(tensor), tensor->name);
    if (!count)
        return false;
    cJSON *settings = rq_json_add_object(json, json->root, "rope_scaling");
    rq_json_add_string(json, settings, "rope_type", "proportional");
    add_share(json, settings, turning, count);
    if (divisors[0] != 1)
        rq_json_add_float(json, settings, "factor", divisors[0]);
    return true;
}

static void add_scaling(const rq_gguf_model *model, rq_json_builder *json, cJSON *settings,
                        struct scaling scaling) {
    static const rq_gguf_key ramp[] = {{"rope.scaling.yarn_truncate", "truncate"},
                                       {"rope.scaling.yarn_beta_fast", "beta_fast"},
                                       {"rope.scaling.yarn_beta_slow", "beta_slow"}};
    rq_json_add_float(json, settings, "factor", scaling.factor);
    rq_gguf_copy_setting(model, json, settings,
                         (rq_gguf_key){ORIGINAL_CONTEXT, "original_max_position_embeddings"});
    if (scaling.gain != 1)
        rq_json_add_number(json, settings, "attention_factor",
                           scaling.gain * rq_gguf_yarn_gain(scaling.factor));
    for (size_t i = 0; model->family->gguf.states_yarn_ramp && i < RQ_COUNT(ramp); i++)
        rq_gguf_copy_setting(model, json, settings, ramp[i]);
}

/* In the older spelling, which every version of transformers reads. */
bool rq_gguf_add_rope_config(const rq_gguf_model *model, rq_json_builder *json, rq_arena *arena,
                             rq_error *error) {
    const rq_gguf_family *family = &model->family->gguf;
    const bool delta_net = rq_names_of(model->family->naming, RQ_DELTA_OUTPUT);
    const size_t head_dim = model->sizes.head_dim;
    const size_t rotated = rq_gguf_size(rq_gguf_setting(model, "rope.dimension_count"), head_dim);
    if (head_dim && (rotated != head_dim || delta_net))
        add_share(json, json->root, rotated, head_dim);
    if (has_longrope(model))
        return add_longrope(model, json, error);
    if (family->proportional_rope && stored(model, RQ_ROPE_DIVISORS_NAME))
        return add_proportional(stored(model, RQ_ROPE_DIVISORS_NAME), json, error);

    const struct scaling scaling = scaling_of(model);
    const bool scaled = strcmp(scaling.type, "default") != 0;
    if (scaling.gain != 1 && strcmp(scaling.type, "yarn") != 0)
        return rq_fail(error, "%s: rope.scaling.attn_factor is not supported with %s scaling",
                       model->header->file.path, scaling.type);
    if (!scaled && !family->rope_axes)
        return true;
    cJSON *settings = rq_json_add_object(json, json->root, "rope_scaling");
    rq_json_add_string(json, settings, "rope_type", scaling.type);
    if (scaled)
        add_scaling(model, json, settings, scaling);
    return !family->rope_axes || add_rope_sections(model, json, settings, arena, error);
}
