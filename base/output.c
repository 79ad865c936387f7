#include "base/output.h"

#include <sys/stat.h>
#include <unistd.h>

static bool is_replaceable(const char *path, const char *opening, rq_error *error) {
    FILE *file = fopen(path, "rbe");
    if (!file)
        return rq_fail_errno(error, path, "open");
    while (*opening && fgetc(file) == (unsigned char)*opening)
        opening++;
    fclose(file);
    return !*opening ||
           rq_fail(error, "%s: exists, and is not an earlier result; choose another path", path);
}

bool rq_output_begin(rq_output *output, const char *path, const char *opening, rq_error *error) {
    struct stat status;
    if (stat(path, &status) == 0 && S_ISREG(status.st_mode) && status.st_size &&
        !is_replaceable(path, opening, error))
        return false;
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
