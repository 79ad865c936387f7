#include "formats/adapter/source.h"

#include <string.h>

#include "formats/adapter/adapter.h"
#include "formats/adapter/merge.h"

/* Whoever names the adapter that the source has merged by itself does not mean it twice. */
static bool merge_named(rq_checkpoint *source, const char *path, size_t own, rq_error *error) {
    const char *file = rq_adapter_file(path, &source->arena, error);
    for (size_t i = 0; file && i < own; i++)
        if (strcmp(source->adapters.names[i], file) == 0)
            return true;
    return file && rq_merge_adapter(source, path, error);
}

rq_checkpoint *rq_source_open(const char *path, const rq_names *adapters, rq_error *error) {
    rq_checkpoint *source = rq_checkpoint_open(path, error);
    const size_t own = source ? source->adapters.count : 0;
    bool ok = source && (own || rq_refuse_lone_adapter(source, error));
    for (size_t i = 0; ok && i < adapters->count; i++)
        ok = merge_named(source, adapters->names[i], own, error);
    if (ok)
        return source;
    rq_checkpoint_close(source);
    return NULL;
}
