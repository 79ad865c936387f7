#include "formats/fusion.h"

#include <stdio.h>
#include <string.h>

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
