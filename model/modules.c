#include "model/modules.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

rq_role rq_module_role(rq_module module) {
    switch (module) {
    case RQ_TOKEN_TABLE:
    case RQ_POSITION_TABLE:
    case RQ_LAYER_INPUT_TABLE:
    case RQ_HEAD:
        return RQ_EMBEDDING;
    case RQ_EXPERTS_GATE:
    case RQ_EXPERTS_UP:
    case RQ_EXPERTS_GATE_UP:
    case RQ_EXPERTS_DOWN:
        return RQ_EXPERT;
    case RQ_ROUTER:
    case RQ_SHARED_ROUTER:
    case RQ_DELTA_A:
    case RQ_DELTA_B:
    case RQ_DELTA_BA:
        return RQ_DELICATE;
    case RQ_QUERY:
    case RQ_KEY:
    case RQ_VALUE:
    case RQ_QUERY_KEY_VALUE:
    case RQ_ATTENTION_OUTPUT:
    case RQ_QUERY_DOWN:
    case RQ_QUERY_UP:
    case RQ_LATENT_DOWN:
    case RQ_LATENT_UP:
    case RQ_LATENT_KEYS:
    case RQ_LATENT_VALUES:
    case RQ_DELTA_QKV:
    case RQ_DELTA_QKVZ:
    case RQ_DELTA_Z:
    case RQ_DELTA_OUTPUT:
    case RQ_GATE:
    case RQ_UP:
    case RQ_GATE_UP:
    case RQ_DOWN:
    case RQ_SHARED_GATE:
    case RQ_SHARED_UP:
    case RQ_SHARED_DOWN:
    case RQ_LAYER_INPUT_PROJECTION:
    case RQ_LAYER_INPUT_GATE:
    case RQ_LAYER_INPUT_OUTPUT:
    case RQ_PREDICTOR_INPUT:
        return RQ_LINEAR;
    default:
        return RQ_OTHER;
    }
}

const rq_module_names *rq_names_of(const rq_naming *naming, rq_module module) {
    while (naming && !naming->modules[module].hf)
        naming = naming->base;
    return naming ? &naming->modules[module] : NULL;
}

/* NULL unless the text starts so. */
static const char *after(const char *text, const char *start) {
    return text && rq_starts_with(text, start) ? text + strlen(start) : NULL;
}

const char *rq_module_suffix(const char *rest, const char *module) {
    rest = after(rest, module);
    return rest && (!*rest || strcmp(rest, ".weight") == 0 || strcmp(rest, ".bias") == 0) ? rest
                                                                                          : NULL;
}

static const char *after_number(const char *text, size_t *number) {
    const size_t digits = text ? strspn(text, "0123456789") : 0;
    if (!digits || digits > 4 || text[digits] != '.')
        return NULL;
    *number = strtoul(text, NULL, 10);
    return text + digits + 1;
}

static bool has_prefix(rq_module module) {
    return module != RQ_HEAD && !rq_module_is_predictor(module);
}

rq_address rq_parse_name(const rq_naming *naming, const char *name) {
    const char *inside = after(name, naming->prefix);
    if (!inside && naming->may_lack_prefix)
        inside = name;
    size_t layer = 0;
    const char *in_layer = after_number(after(inside, naming->layers), &layer);

    for (rq_module module = RQ_NO_MODULE + 1; module < RQ_MODULE_COUNT; module++) {
        const rq_module_names *names = rq_names_of(naming, module);
        const char *rest = rq_module_is_in_layer(module) ? in_layer
                           : has_prefix(module)          ? inside
                                                         : name;
        const char *suffix = names ? rq_module_suffix(rest, names->hf) : NULL;
        if (suffix)
            return (rq_address){module, layer, suffix};
    }
    return (rq_address){RQ_NO_MODULE};
}

rq_label rq_name_at(const rq_naming *naming, rq_address address) {
    const char *module = rq_names_of(naming, address.module)->hf;
    rq_label name;
    if (rq_module_is_in_layer(address.module))
        snprintf(name.text, sizeof name.text, "%s%s%zu.%s%s", naming->prefix, naming->layers,
                 address.layer, module, address.suffix);
    else
        snprintf(name.text, sizeof name.text, "%s%s%s",
                 has_prefix(address.module) ? naming->prefix : "", module, address.suffix);
    return name;
}

rq_label rq_gguf_name_at(const rq_naming *naming, rq_address address) {
    const char *module = rq_names_of(naming, address.module)->gguf, *suffix = address.suffix;
    if (!*suffix && rq_module_role(address.module) == RQ_EXPERT)
        suffix = ".weight";
    if (rq_ends_with(module, suffix))
        suffix = "";
    rq_label name;
    if (rq_module_is_in_layer(address.module))
        snprintf(name.text, sizeof name.text, "blk.%zu.%s%s", address.layer, module, suffix);
    else
        snprintf(name.text, sizeof name.text, "%s%s", module, suffix);
    return name;
}
