#include "base/output.h"

#include <sys/stat.h>
#include <unistd.h>

bool rq_output_begin(rq_output *output, const char *path, rq_error *error) {
    struct stat status;
    output->path = path;
    if (lstat(path, &status) != 0 || S_ISREG(status.st_mode))
        snprintf(output->temporary, sizeof output->temporary, "%s.%d.partial", path, getpid());
    output->file = fopen(*output->temporary ? output->temporary : path, "wbe");
    return output->file || rq_fail_errno(error, path, "create");
}

bool rq_output_end(rq_output *output, bool ok, rq_error *error) {
    if (!output->file)
        return ok;
    const bool written = !ferror(output->file);
    if ((fclose(output->file) != 0 || !written) && ok)
        ok = rq_fail_errno(error, output->path, "write");
    if (*output->temporary && ok && rename(output->temporary, output->path) != 0)
        ok = rq_fail_errno(error, output->path, "replace");
    if (*output->temporary && !ok)
        remove(output->temporary);
    output->file = NULL;
    return ok;
}
