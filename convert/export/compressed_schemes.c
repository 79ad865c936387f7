/* Which scheme each tensor gets, so that transformers, vLLM and SGLang all load it. */
#include <stdio.h>
#include <string.h>

#include "convert/export/codes.h"
#include "convert/export/compressed.h"
#include "formats/hf/safetensors.h"
#include "formats/names.h"
#include "quant/float/fp8.h"

/* Modules that vLLM and SGLang join into one matrix, in the order of its rows. */
static const char *const fusions[][4] = {
    {"q_proj", "k_proj", "v_proj"},
    {"query", "key", "value"},
    {"wq", "wk", "wv"},
    {"gate_proj", "up_proj"},
    {"w1", "w3"},
    {"q_a_proj", "kv_a_proj_with_mqa"},
    {"in_proj_qkv", "in_proj_z"},
    {"in_proj_b", "in_proj_a"},
};

static const rq_scheme floats = {.kind = RQ_SCHEME_FLOATS};

/* Codes belong to linear layers. */
static bool may_have_codes(const rq_checkpoint *source, const rq_tensor *tensor) {
    const char *excepted = rq_compressed_family_of(source->config)->floats;
    const rq_role role = rq_role_of(tensor);
    if (!rq_is_in_layer(source, tensor) || tensor->stored.transposed ||
        !rq_ends_with(tensor->name, ".weight") ||
        rq_matches_any(tensor->name, (const char *[]){excepted, NULL}))
        return false;
    if (tensor->shape.rank == 2)
        return role == RQ_LINEAR || role == RQ_EXPERT;
    return rq_is_routed_stack(tensor) ||
           (role == RQ_EXPERT && tensor->stored.share == RQ_BY_EXPERT);
}

static rq_scheme integers_for(const rq_tensor *tensor) {
    if (!rq_takes_codes(tensor))
        return floats;
    const rq_carrier carrier =
        rq_carrier_for(tensor->encoding, rq_tensor_cols(tensor), RQ_MAX_GROUP, 0);
    return (rq_scheme){RQ_SCHEME_INTEGERS, carrier.bits <= 4 ? 4 : 8, carrier.group};
}

static rq_scheme own_scheme(const rq_checkpoint *source, const rq_tensor *tensor) {
    if (!rq_tensor_is_quantized(tensor) || !may_have_codes(source, tensor))
        return floats;
    /* Inputs are rounded in groups as wide as a block. */
    if (tensor->encoding.codec == &rq_fp8 && rq_tensor_cols(tensor) % RQ_FP8_BLOCK == 0)
        return (rq_scheme){.kind = RQ_SCHEME_FP8};
    return integers_for(tensor);
}

/* Gives some tensors one scheme: FP8 if all have it, else the widest bits and the smallest group.
 */
static void unify(const rq_checkpoint *source, rq_scheme *schemes, const size_t *members,
                  size_t count, bool may_be_fp8) {
    rq_scheme shared = {RQ_SCHEME_INTEGERS, 4, RQ_MAX_GROUP};
    bool has_floats = false;
    for (size_t i = 0; i < count; i++) {
        const rq_scheme own = integers_for(&source->tensors[members[i]]);
        has_floats |= schemes[members[i]].kind == RQ_SCHEME_FLOATS;
        may_be_fp8 &= schemes[members[i]].kind == RQ_SCHEME_FP8;
        shared.bits = (unsigned)rq_max(shared.bits, own.bits);
        shared.group = (unsigned)rq_min(shared.group, own.group);
    }
    for (size_t i = 0; !may_be_fp8 && i < count; i++)
        schemes[members[i]] = has_floats ? floats : shared;
}

/* Does nothing unless the tensor is one of the fusion's. */
static void unify_fusion(const rq_checkpoint *source, rq_scheme *schemes, const rq_tensor *tensor,
                         const char *const *modules) {
    const char *name = tensor->name, *end = name + strlen(name) - strlen(".weight"), *start = end;
    while (start > name && start[-1] != '.')
        start--;
    size_t members[RQ_COUNT(*fusions)], count = 0;
    bool is_member = false, whole_blocks = true;
    for (; *modules; modules++) {
        char sibling[2 * RQ_MAX_NAME_BYTES];
        snprintf(sibling, sizeof sibling, "%.*s%s.weight", (int)(start - name), name, *modules);
        const rq_tensor *member = rq_checkpoint_find_logical(source, sibling);
        if (!member)
            continue;
        /* A block of FP8 cannot span two of them. */
        if (count)
            whole_blocks &=
                rq_tensor_rows(&source->tensors[members[count - 1]]) % RQ_FP8_BLOCK == 0;
        members[count++] = (size_t)(member - source->tensors);
        is_member |= member == tensor;
    }
    if (is_member)
        unify(source, schemes, members, count, whole_blocks);
}

/* transformers takes experts as floats beside codes only where they are stored fused. */
static bool check_float_expert(const rq_checkpoint *source, const rq_tensor *expert,
                               rq_error *error) {
    if (expert->shape.rank == 3 && expert->stored.share != RQ_BY_EXPERT)
        return true;
    return rq_fail(error,
                   "%s: transformers needs codes for all experts, and %s (%s %s) has none that "
                   "fit; %s",
                   source->path, expert->name, rq_tensor_label(expert).text,
                   rq_shape_label(&expert->shape).text,
                   rq_tensor_cols(expert) % 32
                       ? "no group of 32 divides its rows, so use --to hf"
                       : "convert with --rule '*.experts.*=int4:sym' or --rule '*.experts.*=int8'");
}

/* The engines need one scheme for a layer's experts, and transformers one for all layers. */
static bool unify_experts(const rq_checkpoint *source, rq_scheme *schemes, size_t *members,
                          rq_error *error) {
    size_t count = 0;
    for (size_t i = 0; i < source->tensor_count; i++) {
        const rq_tensor *tensor = &source->tensors[i];
        if (rq_role_of(tensor) != RQ_EXPERT || !may_have_codes(source, tensor))
            continue;
        if (schemes[i].kind == RQ_SCHEME_FLOATS && !check_float_expert(source, tensor, error))
            return false;
        members[count++] = i;
    }
    unify(source, schemes, members, count, true);
    return true;
}

static size_t list_codes(const rq_checkpoint *source, const rq_scheme *schemes, size_t *members) {
    size_t count = 0;
    for (size_t i = 0; i < source->tensor_count; i++)
        if (schemes[i].kind != RQ_SCHEME_FLOATS)
            members[count++] = i;
    return count;
}

static void warn_of_widening(const rq_export_plan *plan, const rq_scheme *schemes) {
    const rq_checkpoint *source = plan->source;
    const rq_tensor *offset = NULL, *widened = NULL, *fp8_expert = NULL;
    for (size_t i = 0; i < source->tensor_count; i++) {
        const rq_tensor *tensor = &source->tensors[i];
        const rq_scheme own = own_scheme(source, tensor);
        if (own.kind != schemes[i].kind || own.bits != schemes[i].bits)
            widened = tensor;
        else if (own.kind == RQ_SCHEME_INTEGERS &&
                 rq_lattice_of(tensor->encoding).anchor == RQ_OFFSET)
            offset = tensor;
        else if (own.kind == RQ_SCHEME_FP8 && rq_role_of(tensor) == RQ_EXPERT)
            fp8_expert = tensor;
    }
    if (offset)
        rq_warn(plan->observer,
                "compressed-tensors has no offsets, so %s becomes int8; a conversion with --rule "
                "'*_proj.weight=int4:g128:sym' exports as int4",
                rq_tensor_label(offset).text);
    if (widened)
        rq_warn(plan->observer,
                "engines need one scheme for the matrices that they fuse, so some take the widest "
                "among them, such as %s",
                widened->name);
    if (fp8_expert)
        rq_warn(plan->observer, "vLLM and SGLang load experts in block FP8, but transformers "
                                "only in integers, as from --preset int8");
}

static void unify_fusions(const rq_checkpoint *source, rq_scheme *schemes) {
    for (size_t i = 0; i < source->tensor_count; i++) {
        const rq_tensor *tensor = &source->tensors[i];
        const bool is_dense =
            schemes[i].kind != RQ_SCHEME_FLOATS && rq_role_of(tensor) == RQ_LINEAR;
        for (size_t j = 0; is_dense && j < RQ_COUNT(fusions); j++)
            unify_fusion(source, schemes, tensor, fusions[j]);
    }
}

const rq_scheme *rq_choose_schemes(const rq_export_plan *plan, rq_error *error) {
    const rq_checkpoint *source = plan->source;
    const rq_compressed_family *family = rq_compressed_family_of(source->config);
    rq_scheme *schemes = rq_arena_alloc(plan->arena, source->tensor_count, sizeof *schemes, error);
    size_t *members = rq_arena_alloc(plan->arena, source->tensor_count, sizeof *members, error);
    if (!schemes || !members)
        return NULL;
    for (size_t i = 0; i < source->tensor_count; i++)
        schemes[i] = own_scheme(source, &source->tensors[i]);
    unify_fusions(source, schemes);
    const bool has_codes = list_codes(source, schemes, members);
    if (has_codes && family->is_refused) {
        rq_fail(error,
                "%s: transformers does not load a %s with compressed-tensors' codes; "
                "--to hf gives it the same values as floats",
                source->path, rq_json_string(source->config, "model_type"));
        return NULL;
    }
    if (has_codes && !unify_experts(source, schemes, members, error))
        return NULL;
    if (family->has_one_scheme)
        unify(source, schemes, members, list_codes(source, schemes, members), true);
    warn_of_widening(plan, schemes);
    return schemes;
}
