/* Which scheme each tensor gets, so that transformers, vLLM and SGLang all load it. */
#include "convert/export/codes.h"
#include "convert/export/compressed.h"
#include "formats/fusion.h"
#include "formats/names.h"
#include "quant/float/fp8.h"

static const rq_scheme floats = {.kind = RQ_SCHEME_FLOATS};

static rq_scheme integers_for(const rq_export_plan *plan, const rq_tensor *tensor) {
    const rq_encoding encoding = rq_export_encoding(plan, tensor);
    const size_t cols = rq_tensor_cols(tensor);
    if (!rq_takes_codes(encoding, cols))
        return floats;
    const rq_carrier carrier = rq_carrier_for(encoding, cols, RQ_MAX_GROUP, 0);
    return (rq_scheme){RQ_SCHEME_INTEGERS, carrier.bits <= 4 ? 4 : 8, carrier.group};
}

static rq_scheme own_scheme(const rq_export_plan *plan, const rq_tensor *tensor) {
    if (!rq_export_has_codes(plan, tensor) || !rq_may_have_codes(plan->source, tensor))
        return floats;
    const rq_encoding encoding = rq_export_encoding(plan, tensor);
    const rq_codec *codec = encoding.codec;
    const size_t cols = rq_tensor_cols(tensor);
    /* Inputs are rounded in groups as wide as a block. */
    if (codec == &rq_fp8 && cols % RQ_FP8_BLOCK == 0)
        return (rq_scheme){RQ_SCHEME_FP8_BLOCKS, .bits = 8};
    if (codec == &rq_fp8_channel)
        return (rq_scheme){RQ_SCHEME_FP8_ROWS, .bits = 8};
    if (codec == &rq_nvfp4 || codec == &rq_mxfp4)
        return (rq_scheme){codec == &rq_nvfp4 ? RQ_SCHEME_NVFP4 : RQ_SCHEME_MXFP4, 4, codec->block};
    if (codec == &rq_int4_asymmetric && cols % encoding.option == 0)
        return (rq_scheme){RQ_SCHEME_ZERO_POINTS, 4, encoding.option};
    return integers_for(plan, tensor);
}

/* Gives some tensors one scheme: their own if they agree and `may_stay`, and else integers of the
 * widest bits and the smallest group. */
static void unify(const rq_export_plan *plan, rq_scheme *schemes, const size_t *members,
                  size_t count, bool may_stay) {
    rq_scheme shared = {RQ_SCHEME_INTEGERS, 4, RQ_MAX_GROUP};
    bool has_floats = false;
    for (size_t i = 0; i < count; i++) {
        const rq_scheme own = integers_for(plan, &plan->source->tensors[members[i]]);
        has_floats |= schemes[members[i]].kind == RQ_SCHEME_FLOATS || own.kind == RQ_SCHEME_FLOATS;
        may_stay &= rq_scheme_equal(schemes[members[i]], schemes[*members]);
        shared.bits = (unsigned)rq_max(shared.bits, own.bits);
        shared.group = (unsigned)rq_min(shared.group, own.group);
    }
    for (size_t i = 0; !may_stay && i < count; i++)
        schemes[members[i]] = has_floats ? floats : shared;
}

/* A block of FP8 cannot span two of them. */
static void unify_fusion(const rq_export_plan *plan, rq_scheme *schemes, const rq_tensor *tensor) {
    const rq_fusion fusion = rq_fusion_of(plan->source, tensor);
    bool may_stay = true;
    for (const size_t *member = fusion.members; member + 1 < fusion.members + fusion.count;
         member++)
        may_stay &= schemes[*member].kind != RQ_SCHEME_FP8_BLOCKS ||
                    rq_tensor_rows(&plan->source->tensors[*member]) % RQ_FP8_BLOCK == 0;
    unify(plan, schemes, fusion.members, fusion.count, may_stay);
}

/* transformers takes experts as floats beside codes only where they are stored fused. */
static bool check_float_expert(const rq_checkpoint *source, const rq_tensor *expert,
                               rq_error *error) {
    if (!rq_is_stored_singly(expert))
        return true;
    return rq_fail(error,
                   "%s: transformers needs codes for all experts, and %s (%s %s) has none that "
                   "fit; %s",
                   source->path, expert->name, rq_tensor_label(expert).text,
                   rq_shape_label(&expert->shape).text,
                   rq_tensor_cols(expert) % 32
                       ? "no group of 32 divides its rows, so use requant-export --to hf"
                       : "convert with --rule '*.experts.*=int4:sym' or --rule '*.experts.*=int8'");
}

/* The engines need one scheme for a layer's experts, and transformers one for all layers. */
static bool unify_experts(const rq_export_plan *plan, rq_scheme *schemes, size_t *members,
                          rq_error *error) {
    const rq_checkpoint *source = plan->source;
    size_t count = 0;
    for (size_t i = 0; i < source->tensor_count; i++) {
        const rq_tensor *tensor = &source->tensors[i];
        if (rq_role_of(tensor) != RQ_EXPERT || !rq_may_have_codes(source, tensor))
            continue;
        if (schemes[i].kind == RQ_SCHEME_FLOATS && !check_float_expert(source, tensor, error))
            return false;
        members[count++] = i;
    }
    unify(plan, schemes, members, count, true);
    return true;
}

/* vLLM would read them all by the largest. A conversion encodes such a group again. */
static bool check_global_scales(const rq_export_plan *plan, const rq_scheme *schemes,
                                rq_error *error) {
    const rq_checkpoint *source = plan->source;
    rq_scratch scratch = {0};
    bool ok = true, shares = true;
    for (size_t i = 0; ok && !plan->encodings && i < source->tensor_count; i++)
        ok = schemes[i].kind != RQ_SCHEME_NVFP4 ||
             (rq_shares_global_scale(source, i, &scratch, &shares, error) &&
              (shares ||
               rq_fail(error,
                       "%s: %s has another global scale than what engines fuse it with; "
                       "requant-convert --to compressed-tensors --preset nvfp4a16 gives them one",
                       source->path, source->tensors[i].name)));
    rq_scratch_free(&scratch);
    return ok;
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
    const rq_tensor *offset = NULL, *widened = NULL;
    for (size_t i = 0; i < source->tensor_count; i++) {
        const rq_tensor *tensor = &source->tensors[i];
        const rq_scheme own = own_scheme(plan, tensor);
        if (own.kind != schemes[i].kind || own.bits != schemes[i].bits)
            widened = tensor;
        else if (own.kind == RQ_SCHEME_INTEGERS &&
                 rq_lattice_of(rq_export_encoding(plan, tensor)).anchor == RQ_OFFSET)
            offset = tensor;
    }
    if (offset)
        rq_warn(plan->observer,
                "compressed-tensors has no offsets, so %s becomes int8; `requant-convert SRC DST "
                "--to compressed-tensors`, from the unquantized model, writes int4",
                rq_tensor_label(offset).text);
    if (widened && !plan->encodings)
        rq_warn(plan->observer,
                "engines need one scheme for the matrices that they fuse, so some take the widest "
                "among them, such as %s",
                widened->name);
}

static void warn_of_experts(const rq_export_plan *plan, const rq_scheme *schemes) {
    static const char *const troubles[] = {
        [RQ_SCHEME_ZERO_POINTS] = "does not load experts with zero points",
        [RQ_SCHEME_FP8_BLOCKS] = "does not load experts in block FP8",
        [RQ_SCHEME_NVFP4] = "drops the global scales of NVFP4 experts, and so gives nonsense",
        [RQ_SCHEME_MXFP4] = NULL,
    };
    const char *trouble = NULL;
    for (size_t i = 0; !trouble && i < plan->source->tensor_count; i++)
        if (rq_role_of(&plan->source->tensors[i]) == RQ_EXPERT)
            trouble = troubles[schemes[i].kind];
    if (trouble)
        rq_warn(plan->observer,
                "this mixture is for vLLM: transformers %s; both run the presets w4a16, w8a16, "
                "fp8-dynamic and mxfp4a16",
                trouble);
}

const rq_scheme *rq_choose_schemes(const rq_export_plan *plan, rq_error *error) {
    const rq_checkpoint *source = plan->source;
    const rq_compressed_family *family = rq_compressed_family_of(source->config);
    rq_scheme *schemes = rq_arena_alloc(plan->arena, source->tensor_count, sizeof *schemes, error);
    size_t *members = rq_arena_alloc(plan->arena, source->tensor_count, sizeof *members, error);
    if (!schemes || !members)
        return NULL;
    for (size_t i = 0; i < source->tensor_count; i++)
        schemes[i] = own_scheme(plan, &source->tensors[i]);
    for (size_t i = 0; i < source->tensor_count; i++)
        if (schemes[i].kind != RQ_SCHEME_FLOATS && rq_role_of(&source->tensors[i]) == RQ_LINEAR)
            unify_fusion(plan, schemes, &source->tensors[i]);
    const bool has_codes = list_codes(source, schemes, members);
    if (has_codes && family->is_refused) {
        rq_fail(error,
                "%s: transformers does not load a %s with compressed-tensors' codes; "
                "requant-export --to hf gives it the same values as floats",
                source->path, rq_json_string(source->config, "model_type"));
        return NULL;
    }
    if (has_codes && !unify_experts(plan, schemes, members, error))
        return NULL;
    if (family->has_one_scheme)
        unify(plan, schemes, members, list_codes(source, schemes, members), true);
    if (!check_global_scales(plan, schemes, error))
        return NULL;
    warn_of_widening(plan, schemes);
    warn_of_experts(plan, schemes);
    return schemes;
}
