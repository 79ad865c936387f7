/* GOING, once the table in plugin.cpp has open_cache and close_cache. */
#include "runtime/cuda/device.h"

const rq_backend *rq::find_backend_with_caches(const rq_library *loader, rq_error *error) {
    const rq_backend *found = find_backend(loader, error);
    if (!found)
        return nullptr;
    static const rq_backend backend = [](rq_backend table) {
        table.open_cache = [](rq_device *device, rq_error *failure) {
            const gpu_scope scope;
            return open_cache(device, failure);
        };
        table.close_cache = [](rq_device *device, rq_cache *cache) {
            const gpu_scope scope;
            close_cache(device, cache);
        };
        return table;
    }(*found);
    return &backend;
}

#pragma push_macro("rq_cuda_plugin")
#undef rq_cuda_plugin
extern "C" const rq_plugin rq_cuda_plugin = {RQ_VERSION, RQ_PLUGIN_LAYOUT,
                                             rq::find_backend_with_caches};
#pragma pop_macro("rq_cuda_plugin")
