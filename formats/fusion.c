#include "formats/fusion.h"

#include <stdio.h>
#include <string.h>

#include "quant/fp4/fp4.h"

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

static bool is_module(const rq_tensor *tensor, const char *module, char ending[64]) {
    snprintf(ending, 64, ".%s.weight", module);
    return rq_ends_with(tensor->name, ending);
}

static rq_fusion gather(const rq_checkpoint *source, const rq_tensor *tensor,
                        const char *own_ending, const char *const *modules) {
    rq_fusion fusion = {.count = 0};
    for (; *modules; modules++) {
        char ending[64];
        const rq_tensor *member = is_module(tensor, *modules, ending)
                                      ? tensor
                                      : rq_checkpoint_sibling(source, tensor, own_ending, ending);
        if (member)
            fusion.members[fusion.count++] = (size_t)(member - source->tensors);
    }
    return fusion;
}

rq_fusion rq_fusion_of(const rq_checkpoint *source, const rq_tensor *tensor) {
    char ending[64];
    for (size_t i = 0; i < RQ_COUNT(fusions); i++)
        for (const char *const *module = fusions[i]; *module; module++)
            if (is_module(tensor, *module, ending))
                return gather(source, tensor, ending, fusions[i]);
    return (rq_fusion){{(size_t)(tensor - source->tensors)}, 1};
}

static bool read_global_scale(const rq_tensor *tensor, size_t matrix, rq_scratch *scratch,
                              float *scale, rq_error *error) {
    const rq_window first_row = {.matrix = matrix,
                                 .matrix_rows = rq_tensor_rows(tensor),
                                 .rows = 1,
                                 .cols = rq_tensor_cols(tensor)};
    rq_band band;
    if (!rq_read_band(tensor, &first_row, scratch, &band, error))
        return false;
    *scale = *rq_fp4_global(&band, 0);
    return true;
}

static size_t matrix_count(const rq_tensor *tensor) {
    return tensor->shape.rank == 3 ? tensor->shape.dims[0] : 1;
}

bool rq_shares_global_scale(const rq_checkpoint *source, size_t index, rq_scratch *scratch,
                            bool *shares, rq_error *error) {
    const rq_tensor *tensor = &source->tensors[index];
    const rq_fusion fusion = rq_fusion_of(source, tensor);
    *shares = true;
    for (size_t i = 0; *shares && i < fusion.count; i++) {
        const rq_tensor *other = &source->tensors[fusion.members[i]];
        *shares = rq_encoding_equal(other->encoding, tensor->encoding) &&
                  matrix_count(other) == matrix_count(tensor);
        for (size_t j = 0; *shares && other != tensor && j < matrix_count(tensor); j++) {
            float own, theirs;
            if (!read_global_scale(tensor, j, scratch, &own, error) ||
                !read_global_scale(other, j, scratch, &theirs, error))
                return false;
            *shares = own == theirs;
        }
    }
    return true;
}
