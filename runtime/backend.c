#include "runtime/backend.h"

#include <dlfcn.h>
#include <string.h>

#include "base/plugins.h"
#include "runtime/plugin.h"

#define ADDRESS(name) &rq_##name,
const rq_library rq_this_library = {RQ_LENT_TO_PLUGIN(ADDRESS)};

static const char *plugin_path(rq_arena *arena, rq_error *error) {
    const char *path = secure_getenv("REQUANT_CUDA_PLUGIN");
    if (path && *path)
        return path;
    if (!(path = rq_path_of_plugin(arena, RQ_PLUGIN_FILE, error)))
        return NULL;
    if (rq_exists(path))
        return path;
    rq_fail(error, "this build has no CUDA back end: there is no %s", path);
    return NULL;
}

/* It stays loaded: the CUDA runtime cannot be unloaded safely. */
static const rq_backend *load_plugin(const char *path, rq_error *error) {
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    const rq_plugin *plugin = library ? dlsym(library, RQ_PLUGIN_SYMBOL) : NULL;
    if (!plugin)
        rq_fail(error, "the CUDA back end does not load: %s", dlerror());
    else if (strcmp(plugin->version, rq_version()) != 0 || plugin->layout != RQ_PLUGIN_LAYOUT)
        rq_fail(error, "%s belongs to another build of requant (%s; this is %s)", path,
                plugin->version, rq_version());
    else
        return plugin->find_backend(&rq_this_library, error);
    return NULL;
}

static const rq_backend *load_cuda(rq_error *error) {
    rq_arena arena = {0};
    const char *path = plugin_path(&arena, error);
    const rq_backend *backend = path ? load_plugin(path, error) : NULL;
    rq_arena_free(&arena);
    return backend;
}

bool rq_backend_check_name(const char *name, rq_error *error) {
    static const char *const devices[] = {"auto", "cpu", "cuda", "reference", NULL};
    return rq_matches_any(name, devices) ||
           rq_fail_usage(error, "unknown device '%s' (known: auto, cpu, cuda, reference)", name);
}

const rq_backend *rq_backend_choose(const char *name, const rq_observer *observer,
                                    rq_error *error) {
    if (strcmp(name, "reference") == 0)
        return &rq_reference_backend;
    if (strcmp(name, "cuda") == 0)
        return load_cuda(error);
    if (strcmp(name, "cpu") == 0)
        return &rq_cpu_backend;
    rq_error why;
    const rq_backend *cuda = load_cuda(&why);
    if (cuda)
        rq_note(observer, "device: %s", cuda->name);
    else
        rq_note(observer, "device: %s (%s)", rq_cpu_backend.name, why.message);
    return cuda ? cuda : &rq_cpu_backend;
}
