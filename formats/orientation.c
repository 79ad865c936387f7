#include "formats/orientation.h"

#include <string.h>

#include "formats/view.h"
#include "model/families/others/traits.h"

/* In any family, where no shape tells. */
static const char *const inputs_first[] = {"*.experts.gate_and_up_projs", "*.experts.down_projs",
                                           "*.mm_input_projection_weight", NULL};

/* The two stacks of a layer's fused experts. */
static const char *const fused_pairs[][2] = {
    {"gate_up_proj", "down_proj"},
    {"gate_up_proj.weight", "down_proj.weight"},
    {"fc1.weight", "fc2.weight"},
};

static const char *const conv1d_names[] = {"*.c_attn.weight", "*.q_attn.weight", "*.c_proj.weight",
                                           "*.c_fc.weight",   "*.c_fc2.weight",  NULL};

struct survey {
    const rq_checkpoint *checkpoint;
    rq_traits traits;
    bool has_conv1d; /* some matrix is seen to be one, and still [in, out] where it was read */
};

/* These two are of the matrices as they were read, whether or not they have been turned since. */
static size_t stored_rows(const rq_tensor *tensor) {
    return tensor->stored.transposed ? rq_tensor_cols(tensor) : rq_tensor_rows(tensor);
}

static size_t stored_cols(const rq_tensor *tensor) {
    return tensor->stored.transposed ? rq_tensor_rows(tensor) : rq_tensor_cols(tensor);
}

/* [H, 2F] and [F, H], which the usual [2F, H] and [H, F] can never be taken for. */
static bool is_transposed_pair(const rq_tensor *gate_up, const rq_tensor *down) {
    return gate_up && down && gate_up->shape.rank == 3 && down->shape.rank == 3 &&
           stored_rows(gate_up) == stored_cols(down) &&
           stored_cols(gate_up) == 2 * stored_rows(down);
}

static bool is_in_transposed_pair(const rq_checkpoint *checkpoint, const rq_tensor *tensor) {
    for (size_t i = 0; tensor->shape.rank == 3 && i < RQ_COUNT(fused_pairs); i++) {
        const char *gate_up = fused_pairs[i][0], *down = fused_pairs[i][1];
        if (is_transposed_pair(tensor, rq_checkpoint_sibling(checkpoint, tensor, gate_up, down)) ||
            is_transposed_pair(rq_checkpoint_sibling(checkpoint, tensor, down, gate_up), tensor))
            return true;
    }
    return false;
}

static bool may_be_conv1d(const rq_tensor *tensor) {
    return tensor->shape.rank == 2 && rq_matches_any(tensor->name, conv1d_names);
}

/* Other families give these names to linear layers. The bias tells, unless the matrix is square. */
static bool is_conv1d(const struct survey *survey, const rq_tensor *tensor) {
    const rq_tensor *bias = rq_checkpoint_sibling(survey->checkpoint, tensor, "weight", "bias");
    if (bias && stored_rows(tensor) != stored_cols(tensor))
        return rq_shape_count(&bias->shape) == stored_cols(tensor);
    /* GPTQ and AWQ turn what they quantize. */
    const bool turned = tensor->stored_as && !rq_starts_with(tensor->stored_as, "fp8");
    return survey->has_conv1d && !turned;
}

static bool has_inputs_first(const struct survey *survey, const rq_tensor *tensor) {
    if (may_be_conv1d(tensor))
        return is_conv1d(survey, tensor);
    const char *const *own = survey->traits.inputs_first;
    return rq_matches_any(tensor->name, inputs_first) ||
           (own && rq_matches_any(tensor->name, own)) ||
           is_in_transposed_pair(survey->checkpoint, tensor);
}

/* gpt-oss's MXFP4 blocks are [out, in], and a weight of a module of their own. Its floats are
 * neither. */
static bool mark_turned_experts(rq_checkpoint *checkpoint, rq_tensor *tensor, rq_error *error) {
    const rq_tensor *bias = rq_checkpoint_sibling(checkpoint, tensor, "_proj.weight", "_proj_bias");
    if (tensor->shape.rank != 3 || !bias || !rq_ends_with(bias->stored.name, "_bias"))
        return true;
    const char *name = bias->stored.name;
    tensor->stored = (rq_stored){rq_arena_printf(&checkpoint->arena, error, "%.*s",
                                                 (int)(strlen(name) - strlen("_bias")), name),
                                 .transposed = true};
    return tensor->stored.name;
}

static bool can_be_turned(const rq_tensor *tensor) {
    return !tensor->stored.transposed && tensor->stored.share != RQ_GATE_HALF &&
           tensor->stored.share != RQ_UP_HALF && rq_can_transpose(tensor);
}

bool rq_orient(rq_checkpoint *checkpoint, rq_error *error) {
    struct survey survey = {checkpoint, rq_traits_of(checkpoint->config), false};
    rq_tensor *const end = checkpoint->tensors + checkpoint->tensor_count;
    for (const rq_tensor *tensor = checkpoint->tensors; tensor < end; tensor++)
        survey.has_conv1d |= may_be_conv1d(tensor) && is_conv1d(&survey, tensor);

    rq_transposer *transposer = NULL;
    for (rq_tensor *tensor = checkpoint->tensors; tensor < end; tensor++) {
        if (!can_be_turned(tensor))
            continue;
        if (has_inputs_first(&survey, tensor)) {
            if (!rq_view_transposed(tensor, &transposer, &checkpoint->arena, error))
                return false;
            tensor->stored.transposed = true;
        } else if (may_be_conv1d(tensor)) {
            tensor->stored.transposed = survey.traits.has_conv1d;
        }
    }
    /* Only now, or one stack's mark would make a square partner look transposed. */
    for (rq_tensor *tensor = checkpoint->tensors; tensor < end; tensor++)
        if (can_be_turned(tensor) && !mark_turned_experts(checkpoint, tensor, error))
            return false;
    return true;
}
