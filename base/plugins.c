#include "base/plugins.h"

#include <dlfcn.h>
#include <link.h>

#include "base/file.h"

static const char bin_to_lib[] = RQ_BIN_TO_LIB;

/* NULL where this code is part of the program. */
static const char *shared_library(void) {
    Dl_info symbol;
    struct link_map *object;
    const bool found = dladdr1(bin_to_lib, &symbol, (void **)&object, RTLD_DL_LINKMAP);
    return found && *object->l_name ? object->l_name : NULL;
}

char *rq_path_of_plugin(rq_arena *arena, const char *name, rq_error *error) {
    const char *library = shared_library();
    const char *path = rq_path_resolve(arena, library ? library : "/proc/self/exe", error);
    path = path ? rq_path_parent(arena, path, error) : NULL;
    if (path && !library)
        path = rq_path_join(arena, path, bin_to_lib, error);
    return path ? rq_path_join(arena, path, name, error) : NULL;
}
