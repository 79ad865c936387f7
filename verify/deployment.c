#include "verify/deployment.h"

#include <stdio.h>
#include <string.h>

#include "formats/hf/safetensors.h"
#include "formats/packed/settings.h"
#include "model/config.h"
#include "quant/fp4/fp4.h"
#include "runtime/rounding.h"

static uint64_t number(const cJSON *arguments, const char *key) {
    uint64_t value;
    return rq_json_uint(rq_json_get(arguments, key), &value) ? value : 0;
}

static bool is_float(const cJSON *arguments) {
    return rq_json_string_is(arguments, "type", "float");
}

static bool any_scheme_has(const cJSON *settings, const char *key) {
    const cJSON *scheme;
    cJSON_ArrayForEach(scheme, rq_json_get(settings, "config_groups")) {
        if (rq_json_get(scheme, key))
            return true;
    }
    return false;
}

bool rq_rounds_activations(const rq_checkpoint *model) {
    const cJSON *settings = rq_config_get(model->config, "quantization_config");
    return any_scheme_has(settings, "input_activations") ||
           any_scheme_has(settings, "output_activations") ||
           rq_json_get(settings, "activation_scheme") || rq_json_get(settings, "kv_cache_scheme");
}

bool rq_can_deploy(const rq_checkpoint *model) {
    return rq_compressed_settings(model) && rq_rounds_activations(model);
}

/* Schemes pick their modules by class and by regular expression, but the weights tell as well. */
static bool describes(const cJSON *weights, rq_encoding encoding) {
    const rq_codec *codec = encoding.codec;
    const uint64_t bits = number(weights, "num_bits");
    if (codec == &rq_nvfp4 || codec == &rq_mxfp4)
        return is_float(weights) && bits == 4 && number(weights, "group_size") == codec->block;
    if (codec == &rq_affine)
        return !is_float(weights) && bits == rq_lattice_of(encoding).bits;
    return is_float(weights) && bits == 8 &&
           rq_json_string_is(weights, "strategy", "channel") == (codec == &rq_fp8_channel);
}

/* False if those that describe the tensor disagree. */
static bool find_arguments(const cJSON *settings, const rq_tensor *tensor, const cJSON **inputs) {
    const cJSON *scheme;
    bool found = false;
    cJSON_ArrayForEach(scheme, rq_json_get(settings, "config_groups")) {
        const cJSON *own = rq_json_get(scheme, "input_activations");
        if (!describes(rq_json_get(scheme, "weights"), tensor->encoding))
            continue;
        if (found && (own || *inputs) && !cJSON_Compare(own, *inputs, true))
            return false;
        found = true;
        *inputs = own;
    }
    return found;
}

/* `scale` becomes NULL, or what follows the module's name in that of a stored scale. */
static bool follow_inputs(rq_rounding *rounding, const cJSON *arguments, size_t width,
                          const char **scale) {
    const uint64_t bits = number(arguments, "num_bits"), group = number(arguments, "group_size");
    const bool is_dynamic = cJSON_IsTrue(rq_json_get(arguments, "dynamic"));
    const bool is_per_tensor = rq_json_string_is(arguments, "strategy", "tensor");
    rounding->group = group ? group : width;
    *scale = is_dynamic ? NULL : bits == 4 ? "input_global_scale" : "input_scale";
    if (cJSON_IsFalse(rq_json_get(arguments, "symmetric")))
        return false;
    if (bits == 8 && is_dynamic != is_per_tensor &&
        !rq_json_string_is(arguments, "scale_dtype", "torch.uint8"))
        rounding->inputs = is_float(arguments) ? RQ_FP8_INPUTS : RQ_INT8_INPUTS;
    else if (bits == 4 && is_float(arguments) &&
             group == (is_dynamic ? RQ_MXFP4_BLOCK : RQ_NVFP4_BLOCK))
        rounding->inputs = is_dynamic ? RQ_MXFP4_INPUTS : RQ_NVFP4_INPUTS;
    return rounding->inputs;
}

/* The one number that is stored under a tensor's name with `suffix` for its `ending`, or 0. */
static bool read_scale(const rq_checkpoint *model, const rq_tensor *tensor, size_t expert,
                       const char *ending, const char *suffix, float *scale, rq_error *error) {
    const char *stored = tensor->stored.name, *star = strrchr(stored, '*');
    char name[2 * RQ_MAX_NAME_BYTES];
    *scale = 0;
    if (!rq_ends_with(stored, ending))
        return true;
    const int stem = (int)(strlen(stored) - strlen(ending));
    if (star && star < stored + stem)
        snprintf(name, sizeof name, "%.*s%zu%.*s%s", (int)(star - stored), stored, expert,
                 (int)(stored + stem - star - 1), star + 1, suffix);
    else
        snprintf(name, sizeof name, "%.*s%s", stem, stored, suffix);
    const rq_tensor *found = rq_checkpoint_find(model, name, &(rq_error){0});
    return !found || rq_shape_count(&found->shape) != 1 ||
           rq_decode_tensor(found, scale, rq_isa_best(), error);
}

struct deploying {
    const rq_checkpoint *model;
    const cJSON *settings;
    rq_arena *arena;
    size_t cache_scales;
    bool is_partial;
};

static bool deploy_inputs(struct deploying *work, const rq_tensor *tensor, rq_rounding *rounding,
                          rq_error *error) {
    const cJSON *arguments = NULL;
    const char *suffix = NULL;
    if (!rq_tensor_is_quantized(tensor))
        return true;
    bool follows =
        find_arguments(work->settings, tensor, &arguments) &&
        (!arguments || follow_inputs(rounding, arguments, rq_tensor_cols(tensor), &suffix));
    const size_t count = tensor->shape.rank == 3 ? tensor->shape.dims[0] : 1;
    float *scales = NULL;
    if (follows && suffix &&
        !(rounding->scales = scales = rq_arena_alloc(work->arena, count, sizeof *scales, error)))
        return false;
    for (size_t i = 0; scales && i < count; i++) {
        if (!read_scale(work->model, tensor, i, "weight", suffix, &scales[i], error))
            return false;
        follows &= isnormal(scales[i]) && scales[i] > 0;
    }
    if (!follows) {
        rounding->inputs = RQ_EXACT_INPUTS;
        work->is_partial = true;
    }
    return true;
}

static bool deploy_cache(struct deploying *work, const rq_slot *slot, rq_rounding *rounding,
                         rq_error *error) {
    const cJSON *arguments = rq_json_get(work->settings, "kv_cache_scheme");
    const bool is_key = slot->module == RQ_KEY;
    if (!arguments || (!is_key && slot->module != RQ_VALUE))
        return true;
    if (is_float(arguments) && number(arguments, "num_bits") == 8 &&
        !read_scale(work->model, slot->tensor, 0, is_key ? "k_proj.weight" : "v_proj.weight",
                    is_key ? "k_scale" : "v_scale", &rounding->cache_scale, error))
        return false;
    work->cache_scales += rounding->cache_scale > 0;
    return true;
}

/* Attention without both projections of its own, fused, latent or borrowing, has none to follow. */
static bool follows_cache(const struct deploying *work, const rq_architecture *a) {
    return !rq_json_get(work->settings, "kv_cache_scheme") ||
           work->cache_scales == 2 * (a->layers - a->delta.layers);
}

bool rq_deploy(rq_streamer *streamer, rq_report *report, rq_error *error) {
    const rq_checkpoint *model = streamer->model->checkpoint;
    struct deploying work = {model, rq_compressed_settings(model),
                             .arena = &streamer->model->arena};
    for (size_t i = streamer->embedding.end; i < streamer->prediction.end; i++) {
        const rq_slot *slot = &streamer->slots[i];
        if (slot->vector)
            continue;
        struct {
            rq_tensor tensor;
            rq_rounding rounding;
        } *deployed = rq_arena_alloc(work.arena, 1, sizeof *deployed, error);
        if (!deployed || !deploy_inputs(&work, slot->tensor, &deployed->rounding, error) ||
            !deploy_cache(&work, slot, &deployed->rounding, error))
            return false;
        deployed->tensor = *slot->tensor;
        deployed->tensor.rounding = &deployed->rounding;
        streamer->stand_ins[i] = &deployed->tensor;
    }
    report->is_as_deployed = !work.is_partial &&
                             follows_cache(&work, &streamer->model->architecture) &&
                             !any_scheme_has(work.settings, "output_activations");
    return true;
}
